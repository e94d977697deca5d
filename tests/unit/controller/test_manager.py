"""The controller as `Controller` builds it, on a simulated clock and with scripted informers."""

import asyncio
from types import SimpleNamespace

import pytest

from podgc.cache import cluster_cache
from podgc.controller.manager import Controller, ControllerOptions
from podgc.controller.reconciler import Triggers
from podgc.controller.telemetry.health import HEARTBEAT_TIMEOUT_SECONDS
from podgc.planning.index import ClusterIndex
from tests.support.planning import NOW, load_policy
from tests.support.scripted import ScriptedListerWatcher, run_tasks

LOOPS = [
    "dispatcher",
    "pods informer",
    "nodes informer",
    "namespaces informer",
    "namespace check",
    "node rules pass",
    "retention pass",
    "events",
]


@pytest.mark.looptime
@pytest.mark.parametrize("cancelled", [None, *LOOPS])
async def test_heartbeats_report_a_cancelled_loop_but_no_idle_loop(monkeypatch, cancelled):
    monkeypatch.setattr(cluster_cache, "ListerWatcher", lambda *_: ScriptedListerWatcher())
    reader, writer = SimpleNamespace(clock=SimpleNamespace(now=lambda: NOW)), object()
    options = ControllerOptions()
    controller = Controller(reader, writer, ClusterIndex(load_policy("{}")), Triggers(), options)
    await controller.cache.load()

    async with run_tasks(*controller.create_loops()) as tasks:
        await asyncio.sleep(1)
        if cancelled:
            dict(zip(LOOPS, tasks, strict=True))[cancelled].cancel()
        await asyncio.sleep(HEARTBEAT_TIMEOUT_SECONDS + 1)

        assert options.heartbeats.get_stalled_loops() == ([cancelled] if cancelled else [])
