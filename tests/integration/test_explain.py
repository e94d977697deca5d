"""`explain` lists fewer pods than `report`, and must reach the same decision."""

import json

import pytest

from podgc.demo.objects import make_pod
from podgc.util.time import parse_time
from tests.support.installation import run_cli_on_cluster
from tests.support.objects import add_owner


@pytest.mark.parametrize("guard", ["sibling", "dependent"])
def test_running_pod_in_other_namespace_affects_headroom(cluster, guard):
    owner = "PyTorchJob.kubeflow.org/gang" if guard == "sibling" else None
    guarded = make_pod("held", namespace="other", owner=owner, age=9000)
    running = make_pod("running", "Running", namespace="other", owner=owner)
    running = running if owner else add_owner(guarded, running, controller=False)
    pinned = make_pod("pinned", namespace="other", annotations={"podgc/keep": "true"})
    cluster.seed_objects(
        guarded, running, pinned, make_pod("target", age=200), make_pod("newer", age=100)
    )
    (policy := cluster.directory / "policy.yaml").write_text("{threshold: 2, clusterThreshold: 4}")
    flags = "--policy", policy, "-o", "json"

    explained = json.loads(run_cli_on_cluster(cluster, "explain", "default/target", *flags).stdout)

    assert explained["rule"] == "terminated"
    assert explained in json.loads(run_cli_on_cluster(cluster, "report", *flags).stdout)["pods"]


def test_only_own_namespace_is_listed_below_every_threshold(cluster):
    cluster.seed_objects(
        make_pod("target", age=200), make_pod("newer", age=100), make_pod("far", namespace="other")
    )

    def run_explain(*flags):
        request_count = len(cluster.get_audit_events(resource="pods"))
        text = run_cli_on_cluster(cluster, "explain", "default/target", *flags).stdout
        uris = [
            request["requestURI"]
            for request in cluster.get_audit_events(resource="pods")[request_count:]
        ]
        return text, any(uri.startswith("/api/v1/pods?limit=500") for uri in uris)

    text, has_listed_all_namespaces = run_explain("--threshold=3", "--max-per-namespace=1")
    assert ("rule namespace-cap" in text, "only 3 pods" in text, has_listed_all_namespaces) == (
        True,
        True,
        False,
    )
    text, has_listed_all_namespaces = run_explain("--threshold=2")
    assert ("rank higher: 1" in text, has_listed_all_namespaces) == (True, True)


@pytest.mark.parametrize(
    ("user", "expected_reason"), [("podgc", "deletes the pod at"), ("guest", "may delete")]
)
def test_explain_uses_job_ttl_when_permitted_to_read_job(cluster, user, expected_reason):
    spec = {"ttlSecondsAfterFinished": 600, "template": {"spec": make_pod("")["spec"]}}
    jobs_path = "/apis/batch/v1/namespaces/default/jobs"
    cluster.cleanup.callback(cluster.plane.etcd.delete_prefix, "/registry/jobs")
    job = cluster.admin.request("POST", jobs_path, {"metadata": {"name": "j"}, "spec": spec})
    now = job["metadata"]["creationTimestamp"]
    conditions = [
        {"type": kind, "status": "True", "lastTransitionTime": now}
        for kind in ("FailureTarget", "Failed")
    ]
    cluster.admin.request(
        "PATCH", f"{jobs_path}/j/status", {"status": {"conditions": conditions, "startTime": now}}
    )
    cluster.seed_objects(add_owner(job, make_pod("p", "Failed")))
    cluster.create_user_with_rules("list", "pods", "default")

    flags = "p", "-n", "default", "--ttl-failed=7d", "-ojson"
    result = run_cli_on_cluster(
        cluster, "explain", *flags, kubeconfig=cluster.plane.write_kubeconfig(user)
    )

    entry = json.loads(result.stdout)
    assert expected_reason in entry["reason"]
    assert (parse_time(entry["dueAt"]) == parse_time(now) + 600) is (user == "podgc")
