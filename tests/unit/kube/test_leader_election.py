"""Leader election, on a simulated event loop clock."""

import asyncio

import pytest

from podgc.errors import PodgcError
from podgc.kube.errors import ApiError
from podgc.kube.leader_election import (
    REQUEST_TIMEOUT_SECONDS,
    LeaderElector,
    Lease,
    LeaseSpec,
    LeaseState,
)
from tests.support.scripted import get_loop_time, run_tasks

pytestmark = pytest.mark.looptime


class ScriptedLeaseLock:
    name = "podgc"

    def __init__(self, spec=None):
        self.lease = spec and Lease({}, spec)
        # The fault to inject into each of the next writes.
        self.faults = []

    async def read(self):
        return self.lease

    def format_timestamp(self):
        return str(get_loop_time())

    async def write(self, spec, annotations, current):
        fault = self.faults.pop(0) if self.faults else None
        if fault in ("refused", "timeout", "hang"):
            await asyncio.sleep(
                {"refused": 0, "timeout": REQUEST_TIMEOUT_SECONDS, "hang": 999}[fault]
            )
            raise ApiError(fault)
        if current is not self.lease:
            raise ApiError("conflict", 409)
        written = self.lease = Lease({}, spec)
        if fault == "lost reply":
            raise ApiError(fault)
        if fault == "slow reply":
            await asyncio.sleep(2.5)
        return written


def make_elector(lock):
    return LeaderElector(lock, lambda annotations, _: annotations, lambda _: None, lambda: None)


async def make_leader(lock):
    elector = make_elector(lock)
    await elector.acquire()
    return elector


@pytest.mark.parametrize(
    ("spec", "wait_seconds", "transitions"),
    [
        (None, 0, 0),
        (LeaseSpec("", 1, lease_transitions=3), 0, 4),
        (LeaseSpec("another", 15), 16, 1),
        (LeaseSpec("another", 40), 41, 1),
        # An operator can block podgc by writing a placeholder holder with a long duration.
        (LeaseSpec("emergency-stop", 600), 601, 1),
        (LeaseSpec("another"), 16, 1),
        (LeaseSpec("another", 15, renew_time="1999-01-01T00:00:00.000000Z"), 16, 1),
    ],
)
async def test_lease_is_acquired_when_free_or_observed_to_expire(spec, wait_seconds, transitions):
    lock, started_at = ScriptedLeaseLock(spec), get_loop_time()
    elector = await make_leader(lock)
    assert get_loop_time() - started_at == pytest.approx(wait_seconds)
    assert lock.lease.spec.holder_identity == elector.identity
    assert lock.lease.spec.lease_transitions == transitions


async def test_deleted_lease_must_expire_before_acquisition():
    lock, started_at = ScriptedLeaseLock(LeaseSpec("another", 15)), get_loop_time()
    asyncio.get_running_loop().call_later(2, setattr, lock, "lease", None)
    await make_leader(lock)
    assert get_loop_time() - started_at > 15


@pytest.mark.parametrize(
    ("age", "expected_state"),
    [
        (2.9, LeaseState.LEADING),
        (3.1, LeaseState.RENEWAL_LATE),
        (4.9, LeaseState.RENEWAL_LATE),
        (5.1, LeaseState.RENEWAL_OVERDUE),
        (9.9, LeaseState.RENEWAL_OVERDUE),
        (10.1, LeaseState.NOT_LEADING),
    ],
)
async def test_state_depends_on_send_time_of_last_renewal(age, expected_state):
    lock = ScriptedLeaseLock()
    lock.faults = ["slow reply"]
    elector = await make_leader(lock)
    await asyncio.sleep(age - 2.5)
    assert elector.get_state() is expected_state


@pytest.mark.parametrize(
    "faults", [[], ["lost reply"], ["refused"] * 8, ["timeout"] * 2, ["slow reply"] * 5], ids=str
)
async def test_leader_survives_transient_faults_without_failover(faults):
    lock = ScriptedLeaseLock()
    leader, standby = await make_leader(lock), make_elector(lock)
    lock.faults = list(faults)
    async with run_tasks(leader.renew_until_lost(), standby.acquire()):
        await asyncio.sleep(60)
        assert (leader.get_state(), standby.is_leader()) == (LeaseState.LEADING, False)


@pytest.mark.parametrize("fault", ["refused", "timeout", "hang"])
async def test_leadership_is_lost_ten_seconds_after_last_renewal(fault):
    lock = ScriptedLeaseLock()
    leader, started_at = await make_leader(lock), get_loop_time()
    lock.faults = [fault] * 100
    with pytest.raises(PodgcError, match="lost the Lease podgc"):
        await leader.renew_until_lost()
    assert get_loop_time() - started_at == pytest.approx(10)


async def test_leadership_is_lost_at_next_renewal_if_holder_changed():
    lock = ScriptedLeaseLock()
    leader, started_at = await make_leader(lock), get_loop_time()
    taken = lock.lease = Lease({}, LeaseSpec("another", 15))
    with pytest.raises(PodgcError, match="lost the Lease"):
        await leader.renew_until_lost()
    await leader.release()
    assert get_loop_time() - started_at == pytest.approx(2)
    assert lock.lease is taken
    assert not leader.is_leader()


@pytest.mark.parametrize(
    ("holder", "fault", "expected_holder"),
    [(None, None, ""), (None, "lost reply", ""), ("another", None, "another")],
)
async def test_release_clears_only_own_lease_even_if_response_was_lost(
    holder, fault, expected_holder
):
    lock = ScriptedLeaseLock(holder and LeaseSpec(holder, 15))
    lock.faults, elector = [fault], make_elector(lock)
    async with run_tasks(elector.acquire()):
        await asyncio.sleep(0.5)
    await elector.release()
    assert lock.lease.spec.holder_identity == expected_holder
    assert not elector.is_leader()
