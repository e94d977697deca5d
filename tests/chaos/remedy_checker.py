"""Verifies a remedy's write against the pod version it modified. Independent of podgc's code."""

from enum import Enum, auto
from typing import NamedTuple

from tests.chaos.policy import JOB_TRACKING_FINALIZER, RELEASABLE_FINALIZERS, REMEDY_AFTER_SECONDS

_TERMINATING_TIMEOUT_SECONDS = 300
# The default terminationGracePeriodSeconds, which every pod of a chaos run uses.
_DEFAULT_GRACE_SECONDS = 30


class WriteKind(Enum):
    FAIL = auto()
    SUCCEED = auto()
    RELEASE = auto()
    GRACEFUL_DELETE = auto()
    FORCED_DELETE = auto()
    # A delete of a finished or unscheduled pod, for which the API server always uses grace 0.
    DELETE = auto()
    OTHER = auto()


class RemedyContext(NamedTuple):
    # The states of the pod's node that podgc may have read. None means that it did not exist.
    nodes: list
    # The UIDs of the existing Jobs.
    jobs: object
    now: float


def classify_write(before, after, *, is_force_requested=False):
    """Classify the change from `before` to `after`, which is None if the pod was removed.

    `is_force_requested` is whether the audit log shows an explicit grace period.
    """
    if before.finalizers != (after.finalizers if after else ()):
        return WriteKind.RELEASE
    if after and after.outcome != before.outcome:
        return WriteKind.SUCCEED if after.outcome == "Succeeded" else WriteKind.FAIL
    if after and after.grace == before.grace:
        return WriteKind.OTHER
    if after and after.grace:
        return (
            WriteKind.GRACEFUL_DELETE if after.grace == _DEFAULT_GRACE_SECONDS else WriteKind.OTHER
        )
    is_forced = is_force_requested or (before.node and not before.outcome)
    return WriteKind.FORCED_DELETE if is_forced else WriteKind.DELETE


def match_remedy(write_kind, before, after, context):
    """Return the stuck cause whose due remedy allows this write, or None."""
    cause, allowed_writes = get_due_remedy(before, context)
    if write_kind is WriteKind.RELEASE:
        changed = set(before.finalizers) ^ set(after.finalizers if after else ())
        if not changed <= _get_releasable_finalizers(before, context):
            return None
    return cause if write_kind in allowed_writes else None


def get_due_remedy(pod, context):
    """Return the pod's stuck cause and the writes its remedy allows, which are none until due."""
    if pod.grace is not None:
        cause, allowed_writes = _get_terminating_remedy(pod, context)
        since, timeout = pod.deadline, _TERMINATING_TIMEOUT_SECONDS
    elif pod.stuck_state:
        cause = pod.stuck_state.cause
        since = pod.stuck_state.since
        timeout = pod.stuck_state.timeout
        allowed_writes = _get_stall_remedy_writes(pod, context)
    else:
        return None, ()
    is_due = context.now >= since + max(timeout, REMEDY_AFTER_SECONDS[cause])
    return cause, allowed_writes if is_due and not (pod.keep or pod.is_tracked) else ()


def _get_terminating_remedy(pod, context):
    if pod.finalizers and pod.grace == 0:
        return "finalizer", [WriteKind.RELEASE] if pod.outcome and _get_releasable_finalizers(
            pod, context
        ) else []
    is_unreachable = any(node and not node.is_ready for node in context.nodes)
    if not is_unreachable or pod.has_claim or pod.owner_kind == "StatefulSet.apps":
        return "node-unreachable", []
    return "node-unreachable", [WriteKind.FORCED_DELETE, WriteKind.DELETE] if pod.outcome else [
        WriteKind.FAIL
    ]


def _get_stall_remedy_writes(pod, context):
    cause, graceful = pod.stuck_state.cause, [WriteKind.GRACEFUL_DELETE, WriteKind.DELETE]
    # The container statuses of a node that is not Ready are stale.
    if pod.node and not any(node and node.is_ready for node in context.nodes):
        return []
    if cause != "sidecar":
        return graceful if cause == "dead" or not pod.restarts_always else []
    if pod.owner and pod.owner_kind != "Job.batch":
        return []
    if not pod.owner or pod.has_app_failed:
        return graceful
    # A Job records a pod's result, and only then removes its finalizer.
    if JOB_TRACKING_FINALIZER in pod.finalizers:
        return [] if pod.outcome else [WriteKind.SUCCEED]
    return graceful if pod.is_marked_succeeded else []


def _get_releasable_finalizers(pod, context):
    is_job_gone = pod.owner_kind == "Job.batch" and pod.owner not in context.jobs
    listed = set(pod.finalizers) & set(RELEASABLE_FINALIZERS)
    return listed if is_job_gone else listed - {JOB_TRACKING_FINALIZER}
