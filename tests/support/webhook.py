"""A validating admission webhook for pod deletes, which a sandbox's API server calls.

    with Webhook(cluster.plane, hang(), "team-a") as webhook:
        wait_until(lambda: webhook.calls)
        webhook.verdict = deny(409, "not today")

The control plane's first API server enforces the webhook for exactly the duration of the `with`
block. Deletes by the sandbox's `admin` user are always allowed, so that a test can change its pods.
"""

import contextlib
import json
import secrets
import ssl
import threading
from base64 import b64encode
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from podgc.demo.processes import wait_until
from tests.support.control_plane import AdminError

_CONFIGURATIONS_PATH = "/apis/admissionregistration.k8s.io/v1/validatingwebhookconfigurations"


@dataclass(frozen=True)
class Verdict:
    # Seconds before the webhook responds. None means that it waits for `Webhook.release`.
    delay: float | None = 0
    denial: dict | None = None


def allow(delay=0):
    return Verdict(delay)


def deny(code, message):
    return Verdict(denial={"code": code, "message": message})


def hang():
    """Never respond. After the webhook's `timeout`, the API server fails the delete with 500."""
    return Verdict(delay=None)


@dataclass(eq=False)
class Call:
    name: str
    # Whether the API server still waits for the verdict.
    is_open: bool = True


class Webhook:
    """Applies to `namespaces`, or to all if none is given. `timeout` is 1 to 30 seconds."""

    def __init__(self, plane, verdict, *namespaces, timeout=30):
        self.plane, self.verdict = plane, verdict
        self.calls = []
        self.name = f"{secrets.token_hex(4)}.example.com"
        self._namespaces, self._timeout = namespaces, timeout
        self._released = threading.Event()

    def __enter__(self):
        with contextlib.ExitStack() as cleanup:
            server = cleanup.enter_context(_Server(self))
            threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
            cleanup.callback(server.shutdown)
            self.plane.admin.request(
                "POST", _CONFIGURATIONS_PATH, self._build_configuration(server)
            )
            cleanup.callback(self._unregister)
            wait_until(self._is_enforced)
            self._cleanup = cleanup.pop_all()
        return self

    def __exit__(self, *_):
        self._cleanup.close()

    def release(self):
        """End all current and future delays. Hung deletes that have not timed out then proceed."""
        self._released.set()

    def evaluate_request(self, request):
        """Return the Status that denies an AdmissionRequest, or None to allow it."""
        if request["resource"]["resource"] != "pods":
            return {"code": 403, "message": "webhook is enforced"}
        if request["userInfo"]["username"] == "admin":
            return None
        call, verdict = Call(request["name"]), self.verdict
        self.calls.append(call)
        self._released.wait(self._timeout if verdict.delay is None else verdict.delay)
        call.is_open = False
        if verdict.delay is None and not self._released.is_set():
            raise ConnectionAbortedError
        return verdict.denial

    def _unregister(self):
        self.release()
        self.plane.admin.request("DELETE", f"{_CONFIGURATIONS_PATH}/{self.name}")
        wait_until(lambda: not self._is_enforced())

    def _is_enforced(self):
        """Probe with a dry-run ConfigMap, which the configuration's second hook always denies."""
        probe = {"metadata": {"name": "probe", "labels": {"probe": self.name}}}
        try:
            self.plane.admin.request(
                "POST", "/api/v1/namespaces/default/configmaps?dryRun=All", probe
            )
        except AdminError as error:
            if self.name not in str(error):
                raise
            return True
        return False

    def _build_configuration(self, server):
        def build_hook(name, operation, resource, **selectors):
            rule = {"apiGroups": [""], "apiVersions": ["v1"]}
            return selectors | {
                "name": name,
                "rules": [rule | {"operations": [operation], "resources": [resource]}],
                "clientConfig": {
                    "url": f"https://127.0.0.1:{server.server_port}/",
                    "caBundle": b64encode(self.plane.ca_file.read_bytes()).decode(),
                },
                "admissionReviewVersions": ["v1"],
                "sideEffects": "None",
                "timeoutSeconds": self._timeout,
            }

        name_requirement = {
            "key": "kubernetes.io/metadata.name",
            "operator": "In",
            "values": self._namespaces,
        }
        namespace_selector = {"matchExpressions": [name_requirement] if self._namespaces else []}
        probe_selector = {"matchLabels": {"probe": self.name}}
        return {
            "metadata": {"name": self.name},
            "webhooks": [
                build_hook(self.name, "DELETE", "pods", namespaceSelector=namespace_selector),
                build_hook(
                    f"probe.{self.name}", "CREATE", "configmaps", objectSelector=probe_selector
                ),
            ],
        }


class _Server(ThreadingHTTPServer):
    request_queue_size = 128

    def __init__(self, webhook):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.webhook = webhook
        self._tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        self._tls.load_cert_chain(webhook.plane.server_pem)

    def finish_request(self, request, client_address):
        # The API server closes the connection when the webhook times out.
        with contextlib.suppress(OSError), self._tls.wrap_socket(request, server_side=True) as tls:
            super().finish_request(tls, client_address)


class _Handler(BaseHTTPRequestHandler):
    disable_nagle_algorithm = True

    def do_POST(self):
        review = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        request = review.pop("request")
        denial = self.server.webhook.evaluate_request(request)
        response = {"uid": request["uid"], "allowed": denial is None, "status": denial}
        body = json.dumps(review | {"response": response}).encode()
        self.send_response(200)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass
