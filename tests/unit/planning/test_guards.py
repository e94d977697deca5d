"""Deletions that wait for minAge, an owner, siblings or dependents."""

import pytest

from podgc.kube.selectors import Selector
from podgc.policy.scope import Scope
from podgc.util.time import format_time
from tests.support.objects import add_owner
from tests.support.planning import (
    DAY,
    HOUR,
    NOW,
    ZERO_TTL_POLICY,
    build_report,
    get_deletions,
    get_entries,
    make_pod,
)

AGGRESSIVE_POLICY = (
    "{ttl: {succeeded: 0, failed: 0}, threshold: 1, maxPerOwner: 1, maxPerNamespace: 1}"
)
NO_WAIT_POLICY = ZERO_TTL_POLICY + "overrides: [{match: {namespaces: ['*']}, waitForOwner: false}]"
TRAINING_JOB = "PyTorchJob.kubeflow.org/render"
RESTART_ALWAYS = {"restartPolicy": "Always"}
KEEP = {"podgc/keep": "true"}
KUEUE_FINALIZER = "kueue.x-k8s.io/managed"
POD_GROUP = {"kueue.x-k8s.io/pod-group-name": "batch-7"}


def test_no_finished_pod_is_deleted_within_min_age():
    fresh = [make_pod(f"p{i}", age=59, owner="Job/a") for i in range(3)] + [
        make_pod("lost", age=59, node="gone")
    ]
    assert get_deletions(AGGRESSIVE_POLICY, *fresh) == {}
    assert {entry.due_at for entry in get_entries(AGGRESSIVE_POLICY, *fresh).values()} == {
        format_time(NOW + 1)
    }
    assert get_deletions(AGGRESSIVE_POLICY, *fresh, now=NOW + 1).keys() == {
        "p0",
        "p1",
        "p2",
        "lost",
    }


@pytest.mark.parametrize(
    ("pending_ack", "recorded"),
    [
        ({"finalizers": ["batch.kubernetes.io/job-tracking"]}, {}),
        (
            {"labels": {"workflows.argoproj.io/completed": "false"}},
            {"labels": {"workflows.argoproj.io/completed": "true"}},
        ),
        (
            {"labels": {"kubernetes_executor": "True"}},
            {"labels": {"kubernetes_executor": "True", "airflow_executor_done": "True"}},
        ),
    ],
)
@pytest.mark.parametrize("node_name", ["node-1", "gone"])
def test_pod_waits_until_owner_has_recorded_its_result(pending_ack, recorded, node_name):
    pods = (
        make_pod("waiting", node=node_name, **pending_ack),
        make_pod("deleted", node=node_name, **recorded),
    )
    assert get_deletions(AGGRESSIVE_POLICY, *pods).keys() == {"deleted"}
    assert "has not recorded" in get_entries(AGGRESSIVE_POLICY, *pods)["waiting"].reason


@pytest.mark.parametrize(
    "owner_fields",
    [
        {"owner": TRAINING_JOB},
        {"owner": "Job.batch.volcano.sh/render"},
        {"owner": "StatefulSet.example.com/lookalike"},
        {"labels": POD_GROUP},
        {"annotations": POD_GROUP},
    ],
)
@pytest.mark.parametrize("phase", ["Running", "Pending", None])
def test_pod_waits_for_unfinished_sibling_and_reason_names_it(owner_fields, phase):
    pods = (
        make_pod("done", **owner_fields),
        make_pod("busy", phase, **owner_fields),
        make_pod("unrelated"),
    )
    text = ZERO_TTL_POLICY + "trustedOwnerKinds: ['*']"
    assert get_deletions(text, *pods) == {"unrelated": "ttl"}
    entry = get_entries(text, *pods)["done"]
    assert "its sibling busy has not finished" in entry.reason
    assert (entry.due_at, entry.stuck) == (None, None)


@pytest.mark.parametrize(
    "owner",
    [
        "Deployment.apps/a",
        "ReplicaSet/a",
        "ReplicationController/a",
        "StatefulSet/a",
        "DaemonSet/a",
        "Job/a",
        "Workflow.argoproj.io/a",
        "Pod/a",
        "Service/a",
        "VirtualMachineInstance.kubevirt.io/a",
        "DaemonSet.apps.kruise.io/a",
    ],
)
def test_safe_owner_kinds_have_no_sibling_wait(owner):
    pods = make_pod("done", owner=owner), make_pod("busy", "Running", owner=owner)
    assert get_deletions(ZERO_TTL_POLICY, *pods) == {"done": "ttl"}


def test_restart_always_pod_has_no_sibling_wait():
    pods = (
        make_pod("done", owner=TRAINING_JOB, spec=RESTART_ALWAYS),
        make_pod("busy", "Running", owner=TRAINING_JOB),
    )
    assert get_deletions(ZERO_TTL_POLICY, *pods) == {"done": "ttl"}


def test_sibling_wait_ends_min_age_after_last_sibling_finished():
    pods = make_pod("first", owner=TRAINING_JOB), make_pod("last", owner=TRAINING_JOB, age=59)
    first = get_entries(ZERO_TTL_POLICY, *pods)["first"]
    assert (first.action, first.due_at) == ("keep", format_time(NOW + 1))
    assert "its sibling last finished less than minAge=1m" in first.reason
    assert build_report(ZERO_TTL_POLICY, *pods).plan.requeue_at == NOW + 1
    assert get_deletions(ZERO_TTL_POLICY, *pods, now=NOW + 1).keys() == {"first", "last"}


def test_sibling_counts_outside_selector_but_not_outside_namespace():
    finished_pod, running_pod = (
        make_pod("done", owner=TRAINING_JOB, labels={"a": "b"}),
        make_pod("busy", "Running", owner=TRAINING_JOB),
    )
    assert (
        get_deletions(
            ZERO_TTL_POLICY, finished_pod, running_pod, scope=Scope(selector=Selector("a"))
        )
        == {}
    )
    running_pod["metadata"]["namespace"] = "other"
    assert get_deletions(ZERO_TTL_POLICY, finished_pod, running_pod) == {"done": "ttl"}


@pytest.mark.parametrize("cap", ["threshold", "maxPerOwner", "maxPerNamespace"])
def test_cap_skips_pod_with_running_sibling(cap):
    pods = [make_pod(f"done-{i}", owner=TRAINING_JOB, age=HOUR + i) for i in range(3)]
    assert get_deletions(f"{cap}: 1", *pods).keys() == {"done-1", "done-2"}
    assert get_deletions(f"{cap}: 1", *pods, make_pod("busy", "Running", owner=TRAINING_JOB)) == {}


@pytest.mark.parametrize(
    "wait_fields",
    [
        {"owner": TRAINING_JOB},
        {"owner": "DaemonSet/logs"},
        {"finalizers": ["batch.kubernetes.io/job-tracking"]},
        {"finalizers": [KUEUE_FINALIZER]},
        {"finalizers": ["workflows.argoproj.io/status"]},
        {"finalizers": ["argocd.argoproj.io/hook-finalizer"]},
        {"finalizers": ["prow.x-k8s.io/gcsk8sreporter"]},
        {"finalizers": ["flyte.org/finalizer-k8s"]},
        {"labels": {"workflows.argoproj.io/completed": "false"}},
        {"labels": {"kubernetes_executor": "True"}},
        {"labels": {"kubernetes_pod_operator": "True"}},
    ],
)
def test_wait_for_owner_false_disables_owner_waits_but_not_min_age(wait_fields):
    pods = (
        make_pod("p", age=100, **wait_fields),
        make_pod("new", age=5),
        make_pod("busy", "Running", owner=TRAINING_JOB),
    )
    assert get_deletions(ZERO_TTL_POLICY, *pods) == {}
    assert get_deletions(NO_WAIT_POLICY, *pods) == {"p": "ttl"}


@pytest.mark.parametrize(
    ("fields", "seconds"),
    [
        ({"owner": "DaemonSet/logs", "spec": RESTART_ALWAYS}, 1800),
        ({"owner": "DaemonSet.apps.kruise.io/logs", "spec": RESTART_ALWAYS}, 1800),
        ({"labels": {"kubernetes_executor": "True"}}, HOUR),
        ({"labels": {"kubernetes_executor": "True"}, "reason": "Evicted"}, HOUR),
        ({"labels": {"kubernetes_pod_operator": "True"}}, HOUR),
        (
            {
                "labels": {
                    "workflows.argoproj.io/completed": "false",
                    "workflows.argoproj.io/component": "artifact-gc",
                }
            },
            HOUR,
        ),
    ],
)
def test_waits_with_a_timeout_expire_and_are_not_reported_as_stuck(fields, seconds):
    failed = make_pod("p", "Failed", age=seconds - 1, **fields)
    assert get_entries(ZERO_TTL_POLICY, failed)["p"].due_at == format_time(NOW + 1)
    assert get_deletions(ZERO_TTL_POLICY, failed, now=NOW + 1) == {"p": "ttl"}
    assert get_entries("{}", failed, now=NOW + 30 * DAY)["p"].stuck is None


def test_wait_with_a_timeout_does_not_shorten_an_unbounded_wait():
    both = make_pod(
        "p", "Failed", age=DAY, labels={"kubernetes_executor": "True"}, finalizers=[KUEUE_FINALIZER]
    )
    assert get_deletions(ZERO_TTL_POLICY, both) == {}


@pytest.mark.parametrize("controller", [True, False])
@pytest.mark.parametrize(
    "dependent_fields",
    [
        {"annotations": KEEP},
        {"phase": "Running"},
        {"age": 5},
        {"annotations": {"podgc/ttl": "9d"}},
    ],
)
@pytest.mark.parametrize(
    "driver_fields", [{}, {"node": "gone"}, {"phase": "Running", "node": "gone"}]
)
def test_pod_is_kept_while_a_dependent_is_kept(controller, dependent_fields, driver_fields):
    driver = make_pod("driver", **driver_fields)
    needed = add_owner(driver, make_pod("needed", **dependent_fields), controller=controller)
    pods = driver, needed, add_owner(driver, make_pod("expired"))
    assert get_deletions(NO_WAIT_POLICY, *pods) == {"expired": "ttl"}
    assert (
        "would also delete needed, which must be kept"
        in get_entries(ZERO_TTL_POLICY, *pods)["driver"].reason
    )


def test_owner_pod_is_deleted_after_its_dependents_under_any_rule():
    top = make_pod("top", age=DAY)
    middle = add_owner(top, make_pod("middle", "Running", node="gone"))
    leaving = add_owner(top, make_pod("terminating", "Running", grace=30))
    assert list(
        get_deletions(ZERO_TTL_POLICY, top, middle, leaving, add_owner(middle, make_pod("leaf")))
    ) == [
        "leaf",
        "middle",
        "top",
    ]


def test_dependent_counts_outside_selector_but_not_outside_namespace():
    driver = make_pod("driver", labels={"a": "b"})
    executor = add_owner(driver, make_pod("executor"))
    assert (
        get_deletions(ZERO_TTL_POLICY, driver, executor, scope=Scope(selector=Selector("a"))) == {}
    )
    cross_namespace_pod = add_owner(
        driver, make_pod("cross-namespace", namespace="other", annotations=KEEP)
    )
    assert get_deletions(ZERO_TTL_POLICY, driver, cross_namespace_pod) == {"driver": "ttl"}


def test_pods_in_an_ownership_cycle_are_kept():
    one, other = make_pod("one"), make_pod("other")
    assert get_deletions(ZERO_TTL_POLICY, add_owner(one, other), add_owner(other, one)) == {}
