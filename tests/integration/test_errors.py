"""A failing command prints one line, exits with the documented code, and deletes nothing."""

import pytest

from podgc.demo.objects import make_pod
from podgc.demo.processes import find_free_port
from tests.support import proxy as faults
from tests.support.planning import run_cli
from tests.support.runner import run_podgc

COMMANDS = [["report"], ["sweep", "-A", "--yes"], ["run", "--listen=127.0.0.1:0"]]
FLAGS = ["--ttl-succeeded=0", "--node-quarantine=0"]


def assert_commands_fail(cluster, kubeconfig, commands, exit_code, cause):
    cluster.seed_objects(make_pod("expired"), make_pod("orphan", "Running", node="gone"))
    for command in commands:
        result = run_podgc(*command, *FLAGS, env={"KUBECONFIG": str(kubeconfig)})
        *logs, message = result.stderr.splitlines()
        assert (result.returncode, result.stdout) == (exit_code, ""), result.stderr
        assert message.startswith("podgc: ")
        assert cause in message
        assert all(line.startswith("{") for line in logs)
        assert "s3cret" not in result.stderr
    assert cluster.get_pod_writes(None) == []
    assert cluster.list_pod_names() == {"expired", "orphan"}


def test_missing_kubeconfig_exits_1(cluster, tmp_path):
    assert_commands_fail(cluster, tmp_path / "absent", COMMANDS, 1, "no kubeconfig at")


def test_malformed_kubeconfig_exits_2(cluster, tmp_path):
    (tmp_path / "config").write_text('users:\n- user: {token: "s3cret\n')
    assert_commands_fail(cluster, tmp_path / "config", COMMANDS, 2, "line 3")


def test_unreachable_server_exits_1(cluster):
    """`run` is excluded, because it retries until the server is reachable."""
    kubeconfig = cluster.plane.write_kubeconfig(server=f"https://127.0.0.1:{find_free_port()}")
    assert_commands_fail(cluster, kubeconfig, COMMANDS[:2], 1, "connection refused")


def test_rejected_credentials_exit_1(cluster):
    assert_commands_fail(
        cluster,
        cluster.plane.write_kubeconfig(token="s3cret"),
        COMMANDS,
        1,
        "rejected the credentials",
    )


@pytest.mark.parametrize(
    ("verbs", "commands", "cause"),
    [
        ("get", COMMANDS, 'cannot list resource "pods"'),
        ("get,list,watch,patch", COMMANDS[1:], "cannot delete pods"),
        ("get,list,watch,delete", COMMANDS[1:], "cannot patch pods/status"),
        ("get,list,patch,delete", COMMANDS[2:], "cannot watch resource"),
    ],
)
def test_missing_permission_exits_1(cluster, verbs, commands, cause):
    guest = cluster.create_user_with_rules(verbs, "pods,pods/status,nodes,namespaces")
    assert_commands_fail(cluster, guest, commands, 1, cause)


def test_listen_port_in_use_exits_1(cluster):
    command = ["run", f"--listen=127.0.0.1:{cluster.plane.port}"]
    assert_commands_fail(cluster, cluster.kubeconfig, [command], 1, "change --listen")


def test_unknown_namespace_is_error_if_user_may_read_namespaces(cluster, tmp_path):
    cluster.admin.ensure_namespaces(["payments"])
    (policy := tmp_path / "policy").write_text("namespaceAnnotations: false")
    kubeconfig_flags, expected_hint = (
        ("--kubeconfig", cluster.kubeconfig),
        "no namespace paymnets; did you mean payments?",
    )
    for command in (["report"], ["report", "--policy", policy], ["explain", "p"]):
        result = run_cli(*command, "-n", "paymnets", *kubeconfig_flags)
        assert (result.exit_code, result.stdout) == (1, "")
        assert expected_hint in result.stderr
    result = cluster.run_podgc("run", "--listen=127.0.0.1:0", "-n", "paymnets")
    assert (result.returncode, expected_hint in result.stderr) == (1, True)
    assert run_cli("report", "-n", "payments", "--policy", policy, *kubeconfig_flags).exit_code == 0

    with faults.Proxy(cluster.plane) as proxy:
        flags = "report", "-n", "paymnets", "--kubeconfig", proxy.write_kubeconfig()
        proxy.inject(faults.respond_with(403), verb="list", resource="namespaces")
        assert "no namespace paymnets; check its spelling" in run_cli(*flags).stderr
        proxy.inject(faults.respond_with(403), verb="get", resource="namespaces")
        assert run_cli(*flags).exit_code == run_cli(*flags, "--policy", policy).exit_code == 0
