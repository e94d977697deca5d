"""The planner's output, as plain data."""

from enum import Enum, auto

from msgspec import Struct, field
from msgspec.structs import replace

from podgc.model import Cause, Pod, Record, Rule, Stall
from podgc.policy.schema import Duration
from podgc.util.time import NEVER

TOP_LEVEL = "top level"


class Limit(Record, frozen=True):
    """A setting that a rule applies. `source` says where it was set, and is logged unchanged."""

    key: str
    value: Duration | int
    source: str = TOP_LEVEL

    def __str__(self) -> str:
        return f"{self.key}={self.value}"


class Action(Enum):
    """The API writes that carry out a decision."""

    # Delete with a grace period of 0.
    DELETE = auto()
    # Set the phase to Failed first, because no kubelet will report a result to the pod's owner.
    FAIL_AND_DELETE = auto()
    # Delete with the pod's own grace period, because its containers may be running.
    DELETE_GRACEFULLY = auto()
    # Set the phase to Succeeded, wait until the Job has counted the pod, then delete gracefully.
    SUCCEED_AND_DELETE = auto()
    # Remove finalizers from a terminating pod.
    RELEASE = auto()


class StuckFinding(Record, frozen=True):
    """Why a pod is stuck, or will be at `stuck_at` if its state does not change."""

    cause: Cause
    # When the pod entered the state.
    since: float
    stuck_at: float
    # The object or container to inspect, such as "node worker-3".
    detail: str
    stall: Stall | None = None


class RemedyTarget(Record, frozen=True):
    """The finding that a remedy acts on, and the finalizers that it removes."""

    finding: StuckFinding
    finalizers: tuple[str, ...]


class Decision(Record, frozen=True):
    """A pod, the rule and limit that match it, and the action to take."""

    pod: Pod
    rule: Rule
    limit: Limit | None
    action: Action = Action.DELETE
    # Set only if `rule` is Rule.STUCK.
    remedy_target: RemedyTarget | None = None

    def is_completed_by(self, pod: Pod) -> bool:
        """Return True if `pod`, a newer version of `self.pod`, needs no further write."""
        if self.action is Action.RELEASE:
            return pod.metadata.finalizers != self.pod.metadata.finalizers
        if self.action not in (Action.DELETE_GRACEFULLY, Action.SUCCEED_AND_DELETE):
            return pod.is_blocked_by_finalizer
        # With a grace period of 0 and no finalizer, the DELETED event follows immediately. The
        # decision stays open until then, so that no other rule acts on the terminating pod.
        return bool(pod.deletion and (pod.metadata.finalizers or not pod.deletion.is_forced))

    def with_finalizers(self, finalizers: tuple[str, ...]) -> Decision:
        target = self.remedy_target and replace(self.remedy_target, finalizers=finalizers)
        return replace(self, remedy_target=target)


class Plan(Struct):
    # In execution order. Orphaned pods are included immediately: the controller applies
    # nodeQuarantine, on a monotonic clock.
    deletions: list[Decision] = field(default_factory=list)
    # Pods that match a rule, but that a guard delays.
    waiting: list[Decision] = field(default_factory=list)
    # Due pods that own other pods. `split_owners` moves each to `deletions` or `waiting`.
    owner_deletions: list[Decision] = field(default_factory=list)
    # The earliest time at which the plan can change without a watch event.
    requeue_at: float = NEVER

    def requeue_by(self, *times: float) -> None:
        """Lower `requeue_at` to the earliest of `times`."""
        self.requeue_at = min(self.requeue_at, *times)
