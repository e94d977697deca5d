"""The stuck pods of a chaos run, and similar pods that no remedy may touch.

Each case is a function that returns a pod. Its first argument, `overdue_seconds`, is how long ago
the pod's remedy became due.
"""

import time

from podgc.demo.objects import make_container_status
from tests.chaos.policy import (
    JOB_TRACKING_FINALIZER,
    KNOWN_SIDECARS,
    RELEASABLE_FINALIZERS,
    REMEDY_AFTER_SECONDS,
    TRACKED_LABELS,
)
from tests.support.stuck_pods import (
    StuckPodFactory,
    make_backoff_status,
    make_pvc_spec,
    make_waiting_status,
)

FLAKY_NODES = ("flaky-0", "flaky-1")
DOWN_NODE = "down"
# The workload gives a pod with this owner a Job of its own.
OWN_JOB = "Job/own"
_JOB_POD_OPTIONS = {"owner": OWN_JOB, "finalizers": [JOB_TRACKING_FINALIZER]}
_LISTED_FINALIZER, _UNLISTED_FINALIZER = RELEASABLE_FINALIZERS[1], "example.com/unlisted"
_HOUR, _DAY = 3600, 86400


def _make_case(build, after_seconds, *args, **defaults):
    def make_case_pod(overdue_seconds, **options):
        return build(
            StuckPodFactory(), after_seconds + overdue_seconds, *args, **defaults | options
        )

    return make_case_pod


def _make_image_pull_case(**options):
    return _make_case(
        StuckPodFactory.make_cannot_start, REMEDY_AFTER_SECONDS["cannot-start"], **options
    )


def _make_sidecar_case(
    container=KNOWN_SIDECARS[0], after_seconds=REMEDY_AFTER_SECONDS["sidecar"], **options
):
    return _make_case(StuckPodFactory.make_sidecar, after_seconds, container, **options)


def _make_finalizer_case(*finalizers, phase="Succeeded", **options):
    return _make_case(
        StuckPodFactory.make_terminating,
        REMEDY_AFTER_SECONDS["finalizer"],
        phase,
        grace=0,
        finalizers=finalizers,
        **options,
    )


def _make_terminating_case(node, phase="Running", **options):
    return _make_case(
        StuckPodFactory.make_terminating,
        REMEDY_AFTER_SECONDS["node-unreachable"],
        phase,
        node=node,
        **options,
    )


def _make_failing_init_pod(overdue_seconds, **options):
    return StuckPodFactory().make_failing_init(
        REMEDY_AFTER_SECONDS["init"] + overdue_seconds,
        make_backoff_status("setup", 8, time.time() - 30),
        **options,
    )


def _make_hung_init_pod(overdue_seconds, **options):
    return StuckPodFactory().make_failing_init(
        _DAY + overdue_seconds, make_container_status("setup", None, time.time() - _DAY), **options
    )


def _make_unknown_phase_pod(overdue_seconds, **options):
    return StuckPodFactory().make_pod(
        options.pop("name"),
        "Unknown",
        REMEDY_AFTER_SECONDS["dead"] + overdue_seconds,
        [make_waiting_status("main", "")],
        **options,
    )


SUCCEEDED_WITH_SIDECAR = _make_sidecar_case(**_JOB_POD_OPTIONS)
UNSCHEDULABLE = _make_case(StuckPodFactory.make_unschedulable, _HOUR)
BLOCKED_BY_JOB_FINALIZER = _make_finalizer_case(JOB_TRACKING_FINALIZER, owner=OWN_JOB)
ON_UNREACHABLE_NODE = _make_terminating_case(FLAKY_NODES[0])

REMEDIABLE_CASES = (
    _make_image_pull_case(),
    _make_image_pull_case(reason="CreateContainerConfigError", **_JOB_POD_OPTIONS),
    _make_case(StuckPodFactory.make_cannot_start, _HOUR, "ContainerCreating"),
    UNSCHEDULABLE,
    _make_failing_init_pod,
    _make_case(StuckPodFactory.make_crash_loop, REMEDY_AFTER_SECONDS["crash-loop"], restarts=30),
    _make_case(StuckPodFactory.make_dead, REMEDY_AFTER_SECONDS["dead"], owner="ReplicaSet/web"),
    _make_unknown_phase_pod,
    _make_sidecar_case(KNOWN_SIDECARS[1]),
    _make_sidecar_case(code=1, **_JOB_POD_OPTIONS),
    SUCCEEDED_WITH_SIDECAR,
    SUCCEEDED_WITH_SIDECAR,
    BLOCKED_BY_JOB_FINALIZER,
    _make_finalizer_case(JOB_TRACKING_FINALIZER, _LISTED_FINALIZER, owner=OWN_JOB),
    _make_finalizer_case(_LISTED_FINALIZER, _UNLISTED_FINALIZER, phase="Failed"),
    ON_UNREACHABLE_NODE,
    _make_terminating_case(FLAKY_NODES[1], "Failed"),
    _make_terminating_case(DOWN_NODE, owner="ReplicaSet/web"),
)
RETAINED_CASES = (
    # Detected only heuristically.
    _make_hung_init_pod,
    _make_sidecar_case("uploader", _DAY),
    _make_case(StuckPodFactory.make_crash_loop, _DAY, restarts=3),
    # A container named envoy may be the main workload.
    _make_sidecar_case("envoy"),
    # restartPolicy: Always.
    _make_image_pull_case(restart="Always", owner="ReplicaSet/web"),
    _make_case(StuckPodFactory.make_crash_loop, _DAY, restart="Always"),
    # The owner could count the deletion as a failure, or could not record the success.
    _make_sidecar_case(owner="Workflow.example.com/flow"),
    _make_sidecar_case(owner=OWN_JOB),
    # A replacement pod could run at the same time as the original.
    _make_terminating_case(DOWN_NODE, owner="StatefulSet/database"),
    _make_terminating_case(DOWN_NODE, spec=make_pvc_spec("data")),
    # No remedy applies.
    _make_terminating_case("node-1"),
    _make_image_pull_case(node=DOWN_NODE),
    _make_finalizer_case(_UNLISTED_FINALIZER),
    _make_finalizer_case(_LISTED_FINALIZER, phase="Running"),
    _make_case(
        StuckPodFactory.make_unschedulable,
        _DAY,
        spec={"schedulingGates": [{"name": "example.com/gate"}]},
    ),
    # Protected.
    _make_image_pull_case(labels=TRACKED_LABELS),
    _make_finalizer_case(_LISTED_FINALIZER, annotations={"podgc/keep": "true"}),
)
