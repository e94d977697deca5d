"""Reads one container's log through the API server."""

import asyncio
import re
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

import aiohttp

from podgc.kube.client import Reader
from podgc.kube.errors import ApiError
from podgc.kube.transport import JSON, build_api_path
from podgc.model import Pod
from podgc.util.asyncio import get_loop_time

_RESPONSE_TIMEOUT_SECONDS = 15
_IDLE_TIMEOUT_SECONDS = 30
# Effectively unlimited: the caller applies its own timeout to the whole read.
_STREAM_TIMEOUT_SECONDS = 7 * 86400
# The kubelet sends status 200 before it opens the log file, so its errors arrive as log content.
_KUBELET_ERROR = re.compile(
    rb"(unable to retrieve container logs for |failed to try resolving symlinks in path "
    rb"|failed to open log file |(?P<transient>failed to get container status "
    rb"|failed to create fsnotify watcher: |rpc error: code = ))[^\n]*"
)
_CONTAINER_REMOVED_ERROR = re.compile(rb"rpc error: code = NotFound desc = [^\n]*\Z")
_MAX_ERROR_BYTES = 300


class ContainerRemovedError(Exception):
    """The kubelet removed the container before the log stream was complete."""


@asynccontextmanager
async def open_log(
    reader: Reader, pod: Pod, container: str, *, previous: bool, follow: bool
) -> AsyncIterator[AsyncIterator[bytes]]:
    """Yield the log of `container` as an iterator of chunks.

    The log API selects the pod by name, not by UID. After the stream has opened, the caller must
    verify that the pod was not replaced.
    """
    flags = {"previous": previous, "follow": follow}
    query = {"container": container} | {flag: "true" for flag, is_set in flags.items() if is_set}
    path = build_api_path("pods", pod.name, namespace=pod.namespace) + "/log"

    async def read_chunks(response: aiohttp.ClientResponse) -> AsyncIterator[bytes]:
        tail = b""
        while True:
            # A running container may be idle indefinitely, so `follow` disables the timeout.
            timeout.reschedule(None if follow else get_loop_time() + _IDLE_TIMEOUT_SECONDS)
            if not (chunk := await response.content.readany()):
                break
            tail = (tail + chunk[-_MAX_ERROR_BYTES:])[-_MAX_ERROR_BYTES:]
            yield chunk
        if _CONTAINER_REMOVED_ERROR.search(tail):
            raise ContainerRemovedError

    try:
        async with (
            asyncio.timeout(_RESPONSE_TIMEOUT_SECONDS) as timeout,
            reader.open(
                "get", path, query, accept=f"{JSON}, */*", timeout=_STREAM_TIMEOUT_SECONDS
            ) as response,
        ):
            yield read_chunks(response)
    except TimeoutError:
        raise ApiError(f"the kubelet on {pod.node} does not answer") from None


def raise_for_kubelet_error(log: bytes) -> None:
    """Raise ApiError if `log` consists of a kubelet error message.

    The code is 500 for a transient error. Otherwise it is 400, as for a container that never ran.
    """
    if match := _KUBELET_ERROR.fullmatch(log):
        raise ApiError(log.decode(errors="replace"), 500 if match["transient"] else 400)
