"""Reports each change to a pod as a log line and, for some rules, as a Kubernetes Event.

Events are written for node rules and remedies, which act on pods that have not terminated.
"""

import asyncio
from collections.abc import Callable

from podgc.controller.attempt import AttemptResult, Observer
from podgc.kube import types
from podgc.kube.client import GuardedBody, WriteBlockedError, WriteCheck, Writer
from podgc.kube.clock import ServerClock
from podgc.kube.errors import ApiError
from podgc.kube.transport import build_api_path
from podgc.model import Rule
from podgc.planning.decisions import Action, Decision
from podgc.util.asyncio import wait_with_timeout
from podgc.util.logging import log
from podgc.util.time import format_time
from podgc.util.workqueue import RateLimiter

# These strings are part of the public `event` field of the log.
_SKIP_REASONS = {
    Action.RELEASE: "its Job may still exist",
    Action.SUCCEED_AND_DELETE: "its Job has not recorded the success",
}


class DeletionLogger(Observer):
    """Logs the result of each decision. Without an archive, this is the only record of a pod."""

    def __init__(self, *, dry_run: bool) -> None:
        self._deleted_event = "pod would be deleted" if dry_run else "pod deleted"
        self._released_event = "pod would be released" if dry_run else "pod released"

    def on_deleted(self, decision: Decision, lag: float, confirmed: bool) -> None:
        event = self._released_event if decision.action is Action.RELEASE else self._deleted_event
        log.info(
            event, **_get_detail_fields(decision), **({} if confirmed else {"confirmed": False})
        )

    def on_phase_set(self, decision: Decision, phase: str, *, confirmed: bool) -> None:
        unconfirmed = {} if confirmed else {"confirmed": False}
        log.info("pod phase set", **_get_detail_fields(decision), newPhase=phase, **unconfirmed)

    def on_deleted_unattributed(self, decision: Decision) -> None:
        log.info("pod gone after a failed delete", **_get_detail_fields(decision), confirmed=False)

    def on_failed(self, decision: Decision, error: ApiError) -> None:
        log.warning(
            "delete failed", **_get_identity_fields(decision), code=error.code, error=str(error)
        )

    def on_skipped(self, decision: Decision, result: AttemptResult) -> None:
        if result is AttemptResult.CONTRADICTED:
            reason = _SKIP_REASONS.get(decision.action, "its node is not as the cache shows it")
            log.warning(f"pod kept: {reason}", **_get_identity_fields(decision))


def _get_identity_fields(decision: Decision) -> dict[str, str | None]:
    pod = decision.pod
    return {
        "namespace": pod.namespace,
        "pod": pod.name,
        "uid": pod.uid,
        "node": pod.node,
        "rule": str(decision.rule),
    }


def _get_detail_fields(decision: Decision) -> dict[str, object]:
    pod, limit, termination = decision.pod, decision.limit, decision.pod.termination
    fields: dict[str, object] = {
        **_get_identity_fields(decision),
        "owner": pod.owner and str(pod.owner),
        "limit": limit and str(limit),
        "limitSource": limit and limit.source,
        "phase": pod.phase,
        "status": pod.status,
        "outcome": termination and str(termination.outcome),
        "finishedAt": termination and format_time(pod.finished_at),
        "reason": (termination and (termination.reason or termination.disruption_reason)) or None,
        "message": (termination and termination.message) or None,
        "terminationMessage": (termination and termination.termination_message) or None,
        "exits": [
            {"container": e.container, "code": e.code, "reason": e.reason, "sidecar": e.sidecar}
            for e in (termination.exits if termination else ())
        ],
    }
    if remedy_target := decision.remedy_target:
        finding = remedy_target.finding
        fields["stuck"] = finding.cause.name
        fields["stuckSince"] = format_time(finding.since)
        fields["stuckDetail"] = finding.detail or None
        fields["finalizers"] = list(remedy_target.finalizers) or None
    elif pod.applied_remedy:
        fields["stuck"] = pod.applied_remedy
    return fields


_MAX_QUEUE_LENGTH = 1000
_HEARTBEAT_INTERVAL_SECONDS = 60
_REQUEST_TIMEOUT_SECONDS = 5
_NAMESPACE_TERMINATING_MESSAGE = "because it is being terminated"
# The Event reason and the explanation in its message, by rule.
_EVENT_TEXT_BY_RULE = {
    Rule.OUT_OF_SERVICE: ("OutOfService", "it was terminating on the out-of-service node {node}"),
    Rule.ORPHANED: ("Orphaned", "its node {node} no longer exists"),
    Rule.UNSCHEDULED: ("Unscheduled", "it was terminating and had no node"),
}


class EventRecorder(Observer):
    """Writes Kubernetes Events on a best-effort basis.

    An Event uses a rate limit token only when no delete needs it, and is not retried on failure.
    """

    def __init__(
        self, writer: Writer, rate_limiter: RateLimiter, clock: ServerClock, may_write: WriteCheck
    ) -> None:
        self._writer, self._rate_limiter, self._clock, self._may_write = (
            writer,
            rate_limiter,
            clock,
            may_write,
        )
        self._queue: asyncio.Queue[tuple[Decision, str, float]] = asyncio.Queue(_MAX_QUEUE_LENGTH)

    def on_deleted(self, decision: Decision, lag: float, confirmed: bool) -> None:
        remedy_target = decision.remedy_target
        if remedy_target and remedy_target.finalizers:
            self._enqueue_event(decision, f"Released from {', '.join(remedy_target.finalizers)}")
        elif decision.action is Action.FAIL_AND_DELETE and confirmed:
            self._enqueue_event(decision, "Phase set to Failed. Deleted")
        elif remedy_target or decision.rule in _EVENT_TEXT_BY_RULE or decision.pod.applied_remedy:
            self._enqueue_event(decision, "Deleted")

    def on_phase_set(self, decision: Decision, phase: str, *, confirmed: bool) -> None:
        # FAIL_AND_DELETE deletes the pod immediately, so one Event reports both writes.
        if decision.action is not Action.FAIL_AND_DELETE:
            self._enqueue_event(decision, f"Phase set to {phase}")

    def on_left_undeleted(self, decision: Decision, phase: str) -> None:
        if decision.action is Action.FAIL_AND_DELETE:
            self._enqueue_event(decision, f"Phase set to {phase}")

    def _enqueue_event(self, decision: Decision, change: str) -> None:
        try:
            self._queue.put_nowait((decision, change, self._clock.now()))
        except asyncio.QueueFull:
            log.warning("event not written", error="the Event queue is full")

    async def run(self, heartbeat: Callable[[], None]) -> None:
        while True:
            heartbeat()
            if queued := await wait_with_timeout(_HEARTBEAT_INTERVAL_SECONDS, self._queue.get()):
                await self._rate_limiter.acquire_when_idle(heartbeat)
                await self._write_event(*queued)
                self._queue.task_done()

    async def _write_event(self, decision: Decision, change: str, changed_at: float) -> None:
        namespace = decision.pod.namespace
        body = GuardedBody(_build_event(decision, change, format_time(changed_at)), self._may_write)
        try:
            path = build_api_path("events", namespace=namespace)
            await self._writer.send(
                "create", path, body, types.AnyObject, timeout=_REQUEST_TIMEOUT_SECONDS
            )
        except WriteBlockedError:
            log.warning("event not written", error="writes are paused")
        except ApiError as error:
            # A terminating or deleted namespace rejects new Events, which is not worth a warning.
            if not (
                _NAMESPACE_TERMINATING_MESSAGE in str(error)
                or error.is_not_found("namespaces", namespace)
            ):
                log.warning("event not written", error=str(error))

    async def flush(self, timeout: float) -> None:
        await wait_with_timeout(timeout, self._queue.join())


def _describe_change(decision: Decision, change: str) -> tuple[str, str]:
    """Return the Event's reason and message. `change` begins the message."""
    prefix = f"{change} by podgc (rule {decision.rule})"
    if remedy_target := decision.remedy_target:
        cause, since = remedy_target.finding.cause, format_time(remedy_target.finding.since)
        return "Stuck", f"{prefix}: {cause.name} since {since}: {cause.description}"
    if decision.rule not in _EVENT_TEXT_BY_RULE:
        remedy = decision.pod.applied_remedy
        return "Stuck", f"{prefix}: the {remedy} remedy had set its phase to Succeeded"
    reason, explanation = _EVENT_TEXT_BY_RULE[decision.rule]
    return reason, f"{prefix}: {explanation.format(node=decision.pod.node)}"


def _build_event(decision: Decision, change: str, timestamp: str) -> dict[str, object]:
    pod = decision.pod
    reason, message = _describe_change(decision, change)
    return {
        "metadata": {"generateName": f"{pod.name[:50].rstrip('.-')}-"},
        "involvedObject": {
            "apiVersion": "v1",
            "kind": "Pod",
            "namespace": pod.namespace,
            "name": pod.name,
            "uid": pod.uid,
        },
        "type": "Warning",
        "reason": reason,
        "message": message,
        "source": {"component": "podgc"},
        "firstTimestamp": timestamp,
        "lastTimestamp": timestamp,
        "count": 1,
    }
