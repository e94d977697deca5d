"""Sets up new Linux namespaces for a kubelet, so that it cannot affect the host."""

import subprocess
from pathlib import Path

# The address of the `kubernetes` Service is the API server's own, so pods need no kube-proxy.
API_ADDRESS = "10.0.0.1"
SERVICE_RANGE = "10.0.0.0/24"
NODE_ADDRESS = "10.88.0.1"
POD_RANGE = "10.88.0.0/24"
BRIDGE = "cni0"
CGROUPS = Path("/sys/fs/cgroup")
# The kubelet sets these sysctls at startup, and exits if it cannot.
_KUBELET_SYSCTLS = {
    "vm/overcommit_memory": 1,
    "vm/panic_on_oom": 0,
    "kernel/panic": 10,
    "kernel/panic_on_oops": 1,
    "kernel/keys/root_maxkeys": 1000000,
    "kernel/keys/root_maxbytes": 25000000,
}


def get_cgroup_hierarchies():
    """Return (directory name, mount options, current cgroup) for each hierarchy.

    The list is empty on a host that has only cgroup v2.
    """
    rows = [line.split(":", 2) for line in Path("/proc/self/cgroup").read_text().splitlines()]
    if len(rows) == 1:
        return []
    return [
        (controllers.removeprefix("name=") or "unified", controllers, cgroup)
        for _, controllers, cgroup in rows
    ]


def isolate(directory):
    _set_up_network()
    _mount_cgroups()
    # The kubelet and containerd have fixed paths below these.
    _mount("-t", "tmpfs", "tmpfs", "/run")
    _mount("-t", "tmpfs", "tmpfs", "/var/lib")
    (directory / "log").mkdir()
    _mount("--bind", directory / "log", "/var/log")
    _mount("--bind", "/dev/null", "/dev/kmsg")
    _mount_sysctls()
    # Volume mounts need shared propagation. unshare has already detached these mounts from the
    # host.
    _mount("--make-rshared", "/")


def _set_up_network():
    """Create the loopback and bridge interfaces. There is no route to the host's network."""
    commands = [
        "link set lo up",
        f"address add {API_ADDRESS}/32 dev lo",
        # Without a fixed MAC address, a bridge changes its address as pods are attached.
        f"link add {BRIDGE} address 02:00:00:00:00:01 type bridge",
        f"address add {NODE_ADDRESS}/24 dev {BRIDGE}",
        f"link set {BRIDGE} up",
    ]
    subprocess.run(["ip", "-batch", "-"], input="\n".join(commands), text=True, check=True)


def _mount_cgroups():
    """Remount each cgroup hierarchy, so that its root is the node's cgroup."""
    _mount("-t", "sysfs", "-o", "ro", "sysfs", "/sys")
    if not get_cgroup_hierarchies():
        _mount("-t", "cgroup2", "cgroup2", CGROUPS)
        # A cgroup that contains processes cannot delegate controllers to its children.
        (CGROUPS / "daemons").mkdir()
        for pid in (CGROUPS / "cgroup.procs").read_text().split():
            (CGROUPS / "daemons/cgroup.procs").write_text(pid)
        return
    _mount("-t", "tmpfs", "tmpfs", CGROUPS)
    for name, options, _ in get_cgroup_hierarchies():
        (CGROUPS / name).mkdir()
        type_flags = ("-t", "cgroup", "-o", options) if options else ("-t", "cgroup2")
        _mount(*type_flags, "cgroup", CGROUPS / name)


def _mount_sysctls():
    """Make all sysctls read-only, except /proc/sys/net, which is per network namespace."""
    _mount("--bind", "/proc/sys/net", "/proc/sys/net")
    _mount("--rbind", "/proc/sys", "/proc/sys")
    _mount("-o", "remount,bind,ro", "/proc/sys")
    for name, value in _KUBELET_SYSCTLS.items():
        value_file = Path("/run", name.replace("/", "."))
        value_file.write_text(f"{value}\n")
        _mount("--bind", "-o", "ro", value_file, f"/proc/sys/{name}")


def _mount(*args):
    subprocess.run(["mount", "--no-mtab", *args], check=True)
