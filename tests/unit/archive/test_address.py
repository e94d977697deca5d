"""Validation of `--archive` and of the `archive` section of the policy."""

import json
import re

import pytest

from podgc.archive.store import parse_address
from podgc.demo.processes import find_free_port
from podgc.errors import InputError
from tests.support.generated import ROOT
from tests.support.planning import load_policy, run_cli

MALFORMED_URLS = [
    "s3//bucket/prod",
    "S3//bucket",
    "s3:/bucket",
    "s3:bucket",
    "s3;//bucket",
    "s3/:/bucket",
    "s3.//bucket",
    "s3:\\\\bucket",
    "s3a//bucket",
    "s4:/bucket",
    "gs//bucket",
    "minio//bucket/x",
    "//bucket/x",
    "r2:bucket/x",
    "minio.local:9000/bucket",
    '"s3//bucket"',
    "file://host/x",
    "gcs:bucket",
    "az//container",
    "abfss//container",
    "https//user:hunter2@host/bucket",
    "https:/host/bucket",
    "file:/archive",
    "file://s3//bucket",
    "arn:aws:s3:::bucket",
    "bucket.s3.amazonaws.com/prod",
    "storage.googleapis.com/bucket",
    "account.blob.core.windows.net/container",
]


@pytest.mark.parametrize("address", MALFORMED_URLS)
def test_malformed_url_is_rejected_in_flag_variable_and_chart(address, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for result in (
        run_cli("history", "--archive", address),
        run_cli("history", env={"PODGC_ARCHIVE": address}),
    ):
        assert result.exit_code == 2
        assert "neither a directory nor a URL" in result.stderr
        assert "hunter2" not in result.stderr
    schema = json.loads((ROOT / "manifests/chart/values.schema.json").read_text())
    assert not re.search(schema["properties"]["archive"]["properties"]["url"]["pattern"], address)


@pytest.mark.parametrize(
    "path",
    [
        "./s3/archive",
        "s3/archive",
        "s3",
        "s3-copy/prod",
        "/mnt/s3//prod",
        "./s3//bucket",
        "./logs//prod",
        "files/archive",
        "backup-12:30",
        "C:/archive",
    ],
)
def test_directory_path_is_accepted(path):
    assert parse_address(path) == path


def test_uppercase_scheme_is_a_bucket():
    assert parse_address("S3://bucket/Prod/") == "s3://bucket/Prod"


@pytest.mark.parametrize(
    ("address", "code", "message"),
    [
        ("s3:/bucket", 2, "neither a directory nor a URL"),
        ("https://example.com/a", 2, "must be a directory, or s3://"),
        ("s3://key:hush@bucket/a", 2, "set credentials and endpoints in"),
        ("s3://bucket/a/../b", 2, "must be a directory, or s3://"),
        ("no/such/directory", 1, "no such directory"),
    ],
)
def test_invalid_address_is_rejected(address, code, message):
    # Static keys and a loopback endpoint keep an accepted URL from reaching a metadata service.
    loopback_environment = {
        "AWS_ENDPOINT_URL": f"http://127.0.0.1:{find_free_port()}",
        "AWS_ACCESS_KEY_ID": "dummy",
        "AWS_SECRET_ACCESS_KEY": "dummy",
        "AWS_REGION": "us-east-1",
    }
    result = run_cli("history", "--archive", address, env=loopback_environment)
    assert result.exit_code == code
    assert message in result.stderr
    assert "hush" not in result.stderr


@pytest.mark.parametrize("command", ["run", "sweep -A --yes", "sweep --dry-run"])
def test_archive_policy_requires_archive_flag(tmp_path, command):
    (tmp_path / "policy.yaml").write_text("archive: {}")
    result = run_cli(*command.split(), "--policy", tmp_path / "policy.yaml")
    assert (result.exit_code, "no --archive" in result.stderr) == (2, True)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("{keep: 0}", "would remove every record"),
        ("{logBytes: 2Gi}", "is not a size"),
        ("{logBytes: 32m}", "is not a size"),
        ("{outcomes: [evicted]}", "not one of succeeded, failed, disrupted"),
        ("{outcomes: []}", "outcomes"),
    ],
)
def test_invalid_archive_policy_is_rejected(text, message):
    with pytest.raises(InputError, match=message):
        load_policy(f"archive: {text}")
