"""The connection to the cluster for every command except `run`."""

import asyncio
from collections.abc import AsyncIterator, Callable, Coroutine
from contextlib import AsyncExitStack, ExitStack, asynccontextmanager
from typing import cast

import click

from podgc.kube.auth.kubeconfig import load_client_config
from podgc.kube.clock import ServerClock
from podgc.kube.transport import Transport

_CONTEXT_KEY = "podgc.connection"


@asynccontextmanager
async def open_transport(
    kubeconfig: str | None, context: str | None, on_clock_step: Callable[[], None] | None = None
) -> AsyncIterator[Transport]:
    config = load_client_config(kubeconfig, context)
    async with Transport(config, ServerClock(on_clock_step)) as transport:
        # A login plugin may prompt on the terminal, so log in before showing a progress bar.
        await transport.authenticate()
        yield transport


class Connection:
    """An event loop and a logged-in transport that all steps of one command share.

    The loop runs only inside `run`, so Ctrl-C works as usual at a prompt between two steps.
    """

    def __init__(self, kubeconfig: str | None, context: str | None) -> None:
        self.clock_step_listeners: list[Callable[[], None]] = []
        with ExitStack() as cleanup:
            self._runner = cleanup.enter_context(asyncio.Runner())
            async_cleanup = AsyncExitStack()
            cleanup.callback(lambda: self.run(async_cleanup.aclose()))
            opening = open_transport(kubeconfig, context, self._notify_clock_step)
            self.transport = self.run(async_cleanup.enter_async_context(opening))
            self.close = cleanup.pop_all().close

    def run[T](self, coroutine: Coroutine[object, object, T]) -> T:
        return self._runner.run(coroutine)

    def _notify_clock_step(self) -> None:
        for listener in self.clock_step_listeners:
            listener()


def get_connection() -> Connection:
    """Return the current command's connection. The first call opens it; click closes it."""
    command = click.get_current_context()
    if _CONTEXT_KEY not in command.meta:
        connection = Connection(command.params["kubeconfig"], command.params["context"])
        command.call_on_close(connection.close)
        command.meta[_CONTEXT_KEY] = connection
    return cast("Connection", command.meta[_CONTEXT_KEY])
