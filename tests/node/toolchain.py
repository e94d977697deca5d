"""Locates the node's executables: Debian packages from make/node.mk, and Kubernetes binaries."""

import os
import sysconfig
from pathlib import Path

from podgc.demo.binaries import install_control_plane

PROJECT = Path(__file__).resolve().parents[2]
CACHE = PROJECT / "build/node"
TOOLS = CACHE / "tools"
LIBRARIES = f"usr/lib/{sysconfig.get_config_var('MULTIARCH')}"


def build_environment():
    """Return an environment that finds these executables and inherits no variable."""
    bin_directories = ("usr/bin", "usr/sbin", "bin", "sbin")
    path = [
        install_control_plane(),
        *(root / name for root in (TOOLS, Path("/")) for name in bin_directories),
    ]
    return {
        "PATH": os.pathsep.join(map(str, path)),
        "LD_LIBRARY_PATH": str(TOOLS / LIBRARIES),
        "PYTHONPATH": str(PROJECT),
    }
