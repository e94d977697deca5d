"""`python -m tests.node.supervisor DIRECTORY` runs a node until EOF on stdin, then removes it.

stdin is a pipe from pytest, so the cleanup also happens if pytest is killed.
"""

import os
import select
import shutil
import signal
import subprocess
import sys
from contextlib import ExitStack, suppress
from pathlib import Path

from podgc.demo.processes import wait_until
from tests.node.isolation import CGROUPS, get_cgroup_hierarchies

_UNSHARE = [
    *("unshare", "--net", "--mount", "--pid", "--cgroup", "--uts", "--ipc"),
    *("--fork", "--kill-child", "--mount-proc"),
]


def run_node(directory):
    with ExitStack() as cleanup:
        cleanup.callback(shutil.rmtree, directory)
        cgroups = [make_cgroup(parent / directory.name, cleanup) for parent in get_parent_cgroups()]

        def join_cgroups():
            for cgroup in cgroups:
                (cgroup / "cgroup.procs").write_text("0")

        node = subprocess.Popen(
            [*_UNSHARE, sys.executable, "-m", "tests.node.daemons", directory],
            stdin=subprocess.DEVNULL,
            preexec_fn=join_cgroups,  # noqa: PLW1509
        )
        # When PID 1 of the namespace exits, the kernel kills the rest, which frees their mounts.
        cleanup.callback(node.wait)
        cleanup.callback(node.kill)
        cleanup.callback(thaw_cgroups, cgroups)
        (directory / "pid").write_text(str(node.pid))
        while node.poll() is None and not select.select([sys.stdin], [], [], 0.2)[0]:
            pass


def get_parent_cgroups():
    if not get_cgroup_hierarchies():
        # On cgroup v2, only the root can both contain processes and delegate controllers.
        return [CGROUPS]
    return [CGROUPS / name / cgroup.lstrip("/") for name, _, cgroup in get_cgroup_hierarchies()]


def make_cgroup(cgroup, cleanup):
    cgroup.mkdir()
    cleanup.callback(wait_until, lambda: remove_cgroup(cgroup))
    # On cgroup v1 a new cpuset is empty, and admits no process.
    for name in ("cpuset.cpus", "cpuset.mems"):
        if (cgroup.parent / name).exists():
            (cgroup / name).write_text((cgroup.parent / name).read_text())
    return cgroup


def thaw_cgroups(cgroups):
    """Thaw `cgroups`. On cgroup v1, a frozen process does not die from SIGKILL."""
    for cgroup in cgroups:
        for state in cgroup.glob("**/freezer.state"):
            with suppress(OSError):
                state.write_text("THAWED")


def remove_cgroup(cgroup):
    """Remove `cgroup` and its children. Return False while they still contain processes."""
    try:
        for child, _, _ in os.walk(cgroup, topdown=False):
            Path(child).rmdir()
    except OSError:
        return False
    return True


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))
    run_node(Path(sys.argv[1]))
