"""A single-node cluster with a real kubelet, reachable only from its own network namespace."""

import json
import os
import secrets
import shutil
import signal
import subprocess
import sys
import tempfile
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from manifests.tools.render import CHART, install_helm
from podgc.demo.processes import spawn_process, wait_until
from tests.node import images, settings
from tests.node.toolchain import PROJECT, build_environment
from tests.support.control_plane import Admin


class Node:
    """A context manager. Exiting removes the node's processes, mounts, cgroups and files."""

    name = settings.NODE_NAME

    def __enter__(self):
        assert os.geteuid() == 0, "a kubelet needs root"
        self._cleanup = ExitStack()
        with self._cleanup:
            self._start()
            self._cleanup = self._cleanup.pop_all()
        return self

    def __exit__(self, *_):
        self._cleanup.close()

    def run(self, *command, kubeconfig=None, env=None, stdin=None, check=True):
        """Run `command` in the node's network namespace, by default as cluster administrator."""
        with self.enter_network():
            result = subprocess.run(
                command,
                env=self._build_environment(kubeconfig, env),
                input=stdin or "",
                capture_output=True,
                text=True,
                timeout=300,
                check=False,
            )
        assert not check or result.returncode == 0, result.stdout + result.stderr
        return result

    def run_podgc(self, *args, **options):
        return self.run(sys.executable, "-m", "podgc", *args, **options)

    @contextmanager
    def start_process(self, *command, kubeconfig=None, env=None):
        """Like `run`, but in the background until the block exits. Output goes to `process.log`."""
        log = self.directory / f"process-{secrets.token_hex(4)}.log"
        with self.enter_network():
            process = spawn_process(command, log, self._build_environment(kubeconfig, env))
        process.log = log
        try:
            yield process
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()

    @contextmanager
    def enter_network(self):
        """Move the calling thread into the node's network namespace for the block."""
        with Path("/proc/thread-self/ns/net").open() as original_namespace:
            try:
                os.setns(self._network_namespace, os.CLONE_NEWNET)
                yield
            finally:
                os.setns(original_namespace, os.CLONE_NEWNET)

    def run_inside(self, *command):
        """Run `command` in the node's mount and PID namespaces, and return its stdout."""
        return self.run(
            "nsenter", f"--target={self._init_pid}", "--mount", "--pid", *command
        ).stdout

    @contextmanager
    def pause_daemon(self, daemon):
        (pid,) = (
            child
            for child in _get_child_pids(self._init_pid)
            if Path(f"/proc/{child}/cmdline").read_text().startswith(f"{daemon}\0")
        )
        os.kill(pid, signal.SIGSTOP)
        try:
            yield
        finally:
            os.kill(pid, signal.SIGCONT)

    def request(self, method, path, body=None):
        """Send an API request as the administrator. Cheaper than kubectl for polling."""
        with self.enter_network():
            return self._admin.request(method, path, body)

    def run_kubectl(self, *args, **options):
        return self.run("kubectl", *args, **options).stdout

    def apply(self, *objects):
        items = {"apiVersion": "v1", "kind": "List", "items": objects}
        self.run_kubectl("apply", "-f", "-", stdin=json.dumps(items))

    def list_pods(self, namespace):
        """Return the pods in `namespace`, by name."""
        items = self.request("GET", f"/api/v1/namespaces/{namespace}/pods")["items"]
        return {pod["metadata"]["name"]: pod for pod in items}

    def create_namespace(self, name):
        """Create a namespace and wait for its default ServiceAccount, which pods require."""
        self.apply({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": name}})
        accounts = f"/api/v1/namespaces/{name}/serviceaccounts"
        wait_until(lambda: self.request("GET", accounts)["items"], poll_interval=0.2)

    def create_kubeconfig(self, namespace, account):
        """Write a kubeconfig with a token of the ServiceAccount `account`. Return its path."""
        with self.enter_network():
            token = self._admin.create_service_account_token(namespace, account)
        path = self.directory / f"kubeconfig-{secrets.token_hex(4)}"
        path.write_text(settings.render_kubeconfig(self.directory, token))
        return path

    def run_helm(self, *args, **options):
        return self.run(install_helm(), *args, **options)

    def install(self, values=None, *, namespace="podgc", wait=True):
        """Install or upgrade the chart, with the image built from this checkout."""
        repository, _, tag = images.PODGC.partition(":")
        return self.run_helm(
            *("upgrade", "--install", "podgc", CHART, "--namespace", namespace),
            *("--create-namespace", "--values=-", "--timeout=2m", f"--wait={str(wait).lower()}"),
            f"--set=image.repository={repository},image.tag={tag}",
            stdin=json.dumps(values or {}),
        )

    def uninstall(self, namespace="podgc"):
        """Uninstall the chart and wait for its pods to exit, so that the next test is isolated."""
        self.run_helm("uninstall", "podgc", "--namespace", namespace, "--ignore-not-found")
        podgc_pods_path = (
            f"/api/v1/namespaces/{namespace}/pods?labelSelector=app.kubernetes.io/name%3Dpodgc"
        )
        wait_until(lambda: not self.request("GET", podgc_pods_path)["items"], poll_interval=0.5)
        # The Lease outlives the release, and would brake a next install that has no archive.
        self.run_kubectl("delete", "lease", "podgc", "--namespace", namespace, "--ignore-not-found")

    def create_volume(self, namespace, claim):
        """Create the PVC `claim` and a hostPath volume for it. Return the volume's directory."""
        directory = self.directory / f"volume-{secrets.token_hex(4)}"
        directory.mkdir()
        # fsGroup does not apply to a hostPath.
        directory.chmod(0o777)
        size = {"storage": "1Gi"}
        shared = {"accessModes": ["ReadWriteOnce", "ReadWriteMany"], "storageClassName": ""}
        self.apply(
            {
                "apiVersion": "v1",
                "kind": "PersistentVolume",
                "metadata": {"name": directory.name},
                "spec": shared | {"capacity": size, "hostPath": {"path": str(directory)}},
            },
            {
                "apiVersion": "v1",
                "kind": "PersistentVolumeClaim",
                "metadata": {"name": claim, "namespace": namespace},
                "spec": shared | {"resources": {"requests": size}, "volumeName": directory.name},
            },
        )
        return directory

    def set_gpus(self, count):
        """Advertise `count` fake GPUs, and wait until they are allocatable."""
        path, gpu = f"/api/v1/nodes/{self.name}/status", "nvidia.com/gpu"
        self.request("PATCH", path, {"status": {"capacity": {gpu: str(count)}}})
        # The kubelet rejects GPU pods until it has copied the capacity to `allocatable`.
        wait_until(
            lambda: self.request("GET", path)["status"]["allocatable"].get(gpu) == str(count),
            poll_interval=0.5,
        )

    def _build_environment(self, kubeconfig=None, extra_env=None):
        node_env = {"HOME": str(self.directory), "KUBECONFIG": str(kubeconfig or self.kubeconfig)}
        return build_environment() | node_env | (extra_env or {})

    def _start(self):
        # Contains NAME.log for each daemon, and the container logs under log/pods.
        self.directory = Path(tempfile.mkdtemp(prefix="podgc-node-"))
        self._cleanup.callback(shutil.rmtree, self.directory, ignore_errors=True)
        self.kubeconfig = self.directory / "kubeconfig"
        images.build_images(self.directory)
        token = settings.write_config_files(self.directory)
        supervisor = subprocess.Popen(
            [sys.executable, "-m", "tests.node.supervisor", self.directory],
            stdin=subprocess.PIPE,
            cwd=PROJECT,
            env=self._build_environment(),
            # A new session, so that Ctrl-C does not interrupt the supervisor's cleanup.
            start_new_session=True,
        )
        self._cleanup.callback(supervisor.communicate)
        wait_until(
            lambda: supervisor.poll() is not None or (self.directory / "started").exists(), 400
        )
        assert supervisor.poll() is None, "the node did not start: see the captured stderr"
        pid = (self.directory / "pid").read_text()
        (self._init_pid,) = _get_child_pids(pid)
        self._network_namespace = self._cleanup.enter_context(Path(f"/proc/{pid}/ns/net").open())  # noqa: SIM115
        self._admin = Admin(settings.API_URL, self.directory / "ca.crt", token)
        self._cleanup.callback(self._admin.close)
        wait_until(self._is_schedulable, 120, poll_interval=0.5)
        self.create_namespace("default")

    def _is_schedulable(self):
        """A node is tainted from its registration until it is Ready."""
        nodes = self.request("GET", "/api/v1/nodes")["items"]
        return nodes and not nodes[0]["spec"].get("taints")


def _get_child_pids(pid):
    return map(int, Path(f"/proc/{pid}/task/{pid}/children").read_text().split())
