"""File modes, bucket options, and the absence of process-wide side effects."""

import os
import stat
import subprocess
import sys

import pytest

from podgc.archive.store import Store, StoreError
from podgc.demo.processes import find_free_port
from tests.support.generated import ROOT


@pytest.fixture
def permissive_umask():
    previous = os.umask(0)
    yield
    os.umask(previous)


async def test_files_are_private_in_existing_root_without_umask_change(tmp_path, permissive_umask):
    tmp_path.chmod(0o755)
    store = Store(str(tmp_path), for_writing=True)

    await store.put("default/days/entry", b"data")
    await store.create("default/pods/a/record.json", b"data")

    assert os.umask(0) == 0
    modes = {(path.is_dir(), stat.S_IMODE(path.stat().st_mode)) for path in tmp_path.rglob("*")}
    assert modes == {(True, 0o700), (False, 0o600)}
    assert stat.S_IMODE(tmp_path.stat().st_mode) == 0o755


@pytest.mark.parametrize(
    ("allow_http", "message"), [(None, "error sending request"), ("false", "builder error")]
)
async def test_http_endpoint_is_allowed_by_default_without_environment_change(
    monkeypatch, allow_http, message
):
    monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{find_free_port()}")
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", "dummy")
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "dummy")
    monkeypatch.setenv("AWS_REGION", "us-east-1")
    monkeypatch.delenv("AWS_ALLOW_HTTP", raising=False)
    if allow_http:
        monkeypatch.setenv("AWS_ALLOW_HTTP", allow_http)
    environment = dict(os.environ)

    with pytest.raises(StoreError, match=message):
        await Store("s3://bucket/prefix").get("key")

    assert os.environ == environment


def test_slow_obstore_thread_does_not_abort_interpreter_exit():
    script = """
import asyncio, threading, time
from podgc.cli.main import main
wake = asyncio.SelectorEventLoop._write_to_self
def wake_and_sleep(loop):
    wake(loop)
    if threading.get_ident() not in {thread.ident for thread in threading.enumerate()}:
        for _ in range(150):
            time.sleep(0.001)
asyncio.SelectorEventLoop._write_to_self = wake_and_sleep
main()
"""
    archive_flag = f"--archive={ROOT}/tests/data/archive-v1"
    arguments = sys.executable, "-c", script, "logs", "batch/report", archive_flag
    assert subprocess.run(arguments, capture_output=True, check=False).returncode == 0
