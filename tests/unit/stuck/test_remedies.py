"""The action that a remedy selects for a stuck pod, or the reason why it is skipped."""

import pytest

from podgc.demo.objects import make_container_status, make_node
from podgc.errors import InputError
from podgc.model import APP_SUCCEEDED_CONDITION, JOB_TRACKING_FINALIZER, RemedySkip, SkipCode
from podgc.planning.decisions import Action, Limit
from podgc.policy.loader import parse_policy
from podgc.report.messages import describe_remedy_skip
from podgc.util.time import format_time
from tests.support.objects import add_owner
from tests.support.planning import (
    DAY,
    HOUR,
    NOW,
    build_report,
    convert_object,
    get_entries,
    make_pod,
)
from tests.support.stuck_pods import (
    StuckPodFactory,
    make_backoff_status,
    make_job_options,
    make_pvc_spec,
    make_waiting_status,
)

STUCK, DOWN_NODE = StuckPodFactory(NOW), make_node("down", ready=False, since=NOW - DAY)
CAUSES = (
    "cannot-start",
    "unschedulable",
    "init",
    "crash-loop",
    "dead",
    "sidecar",
    "node-unreachable",
)
ALL_REMEDIES_POLICY = "exclude: {selector: audit}\nsidecars: [ship-*]\nremedies:\n" + "".join(
    [
        *(f"- {{cause: {cause}, after: 1h}}\n" for cause in CAUSES),
        "- {cause: finalizer, after: 1h, finalizers: [a/b]}",
    ]
)
GRACEFUL = Action.DELETE_GRACEFULLY


def mark_app_succeeded(item):
    item["status"]["conditions"] = [{"type": APP_SUCCEEDED_CONDITION, "status": "True"}]
    return item


def make_succeeded_job_pod(*others):
    """A Job's pod whose main container has succeeded."""
    return STUCK.make_pod(
        "p",
        "Running",
        DAY,
        [make_container_status("main", 0, NOW - DAY), *others],
        **make_job_options(),
    )


def make_loop_with_message(message, restarts=11):
    item = STUCK.make_crash_loop(30 * DAY, restarts)
    item["status"]["containerStatuses"][0]["state"]["waiting"]["message"] = message
    return item


RUNNING_PROXY = make_container_status("istio-proxy", None, NOW - DAY)
APPLIED_CASES = {
    "a Job's": (
        STUCK.make_cannot_start(DAY, **make_job_options()),
        GRACEFUL,
        "Job/batch counts a failure",
    ),
    "an operator's": (
        STUCK.make_unschedulable(DAY, owner="Run.example.com/a"),
        GRACEFUL,
        "may rerun the pod",
    ),
    "a bare one": (
        STUCK.make_failing_init(DAY, make_backoff_status("setup", 280, NOW)),
        GRACEFUL,
        "has no owner",
    ),
    "crashing": (STUCK.make_crash_loop(DAY, 300), GRACEFUL, "crash-loop"),
    "at the full back-off": (
        make_loop_with_message("back-off 5m0s restarting", 8400),
        GRACEFUL,
        "crash-loop",
    ),
    "a named main container beside a sidecar": (
        STUCK.make_pod(
            "p", "Pending", DAY, [make_waiting_status("main", "ErrImagePull"), RUNNING_PROXY]
        ),
        GRACEFUL,
        "cannot-start",
    ),
    "a dead service": (
        STUCK.make_dead(DAY, owner="ReplicaSet/web"),
        GRACEFUL,
        "creates a replacement",
    ),
    "a failed app": (
        STUCK.make_sidecar(DAY, "istio-proxy", code=1, **make_job_options()),
        GRACEFUL,
        "counts a failure",
    ),
    "a failure in a possible workload container": (
        make_succeeded_job_pod(make_container_status("docker", 1, NOW - DAY), RUNNING_PROXY),
        GRACEFUL,
        "counts a failure",
    ),
    "a success": (
        STUCK.make_sidecar(DAY, "ship-logs", **make_job_options()),
        Action.SUCCEED_AND_DELETE,
        "nothing runs",
    ),
    "a recorded success": (
        mark_app_succeeded(STUCK.make_sidecar(DAY, "istio-proxy", owner="Job/a")),
        GRACEFUL,
        "no longer counts",
    ),
    "unreachable": (
        STUCK.make_terminating(DAY, node="down"),
        Action.FAIL_AND_DELETE,
        "still not Ready",
    ),
    "blocked by a finalizer": (
        STUCK.make_terminating(DAY, "Failed", grace=0, finalizers=["a/b", "c/d"]),
        Action.RELEASE,
        "finalizer a/b.",
    ),
}


@pytest.mark.parametrize(
    ("item", "action", "expected_text"), APPLIED_CASES.values(), ids=APPLIED_CASES
)
def test_remedy_selects_action_and_reports_consequence(item, action, expected_text):
    assert build_report("{}", item, DOWN_NODE).plan.deletions == []
    report = build_report(ALL_REMEDIES_POLICY, item, DOWN_NODE)
    ((decision,), (entry,)) = report.plan.deletions, report.iter_entries()
    assert (decision.action, entry.rule, bool(entry.stuck)) == (action, "stuck", True)
    assert entry.action == ("release" if action is Action.RELEASE else "delete")
    assert expected_text in entry.reason


RUNNING_TRAINER = make_container_status("trainer", None, NOW - DAY)
RUNNING_MAIN = make_container_status("main", None, NOW - DAY)
SKIPPED_CASES = {
    "keep": (STUCK.make_cannot_start(DAY, annotations={"podgc/keep": "true"}), "podgc/keep"),
    "excluded": (STUCK.make_cannot_start(DAY, labels={"audit": "1"}), "exclude.selector"),
    "synced": (
        STUCK.make_cannot_start(DAY, labels={"karmada.io/managed": "true"}),
        "Karmada tracks it",
    ),
    "a service": (STUCK.make_cannot_start(DAY, restart="Always"), "a replacement would fail too"),
    "running": (
        STUCK.make_pod(
            "p", "Pending", DAY, [RUNNING_MAIN, make_waiting_status("b", "ErrImagePull")]
        ),
        "is still running",
    ),
    "running beside a broken first container": (
        STUCK.make_pod(
            "p", "Pending", DAY, [make_waiting_status("exporter", "ErrImagePull"), RUNNING_TRAINER]
        ),
        "trainer is still running",
    ),
    "running beside a looping first container": (
        STUCK.make_pod(
            "p",
            "Running",
            DAY,
            [make_backoff_status("exporter", 300, NOW), RUNNING_TRAINER],
            restart="OnFailure",
        ),
        "trainer is still running",
    ),
    "old restarts, and a back-off that has just begun": (
        make_loop_with_message("back-off 20s restarting failed container=main"),
        "a guess",
    ),
    "succeeded, and never finished": (
        STUCK.make_sidecar(DAY, **make_job_options()),
        "has succeeded",
    ),
    "a later step running": (
        make_succeeded_job_pod(
            RUNNING_MAIN | {"name": "step-build"}, make_waiting_status("step-push", "ErrImagePull")
        ),
        "step-build is still running",
    ),
    "done without its proxy": (
        make_succeeded_job_pod(make_waiting_status("istio-proxy", "ErrImagePull")),
        "has succeeded",
    ),
    "docker yet to run": (
        make_succeeded_job_pod(RUNNING_PROXY, make_waiting_status("docker", "ErrImagePull")),
        "may be the workload",
    ),
    "an init container's first failures after a long wait": (
        STUCK.make_failing_init(DAY, make_backoff_status("setup", 3, NOW)),
        "begun to fail only recently",
    ),
    "a guessed init": (STUCK.make_failing_init(DAY, RUNNING_MAIN | {"name": "setup"}), "a guess"),
    "a guessed sidecar": (STUCK.make_sidecar(DAY, "helper", **make_job_options()), "a guess"),
    "docker": (
        STUCK.make_sidecar(DAY, "istio-proxy", "docker", **make_job_options()),
        "docker may be the workload",
    ),
    "another owner": (
        STUCK.make_sidecar(DAY, "istio-proxy", code=1, owner="Workflow.argoproj.io/a"),
        "as a failure",
    ),
    "Volcano's Job": (
        STUCK.make_sidecar(DAY, "istio-proxy", owner="Job.batch.volcano.sh/a"),
        "as a failure",
    ),
    "Airflow's": (
        STUCK.make_sidecar(DAY, "istio-proxy", labels={"kubernetes_executor": "True"}),
        "has not recorded the result",
    ),
    "untracked": (STUCK.make_sidecar(DAY, "istio-proxy", owner="Job/a"), "could not record"),
    "stateful": (STUCK.make_terminating(DAY, node="down", owner="StatefulSet/db"), "second copy"),
    "with a claim": (
        STUCK.make_terminating(DAY, node="down", spec=make_pvc_spec("a")),
        "second copy",
    ),
    "not deleted": (make_pod("p", "Running", node="down", age=DAY), "is not terminating"),
    "unfinished": (STUCK.make_terminating(DAY, grace=0, finalizers=["a/b"]), "has not finished"),
    "another finalizer": (
        STUCK.make_terminating(DAY, "Failed", grace=0, finalizers=[JOB_TRACKING_FINALIZER]),
        "blocked by",
    ),
}


@pytest.mark.parametrize(("item", "expected_text"), SKIPPED_CASES.values(), ids=SKIPPED_CASES)
def test_skipped_remedy_reports_reason(item, expected_text):
    entry = get_entries(ALL_REMEDIES_POLICY, item, DOWN_NODE)["p"]
    assert (bool(entry.stuck), entry.action, entry.due_at) == (True, "keep", None)
    assert expected_text in entry.reason


def test_first_matching_remedy_is_due_after_delay_and_cause_timeout():
    text = """remedies:
      - {cause: cannot-start, after: 0, match: {namespaces: ["ci-*"], selector: quick}}
      - {cause: cannot-start, after: 2h}"""
    quick = {"namespace": "ci-1", "labels": {"quick": "1"}}
    pods = (
        STUCK.make_cannot_start(899, name="young", **quick),
        STUCK.make_cannot_start(900, name="quick", **quick),
        STUCK.make_cannot_start(2 * HOUR - 5, name="early", namespace="ci-1"),
        STUCK.make_cannot_start(2 * HOUR, name="due"),
    )
    report = build_report(text, *pods)
    assert ([d.pod.name for d in report.plan.deletions], report.plan.requeue_at) == (
        ["due", "quick"],
        NOW + 1,
    )
    assert get_entries(text, *pods)["early"].due_at == format_time(NOW + 5)


def test_remedy_waits_for_kubelet_resync_after_node_recovers():
    entry = get_entries(
        ALL_REMEDIES_POLICY, STUCK.make_dead(DAY, node="back"), make_node("back", since=NOW - 5)
    )["p"]
    assert (entry.stuck, entry.action, entry.due_at) == ("dead", "keep", format_time(NOW + 15))


@pytest.mark.parametrize(("down_seconds", "action"), [(1, "keep"), (299, "keep"), (300, "delete")])
def test_force_delete_requires_node_not_ready_for_300_seconds(down_seconds, action):
    node = make_node("blinking", ready=False, since=NOW - down_seconds)
    entry = get_entries(ALL_REMEDIES_POLICY, STUCK.make_terminating(DAY, node="blinking"), node)[
        "p"
    ]
    assert (entry.stuck, entry.action) == ("node-unreachable", action)


@pytest.mark.parametrize(("restarts", "action"), [(96, "keep"), (4300, "keep"), (4400, "delete")])
def test_loop_is_deleted_only_if_estimated_failure_streak_reaches_after(restarts, action):
    old = make_loop_with_message("back-off 5m0s restarting", restarts)
    entry = get_entries("remedies: [{cause: crash-loop, after: 24h}]", old)["p"]
    assert (entry.stuck, entry.action) == ("crash-loop", action)


def test_remedy_blocked_by_dependents_has_no_due_time():
    driver = STUCK.make_sidecar(600, "istio-proxy")
    entry = get_entries(
        ALL_REMEDIES_POLICY, driver, add_owner(driver, make_pod("executor", "Running"))
    )["p"]
    assert (entry.due_at, "applies at" in entry.reason) == (None, False)
    assert "waits, since deleting the pod would also delete executor" in entry.reason


def test_ttl_starts_when_remedy_marks_success():
    item = mark_app_succeeded(STUCK.make_sidecar(DAY, "istio-proxy", owner="Job/a"))
    item["status"]["phase"] = "Succeeded"
    item["status"]["conditions"][0]["lastTransitionTime"] = format_time(NOW - 5)
    entry = get_entries("ttl: {succeeded: 10m}", item)["p"]
    assert (entry.action, entry.due_at) == ("keep", format_time(NOW + 595))


def test_remedy_waits_for_dependent_pods():
    driver = STUCK.make_crash_loop(DAY, 300)
    entry = get_entries(
        ALL_REMEDIES_POLICY, driver, add_owner(driver, make_pod("executor", "Running"))
    )["p"]
    assert (entry.action, "would also delete executor" in entry.reason) == ("keep", True)


@pytest.mark.parametrize(
    ("remedy", "message"),
    [
        ("{cause: kubelet, after: 1h}", "kubelet has no remedy"),
        ("{cause: Owner, after: 1h}", "owner has no remedy"),
        ("{cause: pending, after: 1h}", "; allowed: cannot-start"),
        ("{cause: init}", "is missing the key `after`"),
        ("{cause: finalizer, after: 1h}", "`finalizers` is required"),
        ("{cause: init, after: 1h, finalizers: [a/b]}", "`finalizers` is required"),
        ("{cause: init, after: 1h, match: {exitCodes: [1]}}", "only finished pods"),
        (
            "{cause: init, after: 1h, match: {ownerKinds: [ReplicaSet.apps]}}",
            "recreate an identical pod",
        ),
        ("{cause: sidecar, after: 1h, match: {ownerKinds: [Workflow]}}", "only to pods of a Job"),
        (
            "{cause: node-unreachable, after: 1h, match: {ownerKinds: [StatefulSet]}}",
            "never force-deleted",
        ),
        (
            "{cause: dead, after: 2h, match: {namespaces: [a]}}",
            "an earlier remedy matches every pod",
        ),
    ],
)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_invalid_remedy_error_has_line_number(remedy, message, encoding):
    text = f"# Remedies\r\nremedies:\r\n- {{cause: dead, after: 1h}}\r\n\r\n- {remedy}\r\n"
    with pytest.raises(InputError, match=rf"line 5: remedies\[1\]: .*{message}"):
        parse_policy(text.encode(encoding), "test")


def test_every_skip_code_has_a_distinct_sentence():
    pod, after = convert_object(make_pod("p", owner="Job/a")), Limit("after", HOUR)
    sentences = {describe_remedy_skip(RemedySkip(code, "main"), pod, after) for code in SkipCode}
    assert len(sentences) == len(SkipCode)
