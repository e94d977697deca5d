"""Runs `podgc run` with an in-process fault that no cluster can cause. SIGUSR1 triggers the fault.

The process exits with a traceback if the code that it targets is missing.
"""

import asyncio
import gc
import inspect
import json
import os
import runpy
import signal
import sys
import time
import traceback

import aiohttp

SECONDS_PER_SIGNAL = 10


def block_node_requests():
    """Return a signal handler that advances the monotonic clock by SECONDS_PER_SIGNAL.

    After the first signal, every request for nodes hangs and ignores its timeout.
    """
    monotonic, request, clock_offset = time.monotonic, aiohttp.ClientSession.request, 0

    def advance_clock(*_):
        nonlocal clock_offset
        clock_offset += SECONDS_PER_SIGNAL

    def send_or_hang(session, method, url, **options):
        if clock_offset and url.path.endswith("/nodes"):
            return asyncio.Future()
        return request(session, method, url, **options)

    time.monotonic = lambda: monotonic() + clock_offset
    aiohttp.ClientSession.request = send_or_hang
    return advance_clock


def send_delete_through_read_clients(path):
    """Return a signal handler that asks each read client to delete `path`, and logs the HTTP
    methods that were sent.
    """

    async def delete():
        clients = list(filter(_is_read_client, gc.get_objects()))
        if not clients:
            raise LookupError("no podgc object has a method open(verb, ...)")
        methods = []
        for client in clients:
            async with client.open("delete", path, None, accept="*/*", timeout=20) as response:
                methods.append(response.method)
        sys.stderr.write(json.dumps({"event": "delete attempted", "methods": methods}) + "\n")

    async def delete_or_exit():
        try:
            await delete()
        except Exception:
            # Nothing awaits this task, so the error would otherwise be lost.
            traceback.print_exc()
            os._exit(1)

    return lambda *_: asyncio.run_coroutine_threadsafe(delete_or_exit(), asyncio.get_running_loop())


def _is_read_client(candidate):
    kind = type(candidate)
    if not str(kind.__module__).startswith("podgc.") or not hasattr(kind, "open"):
        return False
    return list(inspect.signature(candidate.open).parameters)[:1] == ["verb"]


def run_with_fault(on_signal):
    signal.signal(signal.SIGUSR1, on_signal)
    runpy.run_module("podgc", run_name="__main__")


def build_command(fault, *args):
    """Return a replacement for `python -m podgc` that installs the handler `fault(*args)`."""
    call = f"run_with_fault({fault.__name__}(*{args!r}))"
    return sys.executable, "-c", f"{inspect.getsource(sys.modules[__name__])}\n{call}"
