"""Tracks the heartbeats of the controller's loops, and serves /metrics, /healthz and /readyz."""

import os
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager

from aiohttp import web
from prometheus_client import CollectorRegistry
from prometheus_client.aiohttp import make_aiohttp_handler

from podgc.errors import PodgcError
from podgc.util.asyncio import get_loop_time

# Must exceed the longest legitimate wait of any loop: two consecutive Retry-After delays.
HEARTBEAT_TIMEOUT_SECONDS = 300


class Heartbeats:
    def __init__(self) -> None:
        # The loop time by which each loop must send its next heartbeat, once it has sent its first.
        self._deadlines: dict[str, float] = {}

    def make_heartbeat(self, loop_name: str, extra_timeout: float = 0) -> Callable[[], None]:
        """Return the function that the loop must call on each iteration.

        `slack` is added to the loop's heartbeat timeout, in seconds.
        """

        def heartbeat() -> None:
            now = get_loop_time()
            self._deadlines[loop_name] = now + HEARTBEAT_TIMEOUT_SECONDS + extra_timeout

        return heartbeat

    def get_stalled_loops(self) -> list[str]:
        """Return the names of the loops whose heartbeat is overdue."""
        now = get_loop_time()
        return [name for name, deadline in self._deadlines.items() if deadline < now]


@asynccontextmanager
async def serve_endpoints(
    address: tuple[str, int],
    registry: CollectorRegistry,
    get_stalled_loops: Callable[[], list[str]],
    is_ready: Callable[[], bool],
) -> AsyncIterator[None]:
    """Serve on the controller's event loop, so that the probes fail if that loop is blocked."""

    async def check_liveness(_: web.Request) -> web.Response:
        return _build_probe_response(
            ", ".join(f"{name} has stopped" for name in get_stalled_loops())
        )

    async def check_readiness(_: web.Request) -> web.Response:
        return _build_probe_response("" if is_ready() else "informer caches not synced")

    app = web.Application()
    app.router.add_get("/metrics", make_aiohttp_handler(registry))
    app.router.add_get("/healthz", check_liveness)
    app.router.add_get("/readyz", check_readiness)
    runner = web.AppRunner(app, access_log=None, shutdown_timeout=0.5)
    await runner.setup()
    host, port = address
    try:
        try:
            await web.TCPSite(runner, host or None, port).start()
        except OSError as error:
            cause = os.strerror(error.errno) if error.errno and error.errno > 0 else error.strerror
            raise PodgcError(f"cannot listen on {host}:{port}: {cause}; change --listen") from None
        yield
    finally:
        await runner.cleanup()


def _build_probe_response(error: str) -> web.Response:
    if error:
        return web.Response(status=503, text=f"not ok: {error}\n")
    return web.Response(text="ok\n")
