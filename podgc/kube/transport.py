"""HTTP to one API server. Every request has a timeout, and every failure is an ApiError."""

import contextlib
import ipaddress
import os
import re
import time
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import asynccontextmanager
from typing import Self
from urllib.parse import quote, urlencode

import aiohttp
import msgspec
from yarl import URL

from podgc import __version__
from podgc.errors import InputError
from podgc.kube import protobuf
from podgc.kube.auth.credentials import Credential, CredentialProvider
from podgc.kube.auth.kubeconfig import ClientConfig, Cluster, is_http_url
from podgc.kube.clock import ServerClock
from podgc.kube.errors import ApiError
from podgc.util.asyncio import get_loop_time

# Called with the verb and the HTTP status, or "error" if there was no response.
RequestObserver = Callable[[str, str], None]

_CONNECT_TIMEOUT_SECONDS = 5
# A timer can fire this long before its deadline on a coarse clock.
_CLOCK_RESOLUTION_SECONDS = 0.02
_MAX_ERROR_BODY_BYTES = 2**16
_LOOPBACK_NETWORKS = ("127.0.0.0/8", "::1")
_HOST_AND_PORT = re.compile(r"(\[.*\]|[^:]*):(\d+)")

JSON = "application/json"
METADATA_LIST = f"{JSON};as=PartialObjectMetadataList;g=meta.k8s.io;v=v1,{JSON}"
# The other resources that podgc uses are in the core group.
API_GROUPS = {
    "cronjobs": "batch",
    "deployments": "apps",
    "jobs": "batch",
    "leases": "coordination.k8s.io",
    "selfsubjectaccessreviews": "authorization.k8s.io",
}


def build_api_path(resource: str, name: str | None = None, *, namespace: str | None = None) -> str:
    # With an empty name, a DELETE would delete every pod in the namespace.
    if {name, namespace} & {"", ".", ".."}:
        raise ApiError(f"invalid request for {resource}: a name is empty, '.' or '..'", 400)
    parts = (*(("namespaces", namespace) if namespace else ()), resource, name)
    root = f"/apis/{API_GROUPS[resource]}/v1/" if resource in API_GROUPS else "/api/v1/"
    return root + "/".join(quote(part, safe="") for part in parts if part)


class Transport:
    """Sends requests of any method. Use a Reader or a Writer instead of calling `open`.

    The connection pool has no size limit, so callers must limit their own concurrency.
    """

    def __init__(
        self,
        target: ClientConfig,
        clock: ServerClock,
        on_request: RequestObserver | None = None,
        credentials: CredentialProvider | None = None,
    ) -> None:
        self.config, self.server, self.clock = target, target.server, clock
        self._credentials = credentials or CredentialProvider(target)
        self._on_request = on_request
        self._proxy = get_proxy_url(target.cluster)

    async def __aenter__(self) -> Self:
        encoding = "identity" if self.config.cluster.disable_compression else "gzip"
        self._session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0),
            cookie_jar=aiohttp.DummyCookieJar(),
            headers={"User-Agent": f"podgc/{__version__}", "Accept-Encoding": encoding},
            read_bufsize=2**18,
        )
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._session.close()

    async def authenticate(self) -> None:
        await self._credentials.get_current()

    def clone_with_new_pool(self) -> Transport:
        """Return a Transport with the same credentials and a separate connection pool."""
        return Transport(self.config, self.clock, self._on_request, self._credentials)

    def decode[T](self, data: bytes, response_type: type[T]) -> T:
        try:
            if data.startswith(protobuf.MAGIC):
                return protobuf.decode_object(data, response_type)
            return msgspec.json.decode(data, type=response_type)
        except (ValueError, msgspec.DecodeError, RecursionError) as error:
            raise ApiError.from_decode_error(self.server, error) from None

    @asynccontextmanager
    async def open(
        self,
        method: str,
        verb: str,
        path: str,
        *,
        query: Mapping[str, str] | None = None,
        body: aiohttp.Payload | None = None,
        accept: str,
        timeout: float,
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        """Yield a 2xx response. `timeout` includes the time to read the response body.

        After a 401, the request is repeated once if reloading gives different credentials.
        An exception in the caller's `async with` block propagates unchanged, unless it was
        raised by reading the response.
        """
        url = URL(self.server + path + (f"?{urlencode(query)}" if query else ""), encoded=True)

        async def send_request(credential: Credential) -> aiohttp.ClientResponse:
            sent_at = time.monotonic()
            response = await self._session.request(
                method,
                url,
                data=body,
                headers=[("Accept", accept), *credential.headers],
                ssl=credential.tls,
                server_hostname=self.config.cluster.tls_server_name or None,
                proxy=self._proxy,
                allow_redirects=False,
                timeout=aiohttp.ClientTimeout(
                    timeout, connect=_CONNECT_TIMEOUT_SECONDS, ceil_threshold=timeout + 1
                ),
            )
            self._record_request(verb, str(response.status))
            if response.ok:
                self.clock.observe(response.headers.get("Date", ""), sent_at)
            return response

        credential = await self._credentials.get_current()
        caller_error: OSError | None = None
        try:
            for may_retry in (True, False):
                deadline = get_loop_time() + timeout
                async with await send_request(credential) as response:
                    if response.status < 300:
                        try:
                            yield response
                        except OSError as error:
                            if not _is_read_error(error, response, deadline):
                                caller_error = error
                            raise
                        return
                    error_body = credential.redact(await _read_error_body(response))
                retry_after = response.headers.get("Retry-After", "")
                api_error = ApiError.from_response(
                    response.status, error_body, retry_after, self.server
                )
                should_reload = (
                    may_retry and api_error.code == 401 and not api_error.is_from_admission
                )
                if not (should_reload and await self._credentials.reload(credential)):
                    raise api_error
                credential = await self._credentials.get_current()
        except (aiohttp.ClientError, aiohttp.http.HttpProcessingError, OSError) as error:
            if error is caller_error:
                raise
            self._record_request(verb, "error")
            is_untrusted = isinstance(error, aiohttp.ClientConnectorCertificateError)
            message = f"cannot reach {self.server}: {_describe_error(error)}"
            raise ApiError(message, is_misconfigured=is_untrusted) from None

    def _record_request(self, verb: str, code: str) -> None:
        if self._on_request:
            self._on_request(verb, code)


def _is_read_error(error: OSError, response: aiohttp.ClientResponse, deadline: float) -> bool:
    if isinstance(error, aiohttp.ClientError) or error is response.content.exception():
        return True
    # aiohttp's total timeout raises a plain TimeoutError, so compare the time with the deadline.
    return (
        isinstance(error, TimeoutError) and get_loop_time() >= deadline - _CLOCK_RESOLUTION_SECONDS
    )


async def _read_error_body(response: aiohttp.ClientResponse) -> bytes:
    """Read up to _MAX_ERROR_BODY_BYTES. A single read() returns only the buffered bytes."""
    body = b""
    while chunk := await response.content.read(_MAX_ERROR_BODY_BYTES - len(body)):
        body += chunk
    return body


def _describe_error(error: Exception) -> str:
    """Describe `error` without aiohttp's message, which can contain headers or passwords."""
    match error:
        case aiohttp.ClientConnectorCertificateError():
            problem = getattr(error.certificate_error, "verify_message", "not trusted")
            return f"bad certificate ({problem}); check the kubeconfig's certificate-authority"
        case aiohttp.ClientHttpProxyError():
            return f"the proxy answered {error.status}; check proxy-url or HTTPS_PROXY"
        case aiohttp.ClientProxyConnectionError():
            return "cannot connect to the proxy; check proxy-url or HTTPS_PROXY"
        case aiohttp.ClientConnectorError():
            problem = error.os_error.strerror or "cannot connect"
            if isinstance(error.os_error, ConnectionRefusedError):
                problem = "connection refused"
            return f"{problem}; check --context and that the cluster is running"
        case TimeoutError():
            return "request timed out; check the network and --context"
    return f"the connection failed ({type(error).__name__})"


def get_proxy_url(cluster: Cluster) -> URL | None:
    """Select the HTTP proxy as kubectl does: proxy-url, or else HTTPS_PROXY and NO_PROXY."""
    if not (address := cluster.proxy_url or _get_environment_proxy(URL(cluster.server))):
        return None
    proxy = URL(address)
    # aiohttp encodes proxy credentials as Latin-1. Re-encode them to send UTF-8, as Go does.
    user, password = (s and s.encode().decode("latin-1") for s in (proxy.user, proxy.password))
    return proxy.with_user(user).with_password(password)


def _get_environment_proxy(server: URL) -> str | None:
    variable = f"{server.scheme}_proxy".upper()
    proxy = _get_proxy_variable(variable)
    if not proxy or _should_bypass_proxy(server.raw_host or "", server.port):
        return None
    proxy = proxy if "://" in proxy else f"http://{proxy}"
    if not is_http_url(proxy):
        raise InputError(
            f"{variable} must be an http:// or https:// URL; for SOCKS, use `kubectl proxy`"
        )
    return proxy


def _get_proxy_variable(name: str) -> str:
    return os.environ.get(name) or os.environ.get(name.lower(), "")


def _should_bypass_proxy(host: str, port: int | None) -> bool:
    """Apply Go's NO_PROXY rules. urllib's have no CIDR ranges and ignore a leading dot."""
    entries = [*_LOOPBACK_NETWORKS, *_get_proxy_variable("NO_PROXY").lower().split(",")]
    return host == "localhost" or any(
        _matches_no_proxy_entry(entry.strip(), host, port) for entry in entries
    )


def _matches_no_proxy_entry(entry: str, host: str, port: int | None) -> bool:
    if entry == "*":
        return True
    if match := _HOST_AND_PORT.fullmatch(entry):
        if match[2] != str(port):
            return False
        entry = match[1].strip("[]")
    with contextlib.suppress(ValueError):
        return ipaddress.ip_address(host) in ipaddress.ip_network(entry, strict=False)
    if entry.startswith((".", "*.")):
        return host.endswith(entry.removeprefix("*"))
    return bool(entry) and f".{host}".endswith(f".{entry}")
