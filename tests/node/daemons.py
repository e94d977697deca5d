"""PID 1 of the node's Linux namespaces. Starts the daemons, and exits when any of them does."""

import os
import subprocess
import sys
from pathlib import Path

from podgc.demo.processes import spawn_process, wait_until
from tests.node.isolation import API_ADDRESS, NODE_ADDRESS, SERVICE_RANGE, isolate
from tests.node.settings import API_URL, NODE_NAME
from tests.support.control_plane import Admin

_CONTROLLER_FLAGS = ["--kubeconfig=kubeconfig", "--secure-port=0", "--leader-elect=false"]
_FLAGS = {
    "etcd": ["--data-dir=etcd"],
    "containerd": ["--config=containerd.toml"],
    "kube-apiserver": [
        "--etcd-servers=http://127.0.0.1:2379",
        f"--bind-address={API_ADDRESS}",
        f"--advertise-address={API_ADDRESS}",
        "--secure-port=443",
        "--tls-cert-file=server.pem",
        "--tls-private-key-file=server.pem",
        "--token-auth-file=tokens.csv",
        "--authorization-mode=RBAC",
        "--service-account-issuer=https://kubernetes.default.svc",
        "--service-account-key-file=accounts.key",
        "--service-account-signing-key-file=accounts.key",
        f"--service-cluster-ip-range={SERVICE_RANGE}",
        "--endpoint-reconciler-type=none",
        "--kubelet-preferred-address-types=InternalIP",
    ],
    "kube-controller-manager": [
        *_CONTROLLER_FLAGS,
        "--root-ca-file=ca.crt",
        "--flex-volume-plugin-dir=volume-plugins",
    ],
    "kube-scheduler": _CONTROLLER_FLAGS,
    "kubelet": [
        "--config=kubelet.json",
        "--kubeconfig=kubeconfig",
        f"--hostname-override={NODE_NAME}",
        f"--node-ip={NODE_ADDRESS}",
    ],
}


def run_daemons(directory):
    os.chdir(directory)
    isolate(directory)
    processes = {}

    def start_daemon(name, *flags):
        processes[name] = spawn_process([name, *_FLAGS[name], *flags], directory / f"{name}.log")

    def check_daemons():
        for name, process in processes.items():
            if process.poll() is not None:
                sys.exit(f"{name} exited:\n{(directory / f'{name}.log').read_text()[-2000:]}")
        return True

    for name in ("etcd", "containerd", "kube-apiserver"):
        start_daemon(name)
    wait_until(lambda: check_daemons() and Path("/run/containerd/containerd.sock").exists())
    for archive in directory.glob("*.tar"):
        subprocess.check_output(["ctr", "--namespace=k8s.io", "images", "import", archive])
        archive.unlink()
    token = (directory / "tokens.csv").read_text().partition(",")[0]
    admin = Admin(API_URL, directory / "ca.crt", token)
    wait_until(lambda: check_daemons() and admin.is_ready(), 300, poll_interval=0.2)
    start_daemon("kube-controller-manager")
    start_daemon("kube-scheduler")
    start_daemon("kubelet", f"--root-dir={directory}/kubelet")
    (directory / "started").touch()
    # Reap orphaned processes, such as containerd's shims, which are reparented to PID 1.
    while check_daemons():
        os.wait()


if __name__ == "__main__":
    if os.getpid() != 1:
        sys.exit("this module changes mounts and IP addresses: start it via tests.node.supervisor")
    run_daemons(Path(sys.argv[1]))
