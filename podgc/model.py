"""Compact, immutable records of pods and nodes, as podgc caches them."""

import math
import re
from collections.abc import Mapping
from enum import Enum, StrEnum, auto

from msgspec import Struct
from msgspec.structs import replace


class Rule(StrEnum):
    """The deletion rules by priority. Each value is the name in reports, logs and metrics."""

    OUT_OF_SERVICE = "out-of-service"
    ORPHANED = "orphaned"
    UNSCHEDULED = "unscheduled"
    TTL = "ttl"
    OWNER_CAP = "owner-cap"
    NAMESPACE_CAP = "namespace-cap"
    TERMINATED = "terminated"
    STUCK = "stuck"


NODE_RULES = (Rule.OUT_OF_SERVICE, Rule.ORPHANED, Rule.UNSCHEDULED)
CAP_RULES = (Rule.OWNER_CAP, Rule.NAMESPACE_CAP, Rule.TERMINATED)
FINISHED_PHASES = ("Succeeded", "Failed")
# The reason of the DisruptionTarget condition that PodGC and podgc set on an orphaned pod.
POD_GC_REASON = "DeletionByPodGC"
# The `sidecar` remedy sets this condition when it changes a pod's phase to Succeeded.
APP_SUCCEEDED_CONDITION = "podgc/AppSucceeded"
JOB_TRACKING_FINALIZER = "batch.kubernetes.io/job-tracking"


class Outcome(StrEnum):
    SUCCEEDED = "succeeded"
    FAILED = "failed"
    DISRUPTED = "disrupted"


# gc=False saves memory and shortens GC pauses. It is safe because records form no cycles.
class Record(Struct, frozen=True, gc=False):
    pass


class Owner(Record, frozen=True, cache_hash=True):
    # Part of the owner's identity, because a pod in any namespace can reference any UID.
    namespace: str
    # The kind with its API group, such as Job.batch. The core group has no suffix.
    full_kind: str
    name: str
    uid: str

    @property
    def kind(self) -> str:
        return self.full_kind.partition(".")[0]

    @property
    def is_job(self) -> bool:
        return self.full_kind == "Job.batch"

    @property
    def is_stateful_set(self) -> bool:
        """True for StatefulSet.apps and for OpenKruise's StatefulSet.apps.kruise.io."""
        return self.full_kind.startswith("StatefulSet.apps")

    def __str__(self) -> str:
        return f"{self.kind}/{self.name}"


class PendingOwnerAck(Record, frozen=True):
    """Evidence that the pod's owner has not yet recorded the pod's result."""

    # The finalizer or label that is present or missing, as a clause for reports.
    evidence: str
    # False if the owner, in its default configuration, never records this result.
    is_expected: bool


class ContainerExit(Record, frozen=True):
    container: str
    code: int
    reason: str
    # True for a native sidecar. The kubelet kills those, so their exit codes are irrelevant.
    sidecar: bool


class Termination(Record, frozen=True):
    """The result of a finished pod. Pods with equal results share one instance."""

    outcome: Outcome
    reason: str
    message: str
    # The reason of the DisruptionTarget condition if its status is True, otherwise "".
    disruption_reason: str
    exits: tuple[ContainerExit, ...]
    # The last characters of a container's termination message.
    termination_message: str
    pending_ack: PendingOwnerAck | None
    # True for a long-running service, which has no result that an owner could need.
    restarts_always: bool
    # The tool, such as CDI, whose annotation requests that the pod be retained.
    retained_by: str | None
    # `finished_at` may be too early: the pod lacks both container finish times and managedFields.
    is_finish_time_uncertain: bool
    # The stuck cause whose remedy set the phase. Read from a condition, to survive podgc restarts.
    applied_remedy: str | None


class Deletion(Record, frozen=True):
    # deletionTimestamp: when the grace period ends, not when the delete was sent.
    deadline: float
    is_forced: bool
    # The pod is a service that was deleted while running and undisrupted, as in a rollout.
    is_rollout: bool
    # The reason of the DisruptionTarget condition if its status is True, otherwise "".
    disruption_reason: str
    # The value of the job-name label, if the pod has the Job tracking finalizer.
    job_name: str | None


class AppState(Enum):
    """The result of the workload containers, in a pod whose sidecar is still running."""

    FAILED = auto()
    SUCCEEDED = auto()
    # Succeeded, and podgc has already set APP_SUCCEEDED_CONDITION.
    MARKED_SUCCEEDED = auto()


class SkipCode(Enum):
    """Why a matching remedy is not applied. `describe_remedy_skip` has a sentence for each."""

    CAUSE_IS_GUESS = auto()
    NO_DIAGNOSTICS = auto()
    NOT_FINISHED = auto()
    NOT_TERMINATING = auto()
    KUEUE_GROUP_ACTIVE = auto()
    STATEFUL = auto()
    RESTARTS_ALWAYS = auto()
    NODE_NOMINATED = auto()
    EPHEMERAL_CONTAINER_RUNNING = auto()
    MAIN_RUNNING = auto()
    WORKLOAD_RUNNING = auto()
    WORKLOAD_SUCCEEDED = auto()
    SIDECAR_UNCONFIRMED = auto()
    INIT_FAILURES_RECENT = auto()
    FAILURE_STREAK_TOO_SHORT = auto()
    ACK_PENDING = auto()
    OWNER_NOT_JOB = auto()
    UNTRACKED_BY_JOB = auto()


class RemedySkip(Record, frozen=True):
    code: SkipCode
    # The name of the container or node that `code` refers to, if any.
    subject_name: str = ""


class Cause(Struct, frozen=True):
    # The public name in reports, metrics and policies. Several causes can share one name.
    name: str
    # The seconds that a pod may spend in this state before it counts as stuck.
    timeout: float
    description: str
    # How an operator resolves the problem manually.
    advice: str
    # True if a healthy pod can have the same status. Remedies skip such causes.
    is_guess: bool = False


class Stall(Record, frozen=True):
    """A state of an unfinished pod, which counts as stuck from `since + cause.timeout`."""

    cause: Cause
    since: float
    # The affected part of the pod, such as "container main".
    detail: str
    remedy_skip: RemedySkip | None = None
    app_state: AppState | None = None
    # The latest time at which the containers' consecutive failures may have begun.
    failing_since: float = 0
    # The estimated duration of those failures, if they began long after `since`.
    failing_seconds: float = math.inf


class Requests(Record, frozen=True):
    cores: float = 0
    memory_bytes: float = 0
    gpus: float = 0


class PodDiagnostics(Record, frozen=True):
    """PVC names, requests and stall data. Omitted for healthy pods, to save CPU and memory."""

    # The names of the pod's PersistentVolumeClaims: the only field set for a finished pod.
    pvc_names: tuple[str, ...]
    requests: Requests = Requests()
    progressed_at: float = 0
    stalls: tuple[Stall, ...] = ()
    # The pod, or each of its containers, has restartPolicy Always.
    restarts_always: bool = False
    # A tool such as Airflow has not yet recorded the pod's result.
    has_pending_ack: bool = False
    # A reason to skip every remedy, regardless of the stuck cause.
    remedy_skip: RemedySkip | None = None


class AnnotatedSettings(Record, frozen=True):
    """The `podgc/` annotations and labels of a pod or a Namespace. None means not set."""

    keep: bool | None = None
    archive: bool | None = None
    # Pairs of a `podgc/ttl` or `podgc/ttl-OUTCOME` key and its unparsed value.
    ttls: tuple[tuple[str, str], ...] = ()
    # A key under podgc's prefixes that podgc neither reads nor writes, such as a misspelling.
    unknown_key: str | None = None
    # Pairs of a valid key and a value that cannot be parsed.
    invalid_values: tuple[tuple[str, str], ...] = ()


NO_SETTINGS = AnnotatedSettings()


class PodMetadata(Record, frozen=True):
    """The metadata that affects a pod's deletion. Pods with equal values share one instance."""

    # `labels` and `annotations` contain only the keys in SelectorKeys.
    labels: Mapping[str, str]
    annotations: Mapping[str, str]
    finalizers: tuple[str, ...]
    # The UIDs of the owners of kind Pod. Their deletion cascades to this pod.
    owner_pod_uids: tuple[str, ...]
    settings: AnnotatedSettings
    is_mirror: bool
    # The GitOps or sync tool, such as Argo CD, that would recreate the pod.
    tracked_by: str | None


class Pod(Record, frozen=True):
    uid: str
    namespace: str
    name: str
    resource_version: str
    generation: int
    node: str | None
    # The controller, or else the Kueue pod group.
    owner: Owner | None
    metadata: PodMetadata
    phase: str | None
    # The STATUS column of `kubectl get pods`.
    status: str
    # None unless the phase is Succeeded or Failed. If it is None, the next three fields are 0.
    termination: Termination | None
    # Usually from container statuses, and therefore by the node's clock.
    finished_at: float
    # The time of the last status update, by the API server's clock. 0 if unknown.
    reported_at: float
    # The time of the phase update if it precedes `finished_at` (node clock skew), otherwise 0.
    phase_set_at: float
    deletion: Deletion | None
    # None for a healthy pod, and for a finished pod without PersistentVolumeClaims.
    diagnostics: PodDiagnostics | None

    @property
    def namespaced_name(self) -> str:
        return f"{self.namespace}/{self.name}"

    @property
    def result_visible_at(self) -> float:
        """The earliest time at which the owner could see the result. All waits start here."""
        return self.finished_at if self.finished_at > self.reported_at else self.reported_at

    def adjust_clock_skew(self, now: float) -> Pod:
        """Return the pod with `phase_set_at` as finish time, if `finished_at` is after `now`."""
        if self.finished_at > now and self.phase_set_at:
            return replace(self, finished_at=self.phase_set_at, phase_set_at=0)
        return self

    @property
    def disruption_reason(self) -> str:
        source = self.termination or self.deletion
        return source.disruption_reason if source else ""

    @property
    def applied_remedy(self) -> str | None:
        return self.termination.applied_remedy if self.termination else None

    @property
    def is_blocked_by_finalizer(self) -> bool:
        """True if the pod is finished and force-deleted, and exists only because of a finalizer."""
        return bool(
            self.termination
            and self.deletion
            and self.deletion.is_forced
            and self.metadata.finalizers
        )

    @property
    def is_delete_incomplete(self) -> bool:
        """True if the API server has set a grace period of 0, but has not removed the object.

        Those are two writes to etcd. A client that disconnects between them leaves this state.
        """
        deletion = self.deletion
        return bool(
            deletion and deletion.is_forced and self.termination and not self.metadata.finalizers
        )


class SelectorKeys(Record, frozen=True):
    """The label and annotation keys that the policy's selectors read, and that pods must keep."""

    labels: frozenset[str] = frozenset()
    annotations: frozenset[str] = frozenset()
    # Matches the container names in the policy's `sidecars`.
    sidecar_pattern: re.Pattern[str] | None = None


class Node(Record, frozen=True):
    name: str
    ready: bool
    # Not Ready and tainted out-of-service.
    out_of_service: bool
    # The last transition time of the Ready condition. 0 if unknown.
    ready_changed_at: float = 0
    # The node's finalizers, if the node is terminating.
    blocking_finalizers: tuple[str, ...] = ()
