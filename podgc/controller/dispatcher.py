"""Passes each due pod from the queue through the write gate to the executor, at the --qps rate."""

import asyncio
from collections.abc import Callable, Sequence
from functools import partial

from podgc.controller.attempt import Attempt, AttemptResult, BlockReason, Observer
from podgc.controller.deletion_queue import DeletionQueue
from podgc.controller.executor import Execute
from podgc.controller.write_gate import WriteGate
from podgc.kube.client import WriteBlockedError
from podgc.kube.errors import ApiError
from podgc.kube.leader_election import LeaseState
from podgc.util.asyncio import get_loop_time
from podgc.util.workqueue import RateLimiter

_RECHECK_INTERVAL_SECONDS = 0.1
_HEARTBEAT_INTERVAL_SECONDS = 30
# With more attempts in flight than this, starting writes in batches costs less CPU than starting
# one after each response.
_BATCH_THRESHOLD_COUNT, _BATCH_INTERVAL_SECONDS = 12, 0.015
_DRAIN_TIMEOUT_SECONDS = 1


class Dispatcher:
    def __init__(
        self,
        queue: DeletionQueue,
        gate: WriteGate,
        execute: Execute,
        rate_limiter: RateLimiter,
        observers: Sequence[Observer],
    ) -> None:
        self._queue, self._gate, self._execute = queue, gate, execute
        self._rate_limiter, self._observers = rate_limiter, observers
        self._tasks: dict[Attempt, asyncio.Task[None]] = {}

    async def run(self, record_heartbeat: Callable[[], None]) -> None:
        async with asyncio.TaskGroup() as workers:
            while True:
                # Select the pod after acquiring the token, because the plan can change meanwhile.
                await self._rate_limiter.acquire()
                record_heartbeat()
                while (attempt := self._start_next_attempt()) is None:
                    await self._wait_for_work()
                    record_heartbeat()
                self._tasks[attempt] = workers.create_task(self._run_attempt(attempt))

    async def drain(self) -> None:
        """Start no more writes, and wait briefly so that those in flight finish and are logged."""
        self._gate.is_shutting_down = True
        if self._tasks:
            await asyncio.wait(self._tasks.values(), timeout=_DRAIN_TIMEOUT_SECONDS)

    def _start_next_attempt(self) -> Attempt | None:
        queue, gate = self._queue, self._gate
        if gate.check_pause():
            return None
        while decision := queue.pop():
            reason = gate.check_pod(decision)
            gate.request_prerequisites(decision, reason)
            if reason is None:
                return queue.start(decision)
            queue.block(decision, reason)
        return None

    async def _wait_for_work(self) -> None:
        # No event signals that the Lease has become overdue during a write, that a late renewal
        # has succeeded, or that the log has drained. Only in these cases is the timeout short.
        is_late = self._gate.lease_state in (LeaseState.RENEWAL_LATE, LeaseState.RENEWAL_OVERDUE)
        must_recheck = self._tasks or is_late or self._gate.check_pause() is BlockReason.LOG_BACKLOG
        await self._queue.work.wait_for_change(
            _RECHECK_INTERVAL_SECONDS if must_recheck else _HEARTBEAT_INTERVAL_SECONDS
        )
        if self._gate.lease_state >= LeaseState.RENEWAL_OVERDUE:
            for task in self._tasks.values():
                task.cancel()
        elif len(self._tasks) > _BATCH_THRESHOLD_COUNT:
            await asyncio.sleep(_BATCH_INTERVAL_SECONDS)

    async def _run_attempt(self, attempt: Attempt) -> None:
        result: AttemptResult | ApiError = AttemptResult.WITHHELD
        try:
            result = await self._execute(attempt, partial(self._may_send, attempt))
        except WriteBlockedError:
            pass
        except ApiError as error:
            result = error
        finally:
            del self._tasks[attempt]
            for observer in self._observers:
                report_result(observer, attempt, result)
            self._queue.finish(attempt, result)

    def _may_send(self, attempt: Attempt) -> bool:
        """The last-moment check, which the client calls as it sends the body of each request."""
        if attempt.patched_version is not None:
            # The phase patch cannot be undone, and has itself removed the pod from the plan.
            return self._gate.check_pause() is None
        decision = self._queue.get_planned_decision(attempt.decision.pod.uid)
        return decision is not None and self._gate.check(decision) is None


def report_result(observer: Observer, attempt: Attempt, result: AttemptResult | ApiError) -> None:
    decision = attempt.decision
    if result is AttemptResult.DONE:
        observer.on_deleted(decision, get_loop_time() - attempt.due_since, confirmed=True)
        return
    if attempt.patched_phase:
        observer.on_left_undeleted(decision, attempt.patched_phase)
    if isinstance(result, ApiError):
        observer.on_failed(decision, result)
    elif result is not AttemptResult.WITHHELD:
        observer.on_skipped(decision, result)
