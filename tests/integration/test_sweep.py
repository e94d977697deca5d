"""`podgc sweep`: the prompt, the dry run, and interruption."""

import os
import pty
import re
import shlex
import signal
import subprocess
from pathlib import Path

import pytest

from podgc.demo.objects import make_pod
from podgc.demo.processes import kill_process, wait_until
from tests.support.runner import PODGC, WRITE_VERBS, run_podgc


@pytest.fixture
def start_sweep(cluster):
    """Start a sweep on a pty. Return the process, a function to send input, and the output file."""

    def start(*flags):
        pty_master, terminal = pty.openpty()
        cluster.cleanup.callback(os.close, pty_master)
        cluster.cleanup.callback(os.close, terminal)
        output_file = cluster.directory / "screen"
        command = [
            *PODGC,
            "sweep",
            "--kubeconfig",
            cluster.kubeconfig,
            "--ttl-succeeded=1m",
            *flags,
        ]
        with output_file.open("w") as output:
            process = subprocess.Popen(command, stdin=terminal, stdout=output, stderr=output)
        cluster.cleanup.callback(kill_process, process)
        wait_until(lambda: "[y/N]" in output_file.read_text())
        return process, lambda keys: os.write(pty_master, keys), output_file

    return start


@pytest.mark.parametrize("answer", [b"\n", b"n\n"])
def test_sweep_prompt_names_cluster_and_defaults_to_no(cluster, start_sweep, answer):
    cluster.seed_objects(make_pod("old"))
    process, send_input, output_file = start_sweep()
    assert f"Delete 1 pod from sandbox ({cluster.plane.url})?" in output_file.read_text()
    send_input(answer)
    assert process.wait(60) == 0
    assert cluster.list_pod_names() == {"old"}


def test_sweep_deletes_only_listed_pods_that_are_still_due(cluster, start_sweep):
    cluster.seed_objects(
        make_pod("shown"), make_pod("saved"), make_pod("replaced"), make_pod("touched")
    )
    process, send_input, output_file = start_sweep()
    cluster.seed_objects(make_pod("unseen"))
    cluster.run_kubectl("annotate", "pod", "saved", "podgc/keep=true")
    cluster.run_kubectl("label", "pod", "touched", "a=b")
    cluster.admin.delete(make_pod("replaced"))
    cluster.seed_objects(make_pod("replaced"))
    send_input(b"y\n")
    assert process.wait(60) == 0
    assert cluster.list_pod_names() == {"unseen", "saved", "replaced"}
    assert "Deleted 2 pods" in output_file.read_text()
    assert "Skipped 2" in output_file.read_text()


def test_sweep_reevaluates_cap_after_prompt(cluster, start_sweep):
    cluster.seed_objects(make_pod("old", "Failed"), make_pod("new", "Failed", age=100))
    process, send_input, _ = start_sweep("--threshold=1")
    cluster.admin.delete(make_pod("new"))
    send_input(b"y\n")
    assert process.wait(60) == 0
    assert cluster.list_pod_names() == {"old"}


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGTERM])
def test_interrupted_sweep_prints_summary(cluster, start_sweep, signal_number):
    cluster.seed_objects(make_pod("expired"), make_pod("orphan", "Running", node="gone"))
    process, send_input, output_file = start_sweep("--node-quarantine=1h")
    send_input(b"y\n")
    cluster.wait_for_pods({"orphan"})
    process.send_signal(signal_number)
    assert process.wait(60) == 130
    assert "Deleted 1 pod (1 ttl)" in output_file.read_text()
    assert "Traceback" not in output_file.read_text()


def test_sweep_waits_for_node_quarantine_only_for_deletable_orphan(cluster):
    cluster.seed_objects(
        make_pod("expired"),
        make_pod("kept", "Running", node="gone", annotations={"podgc/keep": "1"}),
    )
    flags = "sweep", "-A", "--yes", "--ttl-succeeded=1m"
    assert cluster.run_podgc(*flags, "--node-quarantine=1h").returncode == 0
    cluster.seed_objects(make_pod("orphan", "Running", node="gone"))
    assert cluster.run_podgc(*flags, "--node-quarantine=2s").returncode == 0
    assert cluster.list_pod_names() == {"kept"}


@pytest.mark.parametrize(
    ("flags", "env"), [(["--dry-run"], {}), (["--yes", "-A"], {"PODGC_DRY_RUN": "true"})]
)
def test_dry_run_needs_no_terminal_and_sends_no_write(cluster, flags, env):
    cluster.seed_objects(make_pod("expired"), make_pod("orphan", "Running", node="gone"))
    result = cluster.run_podgc(
        "sweep", "--ttl-succeeded=1m", "--node-quarantine=0s", *flags, env=env
    )
    assert (result.returncode, result.stderr) == (0, "")
    assert all(text in result.stdout for text in ("default/expired", "default/orphan", "dry run"))
    assert cluster.list_pod_names() == {"expired", "orphan"}
    assert cluster.get_audit_events(verbs=["list"], resource="pods")
    # Asking for permissions would be a create too.
    assert cluster.get_audit_events(verbs=WRITE_VERBS) == []


def test_command_suggested_by_dry_run_succeeds(cluster):
    cluster.seed_objects(make_pod("finished"))
    shown = cluster.run_podgc("sweep", "--dry-run").stdout
    assert run_podgc(*shlex.split(re.search(r"podgc (report .*)", shown)[1])).returncode == 0


def test_sweep_deletes_nothing_if_plan_cannot_be_printed(cluster):
    cluster.seed_objects(make_pod("expired"))
    flags = "--kubeconfig", cluster.kubeconfig, "--yes", "-A", "--ttl-succeeded=1m"
    with Path("/dev/full").open("w") as full:
        result = subprocess.run(
            [*PODGC, "sweep", *flags], stdout=full, stderr=subprocess.PIPE, check=False
        )
    assert result.returncode == 1
    assert result.stderr == b"podgc: cannot write the output: No space left on device\n"
    assert cluster.list_pod_names() == {"expired"}
