"""The causes of a stuck pod, each with its timeout, description and advice for the operator.

Several entries share one `name`, which is public: reports, metrics and policies use it.
"""

from msgspec.structs import replace

from podgc.model import Cause

_MINUTE_SECONDS, _HOUR_SECONDS = 60, 3600


def _make_guessed_cause(
    cause: Cause, description: str, advice: str = "", timeout: float = _HOUR_SECONDS
) -> Cause:
    # JSON and CSV rows have the advice but not the description, so both must mention the guess.
    advice = f"This is a guess, and the pod may be healthy. {advice or cause.advice}"
    return Cause(cause.name, timeout, f"a guess: {description}", advice, is_guess=True)


FINALIZER = Cause(
    "finalizer",
    timeout=5 * _MINUTE_SECONDS,
    description="terminating, blocked by a finalizer",
    advice="Repair the controller that owns the finalizer. Remove the finalizer manually only if "
    "that controller has been uninstalled.",
)
KUEUE_GROUP_ACTIVE = replace(
    FINALIZER,
    description="terminating, blocked by Kueue until the pod group finishes",
    advice="Kueue removes its finalizer when the pod group finishes. Wait, or stop the group's "
    "other pods.",
)
KUBELET = Cause(
    "kubelet",
    timeout=5 * _MINUTE_SECONDS,
    description="terminating on a Ready node, blocked by a volume or a process",
    advice="Check the kubelet's log on the node for a failing unmount or a process in state D. "
    "A force delete releases neither.",
)
INTERRUPTED_DELETE = replace(
    KUBELET,
    description="finished, but its deletion was interrupted and no kubelet has completed it",
    advice="Delete the pod again: kubectl delete pod POD --force --grace-period=0.",
)
NODE_STATE_UNKNOWN = replace(
    KUBELET,
    description="terminating, and the kubelet has not confirmed the deletion",
    advice="podgc cannot see the node. If the node is Ready, check the kubelet's log; otherwise, "
    "restore the node.",
)
_TAINT_ADVICE = (
    "add the taint node.kubernetes.io/out-of-service=nodeshutdown:NoExecute; podgc then deletes "
    "the node's terminating pods"
)
NODE_UNREACHABLE = Cause(
    "node-unreachable",
    timeout=5 * _MINUTE_SECONDS,
    description="terminating on a node that is not Ready",
    advice="Restore the node or its kubelet. If you have confirmed that the node is shut down, "
    f"delete it or {_TAINT_ADVICE}.",
)
NOT_EVICTED = replace(
    NODE_UNREACHABLE, timeout=_HOUR_SECONDS, description="not evicted from a node that is not Ready"
)
NODE_DELETED = replace(
    NODE_UNREACHABLE,
    description="terminating on a node that no longer exists",
    advice="The `orphaned` rule deletes such a pod unless it is protected or owns retained pods. "
    "Remove the protection, or run kubectl delete pod POD --force.",
)
TERMINATING_NODE_ADVICE = (
    "The node is already terminating, blocked by the finalizer {finalizers}. If you have "
    f"confirmed that the node is shut down, {_TAINT_ADVICE}."
)
OWNER_ACK_PENDING = Cause(
    "owner",
    timeout=_HOUR_SECONDS,
    description="finished, but its owner has not recorded the result",
    advice="Check that the owner's controller is running, and read the controller's log.",
)
SIBLING_UNFINISHED = replace(
    OWNER_ACK_PENDING,
    timeout=7 * 24 * _HOUR_SECONDS,
    description="finished, but another pod of its owner has not finished",
    advice="Stop the owner. If the owner never recreates a deleted pod, add a policy override "
    "with waitForOwner: false for its pods.",
)
NOT_REPLACED = replace(
    OWNER_ACK_PENDING,
    description="finished, and blocks its StatefulSet from creating a replacement",
    advice="Delete the pod, and the StatefulSet recreates it. To see why the StatefulSet has not "
    "done so, check its Events, and look for a pod with a lower ordinal that is not Ready.",
)
_JOB_FAILURE_WARNING = "A Job can count the deletion of the pod as a failure."
SIDECAR = Cause(
    "sidecar",
    timeout=5 * _MINUTE_SECONDS,
    description="the main container has exited, but a sidecar is still running",
    advice="Stop the sidecar (Istio: POST /quitquitquit), or make it a native sidecar. "
    + _JOB_FAILURE_WARNING,
)
POSSIBLE_SIDECAR = _make_guessed_cause(
    SIDECAR,
    "the main container has exited, but another container is still running",
    "If the running container is a sidecar, stop it, and add its name to the policy's "
    f"`sidecars`. {_JOB_FAILURE_WARNING}",
)
INIT = Cause(
    "init",
    timeout=0,
    description="an init container keeps failing",
    advice="Read the container's log: kubectl logs POD -c CONTAINER --previous.",
)
INIT_RETRYING = _make_guessed_cause(
    INIT, "an init container has failed repeatedly, and is running again", timeout=0
)
LONG_RUNNING_INIT = _make_guessed_cause(
    INIT,
    "an init container does not exit",
    "Read the container's log to see what it waits for: kubectl logs POD -c CONTAINER.",
    timeout=6 * _HOUR_SECONDS,
)
CANNOT_START = Cause(
    "cannot-start",
    timeout=15 * _MINUTE_SECONDS,
    description="a container cannot be pulled or configured",
    advice="kubectl describe pod names the missing image, Secret or ConfigMap. Provide it, or fix "
    "the owner's pod template and delete the pod.",
)
NOT_STARTED = replace(
    CANNOT_START,
    timeout=_HOUR_SECONDS,
    description="scheduled, but no container has started",
    advice="kubectl describe pod shows what the pod waits for: a volume, the network or an image.",
)
APPLYING_FS_GROUP = _make_guessed_cause(
    NOT_STARTED,
    "no container has started, but the kubelet may still be applying fsGroup to a volume",
    "kubectl describe pod shows what the pod waits for. fsGroupChangePolicy: OnRootMismatch "
    "skips the recursive ownership change on later mounts.",
)
SLOW_START = _make_guessed_cause(
    NOT_STARTED, "no container has started, but an image pull or postStart hook may be in progress"
)
UNSCHEDULABLE = Cause(
    "unschedulable",
    timeout=_HOUR_SECONDS,
    description="not scheduled to any node",
    advice="kubectl describe pod shows why no node fits. If there is no FailedScheduling Event, "
    "check that the pod's scheduler is running.",
)
DEAD = Cause(
    "dead",
    timeout=15 * _MINUTE_SECONDS,
    description="a container has exited, and the kubelet has not restarted it",
    advice="Check the node's container runtime and network. Then delete the pod, so that its "
    "owner creates a replacement.",
)
PHASE_NOT_UPDATED = replace(
    DEAD,
    description="all containers have exited, but the kubelet has not updated the phase",
    advice="Check the kubelet's log on the node for a pod sandbox that does not stop. "
    + _JOB_FAILURE_WARNING,
)
PHASE_UNKNOWN = replace(DEAD, description="the phase is Unknown")
CRASH_LOOP = Cause(
    "crash-loop",
    timeout=_HOUR_SECONDS,
    description="a run-to-completion container keeps failing and restarting",
    advice=f"{INIT.advice} Fix the error, or delete the pod's owner.",
)
POSSIBLE_CRASH_LOOP = _make_guessed_cause(
    CRASH_LOOP, "a container keeps failing, but the failures may have begun only recently"
)
