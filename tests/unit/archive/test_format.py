"""The keys of the archive, and `history` and `logs` on files of format version 1."""

import json
import os
import pty
import shutil
import subprocess

import pytest
from hypothesis import given
from hypothesis import strategies as st

from podgc.archive.format import IndexKey, PodKey
from tests.support.archive import Archive
from tests.support.generated import ROOT
from tests.support.planning import run_cli
from tests.support.runner import PODGC

# These files have format version 1. Never change them: every later release must read them.
VERSION_1_ARCHIVE = Archive(str(ROOT / "tests/data/archive-v1"))


@pytest.mark.parametrize(
    ("flags", "names"),
    [
        ("", ["evicted", "nightly-x7k2p", "report"]),
        ("-n batch", ["nightly-x7k2p", "report"]),
        ("-l app=nightly", ["nightly-x7k2p"]),
        ("--owner job.batch/NIGHTLY", ["nightly-x7k2p"]),
        ("--outcome succeeded --outcome disrupted", ["evicted", "report"]),
        ("-n other", []),
        ("--since 1s", []),
    ],
)
def test_history_reads_format_version_1(flags, names):
    assert [entry["name"] for entry in VERSION_1_ARCHIVE.get_history(*flags.split())] == names


@pytest.mark.parametrize(
    ("arguments", "log"),
    [
        ("batch/nightly-x7k2p", b"loading\nwriting\n\xff\x1b[31mdisk full\n"),
        ("job/nightly -n batch --tail 1", b"\xff\x1b[31mdisk full\n"),
        ("pod/nightly-x7k2p -n batch --previous", b"the first run\n"),
        ("batch/nightly-x7k2p -c setup", b"setting up\n"),
        ("batch/nightly-x7k2p --all-containers --tail=1", b"setting up\n\xff\x1b[31mdisk full\n"),
        ("batch/report --tail 0", b""),
    ],
)
def test_logs_reads_format_version_1(arguments, log):
    result = VERSION_1_ARCHIVE.run_cli("logs", *arguments.split())
    assert (result.exit_code, result.stdout_bytes) == (0, log)


def test_history_json_has_report_keys_and_deletion_fields():
    evicted, nightly, report = VERSION_1_ARCHIVE.get_history()
    reported = run_cli("report", "-f", ROOT / "examples/cluster.json", "-o", "json")
    sample = json.loads(reported.stdout)["pods"][0]
    assert nightly.keys() - sample.keys() == {
        "deletedAt",
        "deletedBy",
        "exits",
        "terminationMessage",
    }
    assert sample.keys() <= nightly.keys()
    assert "ttlSecondsAfterFinished=0 of Job/nightly" in nightly["reason"]
    assert (nightly["exits"][-1]["code"], nightly["terminationMessage"]) == (3, "disk full")
    assert (report["rule"], report["deletedBy"], evicted["deletedAt"]) == ("ttl", "podgc", None)


@pytest.mark.parametrize(
    ("arguments", "code", "message"),
    [
        ("batch/absent", 1, "has no record of batch/absent"),
        ("job/nightly", 1, "for a Job, add -n"),
        ("batch/report --previous", 1, "never restarted"),
        ("batch/report -c other", 1, "has no container other, only main"),
        ("shop/evicted", 1, "unable to retrieve"),
        ("batch/report -c main --all-containers", 2, "mutually exclusive"),
        ("../report", 2, "is not NAMESPACE/POD"),
    ],
)
def test_logs_error_explains_missing_log(arguments, code, message):
    result = VERSION_1_ARCHIVE.run_cli("logs", *arguments.split())
    assert (result.exit_code, result.stdout, message in result.stderr) == (code, "", True)


def test_logs_escapes_control_sequences_on_terminal():
    master_fd, slave_fd = pty.openpty()
    subprocess.run(
        [*PODGC, "logs", "batch/nightly-x7k2p", *VERSION_1_ARCHIVE.flags],
        stdout=slave_fd,
        check=True,
    )
    assert os.read(master_fd, 1000).endswith(rb"\xff\x1b[31mdisk full" + b"\r\n")
    os.close(master_fd)
    os.close(slave_fd)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b'{"version": 1, "na', "is damaged"),
        (b'{"version": 2}', "format version 2"),
        (b"", "damaged"),
    ],
)
def test_unreadable_record_is_reported_and_others_are_listed(tmp_path, content, message):
    copy = Archive(shutil.copytree(VERSION_1_ARCHIVE.address, str(tmp_path / "copy")))
    (path,) = tmp_path.glob("copy/batch/pods/report/*/record.json")
    path.write_bytes(content)

    history, logs = copy.run_cli("history", "--since=9999w"), copy.run_cli("logs", "batch/report")

    assert (history.exit_code, "nightly-x7k2p" in history.stdout, logs.exit_code) == (0, True, 1)
    for result in (history, logs):
        assert f"{path} " in result.stderr
        assert message in result.stderr


@given(st.text(), st.text(min_size=1) | st.sampled_from([".", "..", "a" * 253]), st.text())
def test_any_name_gives_safe_keys_and_index_key_round_trips(namespace, name, uid):
    index_key = IndexKey("20270101T000000Z", PodKey.from_names(namespace, name, uid))
    for key, depth in (
        (index_key.pod_key.get_file_key("x"), 5),
        (index_key.day_key, 4),
        (index_key.get_job_key(name), 4),
    ):
        parts = key.split("/")
        assert len(parts) == depth
        assert all(0 < len(part) < 250 and part[0] != "." for part in parts)
    assert IndexKey.parse(index_key.day_key) == index_key
    assert PodKey.from_names(namespace, name + "x", uid) != index_key.pod_key
