"""Policies and saved input with the encodings and line endings of Windows tools."""

import json

import pytest
import yaml

from podgc.demo.objects import make_node
from podgc.errors import InputError
from podgc.policy.loader import parse_policy
from tests.support.objects import make_namespace
from tests.support.planning import (
    DAY,
    HOUR,
    NOW_TEXT,
    encode_list,
    load_policy,
    make_pod,
    run_json_report,
)
from tests.support.stuck_pods import make_pvc_spec

POLICY = """\
maxTtl: 30d
brake: 1500
sidecars: [log-shipper]
archive:
  logBytes: 8Mi
  keep: 90d
remedies:
  - cause: sidecar
    after: 30m
"""
WITH_WINDOWS_ENCODINGS = pytest.mark.parametrize(
    "encode",
    [
        lambda text: text.replace("\n", " \r\n").encode("utf-8-sig"),
        lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    ],
    ids=["notepad", "powershell"],
)


@WITH_WINDOWS_ENCODINGS
def test_policy_values_survive_windows_encodings(encode):
    policy = parse_policy(
        encode(POLICY.replace("1500", '"1500"').replace("cause: s", "cause: S")), ""
    )
    assert (policy.max_ttl, policy.brake, policy.sidecars) == (30 * DAY, 1500, ("log-shipper",))
    assert (policy.archive.log_bytes, policy.archive.keep) == (8 * 2**20, 90 * DAY)
    assert [(remedy.cause, remedy.after) for remedy in policy.remedies] == [("sidecar", HOUR / 2)]


def test_error_names_no_break_space_after_key():
    with pytest.raises(InputError, match=r"keep:\\xa090d' has a no-break space"):
        load_policy("archive:\n  keep:\N{NO-BREAK SPACE}90d")


@WITH_WINDOWS_ENCODINGS
@pytest.mark.parametrize("dump", [json.dumps, yaml.safe_dump])
def test_namespaces_and_pvcs_survive_windows_encodings(encode, dump):
    deleted = {"name": "data", "namespace": "kept", "deletionTimestamp": NOW_TEXT}
    objects = encode_list(
        make_node(),
        make_namespace("brief", {"podgc/ttl-succeeded": "30m"}),
        make_namespace("kept", {"podgc/keep": "true"}),
        make_pod("a", namespace="brief"),
        make_pod("b", namespace="kept", age=9 * DAY, spec=make_pvc_spec("data")),
        {"apiVersion": "v1", "kind": "PersistentVolumeClaim", "metadata": deleted},
    )
    report = run_json_report(encode(dump(json.loads(objects), indent=2)), "--ttl-succeeded=1d")
    assert {row["name"]: row["action"] for row in report["pods"]} == {"a": "delete", "b": "keep"}
    assert any(note.startswith("The PVC kept/data is deleted") for note in report["notes"])
