"""Injects container runtime, network and volume faults on the node."""

import json
import time
from contextlib import contextmanager

from tests.node.isolation import NODE_ADDRESS
from tests.node.remedies import get_container_status

_CTR = "ctr", "--namespace=k8s.io"


def kill_container(node, pod):
    node.run_inside(*_CTR, "task", "kill", "--signal=KILL", _get_container_id(pod))


def kill_sandbox(node, pod):
    """Kill the pod's sandbox and its main container, as a node reboot would."""
    container_info = json.loads(node.run_inside(*_CTR, "container", "info", _get_container_id(pod)))
    sandbox = container_info["Spec"]["annotations"]["io.kubernetes.cri.sandbox-id"]
    # In one command, so that the kubelet has no time to restart the container in between.
    kill = " ".join((*_CTR, "task", "kill", "--signal=KILL"))
    node.run_inside("sh", "-c", f"{kill} {sandbox}; {kill} {_get_container_id(pod)}; true")


@contextmanager
def exhaust_pod_addresses(node):
    """Leave the CNI plugin no free IP address, so that no new pod sandbox can start."""
    file = node.directory / "cni/pods.conflist"
    original = file.read_text()
    network = json.loads(original)
    network["plugins"][0]["ipam"] |= {"rangeStart": NODE_ADDRESS, "rangeEnd": NODE_ADDRESS}
    file.write_text(json.dumps(network))
    # containerd reloads the file asynchronously and does not signal completion.
    time.sleep(2)
    try:
        yield
    finally:
        file.write_text(original)


@contextmanager
def block_volume_removal(node, pod, volume):
    """Mount a tmpfs inside the emptyDir `volume`, so that the kubelet cannot remove it."""
    volumes = node.directory / "kubelet/pods" / pod["metadata"]["uid"] / "volumes"
    mount_point = volumes / "kubernetes.io~empty-dir" / volume / "busy"
    mount_point.mkdir()
    node.run_inside("mount", "--no-mtab", "-t", "tmpfs", "tmpfs", mount_point)
    try:
        yield
    finally:
        node.run_inside("umount", "--no-mtab", mount_point)


def _get_container_id(pod):
    return get_container_status(pod)["containerID"].removeprefix("containerd://")
