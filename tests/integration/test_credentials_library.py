"""Only a kubeconfig makes podgc import kubernetes-asyncio."""

import os
import subprocess
import sys

import pytest

from tests.support.generated import ROOT
from tests.support.in_cluster import IN_CLUSTER_PROGRAM
from tests.support.logins import ExecPlugin
from tests.support.runner import PODGC

# Runs podgc as a UID that has no entry in /etc/passwd.
UNKNOWN_UID_PROGRAM = """\
import pwd
from podgc.cli.main import main
pwd.getpwuid = {}.__getitem__
main()
"""


def run_command(*command, env):
    result = subprocess.run(command, env=env, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stderr
    return result


def is_imported(module_name, *command, **env):
    imports = run_command(*command, env=os.environ | env | {"PYTHONVERBOSE": "1"}).stderr
    assert "podgc.cli.main" in imports
    return f"import '{module_name}'" in imports


def is_library_imported(*command, **env):
    return is_imported("kubernetes_asyncio", *command, **env)


def test_kubeconfig_imports_library_without_its_generated_client(logins):
    kubeconfig = str(logins.write_kubeconfig())
    assert is_library_imported(*PODGC, "report", KUBECONFIG=kubeconfig)
    assert not is_imported("kubernetes_asyncio.client", *PODGC, "report", KUBECONFIG=kubeconfig)


@pytest.mark.parametrize(
    "args", [["--help"], ["report", "-f", ROOT / "examples/cluster.json"]], ids=["help", "file"]
)
def test_help_and_offline_report_do_not_import_library(logins, args):
    assert not is_library_imported(*PODGC, *args, KUBECONFIG=str(logins.write_kubeconfig()))


def test_context_completion_does_not_import_library(logins):
    script = (
        "import pathlib, sys, podgc.cli.main\n"
        "from podgc.kube.auth.kubeconfig import read_kubeconfig\n"
        "assert read_kubeconfig(pathlib.Path(sys.argv[1])).contexts"
    )

    assert not is_library_imported(sys.executable, "-c", script, logins.write_kubeconfig())


def test_in_cluster_config_does_not_import_library(logins):
    logins.write_file("account/ca.crt", logins.plane.ca_file.read_bytes())
    account = logins.write_file("account/token", logins.tokens["podgc"]).parent
    # `podgc run` never exits, so import its modules and run a sweep instead.
    script = f"import podgc.controller.service\n{IN_CLUSTER_PROGRAM}"

    assert not is_library_imported(
        *(sys.executable, "-c", script, account, "sweep", "-A", "--yes", "--ttl-succeeded=1m"),
        HOME=str(logins.directory),
        KUBECONFIG="",
        KUBERNETES_SERVICE_HOST="127.0.0.1",
        KUBERNETES_SERVICE_PORT=str(logins.plane.port),
    )


def test_library_imports_without_home_and_plugin_inherits_no_home(logins):
    plugin = ExecPlugin(logins)
    plugin.set_credential(token=logins.tokens["podgc"])
    env = os.environ | {"KUBECONFIG": str(logins.write_kubeconfig(plugin.make_user()))}
    env.pop("HOME", None)

    run_command(sys.executable, "-c", UNKNOWN_UID_PROGRAM, "report", env=env)

    (call,) = plugin.get_calls()
    assert "HOME" not in call["env"]
