"""The outcome and the finish time of a finished pod."""

import pytest

from podgc.demo.objects import make_container, make_container_status
from podgc.util.time import format_time
from tests.support.planning import (
    HOUR,
    NOW,
    convert_object,
    get_deletions,
    get_entries,
    load_real_objects,
    make_pod,
)

REAL_POD_OBJECTS = {
    name: item for name, item in load_real_objects().items() if item["kind"] == "Pod"
}


def test_outcomes_and_finish_times_of_real_pods():
    finished = {
        name: p
        for name, item in REAL_POD_OBJECTS.items()
        if (p := convert_object(item)).termination
    }
    assert {
        n: (p.termination.outcome, format_time(p.finished_at)[14:19]) for n, p in finished.items()
    } == {
        "completed": ("succeeded", "46:11"),
        "completed-ephemeral": ("succeeded", "47:35"),
        "deadline": ("failed", "46:28"),
        "deleted-finalizer": ("failed", "47:26"),
        "demo-restricted": ("succeeded", "46:16"),
        "error": ("failed", "46:11"),
        "evicted": ("disrupted", "46:24"),
        "init-error": ("failed", "46:12"),
        "job-complete-fn6f8": ("succeeded", "46:16"),
        "job-failed-2ggdb": ("failed", "46:15"),
        "job-failed-qlzj6": ("failed", "46:24"),
        "job-sidecar-137-rszwd": ("succeeded", "46:20"),
        "job-sidecar-143-vpkxb": ("succeeded", "46:16"),
        "multi-error-then-ok": ("failed", "46:15"),
        "multi-ok-then-error": ("failed", "46:15"),
        "nodeaffinity": ("disrupted", "46:04"),
        "outofcpu": ("disrupted", "46:03"),
        "start-error": ("failed", "46:12"),
        "static-completed-127.0.0.1": ("succeeded", "46:16"),
    }


def test_status_update_time_is_used_only_without_container_finish_time():
    def get_finish_time_with_late_update(item):
        item["metadata"]["managedFields"] = [
            {"subresource": "status", "time": format_time(NOW - 10)},
            {"manager": "labeller", "time": format_time(NOW)},
        ]
        return convert_object(item).finished_at

    assert get_finish_time_with_late_update(make_pod("timed")) == NOW - HOUR
    assert (
        get_finish_time_with_late_update(
            make_pod("rejected", "Failed", status={"containerStatuses": None})
        )
        == NOW - 10
    )
    two_containers = {"containers": [make_container("main"), make_container("never-started")]}
    assert (
        get_finish_time_with_late_update(make_pod("half", "Failed", spec=two_containers))
        == NOW - 10
    )


def test_ephemeral_container_affects_neither_finish_time_nor_exits():
    debugged = make_pod(
        "p", status={"ephemeralContainerStatuses": [make_container_status("sh", 137, NOW)]}
    )
    assert convert_object(debugged).finished_at == NOW - HOUR
    assert [exit.code for exit in convert_object(debugged).termination.exits] == [0]


@pytest.mark.parametrize("time", ["10000-01-01T00:00:00Z", "9999-12-31T23:59:59Z", "yesterday"])
def test_pod_with_invalid_or_far_future_finish_time_is_kept(time):
    item = make_pod("odd", status={"startTime": time})
    assert get_entries("{ttl: {succeeded: 0}, minAge: 0}", item)["odd"].action == "keep"


@pytest.mark.parametrize("phase", [None, "Bogus", "Unknown", "Pending", "Running", "succeeded"])
def test_only_succeeded_and_failed_are_finished(phase):
    assert get_deletions(
        "ttl: {succeeded: 0, failed: 0}", make_pod("p", phase), make_pod("done")
    ) == {"done": "ttl"}


SERVICE_SPEC = {"restartPolicy": "Always"}
STORAGE_LIMIT_MESSAGES = [
    'Usage of EmptyDir volume "tmp" exceeds the limit "2Gi". ',
    "Pod ephemeral local storage usage exceeds the total limit of containers 1Gi. ",
    'Container main exceeded its local ephemeral storage limit "1Gi". ',
]


def get_outcome(*args, **fields):
    return convert_object(make_pod("p", *args, **fields)).termination.outcome


def test_completed_service_is_disrupted():
    assert (get_outcome(spec=SERVICE_SPEC), get_outcome("Failed", spec=SERVICE_SPEC)) == (
        "disrupted",
        "failed",
    )


@pytest.mark.parametrize("message", STORAGE_LIMIT_MESSAGES)
def test_storage_limit_eviction_is_failure_except_for_service(message):
    evicted = {"reason": "Evicted", "status": {"message": message}}
    assert get_outcome("Failed", **evicted) == "failed"
    assert get_outcome("Failed", spec=SERVICE_SPEC, **evicted) == "disrupted"
    evicted["status"]["message"] = "The node was low on resource: ephemeral-storage. "
    assert get_outcome("Failed", **evicted) == "disrupted"


def test_oom_kill_with_exit_code_0_is_failure():
    killed = [make_container_status("main", 0, NOW - HOUR, "OOMKilled")]
    entry = get_entries("ttl: {succeeded: 0}", make_pod("p", status={"containerStatuses": killed}))[
        "p"
    ]
    assert (entry.outcome, entry.action) == ("failed", "keep")
    assert get_outcome(status={"initContainerStatuses": killed}) == "succeeded"
