"""Unpacks a package of any Debian release, without root, from the mirror that apt already uses."""

import subprocess
import tempfile
from pathlib import Path

from podgc.errors import PodgcError

_KEYRING = "/usr/share/keyrings/debian-archive-keyring.gpg"


def unpack_package(package: str, suite: str, prefix: Path) -> None:
    with tempfile.TemporaryDirectory(prefix="podgc-apt-") as name:
        directory = Path(name)
        (directory / "lists/partial").mkdir(parents=True)
        (directory / "sources.list").write_text(
            f"deb [signed-by={_KEYRING} target=Packages] {_find_mirror()} {suite} main\n"
        )
        # Use the host's apt proxy settings, but not its package lists or its update hooks.
        (directory / "apt.conf").write_text(
            f'Dir::Etc::SourceList "{directory}/sources.list"; Dir::Etc::SourceParts "-";\n'
            f'Dir::State::Lists "{directory}/lists"; Dir::Cache "{directory}";\n'
            "#clear APT::Update::Post-Invoke;\n#clear APT::Update::Post-Invoke-Success;\n"
        )
        apt = ("apt-get", "--config-file", f"{directory}/apt.conf")
        _run_command(*apt, "update", "--error-on=any")
        _run_command(*apt, "download", f"{package}/{suite}", cwd=directory)
        _run_command("dpkg-deb", "--extract", str(next(directory.glob("*.deb"))), str(prefix))


def _find_mirror() -> str:
    mirrors = _run_command(
        "apt-get", "indextargets", "--format=$(REPO_URI)", "Label: Debian"
    ).split()
    if not mirrors:
        raise PodgcError(
            "apt has no Debian mirror configured; on Debian, run `apt-get update` first"
        )
    return mirrors[0]


def _run_command(*command: str, cwd: Path | None = None) -> str:
    try:
        result = subprocess.run(command, cwd=cwd, capture_output=True, text=True, check=False)
    except FileNotFoundError:
        raise PodgcError(f"{command[0]} is required to unpack a Debian package") from None
    if result.returncode:
        last_line = result.stderr.strip().rpartition("\n")[2]
        raise PodgcError(f"{command[0]} failed: {last_line}")
    return result.stdout
