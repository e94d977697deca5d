"""tests/unit/controller/test_deletion_queue.py also covers priorities, fairness and back-off."""

import asyncio

import pytest

from podgc.util.workqueue import RateLimiter, WorkQueue

pytestmark = pytest.mark.looptime


async def test_adding_a_key_again_moves_it_and_cancels_its_delay():
    queue, requeued = WorkQueue(["high", "low"], (1, 60)), []
    queue.delay("a", 1, requeued.append)
    queue.add("a", "default", "low")
    queue.add("b", "default", "low")
    queue.add("b", "default", "high")
    await asyncio.sleep(2)
    assert (list(iter(queue.pop, None)), requeued) == (["b", "a"], [])


async def test_join_waits_for_queued_and_running_keys():
    queue = WorkQueue(["only"], (1, 60))
    queue.add("a", "default", "only")
    join = asyncio.create_task(queue.join())
    await asyncio.sleep(1)
    queue.mark_running(queue.pop(), "default", "only")
    await asyncio.sleep(1)
    assert not join.done()
    queue.mark_done("a")
    await asyncio.wait_for(join, 1)


async def test_idle_acquire_waits_until_no_other_task_needs_a_token():
    limiter, order = RateLimiter(8), []

    async def send_deletes():
        for _ in range(50):
            await limiter.acquire()
            order.append("delete")

    async def send_event():
        await limiter.acquire_when_idle(lambda: None)
        order.append("event")

    await asyncio.gather(send_deletes(), send_event())
    assert order == ["delete"] * 50 + ["event"]
