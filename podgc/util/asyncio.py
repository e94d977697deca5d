"""Runs coroutines concurrently.

Unlike asyncio.TaskGroup, these functions raise the first exception itself, not an ExceptionGroup.
"""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine, Iterable
from contextlib import asynccontextmanager, suppress


def get_loop_time() -> float:
    """Return the event loop's monotonic time, which its timers use."""
    return asyncio.get_running_loop().time()


@asynccontextmanager
async def run_in_background[T](
    *coroutines: Coroutine[object, object, T],
) -> AsyncIterator[list[asyncio.Task[T]]]:
    """Run `coroutines` as tasks. On exit, cancel the unfinished tasks and wait for them."""
    tasks = [asyncio.create_task(coroutine) for coroutine in coroutines]
    try:
        yield tasks
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)


async def wait_with_timeout[T](timeout: float, awaitable: Awaitable[T]) -> T | None:
    """Return the result of `awaitable`, or cancel it and return None after `timeout` seconds."""
    with suppress(TimeoutError):
        async with asyncio.timeout(timeout):
            return await awaitable
    return None


async def run_until_first_completes(*coroutines: Coroutine[object, object, object]) -> None:
    """Wait for one of `coroutines` to complete, cancel the others, and propagate its exception."""
    async with run_in_background(*coroutines) as tasks:
        done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    for task in done:
        task.result()


async def gather_or_cancel[T](*coroutines: Coroutine[object, object, T]) -> list[T]:
    """Return the results of `coroutines`. If one raises, cancel the others and propagate."""
    async with run_in_background(*coroutines) as tasks:
        return await asyncio.gather(*tasks)


async def map_concurrently[A, T](
    function: Callable[[A], Awaitable[T]], items: Iterable[A], concurrency: int = 32
) -> list[T]:
    """Call `function` on each item, `concurrency` at a time. Return results in completion order."""
    remaining, results = iter(items), []

    async def run_worker() -> None:
        for item in remaining:
            results.append(await function(item))

    await gather_or_cancel(*(run_worker() for _ in range(concurrency)))
    return results
