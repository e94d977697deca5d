"""`podgc/*` annotations on Namespaces, against a real API server."""

import json

import pytest

from podgc.demo.objects import make_pod
from podgc.demo.processes import kill_process, wait_until
from tests.support import proxy as faults
from tests.support.control_plane import get_storage_key
from tests.support.installation import run_cli_on_cluster
from tests.support.namespaces import annotate_namespace

TTL_FLAGS = "--min-age=0", "--ttl-succeeded=2h"


@pytest.mark.parametrize("namespace", ["watched", "polled"])
def test_annotation_change_takes_effect(cluster, namespace):
    cluster.seed_objects(
        make_pod("old", namespace=namespace, age=9000), make_pod("new", namespace=namespace)
    )
    annotate_namespace(cluster, namespace, keep="true")
    podgc = cluster.start_controller(
        *TTL_FLAGS, *(["-n", namespace] if namespace == "polled" else [])
    ).wait_until_ready()
    wait_until(lambda: podgc.get_metric("podgc_plan_duration_seconds_count") >= 2)
    assert (podgc.get_metric("podgc_pods_due"), cluster.list_pod_names()) == (0, {"old", "new"})

    annotate_namespace(cluster, namespace, keep=None)
    cluster.wait_for_pods({"new"})
    annotate_namespace(cluster, namespace, ttl_succeeded="30m")
    cluster.wait_for_pods(set())
    annotate_namespace(cluster, namespace, ttl_succeeded=None)


def test_pod_is_retained_until_its_namespace_is_cached(cluster):
    with faults.Proxy(cluster.plane) as proxy:
        podgc = cluster.start_controller(
            *TTL_FLAGS, kubeconfig=proxy.write_kubeconfig()
        ).wait_until_ready()
        with proxy.inject(faults.hold_data(), verb="watch", resource="namespaces"):
            for name, annotations in (("late-keeper", {"podgc/keep": "true"}), ("late", {})):
                body = {"metadata": {"name": name, "annotations": annotations}}
                cluster.admin.request("POST", "/api/v1/namespaces", body)
                cluster.seed_objects(make_pod(name, namespace=name, age=9000))
            cluster.seed_objects(make_pod("canary", age=9000))
            cluster.wait_for_pods({"late-keeper", "late"})

        cluster.wait_for_pods({"late-keeper"})
        kill_process(podgc.process)


def test_pod_of_deleted_namespace_uses_cluster_policy(cluster):
    pod = make_pod("left", namespace="removed", age=9000)
    cluster.plane.etcd.put([(get_storage_key(pod), json.dumps(pod).encode())])
    wait_until(cluster.list_pod_names)

    cluster.start_controller(*TTL_FLAGS)

    cluster.wait_for_pods(set())


def test_only_report_runs_without_permission_to_read_namespaces(cluster, tmp_path):
    guest = {"kubeconfig": cluster.create_user_with_rules("list,watch,delete,get", "pods,nodes")}
    cluster.seed_objects(make_pod("old", age=9000))
    (tmp_path / "policy").write_text("namespaceAnnotations: false")

    notes = json.loads(run_cli_on_cluster(cluster, "report", "-ojson", **guest).stdout)["notes"]
    assert any("Reading Namespaces is forbidden" in note for note in notes)
    for command in (["run", "--listen=127.0.0.1:0"], ["sweep", "-A", "--yes"]):
        result = cluster.run_podgc(*command, *TTL_FLAGS, **guest)
        assert (result.returncode, cluster.list_pod_names()) == (1, {"old"})
        assert "namespaceAnnotations: false" in result.stderr
    cluster.run_podgc("sweep", "-A", "--yes", *TTL_FLAGS, "--policy", tmp_path / "policy", **guest)
    assert cluster.list_pod_names() == set()
