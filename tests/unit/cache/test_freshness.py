import pytest

from podgc.cache.freshness import CacheFreshness
from podgc.util.asyncio import get_loop_time, wait_with_timeout
from podgc.util.time import NEVER


@pytest.mark.looptime
@pytest.mark.parametrize(("due_in", "requested_after"), [(60, 57), (5, None), (NEVER, None)])
async def test_read_is_requested_before_a_ttl_unless_the_last_suffices(due_in, requested_after):
    freshness, started_at = CacheFreshness(), get_loop_time()
    freshness.record_confirmation("pods")
    freshness.schedule_renewal(due_in)
    is_requested = await wait_with_timeout(100, freshness.requests["pods"].wait())
    assert (round(get_loop_time() - started_at) if is_requested else None) == requested_after
