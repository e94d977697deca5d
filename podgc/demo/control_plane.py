"""A real etcd and kube-apiserver on loopback.

No kubelet runs. Callers write pod statuses themselves, and a LogServer serves container logs.
"""

import json
import secrets
import ssl
import subprocess
import tempfile
import threading
from base64 import b64encode
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack, closing, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from itertools import batched
from pathlib import Path
from typing import Any, NamedTuple, Self
from urllib.parse import parse_qs, urlsplit

import trustme
import urllib3

from podgc.demo.binaries import KUBERNETES_VERSION, install_control_plane
from podgc.demo.objects import Object, make_node
from podgc.demo.processes import find_free_port, kill_process, spawn_process, wait_until
from podgc.errors import PodgcError

_METADATA_LIST = "application/json;as=PartialObjectMetadataList;g=meta.k8s.io;v=v1"
# The default of etcd's --max-txn-ops.
_MAX_TRANSACTION_OPERATIONS = 128


class AdminError(Exception):
    def __init__(self, code: int, body: str) -> None:
        super().__init__(f"{code}: {body}")
        self.code = code


class Admin:
    """A blocking API client that shares no code with podgc's own, so it can verify that one."""

    def __init__(self, url: str, ca_file: Path, token: str) -> None:
        self._pool = urllib3.connection_from_url(
            url, ca_certs=str(ca_file), maxsize=8, retries=False, timeout=120
        )
        self._authorization = f"Bearer {token}"

    def close(self) -> None:
        self._pool.close()

    def request(
        self, method: str, path: str, body: object = None, accept: str = "application/json"
    ) -> Any:
        """Return the decoded response body. The `body` of a PATCH is a JSON merge patch."""
        media_type = "application/merge-patch+json" if method == "PATCH" else "application/json"
        headers = {
            "Authorization": self._authorization,
            "Content-Type": media_type,
            "Accept": accept,
        }
        data = None if body is None else json.dumps(body)
        response = self._pool.request(method, path, body=data, headers=headers)
        if response.status >= 300:
            raise AdminError(response.status, response.data.decode())
        is_json = "json" in response.headers.get("Content-Type", "")
        return response.json() if is_json else response.data.decode()

    def is_ready(self) -> bool:
        try:
            return bool(self.request("GET", "/readyz"))
        except AdminError, urllib3.exceptions.HTTPError:
            return False

    def ensure_namespaces(self, names: Iterable[str]) -> None:
        existing = {item["name"] for item in self.list_metadata("/api/v1/namespaces")}
        for name in set(names) - existing:
            self.request("POST", "/api/v1/namespaces", {"metadata": {"name": name}})

    def list_metadata(self, path: str) -> list[Object]:
        items = self.request("GET", path, accept=_METADATA_LIST)["items"]
        return [item["metadata"] for item in items or ()]

    def list_pod_names(self) -> set[str]:
        return {pod["name"] for pod in self.list_metadata("/api/v1/pods")}


class Etcd:
    """A client for etcd's JSON gateway, which takes keys and values in base64."""

    def __init__(self, url: str) -> None:
        self.url = url

    def put(self, pairs: Iterable[tuple[str, bytes]], *, one_by_one: bool = False) -> None:
        """Write the key-value `pairs` in batches, or with `one_by_one` in a transaction each."""
        operations = (
            {"requestPut": {"key": encode_base64(key.encode()), "value": encode_base64(value)}}
            for key, value in pairs
        )
        batch_size = 1 if one_by_one else _MAX_TRANSACTION_OPERATIONS
        for batch in batched(operations, batch_size, strict=False):
            self._request("txn", {"success": batch})

    def _request(self, method: str, body: object) -> Any:
        response = urllib3.request("POST", f"{self.url}/v3/kv/{method}", json=body, timeout=120)
        if response.status != 200:
            raise RuntimeError(f"etcd {method} request failed: {response.data.decode()}")
        return response.json()


class ControlPlane:
    """A context manager that, on exit, kills its processes and removes its directory."""

    _admin_class, _etcd_class = Admin, Etcd
    _group_by_user = frozendict(admin="system:masters", podgc="system:masters")

    def __init__(self, version: str = KUBERNETES_VERSION) -> None:
        self.bin_directory = install_control_plane(version)
        self._etcd_program = self.bin_directory / "etcd"
        self.port = find_free_port()
        self.url = f"https://127.0.0.1:{self.port}"
        self.etcd = self._etcd_class(f"http://127.0.0.1:{find_free_port()}")
        # This CA signs the serving certificate, and the API server trusts it for client ones.
        self.certificate_authority = trustme.CA()
        self.tokens = {user: secrets.token_hex(16) for user in self._group_by_user}
        self._cleanup = ExitStack()

    def __enter__(self) -> Self:
        with self._cleanup:
            directory = tempfile.TemporaryDirectory(prefix="podgc-sandbox-")
            self.directory = Path(self._cleanup.enter_context(directory))
            self.ca_file = self.directory / "ca.crt"
            # The serving certificate and its key, valid for 127.0.0.1 and localhost.
            self.server_pem = self.directory / "server.pem"
            self._write_apiserver_files()
            self.admin = self._admin_class(self.url, self.ca_file, self.tokens["admin"])
            self._cleanup.callback(self.admin.close)
            self._start_etcd()
            self.apiserver = self._start_apiserver(self.port, self.etcd.url)
            self._cleanup = self._cleanup.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._cleanup.close()

    def write_kubeconfig(
        self, user: str = "podgc", *, token: str | None = None, server: str | None = None
    ) -> Path:
        """Write a new kubeconfig file. `token` defaults to the static token of `user`."""
        cluster = {"server": server or self.url, "certificate-authority": str(self.ca_file)}
        config = {
            "apiVersion": "v1",
            "kind": "Config",
            "current-context": "sandbox",
            "contexts": [{"name": "sandbox", "context": {"cluster": "sandbox", "user": user}}],
            "clusters": [{"name": "sandbox", "cluster": cluster}],
            "users": [{"name": user, "user": {"token": token or self.tokens[user]}}],
        }
        path = self.directory / f"kubeconfig-{secrets.token_hex(4)}"
        path.write_text(json.dumps(config))
        return path

    def create_server_tls_context(self) -> ssl.SSLContext:
        """Return a context for another loopback server, with the API server's certificate."""
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.load_cert_chain(self.server_pem)
        return context

    def seed_objects(self, *objects: Object, one_by_one: bool = False) -> None:
        """Write `objects` directly to etcd, which is fast and preserves their past timestamps.

        Objects of one transaction share a resourceVersion, so a watch that resumes from that
        version can miss some of them. `one_by_one` gives each object its own resourceVersion.
        """
        self.admin.ensure_namespaces(o["metadata"].get("namespace", "default") for o in objects)
        pairs = [(get_storage_key(o), json.dumps(o).encode()) for o in objects]
        self.etcd.put(pairs[:-1], one_by_one=one_by_one)
        # With etcd 3.5, a consistent list waits only until the watch cache has the first object
        # of the newest revision. The last object therefore gets a revision of its own.
        self.etcd.put(pairs[-1:])

    def _start_apiserver(
        self, port: int, etcd_url: str, extra_flags: Sequence[str] = ()
    ) -> subprocess.Popen[bytes]:
        """Start a kube-apiserver on `port` and wait until it is ready."""
        apiserver = self._start_process(
            self.bin_directory / "kube-apiserver",
            f"--etcd-servers={etcd_url}",
            "--bind-address=127.0.0.1",
            "--advertise-address=127.0.0.1",
            f"--secure-port={port}",
            f"--tls-cert-file={self.server_pem}",
            f"--tls-private-key-file={self.server_pem}",
            f"--client-ca-file={self.ca_file}",
            f"--token-auth-file={self.directory}/tokens.csv",
            "--authorization-mode=RBAC",
            "--service-account-issuer=https://kubernetes.default.svc",
            f"--service-account-key-file={self.directory}/accounts.key",
            f"--service-account-signing-key-file={self.directory}/accounts.key",
            "--service-cluster-ip-range=10.0.0.0/24",
            "--endpoint-reconciler-type=none",
            "--disable-admission-plugins=ServiceAccount",
            *extra_flags,
        )
        url = f"https://127.0.0.1:{port}"
        with closing(Admin(url, self.ca_file, self.tokens["admin"])) as admin:
            wait_until(lambda: apiserver.poll() is not None or admin.is_ready(), timeout=300)
        if apiserver.poll() is not None:
            log = (self.directory / "kube-apiserver.log").read_text()
            last_line = log.strip().rpartition("\n")[2]
            raise PodgcError(f"the sandbox's kube-apiserver did not start: {last_line}")
        return apiserver

    def _start_etcd(self) -> None:
        self._start_process(
            self._etcd_program,
            f"--data-dir={self.directory}/etcd",
            f"--listen-client-urls={self.etcd.url}",
            f"--advertise-client-urls={self.etcd.url}",
            "--listen-peer-urls=http://127.0.0.1:0",
            f"--quota-backend-bytes={8 * 2**30}",
            f"--max-request-bytes={8 * 2**20}",
        )

    def _start_process(self, program: Path, *flags: str) -> subprocess.Popen[bytes]:
        # The empty environment hides the user's KUBECONFIG and proxy variables from the process.
        process = spawn_process([program, *flags], self.directory / f"{program.name}.log", env={})
        self._cleanup.callback(kill_process, process)
        return process

    def _write_apiserver_files(self) -> None:
        self.certificate_authority.cert_pem.write_to_path(self.ca_file)
        certificate = self.certificate_authority.issue_cert("127.0.0.1", "localhost")
        certificate.private_key_and_cert_chain_pem.write_to_path(self.server_pem)
        trustme.CA().private_key_pem.write_to_path(self.directory / "accounts.key")
        with (self.directory / "tokens.csv").open("w") as token_file:
            for user, group in self._group_by_user.items():
                token_file.write(f"{self.tokens[user]},{user},{user},{group}\n")


def encode_base64(data: bytes) -> str:
    return b64encode(data).decode()


def get_storage_key(api_object: Object) -> str:
    """Return the etcd key under which kube-apiserver stores an object of the core API group."""
    kind, metadata = api_object["kind"], api_object["metadata"]
    resource = "minions" if kind == "Node" else f"{kind.lower()}s"
    namespace = f"/{metadata['namespace']}" if "namespace" in metadata else ""
    return f"/registry/{resource}{namespace}/{metadata['name']}"


class LoopbackServer(ThreadingHTTPServer):
    """A context manager that serves on a free port in a background thread, with TLS if `tls`."""

    request_queue_size = 256

    def __init__(self, handler: type[QuietHandler], tls: ssl.SSLContext | None = None) -> None:
        super().__init__(("127.0.0.1", 0), handler)
        self.tls = tls

    def __enter__(self) -> Self:
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()
        return self

    def __exit__(self, *_: object) -> None:
        self.shutdown()
        self.server_close()

    def finish_request(self, request: Any, client_address: Any) -> None:
        # An OSError means that the client disconnected or failed the TLS handshake.
        with suppress(OSError):
            connection = self.tls.wrap_socket(request, server_side=True) if self.tls else request
            with connection:
                super().finish_request(connection, client_address)


class QuietHandler(BaseHTTPRequestHandler):
    def log_message(self, *_: object, **__: object) -> None:
        """Suppress the access log, which would go to stderr."""


class LogRequest(NamedTuple):
    namespace: str
    pod: str
    container: str
    previous: bool
    follow: bool


# A complete log, the chunks of a log, or an HTTP error code with its message.
LogResponse = bytes | Iterable[bytes] | tuple[int, str]


class LogServer(LoopbackServer):
    """Serves the kubelet's container log endpoint, to which the API server proxies `pods/log`.

    `answer` is called in a separate thread for each request, and may block.
    """

    def __init__(self, plane: ControlPlane, answer: Callable[[LogRequest], LogResponse]) -> None:
        super().__init__(_LogHandler, plane.create_server_tls_context())
        self.log_handler = answer
        self.requests: list[LogRequest] = []

    def make_node(self, name: str = "node-1") -> Object:
        """Return a Ready node whose kubelet endpoint is this server."""
        node = make_node(name)
        node["status"] |= {
            "addresses": [{"type": "InternalIP", "address": "127.0.0.1"}],
            "daemonEndpoints": {"kubeletEndpoint": {"Port": self.server_port}},
        }
        return node


class _LogHandler(QuietHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True
    server: LogServer

    def do_GET(self) -> None:
        url = urlsplit(self.path)
        query, (namespace, pod, container) = parse_qs(url.query), url.path.split("/")[2:]
        request = LogRequest(namespace, pod, container, "previous" in query, "follow" in query)
        self.server.requests.append(request)
        body, code = self.server.log_handler(request), 200
        if isinstance(body, tuple):
            code, body = int(body[0]), str(body[1]).encode()
        self.send_response(code)
        self.send_header("Transfer-Encoding", "chunked")
        self.end_headers()
        for chunk in filter(None, [body] if isinstance(body, bytes) else body):
            self.wfile.write(b"%x\r\n%b\r\n" % (len(chunk), chunk))
        self.wfile.write(b"0\r\n\r\n")
