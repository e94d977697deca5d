"""Shell completion of contexts, namespaces and pods."""

import json
import os
import shlex
import subprocess
import sys
from contextlib import suppress

import psutil

from podgc.cli import completion
from podgc.demo.objects import make_pod
from podgc.demo.processes import wait_until
from tests.support.generated import ROOT
from tests.support.planning import run_cli
from tests.support.terminal import Terminal

ARCHIVE = str(ROOT / "tests/data/archive-v1")


def get_completions(line):
    words = shlex.split(line)
    env = {completion.ENV_VAR: "bash_complete", "COMP_WORDS": f"podgc {line}"}
    result = run_cli(env=env | {"COMP_CWORD": str(len(words))})
    assert (result.exit_code, result.stderr) == (0, "")
    return [item.removeprefix("plain,") for item in result.stdout.split()]


def test_completion_lists_namespaces_and_pods(cluster, monkeypatch):
    monkeypatch.setattr(completion, "LOOKUP_TIMEOUT_SECONDS", 60)
    monkeypatch.setenv("KUBECONFIG", str(cluster.kubeconfig))
    cluster.seed_objects(make_pod("one", namespace="tab-a"), make_pod("two", namespace="tab-b"))
    assert get_completions("explain -n tab-a ''") == ["one"]
    assert get_completions("explain tab-b") == ["tab-b/two"]
    assert get_completions(f"logs --archive {ARCHIVE} ''") == ["batch/", "shop/"]
    assert get_completions(f"history --archive {ARCHIVE} -n s") == ["shop"]
    assert get_completions("logs --archive no-such-directory ''") == []


def test_completion_runs_login_non_interactively_and_kills_it_on_timeout(
    cluster, tmp_path, monkeypatch
):
    original_communicate = subprocess.Popen.communicate

    def communicate_after_login_starts(process, timeout):
        wait_until(lambda: login_log.exists() and login_log.read_text().endswith("\n"))
        return original_communicate(process, timeout=0.01)

    login_log, config = tmp_path / "seen", json.loads(cluster.kubeconfig.read_text())
    script = f'echo $$ "$KUBERNETES_EXEC_INFO" > {login_log}; exec sleep 600'
    plugin = {"apiVersion": "client.authentication.k8s.io/v1beta1", "command": "sh"}
    config["users"][0]["user"] = {"exec": plugin | {"args": ["-c", script]}}
    (tmp_path / "config").write_text(json.dumps(config))
    monkeypatch.setattr(subprocess.Popen, "communicate", communicate_after_login_starts)
    assert get_completions(f"report --kubeconfig {tmp_path / 'config'} -n ''") == []
    pid, request = login_log.read_text().split(maxsplit=1)
    assert json.loads(request)["spec"] == {"interactive": False}
    with suppress(psutil.NoSuchProcess):
        wait_until(lambda: psutil.Process(int(pid)).status() == psutil.STATUS_ZOMBIE)


def test_bash_completes_context_with_colons(cluster, tmp_path):
    (tmp_path / "config").write_text("contexts: [{name: 'arn:aws:eks/prod'}, {name: other}]")
    program = (
        "import podgc.cli.completion as c; c.LOOKUP_TIMEOUT_SECONDS = 60; import podgc.__main__"
    )
    command = shlex.join([sys.executable, "-c", program])
    (tmp_path / "podgc").write_text(f'#!/bin/sh\nexec {command} "$@"\n')
    (tmp_path / "podgc").chmod(0o755)
    (tmp_path / "rc").write_text("source <(podgc completion bash); PS1=ready")
    env = {"KUBECONFIG": str(tmp_path / "config"), "PATH": f"{tmp_path}:{os.environ['PATH']}"}
    env["HISTFILE"] = os.devnull
    bash = Terminal(cluster, "bash", "--rcfile", tmp_path / "rc", env=env)
    bash.wait_for("ready")
    bash.type("podgc report --context=arn:a\t")
    bash.wait_for("podgc report --context=arn:aws:eks/prod ")
