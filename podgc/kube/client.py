"""The API client, split into a Reader and a Writer.

Code that holds only a Reader cannot change the cluster. A dry run never constructs a Writer.
"""

from collections.abc import Callable, Mapping
from contextlib import AbstractAsyncContextManager
from typing import Literal

import aiohttp
import msgspec
from aiohttp import BytesPayload
from aiohttp.abc import AbstractStreamWriter

from podgc.kube import protobuf, types
from podgc.kube.errors import ApiError
from podgc.kube.transport import JSON, METADATA_LIST, Transport, build_api_path

_DEFAULT_TIMEOUT_SECONDS = 20
# Without this Accept header, the response to a delete or a patch contains the full pod.
_METADATA_ONLY = f"{protobuf.MEDIA_TYPE};as=PartialObjectMetadata;g=meta.k8s.io;v=v1,{JSON}"
_METHOD_BY_VERB = frozendict(create="POST", update="PUT", patch="PATCH", delete="DELETE")

# Returns True if the write may be sent now.
WriteCheck = Callable[[], bool]


class Reader:
    def __init__(self, transport: Transport) -> None:
        self.__transport = transport
        self.clock, self.server = transport.clock, transport.server

    async def read[T](
        self,
        verb: Literal["get", "list"],
        path: str,
        response_type: type[T],
        query: Mapping[str, str] | None = None,
        *,
        accept: str = JSON,
        timeout: float = _DEFAULT_TIMEOUT_SECONDS,
    ) -> T:
        async with self.open(verb, path, query, accept=accept, timeout=timeout) as response:
            return self.__transport.decode(await response.read(), response_type)

    async def find[T](
        self,
        resource: str,
        name: str,
        response_type: type[T],
        *,
        namespace: str | None = None,
        accept: str = JSON,
        timeout: float = _DEFAULT_TIMEOUT_SECONDS,
    ) -> T | None:
        """Get an object. Return None only if the API server reports NotFound for that object."""
        path = build_api_path(resource, name, namespace=namespace)
        try:
            return await self.read("get", path, response_type, accept=accept, timeout=timeout)
        except ApiError as error:
            if not error.is_not_found(resource, name):
                raise
            return None

    def open(
        self,
        verb: Literal["get", "list", "watch"],
        path: str,
        query: Mapping[str, str] | None,
        *,
        accept: str,
        timeout: float,
    ) -> AbstractAsyncContextManager[aiohttp.ClientResponse]:
        """Send a GET and stream the response. `verb` is only a label for the request metrics."""
        return self.__transport.open("GET", verb, path, query=query, accept=accept, timeout=timeout)


class WriteBlockedError(Exception):
    """The WriteCheck returned False, so the request body was not sent."""


class GuardedBody(BytesPayload):
    """A request body that calls `is_permitted` immediately before it is written to the socket.

    A leader can lose its Lease while it connects and authenticates. The API server does not
    execute a write whose body never arrives.
    """

    def __init__(
        self, content: object, is_permitted: WriteCheck = lambda: True, *, is_patch: bool = False
    ) -> None:
        # A strategic merge patch preserves the pod conditions that the patch does not list.
        media_type = "application/strategic-merge-patch+json" if is_patch else JSON
        super().__init__(msgspec.json.encode(content), content_type=media_type)
        self.is_permitted = is_permitted
        self.was_sent = False

    @property
    def consumed(self) -> bool:
        """If True, aiohttp does not silently resend the body after a reused connection fails."""
        return self.was_sent

    async def write_with_length(
        self, writer: AbstractStreamWriter, content_length: int | None
    ) -> None:
        if not self.is_permitted():
            raise WriteBlockedError
        self.was_sent = True
        await super().write_with_length(writer, content_length)


class Writer:
    def __init__(self, transport: Transport) -> None:
        self._transport = transport

    async def send[T](
        self,
        verb: str,
        path: str,
        body: GuardedBody,
        response_type: type[T],
        timeout: float = _DEFAULT_TIMEOUT_SECONDS,
    ) -> T:
        if not body.is_permitted():
            raise WriteBlockedError
        accept = _METADATA_ONLY if verb in ("patch", "delete") else JSON
        try:
            async with self._transport.open(
                _METHOD_BY_VERB[verb], verb, path, body=body, accept=accept, timeout=timeout
            ) as response:
                return self._transport.decode(await response.read(), response_type)
        except ApiError:
            if not body.was_sent and not body.is_permitted():
                raise WriteBlockedError from None
            raise


async def list_names(reader: Reader, resource: str, namespace: str | None = None) -> list[str]:
    """List object names from the API server's watch cache, which may be slightly stale."""
    path, query = build_api_path(resource, namespace=namespace), {"resourceVersion": "0"}
    objects = await reader.read(
        "list", path, types.ListOf[types.AnyObject], query, accept=METADATA_LIST
    )
    return [item.metadata.name for item in objects.items or ()]
