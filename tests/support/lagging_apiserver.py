"""A second kube-apiserver on a sandbox's etcd, whose connection to etcd can be stalled.

    with LaggingServer(cluster.plane) as lagging_server:
        proxy.inject(route_to(lagging_server), verb="watch")
        with lagging_server.stalled():
            ...

While the connection is stalled, the server answers watches and watch cache lists with stale data,
and requests that need etcd hang. The server shares the control plane's tokens, certificate, flags
and audit log.
"""

import contextlib
import socket
import threading
from socketserver import BaseRequestHandler, ThreadingTCPServer
from urllib.parse import urlsplit

from podgc.demo.processes import find_free_port, kill_process
from tests.support.control_plane import Admin


class LaggingServer:
    def __init__(self, plane):
        self.plane = plane
        self.port = find_free_port()
        self.url = f"https://127.0.0.1:{self.port}"

    def __enter__(self):
        with contextlib.ExitStack() as cleanup:
            self._relay = cleanup.enter_context(_Relay(urlsplit(self.plane.etcd.url).port))
            threading.Thread(target=self._relay.serve_forever, args=(0.05,), daemon=True).start()
            cleanup.callback(self._relay.shutdown)
            cleanup.callback(self.release)
            self.admin = Admin(self.url, self.plane.ca_file, self.plane.tokens["admin"])
            cleanup.callback(self.admin.close)
            etcd_url = f"http://127.0.0.1:{self._relay.server_address[1]}"
            cleanup.callback(kill_process, self.plane.add_apiserver(self.port, etcd_url))
            self._cleanup = cleanup.pop_all()
        return self

    def __exit__(self, *_):
        self._cleanup.close()

    def stall(self):
        """Stop forwarding data between this server and etcd, without closing any connection."""
        self._relay.forwarding_enabled.clear()

    def release(self):
        self._relay.forwarding_enabled.set()

    @contextlib.contextmanager
    def stalled(self):
        self.stall()
        try:
            yield
        finally:
            self.release()


class _Relay(ThreadingTCPServer):
    daemon_threads = True
    # At startup, an API server opens one etcd connection per resource type, concurrently.
    request_queue_size = 256

    def __init__(self, etcd_port):
        super().__init__(("127.0.0.1", 0), _RelayHandler)
        self.etcd_port = etcd_port
        self.forwarding_enabled = threading.Event()
        self.forwarding_enabled.set()


class _RelayHandler(BaseRequestHandler):
    def handle(self):
        with (
            contextlib.suppress(OSError),
            socket.create_connection(("127.0.0.1", self.server.etcd_port)) as etcd,
        ):
            replies = threading.Thread(
                target=self._copy_stream, args=(etcd, self.request), daemon=True
            )
            replies.start()
            self._copy_stream(self.request, etcd)
            replies.join()

    def _copy_stream(self, source, sink):
        with contextlib.suppress(OSError):
            sink.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            while data := source.recv(2**16):
                self.server.forwarding_enabled.wait()
                sink.sendall(data)
        with contextlib.suppress(OSError):
            sink.shutdown(socket.SHUT_RDWR)
