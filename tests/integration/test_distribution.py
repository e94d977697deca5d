"""podgc as users get it: the demo, a wheel and a git URL."""

import os
import shutil
import signal
import subprocess
import sys

import psutil
import pytest

from podgc.demo.binaries import install_control_plane
from podgc.demo.objects import make_pod
from podgc.demo.processes import spawn_process, wait_until
from podgc.errors import PodgcError
from tests.support.archive import Kubelet, make_default_log
from tests.support.generated import ROOT
from tests.support.runner import PODGC, run_podgc


def find_processes_using(directory):
    return [
        p
        for p in psutil.process_iter(["cmdline"])
        if str(directory) in " ".join(p.info["cmdline"] or ())
    ]


def test_demo_deletes_sample_pods_and_cleans_up(tmp_path, proxies):
    result = run_podgc("demo", env=proxies | {"TMPDIR": str(tmp_path), "PODGC_DRY_RUN": "1"})
    assert result.returncode == 0, result.stderr
    before, _, after = result.stdout.partition("3. podgc run")
    assert "53 pods: 44 finished, 35 to delete" in before
    assert "17 pods: 12 finished, 0 to delete" in after
    assert "Deleted 36 pods in" in after
    assert "ERROR row 18205" in after.partition("5. podgc logs etl/import-orders")[2]
    assert find_processes_using(tmp_path) == list(tmp_path.iterdir()) == []


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGKILL])
def test_interrupted_demo_leaves_no_processes(tmp_path, proxies, signal_number):
    temp_directory, output_file = tmp_path / "temp_directory", tmp_path / "output_file"
    temp_directory.mkdir()
    # A shell starts background jobs with SIGINT ignored, and children inherit that.
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    demo = spawn_process(
        [*PODGC, "demo"], output_file, os.environ | proxies | {"TMPDIR": str(temp_directory)}
    )
    signal.signal(signal.SIGINT, previous)
    children = wait_until(
        lambda: (
            "3. podgc run" in output_file.read_text()
            and len(found := psutil.Process(demo.pid).children()) == 3
            and found
        ),
        180,
    )
    os.killpg(demo.pid, signal_number)
    demo.wait(60)
    wait_until(lambda: not any(c.is_running() and c.status() != "zombie" for c in children))
    assert "Traceback" not in output_file.read_text()
    assert signal_number == signal.SIGKILL or not list(temp_directory.iterdir())


def test_demo_on_unsupported_platform_suggests_example_file(monkeypatch):
    monkeypatch.setattr(sys, "platform", "win32")
    with pytest.raises(PodgcError, match=r"podgc report -f examples/cluster\.json"):
        install_control_plane()


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_commands_work_after_installation(cluster, tmp_path, proxies, source):
    def run_command(*command, cwd=tmp_path):
        result = subprocess.run(
            command, cwd=cwd, env=env, capture_output=True, text=True, check=False
        )
        assert result.returncode == 0, result.stderr
        return result.stdout

    env = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"} | proxies
    env["PATH"] = f"{tmp_path / 'env/bin'}{os.pathsep}{env['PATH']}"
    copy = tmp_path / "source"
    shutil.copytree(ROOT / "podgc", copy / "podgc", ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, copy)
    if source == "wheel":
        run_command(sys.executable, "-m", "build", "--wheel", "--outdir", tmp_path, copy)
        (package,) = tmp_path.glob("*.whl")
    else:
        settings = ("user.name=test", "user.email=test@example.com", "commit.gpgsign=false")
        git_options = [argument for setting in settings for argument in ("-c", setting)]
        for step in (["init"], ["add", "."], [*git_options, "commit", "-m", "Test"]):
            run_command("git", *step, cwd=copy)
        package = f"git+{copy.as_uri()}"
    run_command(sys.executable, "-m", "venv", "--without-pip", "env")
    pip = (sys.executable, "-m", "pip", "--python", "env")
    run_command(*pip, "install", "--no-compile", "-c", ROOT / "requirements.txt", package)
    shutil.rmtree(copy)

    cluster.seed_objects(make_pod("old"), make_pod("running", "Running"))
    installed, kubectl = tmp_path / "env/bin/podgc", cluster.plane.bin_directory / "kubectl"
    env |= {"KUBECONFIG": str(cluster.kubeconfig), "PODGC_ARCHIVE": str(tmp_path / "archive")}
    assert run_command(installed, "report", "-oname", "--only=delete", "--ttl-succeeded=1m") == (
        "default/old\n"
    )
    with Kubelet(cluster):
        run_command(installed, "sweep", "-A", "--yes", "--ttl-succeeded=1m")
    assert cluster.list_pod_names() == {"running"}
    assert run_command(kubectl, "podgc", "logs", "default/old") == make_default_log("old").decode()
    if source == "wheel":
        usage = run_command(kubectl, "podgc", "--help")
        assert usage.startswith("Usage: kubectl podgc [OPTIONS]")
        assert "Start with `kubectl podgc report`" in usage
        completions = run_command(kubectl, "__complete", "podgc", "report", "--only", "")
        assert completions.split() == ["delete", "keep", "stuck", ":4"]
