"""Deletes and patches that are lost, rejected, or answered by an intermediary proxy."""

import time

import pytest

from podgc.demo.objects import make_node, make_pod
from podgc.demo.processes import wait_until
from tests.support import proxy as faults
from tests.support.control_plane import AdminError, get_object_path
from tests.support.fault_harness import CONTROL_PODS, POLICY, make_pods
from tests.support.webhook import Webhook, deny

ADMISSION_API_PATH = "/apis/admissionregistration.k8s.io/v1"
RBAC_API_PATH = "/apis/rbac.authorization.k8s.io/v1"


def get_deletion_logs(podgc, name):
    return [line for line in podgc.get_logs("pod deleted") if line["pod"] == name]


def test_delete_with_lost_response_is_counted_once(harness):
    podgc = harness.start_controller()
    fault = harness.inject(faults.drop_response(), verb="delete", times=1)

    harness.seed_objects(make_pod("old"))

    harness.wait_for_metric("podgc_pods_deleted_total", 1)
    harness.assert_remaining_pods()
    harness.wait_for_metric("podgc_pods_deleted_total", 2)
    assert [hit.status for hit in fault.hits] == [200]
    assert [line["confirmed"] for line in get_deletion_logs(podgc, "old")] == [False]
    assert podgc.get_metric("podgc_api_requests_total", verb="delete", code="error") == 1


def test_retry_of_lost_delete_retains_recreated_pod(harness):
    podgc = harness.start_controller()

    def recreate_pod(*_):
        harness.seed_objects(make_pod("reused", "Running"))

    with harness.inject(faults.hold_request(), verb="delete") as held_deletes:
        harness.seed_objects(make_pod("reused"))
        wait_until(lambda: held_deletes.hits)
        watch_stall = harness.inject(faults.hold_data(), verb="watch", resource="pods")
        harness.inject(faults.Effect("response", recreate_pod), verb="delete", times=1)
        harness.inject(faults.drop_response(), verb="delete", times=1)
    harness.wait_for_requests(verb="delete", status=409)
    watch_stall.remove()

    harness.assert_remaining_pods("reused")
    assert len(get_deletion_logs(podgc, "reused")) == 1


def test_dropped_delete_request_is_not_credited_with_later_deletion(harness):
    podgc = harness.start_controller()

    with harness.inject(faults.drop_request(), verb="delete"):
        harness.seed_objects(old := make_pod("old"))
        harness.wait_for_warning("old")
        old["metadata"]["annotations"]["podgc/keep"] = "true"
        harness.seed_objects(old)
        harness.wait_for_metric("podgc_pods_due", 0)
    time.sleep(3)
    harness.admin.delete(old)

    harness.assert_remaining_pods()
    assert get_deletion_logs(podgc, "old") == []


def test_orphan_is_deleted_after_lost_patch_response(harness):
    podgc = harness.start_controller()
    harness.inject(faults.drop_response(), verb="patch", times=1)

    harness.seed_objects(make_pod("orphan", "Running", node="gone"))

    harness.assert_remaining_pods()
    assert podgc.get_metric("podgc_pods_deleted_total", rule="orphaned") == 1


@pytest.mark.parametrize(
    "body",
    [
        "404 page not found",
        {"kind": "Status", "reason": "NotFound", "code": 404, "details": {}},
        {"kind": "Status", "reason": "NotFound", "details": {"kind": "nodes", "name": "other"}},
    ],
    ids=["text", "no-details", "another-node"],
)
def test_404_from_intermediary_does_not_prove_node_is_deleted(harness, body):
    podgc = harness.start_controller()

    with (
        harness.inject(faults.hold_data(), verb="watch", resource="nodes"),
        harness.inject(faults.respond_with(404, body), verb="get", resource="nodes"),
    ):
        harness.seed_objects(make_node("new"), make_pod("early", "Running", node="new"))
        harness.wait_for_warning("404")

    harness.assert_remaining_pods("early")
    assert harness.proxy.get_requests(name="early") == []
    assert podgc.get_metric("podgc_api_requests_total", code="404") >= 1


@pytest.mark.parametrize(
    "response",
    [faults.respond_with(404, "no route"), faults.respond_with(200, "<html>Sign in</html>")],
    ids=["404", "200"],
)
def test_delete_response_from_intermediary_is_not_counted_as_deletion(harness, response):
    podgc = harness.start_controller()

    with harness.inject(response, verb="delete"):
        harness.seed_objects(make_pod("old"))
        wait_until(lambda: podgc.get_metric("podgc_delete_errors_total"))
        assert podgc.get_metric("podgc_pods_deleted_total") == 0

    harness.assert_remaining_pods()
    assert harness.get_warnings("old")


@pytest.fixture
def rejecting_harness(harness, kubernetes_version):
    """The harness, with an admission policy that rejects deletes of pods named `refused*`."""
    if int(kubernetes_version.split(".")[1]) < 30:
        pytest.skip("ValidatingAdmissionPolicy is in v1 from Kubernetes 1.30")
    deletes = {"apiGroups": [""], "apiVersions": ["v1"], "operations": ["DELETE"]}
    policy = {
        "matchConstraints": {"resourceRules": [deletes | {"resources": ["pods"]}]},
        "validations": [
            {"expression": "!oldObject.metadata.name.startsWith('refused')", "message": "on hold"}
        ],
    }
    binding = {"policyName": "hold", "validationActions": ["Deny"]}
    admin = harness.admin
    resources = {
        f"{ADMISSION_API_PATH}/validatingadmissionpolicies": policy,
        f"{ADMISSION_API_PATH}/validatingadmissionpolicybindings": binding,
    }
    for path, spec in resources.items():
        admin.request("POST", path, {"metadata": {"name": "hold"}, "spec": spec})

    def is_delete_rejected():
        try:
            admin.request("DELETE", get_object_path(probe), {"dryRun": ["All"]})
        except AdminError as error:
            return error.code == 422
        return False

    harness.seed_objects(probe := make_pod("refused-0"))
    wait_until(is_delete_rejected)
    yield harness
    # Later tests share this control plane, and admission drops a policy asynchronously.
    for path in resources:
        admin.request("DELETE", f"{path}/hold")
    wait_until(lambda: not is_delete_rejected())


def test_rejected_deletes_do_not_delay_other_pods(rejecting_harness):
    harness = rejecting_harness
    # These pods are older, so they are planned first, and their retries alone could use up --qps.
    rejected_names = {f"refused-{number}" for number in range(120)}
    harness.seed_objects(
        *(make_pod(name, age=7200) for name in rejected_names), make_pod("last-in-backlog")
    )
    podgc = harness.start_controller("--qps=10")

    [last_backlog_delete] = harness.wait_for_requests(verb="delete", name="last-in-backlog")
    harness.wait_for_requests(len(rejected_names) + 2, verb="delete")
    seed_time = time.monotonic()
    harness.seed_objects(*(make_pod(f"new-{number}") for number in range(10)))

    harness.cluster.wait_for_pods(CONTROL_PODS | rejected_names)
    deletes = harness.proxy.get_requests(verb="delete")
    last_new_time = max(delete.received_at for delete in deletes if delete.name.startswith("new"))
    # Each rejected pod costs one request at first. Later, about 60 pending retries have lower
    # priority than the new pods.
    backlog_deletes = [
        delete for delete in deletes if delete.received_at < last_backlog_delete.received_at
    ]
    assert len(backlog_deletes) <= len(rejected_names) + 3
    later_deletes = [delete for delete in deletes if seed_time < delete.received_at < last_new_time]
    assert sum(delete.name in rejected_names for delete in later_deletes) < 25
    harness.assert_remaining_pods(*rejected_names, max_requests=70)
    assert harness.get_warnings("on hold")
    assert podgc.get_metric("podgc_delete_errors_total", rule="ttl") >= len(rejected_names)


def test_sweep_exits_1_and_names_pods_with_rejected_deletes(rejecting_harness):
    rejecting_harness.seed_objects(make_pod("refused-1", age=7200), make_pod("old"))

    result = rejecting_harness.run_sweep()

    assert result.returncode == 1
    assert rejecting_harness.cluster.list_pod_names() == CONTROL_PODS | {"refused-0", "refused-1"}
    assert "default/refused-0" in result.stdout
    assert "default/refused-1" in result.stdout
    assert "on hold" in " ".join(result.stdout.split())


def test_controller_resumes_after_permissions_are_restored(harness):
    harness.cluster.cleanup.callback(
        harness.cluster.run_kubectl,
        "delete",
        "--ignore-not-found",
        "clusterrolebinding/guest",
        "clusterrolebinding/list-namespaces",
        "clusterrole/list-namespaces",
    )
    binding = {
        "metadata": {"name": "guest"},
        "roleRef": {"kind": "ClusterRole", "name": "cluster-admin"},
        "subjects": [{"kind": "User", "name": "guest"}],
    }

    def can_delete():
        attributes = {"verb": "delete", "resource": "pods"}
        review = {"spec": {"user": "guest", "resourceAttributes": attributes}}
        path = "/apis/authorization.k8s.io/v1/subjectaccessreviews"
        return harness.admin.request("POST", path, review)["status"]["allowed"]

    # This permission is revoked last, because podgc reads a pod's Namespace before a delete.
    namespace_role = {
        "metadata": {"name": "list-namespaces"},
        "rules": [{"apiGroups": [""], "resources": ["namespaces"], "verbs": ["list"]}],
    }
    namespace_binding = binding | {
        "metadata": {"name": "list-namespaces"},
        "roleRef": {"kind": "ClusterRole", "name": "list-namespaces"},
    }
    harness.admin.request("POST", f"{RBAC_API_PATH}/clusterroles", namespace_role)
    harness.admin.request("POST", f"{RBAC_API_PATH}/clusterrolebindings", namespace_binding)
    harness.admin.request("POST", f"{RBAC_API_PATH}/clusterrolebindings", binding)
    wait_until(can_delete)
    podgc = harness.start_controller(user="guest")

    harness.admin.request("DELETE", f"{RBAC_API_PATH}/clusterrolebindings/guest")
    wait_until(lambda: not can_delete())
    harness.seed_objects(make_pod("old"), make_pod("orphan", "Running", node="gone"))
    wait_until(lambda: podgc.get_metric("podgc_delete_errors_total") >= 2)
    harness.admin.request("DELETE", f"{RBAC_API_PATH}/clusterrolebindings/list-namespaces")
    harness.proxy.close_connections(verb="watch")
    harness.wait_for_requests(verb=("list", "watch"), resource="pods", status=403)
    harness.wait_for_requests(verb=("list", "watch"), resource="nodes", status=403)
    harness.wait_for_metric("podgc_cache_synced", 0)
    assert harness.cluster.list_pod_names() == CONTROL_PODS | {"old", "orphan"}
    harness.admin.request("POST", f"{RBAC_API_PATH}/clusterrolebindings", binding)

    harness.assert_remaining_pods()
    assert harness.get_warnings("forbidden")


def test_pod_deleted_by_another_client_after_500_is_not_counted(harness):
    podgc = harness.start_controller()
    failure = {"kind": "Status", "code": 500, "message": "etcdserver: request timed out"}

    with harness.inject(faults.respond_with(500, failure), verb="delete"):
        harness.seed_objects(old := make_pod("old"))
        harness.wait_for_warning("delete failed")
        harness.admin.delete(old)

    harness.assert_remaining_pods()
    wait_until(lambda: podgc.get_logs("pod deleted"))
    assert [line["pod"] for line in podgc.get_logs("pod deleted")] == ["canary"]
    assert [line["pod"] for line in podgc.get_logs("pod gone after a failed delete")] == ["old"]
    assert podgc.get_metric("podgc_pods_deleted_total") == 1


@pytest.mark.parametrize("code", [409, 401])
def test_sweep_exits_1_with_webhook_message_for_any_status_code(cluster, code):
    cluster.seed_objects(make_pod("refused", namespace="guarded"), make_pod("old"))

    with Webhook(cluster.plane, deny(code, "under legal hold"), "guarded"):
        result = cluster.run_podgc("sweep", "-A", "--yes", *POLICY)

    assert result.returncode == 1
    assert "under legal hold" in result.stdout
    assert "login" not in result.stdout + result.stderr
    assert cluster.list_pod_names() == {"refused"}


def test_sweep_does_not_retry_rejected_delete_while_another_is_in_flight(cluster):
    """If it retried, some slow rejected delete would always be in flight and it would not exit."""
    cluster.seed_objects(*make_pods(2, "refused"))
    slow_delete = faults.delay(6.5)

    with faults.Proxy(cluster.plane) as proxy, Webhook(cluster.plane, deny(403, "no")) as webhook:
        proxy.inject(slow_delete, verb="delete", name="refused-1")
        result = cluster.run_podgc(
            "sweep", "-A", "--yes", *POLICY, kubeconfig=proxy.write_kubeconfig()
        )

    assert result.returncode == 1
    assert [call.name for call in webhook.calls] == ["refused-0", "refused-1"]
    assert cluster.list_pod_names() == {"refused-0", "refused-1"}
