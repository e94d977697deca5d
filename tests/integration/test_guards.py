"""Deletion guards on a real control plane, with the Kubernetes controllers that they concern."""

import itertools

from podgc.demo.objects import make_pod
from podgc.demo.processes import kill_process, wait_until
from podgc.util.time import parse_time
from tests.support.agreement import assert_all_commands_agree
from tests.support.objects import add_owner
from tests.support.proxy import Proxy, hold_request

TRAINER_OWNER = "PyTorchJob.kubeflow.org/render"
KEEP = {"podgc/keep": "true"}
SELECTED_LABELS = {"team": "mine"}


def start_kcm_controller(cluster, controller, *flags):
    cluster.cleanup.callback(
        kill_process, cluster.plane.start_controller_manager(controller, *flags)
    )


def make_guarded_pods():
    """For each guard, return a protected pod (retained-*) and a near miss (deleted-*)."""

    def make_selected_pod(name, *args, labels=None, **fields):
        return make_pod(name, *args, labels=SELECTED_LABELS | (labels or {}), **fields)

    driver, finished_driver = (
        make_selected_pod("retained-driver"),
        make_selected_pod("deleted-driver"),
    )
    airflow = {"labels": {"kubernetes_executor": "True"}}
    return [
        make_selected_pod("retained-sibling", owner=TRAINER_OWNER),
        make_pod("busy-outside-the-selector", "Running", owner=TRAINER_OWNER),
        make_selected_pod("deleted-sibling", owner=TRAINER_OWNER + "-done"),
        driver,
        add_owner(driver, make_pod("executor-outside-the-selector")),
        finished_driver,
        add_owner(finished_driver, make_selected_pod("deleted-executor")),
        make_selected_pod("retained-daemon", "Failed", owner="DaemonSet/d", age=1500),
        make_selected_pod("deleted-daemon", "Failed", owner="DaemonSet/d", age=1900),
        make_selected_pod("retained-broadcast", owner="BroadcastJob.apps.kruise.io/b"),
        make_selected_pod("retained-synced", labels={"karmada.io/managed": "true"}),
        make_selected_pod(
            "deleted-spark", labels={"karmada.io/managed": "true", "spark-role": "driver"}
        ),
        make_selected_pod(
            "retained-cdi",
            annotations={"cdi.kubevirt.io/storage.pod.retainAfterCompletion": "true"},
        ),
        make_selected_pod("retained-kueue", finalizers=["kueue.x-k8s.io/managed"]),
        make_selected_pod("retained-airflow", "Failed", age=3000, **airflow),
        make_selected_pod("deleted-airflow", "Failed", age=4000, **airflow),
        make_selected_pod("retained-label", labels=KEEP),
        make_selected_pod("retained-untrusted", owner="Sandbox.example.com/a"),
        make_selected_pod(
            "deleted-untrusted-evicted", "Failed", owner="Sandbox.example.com/b", reason="Evicted"
        ),
        make_selected_pod("deleted-of-deployment", owner="Deployment.apps/d"),
        make_pod("running-of-deployment", "Running", owner="Deployment.apps/d"),
        make_selected_pod("retained-unknown-key", annotations={"podgc.io/keep": "true"}),
        make_selected_pod("retained-ttl-label", labels={"podgc/ttl-succeeded": "never"}),
        make_selected_pod("deleted-interrupted-delete", grace=0),
    ]


def test_report_explain_sweep_and_run_agree_on_each_guard(cluster):
    flags = "--ttl-succeeded=1m", "--ttl-failed=1m", "-l", "team=mine"
    objects = make_guarded_pods()
    expected_reasons = {
        "retained-sibling": "busy-outside",
        "retained-driver": "executor-outside",
        "retained-untrusted": "trustedOwnerKinds",
        "retained-unknown-key": "podgc.io/keep",
        "retained-ttl-label": "podgc/ttl-succeeded=never",
        "deleted-interrupted-delete": "ttl.succeeded=1m",
    }

    entries = assert_all_commands_agree(
        cluster,
        objects,
        flags,
        kubectl_output_flags=["-ojson"],
        explained=lambda entries: map(entries.get, expected_reasons),
    )

    expected_deletions = {
        name for pod in objects if (name := pod["metadata"]["name"]).startswith("deleted-")
    }
    assert {
        name for name, entry in entries.items() if entry["action"] == "delete"
    } == expected_deletions
    for name, expected_reason in expected_reasons.items():
        assert expected_reason in entries[name]["reason"]


def test_controller_logs_each_untrusted_owner_kind_once(cluster):
    cluster.seed_objects(make_pod("first", owner="Sandbox.example.com/a"))
    controller = cluster.start_controller("--ttl-succeeded=1m").wait_until_ready()
    wait_until(lambda: controller.get_logs("owner kind not trusted"))
    cluster.seed_objects(make_pod("second", owner="Sandbox.example.com/b"), make_pod("expired"))
    wait_until(lambda: controller.get_logs("pod deleted"))

    logged_kinds = [line["ownerKind"] for line in controller.get_logs("owner kind not trusted")]
    assert logged_kinds == ["Sandbox.example.com"]
    assert cluster.list_pod_names() == {"first", "second"}


def test_cap_deletes_pod_only_after_its_sibling_finishes(cluster):
    (running_sibling,) = cluster.admin.create(make_pod("busy", "Running", owner=TRAINER_OWNER))
    cluster.seed_objects(
        make_pod("done", owner=TRAINER_OWNER, age=9000), make_pod("old"), make_pod("new", age=100)
    )
    cluster.start_controller("--threshold=1", "--min-age=2s")
    cluster.wait_for_pods({"done", "busy", "new"})

    finished = cluster.admin.set_status(running_sibling, make_pod("busy", age=200)["status"])

    cluster.wait_for_pods({"busy"})
    reported_at = max(parse_time(w["time"]) for w in finished["metadata"]["managedFields"])
    (delete,) = (
        r for r in cluster.get_audit_events(verbs=["delete"]) if r["objectRef"]["name"] == "done"
    )
    assert parse_time(delete["requestReceivedTimestamp"]) >= reported_at + 2


def test_garbage_collector_never_cascades_to_protected_dependent(cluster):
    drivers = {
        name: make_pod(name) for name in ("of-kept", "of-late-keep", "of-expired", "control")
    }
    cluster.seed_objects(*drivers.values())
    cluster.seed_objects(
        add_owner(drivers["of-kept"], make_pod("kept", annotations=KEEP)),
        add_owner(drivers["of-late-keep"], make_pod("late-keep")),
        add_owner(drivers["of-expired"], make_pod("expired")),
        add_owner(drivers["control"], make_pod("cascaded-from-control", annotations=KEEP)),
    )
    start_kcm_controller(cluster, "garbage-collector-controller")
    with Proxy(cluster.plane) as proxy:
        with proxy.inject(hold_request(), verb="delete", name="late-keep") as fault:
            cluster.start_controller("--ttl-succeeded=1m", kubeconfig=proxy.write_kubeconfig())
            wait_until(lambda: fault.hits and "of-expired" not in cluster.list_pod_names())
            cluster.run_kubectl("annotate", "pod", "late-keep", "podgc/keep=true")
        assert wait_until(lambda: fault.hits[0].status) == 409
        # Control case: the garbage collector is running, and deleting an owner cascades.
        cluster.admin.delete(drivers["control"])
        cluster.wait_for_pods({"of-kept", "kept", "of-late-keep", "late-keep"})
    deleted = [name for _, name in cluster.get_pod_writes()]
    assert deleted.index("expired") < deleted.index("of-expired")


def test_protected_pods_survive_churn_alongside_kcm_pod_gc(cluster, tmp_path):
    protected = {f"kept-{i}" for i in range(5)}
    cluster.seed_objects(*(make_pod(name, annotations=KEEP, age=10**6) for name in protected))
    cluster.seed_objects(*(make_pod(f"old-{i}", age=5000 + i) for i in range(200)))
    (tmp_path / "policy.yaml").write_text("{threshold: 200, clusterThreshold: 200}")
    controller = cluster.start_controller("--policy", tmp_path / "policy.yaml")
    wait_until(lambda: len(cluster.list_pod_names()) == 190)
    # A pass of PodGC is only observable through a deletion, so each pass gets a marker pod.
    marker_fields = {"node": None, "grace": 30, "annotations": KEEP}
    cluster.seed_objects(make_pod("marker", "Pending", **marker_fields))
    start_kcm_controller(
        cluster, "pod-garbage-collector-controller", "--terminated-pod-gc-threshold=200"
    )
    numbers = itertools.count(1)

    def seed_finished_pod():
        cluster.seed_objects(make_pod(f"new-{(number := next(numbers))}", age=100))
        return number

    # Exceed the headroom of 10 pods. Without podgc, PodGC's next pass would delete protected pods.
    wait_until(
        lambda: seed_finished_pod() > 15 and "marker" not in cluster.list_pod_names(),
        120,
        poll_interval=0.3,
    )
    cluster.seed_objects(make_pod("marker", "Pending", **marker_fields))
    wait_until(
        lambda: seed_finished_pod() and "marker" not in cluster.list_pod_names(),
        120,
        poll_interval=0.3,
    )

    assert protected <= cluster.list_pod_names()
    assert {name for _, name in cluster.get_pod_writes("kcm")} == {"marker"}
    assert {line["limit"] for line in controller.get_logs("pod deleted")} == {
        "clusterThreshold=200"
    }
