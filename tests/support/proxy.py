"""A loopback TLS proxy in front of a sandbox's API server, which injects faults.

    with Proxy(cluster.plane) as proxy:
        controller = cluster.start_controller(kubeconfig=proxy.write_kubeconfig())
        proxy.inject(respond_with(503, "busy"), verb="delete", times=2)
        with proxy.inject(hold_data(), verb="watch", resource="nodes") as fault:
            wait_until(lambda: fault.hits)
        assert proxy.get_requests(verb="delete", name="old")

Keyword arguments filter requests by the attributes of `Exchange`; a tuple matches any of its
values. The proxy terminates TLS, so it forwards bearer tokens but not client certificates.

A response body is relayed in chunks: a protobuf watch frame by frame, other protobuf as it arrives,
and any other content line by line.
"""

import contextlib
import http.client
import json
import math
import re
import socket
import ssl
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from email.utils import formatdate
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, urlsplit

_OBJECT_PATH = re.compile(
    r"/(?:api/v1|apis/[^/]+/[^/]+)(?:/namespaces/(?P<namespace>[^/]+))?"
    r"/(?P<resource>[^/]+)(?:/(?P<name>[^/]+))?(?:/[^/]+)?"
)
_VERBS = {"POST": "create", "PUT": "update", "PATCH": "patch", "DELETE": "delete"}
_UNFORWARDED_HEADERS = {
    "connection",
    "content-length",
    "transfer-encoding",
    "host",
    "accept-encoding",
}
_PROTOBUF_MEDIA_TYPE = "application/vnd.kubernetes.protobuf"
_FRAME_HEADER_BYTES = 4


@dataclass(eq=False)
class Exchange:
    """One request and its response. `verb` is the Kubernetes verb, such as list or watch."""

    verb: str
    resource: str | None
    namespace: str | None
    name: str | None
    query: dict
    headers: dict
    body: bytes
    connection: socket.socket = field(repr=False)
    # The port of the API server that the request is forwarded to.
    port: int
    received_at: float = field(default_factory=time.monotonic)
    status: int | None = None
    reply_headers: dict = field(default_factory=dict)
    reply: http.client.HTTPResponse | None = field(default=None, repr=False)
    # The chunk of the response body that is being relayed to the client.
    data: bytes = b""
    # The response body, if a fault responds instead of the API server.
    injected_body: bytes | None = None
    bytes_per_write: int | None = None
    is_last_chunk: bool = False
    is_open: bool = True
    closed_at: float = math.inf

    @property
    def is_continuation(self):
        """Whether this asks for a later page of a list."""
        return "continue" in self.query

    @property
    def is_consistent_list(self):
        """Whether this requests the first page of a consistent list (no resourceVersion)."""
        return (
            self.verb == "list"
            and not self.is_continuation
            and not self.query.get("resourceVersion")
        )

    @property
    def is_watch_cache_list(self):
        """Whether this is a list with resourceVersion=0, which may return stale data."""
        return self.verb == "list" and self.query.get("resourceVersion") == "0"

    @property
    def limit(self):
        return int(self.query["limit"]) if "limit" in self.query else None

    @property
    def is_protobuf(self):
        """Whether the response is protobuf. False until the response headers arrive."""
        return self.reply_headers.get("Content-Type", "").startswith(_PROTOBUF_MEDIA_TYPE)

    @property
    def is_framed(self):
        return self.is_protobuf and self.verb == "watch" and self.status == 200

    def matches(self, request_filter):
        return all(
            getattr(self, key) in (value if isinstance(value, tuple) else (value,))
            for key, value in request_filter.items()
        )


@dataclass(frozen=True)
class Effect:
    """`apply(exchange, removed)` runs at one stage of a request, on the connection's thread.

    The stages are "request" (before forwarding), "response" (after the response headers arrive) and
    "data" (for each body chunk and at the end of the body, also on streams that are already open).
    """

    stage: str
    apply: Callable[[Exchange, threading.Event], object]


class Fault:
    """Applies `effect` to matching requests, at most `times` times, until `lift` is called.

    As a context manager, the fault is removed on exit. `hits` lists the affected requests.
    """

    def __init__(self, effect, times, request_filter):
        self.effect, self.times, self.request_filter = effect, times, request_filter
        self.hits = []
        self.removed = threading.Event()

    def remove(self):
        self.removed.set()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.remove()


def respond_with(status, body="", headers=None):
    """Respond without forwarding the request. A dict `body` is sent as JSON, a string as text."""
    is_json = isinstance(body, dict)

    def apply(exchange, _):
        content_type = "application/json" if is_json else "text/plain"
        exchange.status = status
        exchange.reply_headers = {"Content-Type": content_type, "Date": formatdate(usegmt=True)}
        exchange.reply_headers |= headers or {}
        exchange.injected_body = (json.dumps(body) if is_json else body).encode()

    return Effect("request", apply)


def force_json():
    """Restrict the Accept header to JSON, like a proxy that does not support protobuf."""

    def apply(exchange, _):
        name = next((name for name in exchange.headers if name.lower() == "accept"), "Accept")
        media_types = exchange.headers.get(name, "").split(",")
        json_types = [
            media_type
            for media_type in media_types
            if media_type.strip().startswith("application/json")
        ]
        exchange.headers[name] = ",".join(json_types) or "application/json"

    return Effect("request", apply)


def route_to(server):
    """Forward new requests to `server`, another API server. Open watches are not moved."""

    def apply(exchange, _):
        exchange.port = server.port

    return Effect("request", apply)


def delay(seconds):
    return Effect("request", lambda _, removed: removed.wait(seconds))


def hold_request():
    """Forward the request only when the fault is removed, even if the client has disconnected."""
    return Effect("request", _wait_until_removed)


def hold_response():
    return Effect("response", _wait_until_removed)


def hold_data():
    """Stop relaying response bodies until the fault is removed, but keep connections open."""
    return Effect("data", _wait_until_removed)


def drop_request():
    return Effect("request", _abort_connection)


def drop_response():
    """Let the API server execute the request, then close the connection without a response."""
    return Effect("response", _abort_connection)


def truncate_mid_chunk():
    """Send half of the next body chunk, then close the connection."""

    def apply(exchange, _):
        exchange.data = exchange.data[: len(exchange.data) // 2]
        exchange.is_last_chunk = True

    return Effect("data", apply)


def split_every(size):
    """Send the body `size` bytes at a time, each in a separate HTTP chunk and TLS record."""

    def apply(exchange, _):
        exchange.bytes_per_write = size

    return Effect("data", apply)


def rewrite(old, new):
    """Replace `old` with `new` in each line, each watch frame, or an entire protobuf body.

    The length prefix of a frame is updated. The lengths inside a protobuf message are not, so the
    message remains valid only if `old` and `new` have the same length.
    """

    def apply(exchange, _):
        if exchange.is_framed and exchange.data:
            event = exchange.data[_FRAME_HEADER_BYTES:].replace(old, new)
            exchange.data = len(event).to_bytes(_FRAME_HEADER_BYTES) + event
        elif exchange.is_protobuf:
            exchange.data = (exchange.data + exchange.reply.read()).replace(old, new)
        else:
            exchange.data = exchange.data.replace(old, new)

    return Effect("data", apply)


def shift_date(seconds):
    """Set the Date response header to `seconds` ahead of the local clock."""

    def apply(exchange, _):
        exchange.reply_headers["Date"] = formatdate(time.time() + seconds, usegmt=True)

    return Effect("response", apply)


def _wait_until_removed(_, removed):
    removed.wait()


def _abort_connection(*_):
    raise ConnectionAbortedError


class Proxy:
    def __init__(self, plane):
        self.plane = plane
        self.upstream_tls = ssl.create_default_context(cafile=plane.ca_file)
        self.tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        self.tls.load_cert_chain(plane.server_pem)
        self.exchanges = []
        self._faults = []
        self._lock = threading.Lock()

    def __enter__(self):
        self._server = _Server(self)
        self.url = f"https://127.0.0.1:{self._server.server_port}"
        threading.Thread(target=self._server.serve_forever, args=(0.05,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self._server.shutdown()
        self._server.server_close()
        # Requests that are still held must not reach a control plane that the next test uses.
        self._server.is_closed = True
        for connection in list(self._server.connections):
            _shutdown_socket(connection)
        self.remove_faults()

    def write_kubeconfig(self, user="podgc"):
        return self.plane.write_kubeconfig(user, server=self.url)

    def inject(self, effect, *, times=None, **request_filter):
        fault = Fault(effect, times, request_filter)
        with self._lock:
            self._faults = [*(other for other in self._faults if not other.removed.is_set()), fault]
        return fault

    def remove_faults(self):
        for fault in self._faults:
            fault.remove()

    def close_connections(self, **request_filter):
        """Close the connections of the matching requests that are still in progress."""
        for exchange in self.get_requests(is_open=True, **request_filter):
            _shutdown_socket(exchange.connection)

    def get_requests(self, *, since=0, **request_filter):
        """Return the matching requests in order of arrival. `since` is a time.monotonic() value."""
        return [
            exchange
            for exchange in list(self.exchanges)
            if exchange.received_at >= since and exchange.matches(request_filter)
        ]

    def apply_faults(self, stage, exchange):
        for fault in self._faults:
            if fault.effect.stage != stage or fault.removed.is_set():
                continue
            with self._lock:
                if len(fault.hits) == fault.times or not exchange.matches(fault.request_filter):
                    continue
                fault.hits.append(exchange)
            fault.effect.apply(exchange, fault.removed)
            if self._server.is_closed:
                _abort_connection()
            if exchange.injected_body is not None:
                return


class _Server(ThreadingHTTPServer):
    request_queue_size = 128

    def __init__(self, proxy):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.proxy = proxy
        self.connections = set()
        self.is_closed = False

    def finish_request(self, request, client_address):
        # The client or the API server may disconnect at any time. The other connection is then
        # closed.
        with (
            contextlib.suppress(OSError, http.client.HTTPException),
            self.proxy.tls.wrap_socket(request, server_side=True) as connection,
        ):
            self.connections.add(connection)
            try:
                super().finish_request(connection, client_address)
            finally:
                self.connections.discard(connection)


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def handle(self):
        self.proxy = self.server.proxy
        self._upstreams = {}
        try:
            super().handle()
        finally:
            for upstream in self._upstreams.values():
                upstream.close()

    def do_GET(self):
        exchange = self._read_request()
        self.proxy.exchanges.append(exchange)
        try:
            self.proxy.apply_faults("request", exchange)
            if exchange.injected_body is None:
                self._relay(exchange)
            else:
                self._send_headers(exchange)
                self._send_data(exchange.injected_body)
            self.wfile.write(b"0\r\n\r\n")
        finally:
            exchange.closed_at = time.monotonic()
            exchange.is_open, exchange.data, exchange.reply = False, b"", None

    do_POST = do_PUT = do_PATCH = do_DELETE = do_GET

    def _read_request(self):
        url = urlsplit(self.path)
        query = dict(parse_qsl(url.query))
        path_match = _OBJECT_PATH.fullmatch(url.path)
        target = path_match.groupdict() if path_match else dict.fromkeys(_OBJECT_PATH.groupindex)
        read_verb = "list" if path_match and not target["name"] else "get"
        verb = (
            "watch" if query.get("watch") in ("1", "true") else _VERBS.get(self.command, read_verb)
        )
        return Exchange(
            verb,
            **target,
            query=query,
            headers=_filter_forwarded_headers(self.headers.items()),
            body=self.rfile.read(int(self.headers.get("Content-Length", 0))),
            connection=self.connection,
            port=self.proxy.plane.port,
        )

    def _get_upstream(self, port):
        if port not in self._upstreams:
            self._upstreams[port] = http.client.HTTPSConnection(
                "127.0.0.1", port, context=self.proxy.upstream_tls
            )
        return self._upstreams[port]

    def _relay(self, exchange):
        upstream = self._get_upstream(exchange.port)
        upstream.request(self.command, self.path, exchange.body or None, exchange.headers)
        with upstream.getresponse() as response:
            exchange.reply, exchange.status = response, response.status
            exchange.reply_headers = _filter_forwarded_headers(response.getheaders())
            self.proxy.apply_faults("response", exchange)
            self._send_headers(exchange)
            lines = _iter_lines(response)
            while True:
                chunk = _read_protobuf_chunk(exchange) if exchange.is_protobuf else next(lines, b"")
                exchange.data = chunk
                self.proxy.apply_faults("data", exchange)
                self._send_data(exchange.data, exchange.bytes_per_write)
                if exchange.is_last_chunk:
                    _abort_connection()
                if not chunk:
                    return

    def _send_headers(self, exchange):
        self.send_response_only(exchange.status)
        for name, value in (exchange.reply_headers | {"Transfer-Encoding": "chunked"}).items():
            self.send_header(name, value)
        self.end_headers()

    def _send_data(self, data, bytes_per_write=None):
        size = bytes_per_write or len(data) or 1
        for start in range(0, len(data), size):
            chunk = data[start : start + size]
            self.wfile.write(b"%x\r\n%s\r\n" % (len(chunk), chunk))

    def log_message(self, *_):
        pass


def _read_protobuf_chunk(exchange):
    reply = exchange.reply
    if exchange.is_framed:
        header = reply.read(_FRAME_HEADER_BYTES)
        return header + reply.read(int.from_bytes(header))
    return reply.read1(2**16)


def _iter_lines(reply):
    """Yield lines. Unlike `readline`, raise on a truncated body, so the client sees the failure."""
    partial_line = b""
    while data := reply.read1(2**16):
        *lines, partial_line = (partial_line + data).split(b"\n")
        yield from (line + b"\n" for line in lines)
    yield partial_line


def _filter_forwarded_headers(headers):
    return {name: value for name, value in headers if name.lower() not in _UNFORWARDED_HEADERS}


def _shutdown_socket(connection):
    # SSLSocket.shutdown would discard the TLS state while another thread is using it.
    with contextlib.suppress(OSError):
        socket.socket.shutdown(connection, socket.SHUT_RDWR)
