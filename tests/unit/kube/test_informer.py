"""The informer's state machine, on a simulated clock."""

import asyncio
import contextlib
from itertools import pairwise
from types import SimpleNamespace

import pytest

from podgc.kube.errors import ApiError
from podgc.kube.informer import Informer
from podgc.kube.lister_watcher import ListHead
from podgc.util.backoff import JITTER
from tests.support.scripted import ScriptedListerWatcher, run_tasks

pytestmark = pytest.mark.looptime
RECONNECT_SEQUENCE = ["BACKING_OFF", "CATCHING_UP"]
RELIST_SEQUENCE = ["LISTING", "CATCHING_UP", "SYNCED", "confirmed"]


def make_item(name):
    return SimpleNamespace(metadata=name)


class InformerFixture(dict):
    """An informer on a scripted ListerWatcher. This object is also its store and its listener."""

    def __init__(self, **options):
        self.notifications, self.errors, self.confirmation_requested = [], [], asyncio.Event()
        self.source = ScriptedListerWatcher(make_item("a"), make_item("b"))
        self.informer = Informer("pods", self.source, self, self, **options)

    def put(self, item):
        self[item.metadata] = item

    def get_key(self, identity):
        return identity

    def drop(self, key):
        del self[key]

    def on_state_changed(self, resource, state):
        self.notifications.append(state.name)

    def on_watch_failed(self, resource, error):
        self.errors.append(str(error))

    def on_confirmed(self, resource, age):
        self.evidence_age = age
        self.notifications.append("confirmed")

    def run(self):
        return self.informer.run(self.confirmation_requested, lambda: None)


@contextlib.asynccontextmanager
async def run_synced_informer(**options):
    """Run an informer until it has synced and its list is too old to serve as evidence."""
    fixture = InformerFixture(**options)
    async with run_tasks(fixture.run()):
        await asyncio.sleep(2)
        assert fixture.notifications == ["CATCHING_UP", "SYNCED", "confirmed"]
        fixture.notifications.clear()
        yield fixture


@pytest.mark.parametrize(
    ("head", "cached", "bookmark", "notifications"),
    [
        pytest.param(ListHead("10", 2), "10", None, ["confirmed"], id="nothing-has-happened"),
        pytest.param(ListHead("50", 2), "10", None, ["confirmed"], id="only-other-kinds-changed"),
        pytest.param(ListHead("50", 2), "40", "40", ["confirmed"], id="a-bookmark-catches-up"),
        pytest.param(ListHead("50", None), "40", "40", ["confirmed"], id="no-count"),
        pytest.param(ListHead("50", 1), "10", None, RECONNECT_SEQUENCE, id="a-deletion-was-missed"),
        pytest.param(ListHead("50", 2), "40", "20", RECONNECT_SEQUENCE, id="an-old-bookmark"),
        pytest.param(
            ListHead("50", 2), "40", None, RELIST_SEQUENCE, id="no-bookmark-proves-nothing"
        ),
        pytest.param(
            ListHead("5", 2), "5", None, ["BACKING_OFF", *RELIST_SEQUENCE], id="etcd-was-restored"
        ),
    ],
)
async def test_requested_confirmation_requires_evidence(head, cached, bookmark, notifications):
    async with run_synced_informer() as fixture:
        source = fixture.source
        source.consistent, source.cached, source.bookmark = head, cached, bookmark
        source.list_version = head.resource_version
        fixture.confirmation_requested.set()
        await asyncio.sleep(7)
    assert fixture.notifications == notifications


async def request_confirmation_after_event(fixture):
    """The watch delivers version 11, stalls, and misses an update with version 12."""
    fixture.source.events.put_nowait(("11", make_item("a")))
    await asyncio.sleep(0.5)
    fixture.source.consistent, fixture.source.cached = ListHead("12", 2), "12"
    fixture.confirmation_requested.set()
    await asyncio.sleep(2)


async def test_recent_event_and_equal_count_do_not_confirm_without_preconditions():
    async with run_synced_informer() as fixture:
        await request_confirmation_after_event(fixture)
    assert fixture.notifications == []


async def test_confirmation_from_recent_event_is_dated_to_that_event():
    async with run_synced_informer(has_preconditions=True) as fixture:
        await request_confirmation_after_event(fixture)
    assert (fixture.notifications, fixture.evidence_age) == (["confirmed"], pytest.approx(0.5))


async def test_confirmation_from_recent_list_is_dated_to_that_list():
    fixture = InformerFixture()
    await fixture.informer.list()
    await asyncio.sleep(0.5)
    fixture.source.consistent, fixture.source.cached = ListHead("12", 2), "12"
    async with run_tasks(fixture.run()):
        await asyncio.sleep(2)
    assert fixture.evidence_age == pytest.approx(0.5)


async def test_confirmation_waits_for_delayed_event():
    async with run_synced_informer() as fixture:
        fixture.source.consistent = ListHead("11", 3)
        fixture.confirmation_requested.set()
        await asyncio.sleep(4)
        assert fixture.notifications == []
        fixture.source.events.put_nowait(("11", make_item("c")))
        await asyncio.sleep(0.1)
    assert (fixture.notifications, list(fixture)) == (["confirmed"], ["a", "b", "c"])


@pytest.mark.parametrize(("count", "notifications"), [(2, []), (1, RECONNECT_SEQUENCE)])
async def test_periodic_check_detects_stalled_watch_without_relist(count, notifications):
    async with run_synced_informer() as fixture:
        fixture.source.consistent, fixture.source.cached = ListHead("50", count), "50"
        await asyncio.sleep(26)
    assert (fixture.notifications, fixture.source.list_count) == (notifications, 1)


@pytest.mark.parametrize(
    ("code", "lists", "resumed_from", "names"),
    [(0, 1, "11", "abc"), (403, 1, "11", "abc"), (503, 1, "11", "abc"), (410, 2, "12", "bd")],
)
async def test_failed_watch_resumes_unless_resource_version_expired(
    code, lists, resumed_from, names
):
    async with run_synced_informer() as fixture:
        source = fixture.source
        source.events.put_nowait(("11", make_item("c")))
        source.events.put_nowait(ApiError("broken", code))
        source.items, source.list_version = [make_item("b"), make_item("d")], "12"
        source.consistent = ListHead(resumed_from, len(names))
        await asyncio.sleep(2)
    assert (source.list_count, source.watched_from[-1]) == (lists, resumed_from)
    assert "".join(fixture) == names
    assert (fixture.notifications[0], fixture.notifications[-2]) == ("BACKING_OFF", "SYNCED")


async def test_repeated_catch_up_timeouts_trigger_relist():
    async with run_synced_informer() as fixture:
        source = fixture.source
        source.items, source.list_version, source.consistent = (
            [make_item("b")],
            "50",
            ListHead("50", 1),
        )
        await asyncio.sleep(120)
    assert (len(fixture.errors), source.list_count, list(fixture)) == (3, 2, ["b"])


async def test_timed_out_watch_is_renewed_without_state_change():
    async with run_synced_informer() as fixture:
        await asyncio.sleep(100)
    assert len(fixture.source.watched_from) >= 4
    assert set(fixture.notifications) == {"confirmed"}


@pytest.mark.parametrize(
    ("retry_after", "delays"), [(0, [1, 2, 4, 8, 16, 30, 30]), (10, [10, 10, 10, 10, 16, 30, 30])]
)
async def test_backoff_doubles_up_to_limit_and_respects_retry_after(retry_after, delays):
    fixture, error = InformerFixture(), ApiError("busy", 429)
    error.retry_after = retry_after
    fixture.source.watch_errors = [error] * 7
    async with run_tasks(fixture.run()):
        await asyncio.sleep(150)
    for (before, after), delay in zip(pairwise(fixture.source.watched_at[:8]), delays, strict=True):
        assert delay - 0.01 <= after - before <= (1 + JITTER) * delay + 0.01


async def test_immediately_closed_watch_is_a_failure():
    fixture = InformerFixture()
    fixture.source.closes_immediately = True
    async with run_tasks(fixture.run()):
        await asyncio.sleep(10)
    assert fixture.errors == ["the server closed the watch immediately"] * 4


async def test_forbidden_first_watch_is_fatal():
    fixture = InformerFixture()
    fixture.source.watch_errors = [ApiError("forbidden", 403)]
    with pytest.raises(ApiError, match="forbidden"):
        await asyncio.wait_for(fixture.run(), 60)


@pytest.mark.parametrize(
    ("codes", "lists", "fails"), [([410] * 2, 3, False), ([410] * 3, 3, True), ([500], 1, True)]
)
async def test_list_restarts_only_after_410_and_at_most_twice(codes, lists, fails):
    fixture = InformerFixture()
    fixture.source.list_errors = [ApiError("no list", code) for code in codes]
    with pytest.raises(ApiError) if fails else contextlib.nullcontext():
        await fixture.informer.list()
    assert fixture.source.list_count == lists


async def test_best_effort_informer_sends_only_one_list_and_long_watches():
    fixture = InformerFixture(is_best_effort=True)
    # A consistent read would see this version as an etcd restore, and cause a relist.
    fixture.source.consistent = ListHead("5", 2)
    async with run_tasks(fixture.run()):
        await asyncio.sleep(300)
    assert (fixture.source.list_count, len(fixture.source.watched_at)) == (1, 3)
    assert (fixture.notifications, list(fixture)) == (["SYNCED"], ["a", "b"])


@pytest.mark.parametrize(("code", "list_count"), [(403, 1), (410, 2)])
async def test_best_effort_informer_retries_failed_first_watch(code, list_count):
    fixture = InformerFixture(is_best_effort=True)
    fixture.source.watch_errors = [ApiError("failed", code)]
    async with run_tasks(fixture.run()):
        await asyncio.sleep(10)
    assert (fixture.source.list_count, len(fixture.source.watched_at)) == (list_count, 2)
    assert fixture.errors == ["failed"]
