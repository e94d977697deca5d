"""Compares podgc with PodGC in kube-controller-manager (KCM), on identical clusters."""

import random

import pytest

from podgc.demo.objects import make_node, make_pod
from podgc.demo.processes import kill_process, wait_until

FINALIZERS = ["example.com/hold"]
THRESHOLD = 15


def start_kcm_pod_gc(cluster, threshold):
    flag = f"--terminated-pod-gc-threshold={threshold}"
    process = cluster.plane.start_controller_manager("pod-garbage-collector-controller", flag)
    cluster.cleanup.callback(kill_process, process)
    return process


def make_parity_objects():
    """Return pods that match or narrowly miss each rule on which podgc and KCM agree."""
    rng = random.Random(7)
    objects = [
        make_node("unready", ready=False),
        make_node("tainted", out_of_service=True),
        make_node("off", ready=False, out_of_service=True),
    ]
    for i, age in enumerate(rng.sample(range(100, 9000), 40)):
        phase = rng.choice(["Succeeded", "Failed"])
        reason = "Evicted" if phase == "Failed" and rng.random() < 0.3 else None
        placement = {
            "namespace": rng.choice("abc"),
            "node": rng.choice(["node-1", "unready", "off"]),
        }
        objects.append(make_pod(f"finished-{i}", phase, age=age, reason=reason, **placement))
    # The pods below are the oldest. KCM counts those that have terminated toward its threshold, so
    # they must sort before every pod that is retained.
    for phase in ("Running", "Pending", "Unknown"):
        for node_name in ("node-1", "unready", "tainted", "off", "gone", None):
            for grace in (None, 30):
                for finalizers in ([], FINALIZERS):
                    name = f"{phase}-{node_name}-{grace}-{len(finalizers)}".lower()
                    fields = {"node": node_name, "grace": grace, "finalizers": finalizers}
                    objects.append(make_pod(name, phase, age=10**5, **fields))
    for finalizers in ([], FINALIZERS):
        name = f"succeeded-gone-{len(finalizers)}"
        objects.append(make_pod(name, node="gone", age=10**5, finalizers=finalizers))
    return objects


def get_pod_states(cluster):
    def summarize_pod(item):
        status = item["status"]
        conditions = [c | {"lastTransitionTime": None} for c in status.get("conditions", [])]
        return {
            "phase": status["phase"],
            "observedGeneration": status.get("observedGeneration"),
            "conditions": sorted(conditions, key=lambda condition: condition["type"]),
            "grace": item["metadata"].get("deletionGracePeriodSeconds"),
        }

    items = cluster.admin.request("GET", "/api/v1/pods")["items"]
    return {item["metadata"]["name"]: summarize_pod(item) for item in items}


def test_podgc_and_kcm_leave_identical_pod_states(cluster, dedicated_cluster):
    objects = make_parity_objects()
    cluster.seed_objects(*objects)
    dedicated_cluster.seed_objects(*objects)
    start_kcm_pod_gc(dedicated_cluster, THRESHOLD)
    controller = cluster.start_controller(f"--threshold={THRESHOLD}").wait_until_ready()

    def has_deleted_orphans(target_cluster):
        return all(
            s["grace"] == 0
            for name, s in get_pod_states(target_cluster).items()
            if "-gone-" in name
        )

    wait_until(lambda: has_deleted_orphans(dedicated_cluster), 180, poll_interval=1)
    wait_until(lambda: has_deleted_orphans(cluster), 180, poll_interval=1)
    podgc_states = get_pod_states(cluster)
    assert podgc_states == get_pod_states(dedicated_cluster)
    rules = {line["rule"] for line in controller.get_logs("pod deleted")}
    assert rules == {"terminated", "orphaned", "out-of-service", "unscheduled"}
    assert sum(name.startswith("finished-") for name in podgc_states) == THRESHOLD
    assert podgc_states["running-gone-none-1"]["conditions"][0]["reason"] == "DeletionByPodGC"
    assert {
        "running-unready-30-0",
        "running-tainted-30-0",
        "running-off-none-0",
    } <= podgc_states.keys()


def backdate_creation(item):
    item["metadata"]["creationTimestamp"] = "2020-01-01T00:00:00Z"
    return item


# Each case returns the pods, the names that KCM retains, and the names that podgc retains, with a
# threshold of 1.
DIFFERENCES = {
    "finish time instead of creation time": lambda: (
        [backdate_creation(make_pod("long", age=100)), make_pod("short")],
        {"short"},
        {"long"},
    ),
    "disrupted instead of only Evicted": lambda: (
        [make_pod("rejected", "Failed", reason="OutOfcpu", age=100), make_pod("old", "Failed")],
        {"rejected"},
        {"old"},
    ),
    "protected pods are retained": lambda: (
        [make_pod("kept", annotations={"podgc/keep": "true"}), make_pod("new", age=100)],
        {"new"},
        {"kept", "new"},
    ),
    "a pod waits for minAge": lambda: (
        [make_pod("first", age=2), make_pod("second", age=1)],
        {"second"},
        {"first", "second"},
    ),
    "a pod waits for its owner": lambda: (
        [
            make_pod("step", labels={"workflows.argoproj.io/completed": "false"}),
            make_pod("new", age=100),
        ],
        {"new"},
        {"step", "new"},
    ),
    "a pod blocked by a finalizer is not counted": lambda: (
        [make_pod("held", age=100, grace=0, finalizers=FINALIZERS), make_pod("old")],
        {"held"},
        {"held", "old"},
    ),
    "a pod without a phase is not finished": lambda: (
        [make_pod("phaseless", None), make_pod("new", age=100)],
        {"new"},
        {"phaseless", "new"},
    ),
}


@pytest.mark.parametrize("difference", DIFFERENCES)
def test_documented_difference_from_kcm(cluster, difference):
    pods, retained_by_kcm, retained_by_podgc = DIFFERENCES[difference]()
    cluster.seed_objects(*pods)
    assert cluster.run_podgc("sweep", "-A", "--yes", "--threshold=1").returncode == 0
    assert cluster.list_pod_names() == retained_by_podgc
    cluster.seed_objects(*pods)
    start_kcm_pod_gc(cluster, 1)
    cluster.wait_for_pods(retained_by_kcm)


def test_only_podgc_sends_preconditions_with_every_write(cluster):
    terminating_pod = make_pod("terminating", "Running", node="off", grace=30)
    cluster.seed_objects(make_node("off", ready=False, out_of_service=True), terminating_pod)
    version = cluster.admin.get(terminating_pod)["metadata"]["resourceVersion"]
    assert cluster.run_podgc("sweep", "-A", "--yes").returncode == 0
    cluster.seed_objects(terminating_pod)
    start_kcm_pod_gc(cluster, 1)

    def get_write_bodies(user):
        writes = cluster.get_audit_events(user, verbs=("patch", "delete"), resource="pods")
        return [write["requestObject"] for write in writes if "requestObject" in write]

    wait_until(lambda: len(get_write_bodies("kcm")) == 2)
    patch, delete = get_write_bodies("podgc")
    assert patch["metadata"] == {
        "uid": terminating_pod["metadata"]["uid"],
        "resourceVersion": version,
    }
    assert delete["preconditions"]["uid"] == terminating_pod["metadata"]["uid"]
    assert int(delete["preconditions"]["resourceVersion"]) > int(version)
    assert "preconditions" not in get_write_bodies("kcm")[1]


def test_job_that_ignores_disruptions_does_not_count_deleted_orphan(cluster):
    jobs_path = "/apis/batch/v1/namespaces/default/jobs"
    ignore = {"action": "Ignore", "onPodConditions": [{"type": "DisruptionTarget"}]}
    template = {"spec": make_pod("", node="spot")["spec"]}
    cluster.seed_objects(make_node("spot"))
    for name, policy in (("tolerant", {"podFailurePolicy": {"rules": [ignore]}}), ("plain", {})):
        spec = {"backoffLimit": 0, "template": template, **policy}
        cluster.admin.request("POST", jobs_path, {"metadata": {"name": name}, "spec": spec})
    cluster.cleanup.callback(cluster.plane.etcd.delete_prefix, "/registry/jobs")
    cluster.cleanup.callback(kill_process, cluster.plane.start_controller_manager("job-controller"))
    orphans = wait_until(lambda: len(names := cluster.list_pod_names()) == 2 and names)
    cluster.admin.delete(make_node("spot"))
    assert cluster.run_podgc("sweep", "-A", "--yes", "--node-quarantine=0").returncode == 0

    def get_job_status(name):
        return cluster.admin.request("GET", f"{jobs_path}/{name}")["status"]

    wait_until(lambda: get_job_status("plain").get("failed") == 1)
    (replacement,) = wait_until(lambda: cluster.list_pod_names() - orphans, 90)
    assert replacement.startswith("tolerant-")
    assert not get_job_status("tolerant").get("failed")
    cluster.wait_for_pods({replacement})
