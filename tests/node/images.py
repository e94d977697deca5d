"""Builds the node's container images as tar archives. Layers are cached between runs."""

import fcntl
import hashlib
import json
import shutil
import ssl
import subprocess
import tempfile
from pathlib import Path

from tests.node.toolchain import CACHE, LIBRARIES, PROJECT, TOOLS, build_environment
from tests.support.environment import get_proxy_variables

PODGC = "localhost/podgc:test"
BUSYBOX = "localhost/busybox:test"
CA_BUNDLE = "/etc/ssl/certs/ca-certificates.crt"
# The trap is required, because PID 1 ignores signals that have no handler.
IDLE_SCRIPT = "trap 'exit 0' TERM; sleep 2147483647 & wait"
# buildah runs in its own mount and PID namespaces, so that its mounts, child processes and files in
# /var/lib are removed when it exits. It drops LD_LIBRARY_PATH when it re-executes itself, so an
# overlay mount adds its libraries to the host's library directory.
_MOUNT_SCRIPT = """
mount -t tmpfs tmpfs /var/lib
mount -t overlay -o "lowerdir=$0:$LD_LIBRARY_PATH" overlay "$0"
exec "$@"
"""
_UNSHARE_COMMAND = [
    *("unshare", "--mount", "--pid", "--fork", "--kill-child", "--mount-proc"),
    *("sh", "-ec", _MOUNT_SCRIPT, f"/{LIBRARIES}"),
]


def build_images(directory):
    """Write a tar archive of each image into `directory`."""
    with (CACHE / "lock").open("w") as lock, tempfile.TemporaryDirectory() as temp_directory:
        fcntl.flock(lock, fcntl.LOCK_EX)
        store = _ImageStore(Path(temp_directory))
        store.build_busybox()
        store.build_podgc()
        store.export(BUSYBOX, directory / "busybox.tar")
        store.export(PODGC, directory / "podgc.tar")


class _ImageStore:
    def __init__(self, temp_directory):
        self._temp_directory = temp_directory
        policy = temp_directory / "policy.json"
        policy.write_text(json.dumps({"default": [{"type": "insecureAcceptAnything"}]}))
        self._signature_policy_flag = f"--signature-policy={policy}"

    def build_busybox(self):
        if self._has_image(BUSYBOX):
            return
        root = self._temp_directory / "busybox"
        for name in ("bin", "etc", "tmp"):
            (root / name).mkdir(parents=True)
        program = shutil.copy(next(TOOLS.glob("**/bin/busybox")), root / "bin")
        for applet in subprocess.check_output([program, "--list"], text=True).split():
            if applet != "busybox":
                (root / "bin" / applet).symlink_to("busybox")
        self._import_image(
            root, BUSYBOX, "--env=PATH=/bin", "--cmd", json.dumps(["sh", "-c", IDLE_SCRIPT])
        )

    def build_podgc(self):
        archive = PROJECT / "build/install/base.tar"
        with archive.open("rb") as contents:
            base = f"localhost/base:{hashlib.file_digest(contents, 'sha256').hexdigest()[:12]}"
        # pip uses the host's CA bundle, in case a TLS proxy is in front of the package index.
        if not self._has_image(base):
            self._import_image(archive, base, f"--env=PIP_CERT={CA_BUNDLE}")
        ca_file = ssl.get_default_verify_paths().cafile or CA_BUNDLE
        self._run_buildah(
            *("build", self._signature_policy_flag, "--layers", "--pull-never"),
            # Unlike runc, chroot isolation creates no cgroup that an interrupted build could leak.
            "--isolation=chroot",
            f"--volume={ca_file}:{CA_BUNDLE}:ro",
            f"--build-arg=BASE={base}",
            f"--tag={PODGC}",
            PROJECT,
        )

    def export(self, image, archive):
        self._run_buildah(
            "push", self._signature_policy_flag, image, f"docker-archive:{archive}:{image}"
        )

    def _has_image(self, image):
        return image in self._run_buildah("images", "--format={{.Name}}:{{.Tag}}").split()

    def _import_image(self, root, image, *settings):
        container = self._run_buildah("from", self._signature_policy_flag, "scratch")
        self._run_buildah("add", container, root, "/")
        self._run_buildah("config", *settings, container)
        self._run_buildah("commit", self._signature_policy_flag, "--rm", container, image)

    def _run_buildah(self, *args):
        storage_flags = [f"--root={CACHE}/layers", f"--runroot={self._temp_directory}/run"]
        result = subprocess.run(
            [*_UNSHARE_COMMAND, "buildah", *storage_flags, "--storage-driver=overlay", *args],
            env=build_environment() | get_proxy_variables() | {"TMPDIR": str(self._temp_directory)},
            capture_output=True,
            text=True,
            check=False,
        )
        assert result.returncode == 0, result.stdout + result.stderr
        return result.stdout.strip()
