"""An HTTP CONNECT proxy in front of a loopback server."""

import select
import socket

from podgc.demo.control_plane import LoopbackServer, QuietHandler, encode_base64


class ConnectProxy(LoopbackServer):
    """Tunnels every CONNECT request to `upstream_port` on loopback, whatever its target."""

    def __init__(self, upstream_port):
        super().__init__(_ConnectHandler)
        self.upstream_port, self.address = upstream_port, f"127.0.0.1:{self.server_port}"
        self.password = None
        self.connect_targets, self.plain_requests = set(), []


class _ConnectHandler(QuietHandler):
    def do_CONNECT(self):
        tunnel = self.server
        login = tunnel.password and f"Basic {encode_base64(f'me:{tunnel.password}'.encode())}"
        if self.headers.get("Proxy-Authorization") != login:
            self.send_error(407)
            return
        tunnel.connect_targets.add(self.path)
        with socket.create_connection(("127.0.0.1", tunnel.upstream_port)) as upstream:
            self.send_response(200)
            self.end_headers()
            peers = {upstream: self.connection, self.connection: upstream}
            while True:
                for source in select.select(peers, [], [])[0]:
                    if not (data := source.recv(2**16)):
                        return
                    peers[source].sendall(data)

    def do_GET(self):
        self.server.plain_requests.append(self.headers)
        self.send_error(400)

    do_POST = do_GET
