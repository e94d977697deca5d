"""`make test-node`: the installed chart archives real containers before they are deleted."""

import gzip
import json
import os
import stat
import sys
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path

import pytest

from podgc.demo.processes import wait_until
from tests.node.archived_namespace import POLICY, TTL_REASON_PREFIX, ArchivedNamespace
from tests.node.termination_scenarios import LONG_LOG_SCRIPT, LONG_LOG_SUFFIX, SCENARIOS, SECRETS
from tests.node.workloads import make_pod
from tests.support.s3 import BUCKET, S3Server

pytestmark = pytest.mark.system


@pytest.fixture(scope="module")
def archive_directory(shared_node):
    """Install the chart with a PVC archive, excluding namespace `team`. Yield the directory."""
    shared_node.create_namespace("podgc")
    directory = shared_node.create_volume("podgc", "records")
    # As on a new ext4 volume.
    (directory / "lost+found").mkdir(0o700)
    policy = POLICY | {"exclude": {"namespaces": ["team"]}}
    shared_node.install({"archive": {"existingClaim": "records"}, "policy": policy})
    yield directory
    shared_node.uninstall()


@pytest.fixture(scope="module")
def scenario_futures(shared_node, archive_directory):
    """Run all scenarios concurrently, since they mostly wait. Yield their futures."""
    shared_node.create_namespace("scenarios")
    pods = ArchivedNamespace(shared_node, "scenarios", archive_directory)
    with ThreadPoolExecutor(len(SCENARIOS)) as executor:
        yield {scenario: executor.submit(scenario, pods) for scenario in SCENARIOS}
    shared_node.request("DELETE", "/api/v1/namespaces/scenarios")


@pytest.fixture
def s3_environment(shared_node):
    # Download the server binary now, because the node's network has no route out.
    S3Server()
    caches = {name: os.environ[name] for name in ("XDG_CACHE_HOME",) if name in os.environ}
    env = caches | {"HOME": str(Path.home()), "TMPDIR": str(shared_node.directory)}
    file = shared_node.directory / "bucket.json"
    with shared_node.start_process(
        sys.executable, "-m", "tests.node.s3_relay", file, env=env
    ) as server:
        wait_until(lambda: server.poll() is not None or (file.exists() and file.read_text()), 150)
        assert server.poll() is None, server.log.read_text()
        yield json.loads(file.read_text())


# This test is first, so that it overlaps with the waits of the scenarios.
@pytest.mark.usefixtures("scenario_futures")
def test_namespaced_install_archives_to_s3(shared_node, s3_environment):
    node, url, key = shared_node, f"s3://{BUCKET}/cluster-1", "AWS_SECRET_ACCESS_KEY"
    node.create_namespace("team")
    pods = ArchivedNamespace(node, "team", url, s3_environment)
    pods.run_kubectl(
        "create", "secret", "generic", "s3", f"--from-literal=key={s3_environment[key]}"
    )
    extra_env = [{"name": n, "value": value} for n, value in s3_environment.items() if n != key]
    extra_env.append({"name": key, "valueFrom": {"secretKeyRef": {"name": "s3", "key": "key"}}})
    values = {"archive": {"url": url}, "extraEnv": extra_env, "scope": {"namespace": "team"}}
    node.install(values | {"replicas": 1, "policy": POLICY}, namespace="team", wait=False)
    try:
        pods.apply(make_pod("export", f"{LONG_LOG_SCRIPT}; exit 1"))
        log = pods.run_kubectl("logs", pods.wait_until_finished("export"))
        pods.expire("export")
        assert pods.explain_after_deletion("export")["reason"].startswith(TTL_REASON_PREFIX)
        assert log.endswith(LONG_LOG_SUFFIX)
        assert pods.read_logs("export") == log
    finally:
        node.uninstall("team")


@pytest.mark.parametrize("scenario", SCENARIOS, ids=lambda scenario: scenario.__name__)
def test_deleted_pod_is_readable_from_archive(scenario_futures, scenario):
    scenario_futures[scenario].result()


def test_archive_files_are_private_and_contain_no_secret(scenario_futures, archive_directory):
    wait(scenario_futures.values())
    stored = {}
    for path in archive_directory.glob("scenarios/**/*"):
        assert stat.S_IMODE(path.stat().st_mode) == (0o700 if path.is_dir() else 0o600), path
        if path.is_file():
            data = path.read_bytes()
            stored[path] = gzip.decompress(data) if path.suffix == ".gz" else data
    assert any(path.match("with-secrets/*/record.json") for path in stored)
    for secret in SECRETS.values():
        assert [path for path, data in stored.items() if secret.encode() in data] == []


def test_cli_in_replica_reads_archive_without_flags(shared_node, scenario_futures):
    wait(scenario_futures.values())
    exec_arguments = ("-n", "podgc", "exec", "deploy/podgc", "--", "podgc")
    assert shared_node.run_kubectl(*exec_arguments, "logs", "scenarios/oom") == "allocating\n"
    listed = json.loads(shared_node.run_kubectl(*exec_arguments, "history", "-o", "json"))["pods"]
    names = [row["name"] for row in listed]
    assert len(set(names)) == len(names)
    assert set(names) >= {"oom", "init-failed", "retried", "server", "racing", "with-secrets"}
