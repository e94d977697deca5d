"""Sends every write to a pod (delete, phase patch, finalizer removal) and lists its RBAC needs."""

import asyncio
from collections.abc import Awaitable, Callable, Iterable, Sequence
from typing import assert_never

from podgc.controller.attempt import Attempt, AttemptResult, DeleteOutcome, Observer
from podgc.controller.live_checks import LiveChecks, depends_on_node
from podgc.kube import types
from podgc.kube.client import GuardedBody, WriteCheck, Writer
from podgc.kube.clock import ServerClock
from podgc.kube.errors import NO_RESPONSE, ApiError, retry_transient
from podgc.kube.rbac import Permission
from podgc.kube.transport import build_api_path
from podgc.model import APP_SUCCEEDED_CONDITION, JOB_TRACKING_FINALIZER, POD_GC_REASON, Pod, Rule
from podgc.planning.decisions import Action, Decision
from podgc.planning.index import ClusterIndex
from podgc.policy.schema import Policy
from podgc.stuck import causes
from podgc.util.asyncio import get_loop_time
from podgc.util.time import format_time
from podgc.util.workqueue import RateLimiter

# Raises ApiError, or WriteBlockedError if the WriteCheck fails just before a write is sent.
Execute = Callable[[Attempt, WriteCheck], Awaitable[AttemptResult]]
_Patch = dict[str, dict[str, object]]

# Identical to the condition that PodGC sets, because a podFailurePolicy may match on it.
_ORPHANED_CONDITION = {
    "type": "DisruptionTarget",
    "reason": POD_GC_REASON,
    "message": "PodGC: node no longer exists",
}
_SIDECAR_CONDITION = {
    "type": APP_SUCCEEDED_CONDITION,
    "reason": "SidecarOutlivedApp",
    "message": "podgc: the work has succeeded, and only a sidecar runs on",
}
_MARKED_VERSION_ANNOTATION = "podgc/marked-version"
_JOB_TIMEOUT_SECONDS = 30
_JOB_POLL_INTERVAL_SECONDS = 0.1
_CACHE_TIMEOUT_SECONDS = 2
_CACHE_POLL_INTERVAL_SECONDS = 0.01


class Executor:
    """Carries out decisions. Every write has UID and resourceVersion preconditions."""

    def __init__(
        self,
        writer: Writer,
        checks: LiveChecks,
        cluster_index: ClusterIndex,
        rate_limiter: RateLimiter,
        clock: ServerClock,
        observers: Sequence[Observer],
    ) -> None:
        self._writer, self._checks, self._index = writer, checks, cluster_index
        self._rate_limiter, self._clock, self._observers = rate_limiter, clock, observers

    @retry_transient
    async def execute(self, attempt: Attempt, may_write: WriteCheck) -> AttemptResult:
        """Validate the decision with live reads, then send its writes.

        A conflict returns CHANGED. It is not retried with a newer resourceVersion, because only the
        planner can decide whether the changed pod should still be deleted.
        """
        await self._acquire_token(attempt)
        if not (attempt.patched_version or await _validate_attempt(self._checks, attempt)):
            return AttemptResult.CONTRADICTED
        try:
            match attempt.decision.action:
                case Action.DELETE:
                    await self._delete(attempt, may_write)
                case Action.DELETE_GRACEFULLY:
                    await self._delete(attempt, may_write, is_forced=False)
                case Action.FAIL_AND_DELETE:
                    await self._fail_and_delete(attempt, may_write)
                case Action.SUCCEED_AND_DELETE:
                    return await self._succeed_and_delete(attempt, may_write)
                case Action.RELEASE:
                    await self._remove_finalizers(attempt, may_write)
                case unknown:
                    assert_never(unknown)
        except ApiError as error:
            if error.is_not_found("pods", attempt.decision.pod.name):
                return AttemptResult.GONE
            if error.is_conflict:
                return AttemptResult.CHANGED
            raise
        return AttemptResult.DONE

    async def _acquire_token(self, attempt: Attempt) -> None:
        """Wait for a rate limit token, unless the dispatcher has already acquired one."""
        if not attempt.has_token:
            await self._rate_limiter.acquire()
        attempt.has_token = False

    async def _fail_and_delete(self, attempt: Attempt, may_write: WriteCheck) -> None:
        """Set the phase to Failed, unless an earlier try has done so, then force-delete the pod."""
        if not attempt.patched_version:
            is_orphan = attempt.decision.rule is Rule.ORPHANED
            condition = _ORPHANED_CONDITION if is_orphan else None
            patch = self._build_phase_patch(attempt.decision.pod, "Failed", condition)
            await self._patch_phase(attempt, may_write, patch)
            await self._acquire_token(attempt)
        await self._delete(attempt, may_write)

    async def _succeed_and_delete(self, attempt: Attempt, may_write: WriteCheck) -> AttemptResult:
        """Set the phase to Succeeded, and delete the pod once its Job has recorded the success.

        The Job controller signals that by removing its tracking finalizer. The main container has
        exited permanently, so a newer resourceVersion is used without a new plan.
        """
        patched_pod = attempt.decision.pod
        if not attempt.patched_version:
            await self._patch_succeeded(attempt, may_write, patched_pod)
        deadline = get_loop_time() + _JOB_TIMEOUT_SECONDS
        while get_loop_time() < deadline:
            await asyncio.sleep(_JOB_POLL_INTERVAL_SECONDS)
            pod = self._index.pods.get(patched_pod.uid)
            if not pod or pod.deletion or pod.phase == "Failed":
                return AttemptResult.CHANGED
            if self._index.get_retention_protection(pod):
                return AttemptResult.CHANGED
            try:
                if JOB_TRACKING_FINALIZER not in pod.metadata.finalizers:
                    attempt.patched_version = pod.resource_version
                    await self._acquire_token(attempt)
                    await self._delete(attempt, may_write, is_forced=False)
                    return AttemptResult.DONE
                if not pod.termination and pod.resource_version != patched_pod.resource_version:
                    # A status update that the kubelet had in flight has reverted the phase.
                    patched_pod = pod
                    await self._acquire_token(attempt)
                    await self._patch_succeeded(attempt, may_write, pod)
            except ApiError as error:
                if not error.is_conflict:
                    raise
        # The Job controller timed out. The pod is now terminated, so the retention rules apply.
        return AttemptResult.CONTRADICTED

    async def _patch_succeeded(self, attempt: Attempt, may_write: WriteCheck, pod: Pod) -> None:
        """Patch the phase to Succeeded, and change an annotation in the same request.

        The kubelet reverts a patch that changes only the status, even after the Job has counted it.
        A changed annotation makes the kubelet accept the phase and stop the pod.
        """
        patch = self._build_phase_patch(pod, "Succeeded", _SIDECAR_CONDITION)
        patch["metadata"]["annotations"] = {_MARKED_VERSION_ANNOTATION: pod.resource_version}
        await self._patch_phase(attempt, may_write, patch)

    def _build_phase_patch(self, pod: Pod, phase: str, condition: dict[str, str] | None) -> _Patch:
        generation = {"observedGeneration": pod.generation} if pod.generation else {}
        status: dict[str, object] = {"phase": phase, **generation}
        if condition:
            transition = {"status": "True", "lastTransitionTime": format_time(self._clock.now())}
            status["conditions"] = [{**condition, **transition, **generation}]
        return {
            "metadata": {"uid": pod.uid, "resourceVersion": pod.resource_version},
            "status": status,
        }

    async def _patch_phase(self, attempt: Attempt, may_write: WriteCheck, patch: _Patch) -> None:
        """Send a phase patch, and report it to the observers if it was applied."""
        body = GuardedBody(patch, may_write, is_patch=True)
        pod, phase = attempt.decision.pod, str(patch["status"]["phase"])
        try:
            attempt.patched_version = await self._send_write("patch", pod, body, "/status")
        except ApiError as error:
            if error.is_conflict and attempt.is_patch_unconfirmed:
                # The conflict may be with this attempt's own earlier patch.
                attempt.is_patch_unconfirmed = False
                stale_version = patch["metadata"]["resourceVersion"]
                if await self._wait_for_phase(pod.uid, stale_version) == phase:
                    self._report_phase(attempt, phase, confirmed=False)
            elif body.was_sent and not _is_definite_rejection(error):
                attempt.is_patch_unconfirmed = True
            raise
        attempt.is_patch_unconfirmed = False
        self._report_phase(attempt, phase, confirmed=True)

    async def _wait_for_phase(self, uid: str, stale_version: object) -> str | None:
        """Return the pod's phase once its cached version is not `stale_version`, or on timeout."""
        deadline = get_loop_time() + _CACHE_TIMEOUT_SECONDS
        while (pod := self._index.find_pod(uid)) and get_loop_time() < deadline:
            if pod.resource_version != stale_version:
                break
            await asyncio.sleep(_CACHE_POLL_INTERVAL_SECONDS)
        return pod.phase if pod else None

    def _report_phase(self, attempt: Attempt, phase: str, *, confirmed: bool) -> None:
        attempt.patched_phase = phase
        for observer in self._observers:
            observer.on_phase_set(attempt.decision, phase, confirmed=confirmed)

    async def _delete(
        self, attempt: Attempt, may_write: WriteCheck, *, is_forced: bool = True
    ) -> None:
        pod = attempt.decision.pod
        resource_version = attempt.patched_version or pod.resource_version
        # The API server ignores query parameters when a DELETE has a body.
        options: dict[str, object] = {
            "preconditions": {"uid": pod.uid, "resourceVersion": resource_version}
        }
        if is_forced:
            options["gracePeriodSeconds"] = 0
        await self._send_final_write(attempt, "delete", GuardedBody(options, may_write))

    async def _remove_finalizers(self, attempt: Attempt, may_write: WriteCheck) -> None:
        pod, remedy_target = attempt.decision.pod, attempt.decision.remedy_target
        finalizers = remedy_target.finalizers if remedy_target else ()
        metadata = {
            "uid": pod.uid,
            "resourceVersion": pod.resource_version,
            "$deleteFromPrimitiveList/finalizers": finalizers,
        }
        # Patch `pods/status`, because the `patch pods` permission also allows changing images.
        body = GuardedBody({"metadata": metadata}, may_write, is_patch=True)
        await self._send_final_write(attempt, "patch", body, "/status")

    async def _send_final_write(
        self, attempt: Attempt, verb: str, body: GuardedBody, subresource: str = ""
    ) -> None:
        """Send the action's last write. If its result is unknown, record that in `attempt`."""
        try:
            await self._send_write(verb, attempt.decision.pod, body, subresource)
        except BaseException as error:
            if body.was_sent and not _is_definite_rejection(error):
                is_first = attempt.delete_outcome is DeleteOutcome.KNOWN
                if is_first:
                    attempt.outcome_unknown_since = get_loop_time()
                is_likely_ours = is_first and _is_reply_lost(error)
                attempt.delete_outcome = (
                    DeleteOutcome.LIKELY_PODGC if is_likely_ours else DeleteOutcome.UNATTRIBUTED
                )
            raise

    async def _send_write(
        self, verb: str, pod: Pod, body: GuardedBody, subresource: str = ""
    ) -> str:
        """Send one write, and return the pod's resourceVersion from the response."""
        path = build_api_path("pods", pod.name, namespace=pod.namespace) + subresource
        metadata = (await self._writer.send(verb, path, body, types.AnyObject)).metadata
        if metadata.uid != pod.uid or not metadata.resource_version:
            raise ApiError(f"the response to the {verb} is not the pod {pod.namespaced_name}")
        return metadata.resource_version


class DryRunExecutor:
    """Replaces `Executor` in a dry run. It makes the same live reads, but has no `Writer`."""

    def __init__(self, checks: LiveChecks) -> None:
        self._checks = checks

    @retry_transient
    async def execute(self, attempt: Attempt, may_write: WriteCheck) -> AttemptResult:
        is_valid = await _validate_attempt(self._checks, attempt)
        return AttemptResult.DONE if is_valid else AttemptResult.CONTRADICTED


async def _validate_attempt(checks: LiveChecks, attempt: Attempt) -> bool:
    """Narrow `attempt.decision` to the part that live reads support. Return False if none."""
    decision = await checks.validate_decision(attempt.decision)
    attempt.decision = decision or attempt.decision
    return decision is not None


def _is_definite_rejection(error: BaseException) -> bool:
    """Return True if `error` proves that a write was not applied. A 5xx or a timeout does not."""
    return isinstance(error, ApiError) and (not error.is_transient or error.code == 429)


def _is_reply_lost(error: BaseException) -> bool:
    return isinstance(error, ApiError) and error.code == NO_RESPONSE and not error.is_misconfigured


GET_NODES = Permission("get", "nodes")
# The remedy for any other cause is Action.DELETE_GRACEFULLY.
_ACTION_BY_CAUSE = {
    causes.SIDECAR.name: Action.SUCCEED_AND_DELETE,
    causes.FINALIZER.name: Action.RELEASE,
    causes.NODE_UNREACHABLE.name: Action.FAIL_AND_DELETE,
}


def get_required_permissions(
    action: Action,
    namespace: str | None,
    reads_node: bool = False,
    finalizers: tuple[str, ...] = (),
) -> list[Permission]:
    """Return the permissions for the writes of `action`, and for the live reads before them."""
    permissions = [] if action is Action.RELEASE else [Permission("delete", "pods", namespace)]
    if action not in (Action.DELETE, Action.DELETE_GRACEFULLY):
        permissions.append(Permission("patch", "pods", namespace, "status"))
    if reads_node:
        permissions.append(GET_NODES)
    if JOB_TRACKING_FINALIZER in finalizers:
        permissions.append(Permission("get", "jobs", namespace))
    return permissions


def get_decision_permissions(
    decisions: Iterable[Decision], namespace: str | None
) -> list[Permission]:
    permissions = []
    for action, reads_node, finalizers in dict.fromkeys(
        (d.action, depends_on_node(d), d.remedy_target.finalizers if d.remedy_target else ())
        for d in decisions
    ):
        permissions += get_required_permissions(action, namespace, reads_node, finalizers)
    return permissions


def get_remedy_permissions(policy: Policy, namespace: str | None) -> list[Permission]:
    permissions = []
    for remedy in policy.remedies or ():
        action = _ACTION_BY_CAUSE.get(remedy.cause, Action.DELETE_GRACEFULLY)
        reads_node, finalizers = action is Action.FAIL_AND_DELETE, remedy.finalizers or ()
        permissions += get_required_permissions(action, namespace, reads_node, finalizers)
    return permissions


def get_archive_permissions(namespace: str | None) -> list[Permission]:
    return [
        Permission("get", "pods", namespace),
        Permission("get", "pods", namespace, "log"),
        Permission("list", "events", namespace),
        Permission("watch", "events", namespace),
    ]
