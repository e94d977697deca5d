"""A fair work queue with priorities and back-off, and the rate limiter for --qps."""

import asyncio
from collections import Counter, OrderedDict
from collections.abc import Callable, Hashable, Iterable

from aiolimiter import AsyncLimiter

from podgc.util.asyncio import wait_with_timeout
from podgc.util.backoff import Backoff

# Per priority. A namespace may occupy as many workers as remain free: half of them if it is alone,
# a third beside one other namespace, and so on. Hanging requests thus never occupy every worker.
_WORKER_COUNT = 48
# A namespace with no running key may exceed _WORKER_COUNT, up to this total.
_MAX_RUNNING_COUNT = 96
_BURST_SECONDS = 0.1

# Maps each namespace, in round-robin order, to the ordered set of its queued keys.
type _Tier[K] = OrderedDict[str, OrderedDict[K, None]]


class _WorkerPool[K]:
    """The queued keys and the worker usage of one priority."""

    def __init__(self) -> None:
        # The second tier has the deferred and failed keys. It is served if no other key may start.
        self.tiers: tuple[_Tier[K], _Tier[K]] = OrderedDict(), OrderedDict()
        self.running_by_namespace: Counter[str] = Counter()
        self.running_count = 0

    def pop(self) -> K | None:
        if self.running_count >= _MAX_RUNNING_COUNT:
            return None
        share, running = max(_WORKER_COUNT - self.running_count, 1), self.running_by_namespace
        for tier in self.tiers:
            while tier:
                namespace = next((name for name in tier if running.get(name, 0) < share), None)
                if namespace is None:
                    break
                if keys := tier[namespace]:
                    tier.move_to_end(namespace)
                    return keys.popitem(last=False)[0]
                del tier[namespace]
        return None


class WorkQueue[K: Hashable]:
    """Holds each key at most once, and serves the namespaces of a priority round-robin.

    Each priority has its own workers, so a saturated priority delays no other. A consumer calls
    `pop`, then `mark_running` and `mark_done` around the processing of the key.
    """

    def __init__(self, priorities: Iterable[str], backoff_seconds: tuple[float, float]) -> None:
        """`priorities` start with the highest. `backoff_seconds` is (initial, maximum)."""
        self._pools = {priority: _WorkerPool[K]() for priority in priorities}
        self._backoff_seconds = backoff_seconds
        self._queued: dict[K, tuple[_Tier[K], str]] = {}
        self._running: dict[K, tuple[_WorkerPool[K], str]] = {}
        self._timers: dict[K, asyncio.TimerHandle] = {}
        self._backoffs: dict[K, Backoff] = {}
        self._changed = asyncio.Event()

    @property
    def running_count(self) -> int:
        return len(self._running)

    @property
    def is_idle(self) -> bool:
        """Whether no key is queued or running. Delayed keys do not count."""
        return not (self._queued or self._running)

    def add(self, key: K, namespace: str, priority: str, *, is_deferred: bool = False) -> None:
        """Queue `key`, replacing its earlier position or delay.

        Deferred keys and keys that have failed follow all other keys of `priority`.
        """
        self.add_all([(key, namespace)], priority, is_deferred=is_deferred)

    def add_all(
        self, items: Iterable[tuple[K, str]], priority: str, *, is_deferred: bool = False
    ) -> None:
        """Like `add` for each (key, namespace) in `items`, but cheaper for a large plan."""
        tiers, queued = self._pools[priority].tiers, self._queued
        for key, namespace in items:
            if key in queued or key in self._timers:
                self.discard(key)
            tier = tiers[is_deferred or key in self._backoffs]
            if namespace not in tier:
                tier[namespace] = OrderedDict()
            tier[namespace][key] = None
            queued[key] = tier, namespace
        self.notify()

    def delay(self, key: K, seconds: float, requeue: Callable[[K], None]) -> None:
        """Call `requeue(key)` after `seconds`, unless `key` is added or discarded before that."""
        self.discard(key)
        self._timers[key] = asyncio.get_running_loop().call_later(seconds, requeue, key)

    def record_failure(self, key: K) -> float:
        """Return the seconds of back-off for `key`, which double until `forget` is called."""
        return self._backoffs.setdefault(key, Backoff(*self._backoff_seconds)).get_next_delay()

    def discard(self, key: K) -> None:
        """Remove `key` if it is queued, and cancel its delay. Its failure count is retained."""
        if timer := self._timers.pop(key, None):
            timer.cancel()
        if position := self._queued.pop(key, None):
            tier, namespace = position
            del tier[namespace][key]
            if not tier[namespace]:
                del tier[namespace]

    def forget(self, key: K) -> None:
        """Discard `key` and reset its failure count."""
        self.discard(key)
        self._backoffs.pop(key, None)

    def clear(self, priority: str) -> None:
        """Remove the queued keys of `priority`.

        The round-robin order is retained, so frequent refills cannot starve a namespace.
        """
        for tier in self._pools[priority].tiers:
            for namespace, keys in list(tier.items()):
                if not keys:
                    del tier[namespace]
                for key in keys:
                    del self._queued[key]
                keys.clear()
        self.notify()

    def pop(self) -> K | None:
        """Remove and return the next key for which a worker is free, or return None."""
        for pool in self._pools.values():
            if (key := pool.pop()) is not None:
                del self._queued[key]
                if not self._queued:
                    self.notify()
                return key
        return None

    def mark_running(self, key: K, namespace: str, priority: str) -> None:
        pool = self._pools[priority]
        pool.running_by_namespace[namespace] += 1
        pool.running_count += 1
        self._running[key] = pool, namespace

    def mark_done(self, key: K) -> None:
        """Release the worker that `key` occupies."""
        pool, namespace = self._running.pop(key)
        pool.running_count -= 1
        pool.running_by_namespace[namespace] -= 1
        if not pool.running_by_namespace[namespace]:
            del pool.running_by_namespace[namespace]
        self.notify()

    def notify(self) -> None:
        """Wake the tasks that wait on this queue, so that they evaluate their conditions again."""
        self._changed.set()
        self._changed.clear()

    async def wait_for_change(self, timeout: float) -> None:
        """Wait for the next `notify`. Do not await between checking a condition and this call."""
        await wait_with_timeout(timeout, self._changed.wait())

    async def wait_until(self, condition: Callable[[], bool]) -> None:
        """Return when `condition()` is true. It is evaluated now and after each `notify`."""
        while not condition():
            await self._changed.wait()

    async def join(self) -> None:
        """Wait until no key is queued or running."""
        await self.wait_until(lambda: self.is_idle)


class RateLimiter:
    def __init__(self, qps: float) -> None:
        """A `qps` of 0 disables the limit."""
        burst = max(1, qps * _BURST_SECONDS)
        self._limiter = AsyncLimiter(burst, burst / qps) if qps else None
        self._waiter_count = 0

    async def acquire(self) -> None:
        if self._limiter:
            self._waiter_count += 1
            try:
                await self._limiter.acquire()
            finally:
                self._waiter_count -= 1

    async def acquire_when_idle(self, heartbeat: Callable[[], None]) -> None:
        """Acquire a token that no `acquire` is waiting for. Call `heartbeat` during the wait."""
        while self._limiter and (self._waiter_count or not self._limiter.has_capacity()):
            heartbeat()
            await asyncio.sleep(self._limiter.time_period)
        await self.acquire()
