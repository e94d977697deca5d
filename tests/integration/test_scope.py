"""Restricting podgc to a namespace (`-n`) or to a label selector (`-l`)."""

import random
from urllib.parse import urlencode

import pytest

from podgc.demo.objects import make_pod
from podgc.kube.selectors import Selector
from tests.support.control_plane import AdminError
from tests.support.installation import run_cli_on_cluster


@pytest.fixture
def tenant_kubeconfig(cluster):
    """The kubeconfig of a user whose only permissions come from a Role in the namespace `team`."""
    cluster.seed_objects(make_pod("in-scope", namespace="team"), make_pod("out-of-scope"))
    cluster.seed_objects(make_pod("orphan", "Running", namespace="team", node="gone"))
    return cluster.create_user_with_rules("get,list,watch,delete", "pods,ns", "team")


def test_namespaced_role_is_sufficient_with_namespace_flag(cluster, tenant_kubeconfig):
    flags = "-n", "team", "--ttl-succeeded=1m", "--node-quarantine=0"
    report = run_cli_on_cluster(cluster, "report", *flags, kubeconfig=tenant_kubeconfig).stdout
    assert "1 to delete" in report
    assert "Listing nodes is forbidden" in report
    explain = run_cli_on_cluster(
        cluster, "explain", "in-scope", *flags, kubeconfig=tenant_kubeconfig
    )
    assert "due for deletion" in explain.stdout
    assert cluster.run_podgc("sweep", "--yes", *flags, kubeconfig=tenant_kubeconfig).returncode == 0
    assert cluster.list_pod_names() == {"out-of-scope", "orphan"}
    cluster.seed_objects(make_pod("again", namespace="team"))
    controller = cluster.start_controller(*flags, kubeconfig=tenant_kubeconfig).wait_until_ready()
    cluster.wait_for_pods({"out-of-scope", "orphan"})
    assert any("rules are off" in line["event"] for line in controller.get_logs())


def test_caps_count_only_pods_that_match_selector(cluster):
    labels = {"labels": {"app": "x"}}
    cluster.seed_objects(
        make_pod("old", **labels), make_pod("new", age=200, **labels), make_pod("outside", age=100)
    )
    sweep = cluster.run_podgc("sweep", "-A", "--yes", "-l", "app in (x)", "--threshold=1")
    assert sweep.returncode == 0
    assert cluster.list_pod_names() == {"new", "outside"}


def test_selector_parser_agrees_with_api_server_on_generated_selectors(cluster):
    rng = random.Random(5)
    keys, values = ["a", "b.io/c", "in", "n"], ["x", "y", "", "in", "5", "07", "10"]
    labels = {
        f"p{i}": {key: rng.choice(values) for key in rng.sample(keys, rng.randint(0, 4))}
        for i in range(40)
    }
    cluster.seed_objects(
        *(make_pod(name, labels=pod_labels) for name, pod_labels in labels.items())
    )

    def generate_requirement():
        key, value = rng.choice(keys), rng.choice(values)
        value_list = rng.choice([",", ", "]).join(rng.choices(values, k=rng.randint(0, 3)))
        operator = rng.choice(["=", "==", "!=", " = ", ">", " < "])
        forms = [key, f"!{key}", f"{key}{operator}{value}", f"{key} in ({value_list})"]
        return rng.choice([*forms, f"{key} notin({value_list})"])

    def match_on_server(text):
        path = f"/api/v1/pods?{urlencode({'labelSelector': text})}"
        try:
            return {metadata["name"] for metadata in cluster.admin.list_metadata(path)}
        except AdminError as error:
            assert error.code == 400
            return None

    def match_locally(text):
        try:
            selector = Selector(text)
        except ValueError:
            return None
        return {name for name, pod_labels in labels.items() if selector.matches(pod_labels)}

    texts = set()
    for _ in range(600):
        text = rng.choice([",", " , "]).join(
            generate_requirement() for _ in range(rng.randint(1, 3))
        )
        offset = rng.randrange(len(text) + 1)
        typo = rng.choice([*[""] * 14, *" ,()!=/-_A"])
        texts.add(text[:offset] + typo + text[offset:])
    expected = {text: match_on_server(text) for text in texts}
    assert {text: match_locally(text) for text in texts} == expected
    assert sum(matches is None for matches in expected.values()) > 50
    assert sum(bool(matches) for matches in expected.values()) > 150
