"""Test access to an archive, and a kubelet log server with configurable replies."""

import gzip
import json
import threading
from pathlib import Path

from obstore.store import LocalStore

from podgc.demo.control_plane import LogServer
from podgc.demo.processes import wait_until
from tests.support.planning import run_cli


def make_default_log(name, container="main"):
    return f"{name} {container} says hello\n".encode()


class Archive:
    def __init__(self, address, environment=None, objects=None):
        self.address, self.environment = address, environment or {}
        self.flags = "--archive", address
        self.objects = objects

    def list_files(self):
        """Return the content of each file by key, without using podgc. Omits partial uploads."""
        if not (self.objects or Path(self.address).exists()):
            return {}
        objects = self.objects or LocalStore(self.address)
        keys = [item["path"] for item in objects.list().collect()]
        return {key: bytes(objects.get(key).bytes()) for key in keys}

    def find_files(self, file="record.json"):
        """Return the decoded content of `file` for each pod that has it, by pod name."""
        found = {k.split("/")[2]: v for k, v in self.list_files().items() if k.endswith(f"/{file}")}
        decode = gzip.decompress if file.endswith(".gz") else json.loads
        return {name: decode(data) for name, data in found.items()}

    def wait_for(self, name, file="record.json"):
        wait_until(lambda: name in self.find_files(file), poll_interval=0.1)
        return self.find_files(file)[name]

    def run_cli(self, *args):
        return run_cli(*args, *self.flags, env=self.environment)

    def get_history(self, *args):
        result = self.run_cli("history", "--since=9999w", "-o", "json", *args)
        assert (result.exit_code, result.stderr) == (0, "")
        return json.loads(result.stdout)["pods"]


class Kubelet(LogServer):
    def __init__(self, cluster):
        super().__init__(cluster.plane, self._get_reply)
        # The reply for each pod name, or a function that computes the reply from the request.
        self.logs = {}
        self.stopped = threading.Event()
        cluster.seed_objects(self.make_node())

    def __exit__(self, *_):
        self.stopped.set()
        super().__exit__()

    def block_until_stopped(self, _request):
        self.stopped.wait()
        return b""

    def stream_slowly(self, _request):
        while not self.stopped.wait(0.05):
            yield b"still here\n" * 1000

    def get_requests(self):
        return [request.pod for request in self.requests]

    def _get_reply(self, request):
        reply = self.logs.get(request.pod, make_default_log(request.pod, request.container))
        return reply(request) if callable(reply) else reply


def write_policy(directory, text):
    (directory / "policy.yaml").write_text(text)
    return "--policy", directory / "policy.yaml"
