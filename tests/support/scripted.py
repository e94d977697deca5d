"""Helpers for the tests that run on a simulated clock, without HTTP."""

import asyncio
import contextlib

from podgc.controller.attempt import Observer
from podgc.kube.lister_watcher import ListHead
from tests.support.planning import make_pod


def get_loop_time():
    return asyncio.get_running_loop().time()


@contextlib.asynccontextmanager
async def run_tasks(*coroutines):
    """Run `coroutines` as tasks. On exit, cancel them, raise their errors and check for leaks."""
    before, tasks = asyncio.all_tasks(), [asyncio.create_task(each) for each in coroutines]
    try:
        yield tasks
    finally:
        for task in tasks:
            task.cancel()
        for result in await asyncio.gather(*tasks, return_exceptions=True):
            if isinstance(result, Exception):
                raise result
    assert asyncio.all_tasks() == before


def make_versioned_pod(name, version="1", *args, **options):
    """Return a pod whose uid is `name` and whose resourceVersion is `version`."""
    item = make_pod(name, *args, **options)
    item["metadata"] |= {"uid": name, "resourceVersion": version}
    return item


class RecordingObserver(Observer):
    def __init__(self):
        self.reports = []

    def on_deleted(self, decision, lag, confirmed):
        self.reports.append("deleted" if confirmed else "deleted unconfirmed")

    def on_deleted_unattributed(self, decision):
        self.reports.append("unattributed")

    def on_failed(self, decision, error):
        self.reports.append("failed")


class ScriptedListerWatcher:
    """A ListerWatcher whose responses are the current values of its attributes."""

    def __init__(self, *items):
        self.items, self.list_version = list(items), "10"
        self.consistent, self.cached = ListHead("10", len(items)), "10"
        # The resourceVersion of the bookmark that a short watch receives, if any.
        self.bookmark = None
        # Errors to raise, one for each request.
        self.list_errors, self.watch_errors = [], []
        self.closes_immediately = False
        # Each is an error, or (resourceVersion, object), where an object of None is a bookmark.
        self.events = asyncio.Queue()
        self.list_count, self.watched_from, self.watched_at = 0, [], []

    async def list_all(self, put, restart):
        self.list_count += 1
        if self.list_errors:
            raise self.list_errors.pop(0)
        for item in self.items:
            put(item, len(self.items))
        return self.list_version

    async def read_head(self):
        return self.consistent

    async def read_watch_cache_version(self):
        return self.cached

    @contextlib.asynccontextmanager
    async def watch(self, version, seconds, sink):
        self.watched_from.append(version)
        self.watched_at.append(get_loop_time())
        if self.watch_errors:
            raise self.watch_errors.pop(0)
        if seconds < 10 and self.bookmark:
            asyncio.get_running_loop().call_later(1, self.events.put_nowait, (self.bookmark, None))
        yield self._events(get_loop_time() + (0 if self.closes_immediately else seconds), sink)

    async def _events(self, ends_at, sink):
        while True:
            try:
                async with asyncio.timeout_at(ends_at):
                    event = await self.events.get()
            except TimeoutError:
                return
            if isinstance(event, Exception):
                raise event
            version, item = event
            if item:
                sink.put(item)
            yield version, item is None
