"""The types that the queue, the write gate, the executor and the telemetry share."""

from dataclasses import dataclass
from enum import Enum, StrEnum, auto

from podgc.kube.errors import ApiError
from podgc.planning.decisions import Decision


class BlockReason(StrEnum):
    """Why a due pod is not being deleted. The values are public, as metric labels."""

    # This replica does not hold the Lease, or its renewal is late.
    NOT_LEADER = "not-leader"
    # `podgc stop` is in effect, or the process is shutting down.
    STOPPED = "stopped"
    # The log output is blocked, so the deletion could not be logged.
    LOG_BACKLOG = "log-backlog"
    BRAKED = "braked"
    # The leader is still counting what new settings would remove, to decide on the brake.
    BRAKE_UNDECIDED = "brake-undecided"
    ARCHIVE_PENDING = "archive-pending"
    # The pod owns other pods, which must be deleted first.
    DEPENDENTS = "dependents"
    SIBLING_RUNNING = "sibling-running"
    CACHE_STALE = "cache-stale"
    # Set by the queue, not by the write gate: the last attempt failed, and another will follow.
    RETRYING = "retrying"
    # Only in a sweep: the user did not confirm the pod, or its one attempt has failed.
    NOT_SELECTED = "not-selected"


class AttemptResult(Enum):
    DONE = auto()
    # The pod had already been deleted.
    GONE = auto()
    # A precondition failed: the pod's uid or resourceVersion differs from the decision's.
    CHANGED = auto()
    # A live read of the pod's node or Job contradicts the decision.
    CONTRADICTED = auto()
    # The write gate refused the request as it was about to be sent.
    WITHHELD = auto()


class DeleteOutcome(Enum):
    """Who deleted a pod that disappears after a delete request without a definite response."""

    # No request has an unknown outcome.
    KNOWN = auto()
    # The response was lost, and nothing has shown since then that the pod still exists.
    LIKELY_PODGC = auto()
    # The server reported an error, or enough time has passed for another client to delete the pod.
    UNATTRIBUTED = auto()


@dataclass(slots=True, eq=False)
class Attempt:
    """One attempt to execute a decision, including its immediate retries."""

    decision: Decision
    # When the pod became due, in event loop time.
    due_since: float
    # The pod's resourceVersion after podgc patched its phase.
    patched_version: str | None = None
    # The phase that this attempt has set and reported to the observers.
    patched_phase: str | None = None
    # A phase patch got no definite response, so it may have been applied.
    is_patch_unconfirmed: bool = False
    delete_outcome: DeleteOutcome = DeleteOutcome.KNOWN
    # When the outcome of a delete request first became unknown, in event loop time.
    outcome_unknown_since: float = 0
    # The dispatcher acquires the rate limiter's token for the first write.
    has_token: bool = True

    def is_superseded_by(self, live_version: str | None) -> bool:
        """Whether the pod has a newer resourceVersion, so this attempt cannot have deleted it."""
        return live_version not in (None, self.decision.pod.resource_version, self.patched_version)


class Observer:
    """Receives the results of attempts. Subclasses override only the methods that they need."""

    def on_deleted(self, decision: Decision, lag: float, confirmed: bool) -> None:
        """Called once per pod, `lag` seconds after it became due.

        `confirmed` is False if the response was lost and the pod disappeared right afterwards.
        """

    def on_phase_set(self, decision: Decision, phase: str, *, confirmed: bool) -> None:
        """Called for each phase patch. `confirmed` is False if only the cache showed its effect."""

    def on_left_undeleted(self, decision: Decision, phase: str) -> None:
        """An attempt that set `phase` has ended without a confirmed delete."""

    def on_deleted_unattributed(self, decision: Decision) -> None:
        """The pod disappeared after a failed delete request, so any client may have deleted it."""

    def on_failed(self, decision: Decision, error: ApiError) -> None:
        """The immediate retries have failed. The pod is retried after a back-off."""

    def on_skipped(self, decision: Decision, result: AttemptResult) -> None:
        """Nothing was deleted, because the cluster's state differed from the cached state."""
