"""Installs programs from conda-forge into the user's cache directory."""

import os
import platform
import sys
from collections.abc import Callable
from pathlib import Path
lazy import asyncio
lazy import fcntl  # Windows lacks this module.

lazy import rattler

from podgc.errors import PodgcError

KUBERNETES_VERSION = "1.34.3"
OFFLINE_DEMO_HINT = "try `podgc report -f examples/cluster.json` in podgc's source directory"


def install_control_plane(version: str = KUBERNETES_VERSION) -> Path:
    """Return a directory with etcd, kube-apiserver, kube-controller-manager and kubectl."""
    return install(f"kubernetes-server=={version}", f"kubernetes-client=={version}", "etcd==3.4.16")


def install(*packages: str) -> Path:
    """Return the bin directory of a conda environment with `packages`, created on first use."""
    name = packages[0].replace("==", "-")
    prefix = install_cached(
        name, ", ".join(packages), lambda prefix: asyncio.run(_download_packages(packages, prefix))
    )
    return prefix / "bin"


def install_cached(name: str, description: str, download: Callable[[Path], None]) -> Path:
    """Return the cache directory `name`. Unless it is complete, call `download` to fill it."""
    if sys.platform != "linux":
        raise _make_install_error("the sandbox runs only on Linux")
    prefix = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "podgc" / name
    try:
        prefix.mkdir(parents=True, exist_ok=True)
        lock_file = (prefix / ".lock").open("w")
    except OSError as error:
        raise _make_install_error(f"cannot write {prefix}: {error.strerror}") from None
    with lock_file:
        fcntl.flock(lock_file, fcntl.LOCK_EX)
        completion_marker = prefix / ".complete"
        if not completion_marker.exists():
            sys.stderr.write(f"Downloading {description} into {prefix} (once)\n")
            download(prefix)
            completion_marker.touch()
    return prefix


async def _download_packages(packages: tuple[str, ...], prefix: Path) -> None:
    # Outside the try block, so that a missing py-rattler raises ModuleNotFoundError.
    virtual_packages = rattler.VirtualPackage.detect()
    try:
        records = await rattler.solve(["conda-forge"], packages, virtual_packages=virtual_packages)
        await rattler.install(records, prefix, show_progress=False)
    except Exception as error:  # rattler's exceptions have no common base class.
        raise _make_install_error(f"conda-forge: {str(error).splitlines()[0]}") from None


def _make_install_error(cause: str) -> PodgcError:
    machine = f"{platform.system()} {platform.machine()}"
    return PodgcError(f"no control plane programs for {machine} ({cause}); {OFFLINE_DEMO_HINT}")
