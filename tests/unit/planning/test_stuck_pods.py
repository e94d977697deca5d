"""Which kept or due pods the plan also reports as stuck."""

from podgc.demo.objects import make_node
from tests.support.planning import (
    DAY,
    HOUR,
    NOW,
    ZERO_TTL_POLICY,
    get_entries,
    load_real_objects,
    make_pod,
)

AGGRESSIVE_POLICY = (
    "{ttl: {succeeded: 0, failed: 0}, threshold: 1, maxPerOwner: 1, maxPerNamespace: 1}"
)
REAL_OBJECTS = load_real_objects()
TRAINING_JOB = "PyTorchJob.kubeflow.org/render"
KUEUE_FINALIZER = "kueue.x-k8s.io/managed"
POD_GROUP = {"kueue.x-k8s.io/pod-group-name": "batch-7"}


def test_job_pod_with_running_proxy_is_stuck_and_kept():
    entry = get_entries(AGGRESSIVE_POLICY, REAL_OBJECTS["job-istio-w68mx"], now=NOW + 365 * DAY)[
        "job-istio-w68mx"
    ]
    assert (entry.stuck, entry.action) == ("sidecar", "keep")


def test_unacknowledged_pod_is_stuck_after_owner_is_inactive_for_an_hour():
    def get_stuck_cause(**sibling):
        owner_fields = {"owner": "Workflow.argoproj.io/long"}
        step = make_pod(
            "step", age=3 * DAY, labels={"workflows.argoproj.io/completed": "false"}, **owner_fields
        )
        return get_entries("{}", step, make_pod("next", **owner_fields, **sibling))["step"].stuck

    assert [
        get_stuck_cause(phase="Running"),
        get_stuck_cause(age=HOUR - 1),
        get_stuck_cause(age=HOUR),
    ] == [None, None, "owner"]


def test_sibling_wait_of_a_week_is_stuck_and_advice_names_wait_for_owner():
    pods = (
        make_pod("done", owner=TRAINING_JOB, age=7 * DAY - 1),
        make_pod("busy", "Running", owner=TRAINING_JOB),
    )
    assert get_entries(ZERO_TTL_POLICY, *pods)["done"].stuck is None
    entry = get_entries(ZERO_TTL_POLICY, *pods, now=NOW + 1)["done"]
    assert entry.stuck == "owner"
    assert "waitForOwner" in entry.remedy


def test_kueue_finalizer_advice_depends_on_whether_group_has_finished():
    member = {"labels": POD_GROUP, "finalizers": [KUEUE_FINALIZER]}
    blocked_pod = make_pod("held", grace=0, **member)
    assert (
        "when the pod group finishes"
        in get_entries("{}", blocked_pod, make_pod("busy", "Running", **member))["held"].remedy
    )
    assert "Repair the controller" in get_entries("{}", blocked_pod)["held"].remedy


def test_due_pod_is_stuck_only_if_it_has_a_finalizer():
    found = get_entries(
        "{}",
        make_node("off", ready=False, out_of_service=True),
        make_pod("on-tainted-node", "Running", node="off", grace=30),
        make_pod("held-next", "Running", node="gone", grace=30, finalizers=["example.com/runner"]),
    )
    assert {n: (e.action, e.stuck) for n, e in found.items()} == {
        "on-tainted-node": ("delete", None),
        "held-next": ("delete", "finalizer"),
    }
