"""The checker's model of pods, nodes, Jobs and Namespaces, parsed from the JSON in etcd."""

import math
from dataclasses import dataclass
from datetime import datetime

from tests.chaos.policy import (
    GANG_KIND,
    KNOWN_SIDECARS,
    LONG_MIN_AGE_LABELS,
    LONG_MIN_AGE_SECONDS,
    MIN_AGE_SECONDS,
    NO_OWNER_WAIT_LABELS,
    OVERRIDE_KIND,
    TRACKED_LABELS,
    TTL_SECONDS,
)

_MINUTE, _HOUR = 60, 3600
_CANNOT_START_REASONS = ("ImagePullBackOff", "CreateContainerConfigError")
# The reason of the condition with which podgc marks a pod's main container as succeeded.
_MARKED_SUCCEEDED_REASON = "SidecarOutlivedApp"
_MIN_CRASH_LOOP_RESTARTS = 10
# The built-in owners that a chaos run uses: trusted, and their pods do not wait for siblings.
_KUBERNETES_KINDS = ("Job.batch", "Pod.", "ReplicaSet.apps", "StatefulSet.apps")
MIRROR_ANNOTATION = "kubernetes.io/config.mirror"


@dataclass(frozen=True, slots=True)
class StuckState:
    """A stuck condition that podgc can detect with certainty, and therefore may remedy."""

    cause: str
    since: float
    # How many seconds must pass before the pod counts as stuck.
    timeout: float


@dataclass(frozen=True, slots=True)
class PodState:
    uid: str
    namespace: str
    name: str
    node: str | None
    # Succeeded, Failed or Disrupted. None while the pod is unfinished.
    outcome: str | None
    finished_at: float
    status_written_at: float
    ttl: float
    min_age: float
    # The UID of the controlling owner.
    owner: str | None = None
    owner_kind: str | None = None
    # Whether the policy or the pod's own `podgc/ttl` trusts the owner. True without an owner.
    is_owner_trusted: bool = True
    # False under an override with `waitForOwner: false`.
    waits_for_owner: bool = True
    keep: bool = False
    is_mirror: bool = False
    # True if an external controller tracks the pod and would recreate it.
    is_tracked: bool = False
    # True if the pod has a DisruptionTarget condition, as podgc and PodGC set on an orphan.
    is_marked: bool = False
    # deletionGracePeriodSeconds. None unless the pod is terminating.
    grace: int | None = None
    deadline: float = math.inf
    finalizers: tuple = ()
    restarts_always: bool = False
    has_claim: bool = False
    stuck_state: StuckState | None = None
    has_app_failed: bool = False
    is_marked_succeeded: bool = False
    # The containers that have never run, and so have no log.
    unstarted_containers: tuple = ()

    @property
    def key(self):
        return f"{self.namespace}/{self.name}"

    @property
    def result_visible_at(self):
        """The time from which `minAge` and the other waits count."""
        return max(self.finished_at, self.status_written_at)

    @property
    def is_in_gang(self):
        """Whether the pod's deletion waits until its siblings have finished."""
        is_safe_owner = self.owner_kind in (None, *_KUBERNETES_KINDS)
        return self.waits_for_owner and not (is_safe_owner or self.restarts_always)

    @property
    def is_retained(self):
        """Whether the retention rules apply to the pod, and the pod counts towards the caps."""
        return bool(self.outcome) and self.grace is None and not (self.keep or self.is_mirror)

    @property
    def is_delete_incomplete(self):
        """Whether the pod is finished, has grace period 0 and no finalizer, and still exists."""
        return bool(self.outcome) and self.grace == 0 and not self.finalizers

    @property
    def is_exempt(self):
        """Whether `ttl`, `owner-cap` and `namespace-cap` skip the pod due to its owner's kind."""
        return not (self.is_owner_trusted or self.restarts_always or self.outcome == "Disrupted")


@dataclass(frozen=True, slots=True)
class NodeState:
    out_of_service: bool = False
    is_ready: bool = True


def parse_pod(stored):
    metadata, spec, status = stored["metadata"], stored["spec"], stored["status"]
    annotations, conditions = metadata.get("annotations", {}), status.get("conditions", ())
    writes = [w for w in metadata.get("managedFields", ()) if w.get("subresource") == "status"]
    written_at = _get_latest_time(write["time"] for write in writes)
    times = [metadata["creationTimestamp"], *(c["lastTransitionTime"] for c in conditions)]
    apps, inits = status.get("containerStatuses", ()), status.get("initContainerStatuses", ())
    exits = [c["state"]["terminated"] for c in apps if "terminated" in c["state"]]
    is_marked = any(condition["type"] == "DisruptionTarget" for condition in conditions)
    is_marked_succeeded = any(
        condition.get("reason") == _MARKED_SUCCEEDED_REASON for condition in conditions
    )
    outcome = status["phase"] if status["phase"] in TTL_SECONDS else None
    owner = next(iter(metadata.get("ownerReferences", ())), None)
    owner_kind = owner and f"{owner['kind']}.{owner['apiVersion'].rpartition('/')[0]}"
    ttl = annotations.get("podgc/ttl", f"{TTL_SECONDS.get(outcome, 0)}s")
    restarts_always = spec["restartPolicy"] == "Always"
    is_disrupted = is_marked or "reason" in status or (restarts_always and outcome == "Succeeded")
    return PodState(
        uid=metadata["uid"],
        namespace=metadata["namespace"],
        name=metadata["name"],
        node=spec.get("nodeName"),
        outcome="Disrupted" if outcome and is_disrupted else outcome,
        finished_at=max(_get_latest_time(times), 0 if exits else written_at),
        status_written_at=written_at,
        ttl=math.inf if ttl == "never" else float(ttl.removesuffix("s")),
        min_age=LONG_MIN_AGE_SECONDS
        if metadata.get("labels") == LONG_MIN_AGE_LABELS
        else MIN_AGE_SECONDS,
        owner=owner and owner["uid"],
        owner_kind=owner_kind,
        is_owner_trusted=_is_owner_trusted(owner_kind, metadata.get("labels"), annotations),
        waits_for_owner=metadata.get("labels") != NO_OWNER_WAIT_LABELS,
        keep="podgc/keep" in annotations,
        is_mirror=MIRROR_ANNOTATION in annotations,
        is_tracked=metadata.get("labels") == TRACKED_LABELS,
        is_marked=is_marked,
        grace=metadata.get("deletionGracePeriodSeconds"),
        deadline=_get_latest_time([metadata.get("deletionTimestamp")]) or math.inf,
        finalizers=tuple(metadata.get("finalizers", ())),
        restarts_always=restarts_always,
        has_claim=any(
            volume.keys() & {"persistentVolumeClaim", "ephemeral"}
            for volume in spec.get("volumes", ())
        ),
        stuck_state=_parse_stuck_state(stored, apps, inits)
        if is_marked_succeeded or not outcome
        else None,
        has_app_failed=any(run["exitCode"] for run in exits),
        is_marked_succeeded=is_marked_succeeded,
        unstarted_containers=tuple(c["name"] for c in (*inits, *apps) if not _has_run(c)),
    )


def parse_node(stored):
    is_ready = stored["status"]["conditions"][0]["status"] == "True"
    taints = {taint["key"] for taint in stored["spec"].get("taints", ())}
    return NodeState(not is_ready and "node.kubernetes.io/out-of-service" in taints, is_ready)


def parse_job_uid(stored):
    return stored["metadata"]["uid"]


def parse_namespace_keep(stored):
    """Return whether the Namespace has the `podgc/keep` annotation."""
    return "podgc/keep" in stored["metadata"].get("annotations", {})


def _is_owner_trusted(owner_kind, labels, annotations):
    if owner_kind in (None, GANG_KIND, *_KUBERNETES_KINDS) or labels == NO_OWNER_WAIT_LABELS:
        return True
    # Only the first matching override applies, and the long-min-age override is first.
    if owner_kind == OVERRIDE_KIND and labels != LONG_MIN_AGE_LABELS:
        return True
    return annotations.get("podgc/ttl", "never") != "never"


def _parse_stuck_state(stored, apps, inits):
    cause_and_timeout = _detect_cause(stored["spec"], stored["status"]["phase"], apps, inits)
    if not cause_and_timeout:
        return None
    status = stored["status"]
    # Ignore `lastState`: the runs of a container in back-off are not progress.
    runs = [run for container in (*inits, *apps) for run in container["state"].values()]
    conditions = [
        c for c in status.get("conditions", ()) if c.get("reason") != _MARKED_SUCCEEDED_REASON
    ]
    times = [
        stored["metadata"]["creationTimestamp"],
        status.get("startTime"),
        *(condition["lastTransitionTime"] for condition in conditions),
        *(run.get(field_name) for run in runs for field_name in ("startedAt", "finishedAt")),
    ]
    return StuckState(cause_and_timeout[0], _get_latest_time(times), cause_and_timeout[1])


def _detect_cause(spec, phase, apps, inits):
    """Return (cause, seconds until the pod counts as stuck), or None."""
    if phase == "Unknown":
        return "dead", 15 * _MINUTE
    if not spec.get("nodeName"):
        return None if spec.get("schedulingGates") else ("unschedulable", _HOUR)
    if any(
        _get_waiting_reason(container) in _CANNOT_START_REASONS for container in (*inits, *apps)
    ):
        return "cannot-start", 15 * _MINUTE
    if any(_get_waiting_reason(container) == "CrashLoopBackOff" for container in inits):
        return "init", 0
    if not any(map(_has_run, (*inits, *apps))):
        return "cannot-start", _HOUR
    return _detect_cause_after_start(spec["restartPolicy"], *apps)


def _detect_cause_after_start(restart_policy, main, *others):
    if "terminated" in main["state"]:
        if restart_policy == "Always":
            return "dead", 15 * _MINUTE
        running_names = {
            container["name"] for container in others if "running" in container["state"]
        }
        return (
            ("sidecar", 5 * _MINUTE)
            if running_names and running_names <= set(KNOWN_SIDECARS)
            else None
        )
    is_looping = (
        _get_waiting_reason(main) == "CrashLoopBackOff"
        and main["restartCount"] >= _MIN_CRASH_LOOP_RESTARTS
    )
    return ("crash-loop", _HOUR) if is_looping and restart_policy == "OnFailure" else None


def _get_waiting_reason(container):
    return container["state"].get("waiting", {}).get("reason")


def _has_run(container):
    return bool(container.get("lastState")) or "waiting" not in container["state"]


def _get_latest_time(times):
    return max((datetime.fromisoformat(time).timestamp() for time in times if time), default=0)
