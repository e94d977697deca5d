"""A proxy for a real S3 server that injects faults and records when each object was written."""

import contextlib
import http.client
import math
import secrets
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

from tests.support.s3 import BUCKET


class S3Gateway(ThreadingHTTPServer):
    """A context manager. podgc connects through the gateway. `get` and `list_keys` bypass it."""

    request_queue_size = 256

    def __init__(self, server):
        super().__init__(("127.0.0.1", 0), _RequestHandler)
        self.server, self.prefix = server, secrets.token_hex(4)
        self.address = f"s3://{BUCKET}/{self.prefix}"
        self.environment = server.get_environment(port=self.server_port)
        self.fault = None
        # By object key: the time at which the S3 server first accepted the object.
        self.written_at = {}
        # [start, end] spans, each from a failed request to the next accepted JSON object.
        self.outages = []
        # The end time of each outage that was long enough for podgc to detect.
        self.recovery_times = []
        self._objects, self._lock = server.create_client(self.prefix), threading.Lock()

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.05,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    @contextlib.contextmanager
    def inject(self, fault):
        """Call `fault(http_method)` for each request during the block.

        `fault` may block or raise. It returns (HTTP status, S3 error code), or None to forward the
        request.
        """
        self.fault = fault
        try:
            yield
        finally:
            self.fault = None

    def list_keys(self):
        return [item["path"] for item in self._objects.list().collect()]

    def get(self, key):
        with contextlib.suppress(FileNotFoundError):
            return bytes(self._objects.get(key).bytes())
        return None

    def record_failure(self):
        with self._lock:
            if not self.outages or self.outages[-1][1] < math.inf:
                self.outages.append([time.time(), math.inf])

    def record_write(self, path):
        key = unquote(urlsplit(path).path).removeprefix(f"/{BUCKET}/{self.prefix}/")
        with self._lock:
            self.written_at.setdefault(key, time.time())
            if self.outages and key.endswith(".json") and not self.fault:
                self.outages[-1][1] = min(self.outages[-1][1], time.time())


class _RequestHandler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def handle(self):
        upstream = http.client.HTTPConnection("127.0.0.1", self.server.server.port)
        with (
            contextlib.suppress(OSError, http.client.HTTPException),
            contextlib.closing(upstream) as self._upstream,
        ):
            super().handle()

    def do_GET(self):
        length = int(self.headers.get("Content-Length", 0))
        body, fault = self.rfile.read(length), self.server.fault
        if len(body) < length:
            raise ConnectionAbortedError
        try:
            error_response = fault and fault(self.command)
        except OSError:
            self.server.record_failure()
            raise
        if error_response:
            self.server.record_failure()
            error = f"<Error><Code>{error_response[1]}</Code></Error>".encode()
            self._send_response(error_response[0], {"Content-Length": len(error)}, error)
        else:
            self._relay(body)

    do_HEAD = do_PUT = do_POST = do_DELETE = do_GET

    def _relay(self, body):
        # Forward the Host header unchanged, because the request signature covers it.
        self._upstream.request(self.command, self.path, body, dict(self.headers))
        with self._upstream.getresponse() as response:
            data, headers = response.read(), dict(response.getheaders())
        if self.command == "PUT" and response.status == 200:
            self.server.record_write(self.path)
        headers.pop("Transfer-Encoding", None)
        self._send_response(response.status, {"Content-Length": len(data)} | headers, data)

    def _send_response(self, status, headers, data):
        self.send_response_only(status)
        for name, value in headers.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(data)

    def log_message(self, *_):
        pass
