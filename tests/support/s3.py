"""A real S3 server, SeaweedFS, on loopback."""

import json
import secrets
import subprocess
import tempfile
from contextlib import ExitStack
from pathlib import Path
from typing import Self

from obstore.exceptions import BaseError
from obstore.store import S3Store

from podgc.demo.binaries import install
from podgc.demo.processes import find_free_port, kill_process, spawn_process, wait_until
from podgc.errors import PodgcError

BUCKET = "evidence"
_COMPONENTS = ("master", "volume", "filer", "s3")


class S3Server:
    """A context manager that stops the server and removes its files on exit."""

    def __init__(self) -> None:
        # SeaweedFS 4.18 rejects writes for 15 s after each start, and leaves sockets in /tmp.
        self._program = install("seaweedfs==4.09") / "weed"
        self._ports = {
            f"{component}.port{kind}": find_free_port()
            for component in _COMPONENTS
            for kind in ("", ".grpc")
        }
        self.port = self._ports["s3.port"]
        # `reader` may only read and list.
        self._keys = {user: secrets.token_hex(16) for user in ("writer", "reader")}
        self._cleanup = ExitStack()

    def __enter__(self) -> Self:
        with self._cleanup:
            directory = tempfile.TemporaryDirectory(prefix="podgc-s3-")
            self.directory = Path(self._cleanup.enter_context(directory))
            self._write_users()
            self.start()
            self._cleanup = self._cleanup.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._cleanup.close()

    def get_environment(self, user: str = "writer", port: int | None = None) -> dict[str, str]:
        """Return static keys and the endpoint.

        Without them, obstore contacts a metadata service.
        """
        return {
            "AWS_ENDPOINT_URL": f"http://127.0.0.1:{port or self.port}",
            "AWS_ACCESS_KEY_ID": user,
            "AWS_SECRET_ACCESS_KEY": self._keys[user],
            "AWS_REGION": "us-east-1",
        }

    def create_client(self, prefix: str | None = None) -> S3Store:
        return S3Store(
            BUCKET,
            prefix=prefix,
            endpoint=f"http://127.0.0.1:{self.port}",
            access_key_id="writer",
            secret_access_key=self._keys["writer"],
            client_options={"allow_http": True},
            retry_config={"max_retries": 0},
        )

    def start(self) -> None:
        """Start the server, or restart it with its existing objects after it was killed."""
        directory = self.directory
        command: list[str | Path] = [
            *(self._program, f"-logdir={directory}", "server", f"-dir={directory}"),
            *("-ip=127.0.0.1", "-ip.bind=127.0.0.1", "-master.peers=none"),
            *("-master.telemetry=false", "-volume.max=100", "-master.volumeSizeLimitMB=1024"),
            *("-s3", "-s3.port.iceberg=0", f"-s3.config={directory}/users.json"),
            f"-s3.localSocket={directory}/s3.sock",
            f"-filer.localSocket={directory}/filer.sock",
            *(f"-{flag}={port}" for flag, port in self._ports.items()),
        ]
        self.process: subprocess.Popen[bytes] = spawn_process(
            command, directory / "weed.log", env={}
        )
        self._cleanup.callback(kill_process, self.process)
        wait_until(lambda: self.process.poll() is not None or self._is_writable(), 120, 0.2)
        if self.process.poll() is not None:
            last_log_line = (directory / "weed.log").read_text().strip().rpartition("\n")[2]
            raise PodgcError(f"the sandbox's S3 server did not start: {last_log_line}")

    def _is_writable(self) -> bool:
        """Probe the server with a write, which also creates the bucket."""
        try:
            self.create_client().put("ready", b"ready")
            self.create_client().delete("ready")
        except BaseError, OSError:
            return False
        return True

    def _write_users(self) -> None:
        actions = {"writer": ["Admin", "Read", "List", "Write"], "reader": ["Read", "List"]}
        users = [
            {
                "name": user,
                "credentials": [{"accessKey": user, "secretKey": key}],
                "actions": actions[user],
            }
            for user, key in self._keys.items()
        ]
        (self.directory / "users.json").write_text(json.dumps({"identities": users}))
