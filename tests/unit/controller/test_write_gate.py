"""The write gate's reasons, and its separation of checks from requests."""

import asyncio
from types import SimpleNamespace

import pytest

from podgc.controller.attempt import BlockReason
from podgc.controller.manager import Controller, ControllerOptions
from podgc.controller.reconciler import Triggers
from podgc.kube.leader_election import LeaseState
from podgc.model import Rule
from podgc.planning.decisions import Decision
from podgc.planning.index import ClusterIndex
from tests.support.objects import add_owner
from tests.support.planning import NOW, convert_object, load_policy
from tests.support.scripted import make_versioned_pod

pytestmark = pytest.mark.looptime
POD = make_versioned_pod("p", age=7200)
DECISION = Decision(convert_object(POD), Rule.TTL, None)


def make_controller():
    """Return a controller whose gate allows DECISION."""
    index = ClusterIndex.from_objects(
        load_policy("namespaceAnnotations: false"), [DECISION.pod], []
    )
    reader = SimpleNamespace(clock=SimpleNamespace(now=lambda: NOW))
    controller = Controller(reader, object(), index, Triggers(), ControllerOptions())
    controller.queue.has_complete_plan = True
    controller.cache.freshness.record_confirmation("pods")
    return controller


@pytest.mark.parametrize(
    ("attribute", "value", "expected"),
    [
        ("elector", SimpleNamespace(get_state=lambda: LeaseState.LEADING), None),
        ("elector", SimpleNamespace(get_state=lambda: LeaseState.RENEWAL_LATE), "not-leader"),
        ("elector", SimpleNamespace(get_state=lambda: LeaseState.NOT_LEADING), "not-leader"),
        ("controls", SimpleNamespace(is_stopped=True, brake_reason=BlockReason.BRAKED), "stopped"),
        ("controls", SimpleNamespace(is_stopped=False, brake_reason=BlockReason.BRAKED), "braked"),
        ("is_shutting_down", True, "stopped"),
        ("get_pause_reason", lambda: BlockReason.LOG_BACKLOG, "log-backlog"),
        ("archiver", SimpleNamespace(allows_deletion=lambda _: False), "archive-pending"),
        ("selected_uids", {"other"}, "not-selected"),
    ],
)
async def test_check_returns_the_reason(attribute, value, expected):
    gate = make_controller().gate
    assert gate.check(DECISION) is None
    setattr(gate, attribute, value)
    assert gate.check(DECISION) == expected


async def test_owner_is_blocked_while_its_dependent_exists():
    controller = make_controller()
    dependent = add_owner(POD, make_versioned_pod("dependent"))
    controller.cache.cluster_index.upsert_pod(convert_object(dependent))
    assert controller.gate.check(DECISION) is BlockReason.DEPENDENTS


async def test_stale_cache_is_read_only_on_an_explicit_request():
    controller = make_controller()
    read_request = controller.cache.freshness.requests["pods"]
    await asyncio.sleep(7)

    assert controller.gate.check(DECISION) is BlockReason.CACHE_STALE
    assert not read_request.is_set()
    controller.gate.request_prerequisites(DECISION, BlockReason.CACHE_STALE)
    assert read_request.is_set()


@pytest.mark.parametrize("is_blocked", [False, True])
async def test_running_attempt_is_checked_again_as_its_request_is_sent(is_blocked):
    controller = make_controller()
    queue = controller.queue
    queue.replace_plan("retention", [DECISION], 0)
    attempt = queue.start(queue.pop())
    if is_blocked:
        controller.gate.selected_uids = set()
    assert controller._dispatcher._may_send(attempt) is not is_blocked
