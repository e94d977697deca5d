"""Parsing of policy files. The error cases also pin the msgspec messages that are parsed."""

import re

import pytest

from podgc.errors import InputError
from podgc.policy.loader import parse_policy
from podgc.util.time import format_duration, parse_duration
from tests.support.generated import ROOT
from tests.support.planning import load_policy

EXAMPLES = sorted((ROOT / "examples/policies").glob("*.yaml"))


@pytest.mark.parametrize(
    ("text", "seconds"),
    [
        ("90s", 90),
        ("1h30m", 5400),
        ("1.5h", 5400),
        ("7d", 604800),
        ("2w", 1209600),
        ("0", 0),
        (" 1H 30m ", 5400),
    ],
)
def test_durations_parse_and_round_trip(text, seconds):
    assert parse_duration(text) == seconds
    assert parse_duration(format_duration(seconds)) == seconds


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("minAge: 60", "minAge: 60 needs a unit"),
        ("minAge: 1:30", "minAge: '1:30' is not a duration"),
        ("minAge: never", "is not a duration"),
        ("minAge: -1m", "is not a duration"),
        ("ttl: {failed: 1M}", "ttl.failed: '1M': M could be minutes or months"),
        ("ttl: {failed: false}", "is not a duration"),
        ("ttl: 1h", "ttl: expected a mapping"),
        ("MinAge: 1m", "unknown key 'MinAge' (did you mean minAge?); allowed: threshold, minAge"),
        ("ttl: {evicted: 1h}", "ttl: unknown key 'evicted'; allowed: succeeded, failed, disrupted"),
        ("maxPerOwner: {x: 1}", "allowed: succeeded, failed, disrupted"),
        ("overrides: [{match: {owner: x}}]", "overrides[0].match: unknown key 'owner'"),
        ("minAge: 1m\nminAge: 2m", "line 2: the key 'minAge' is repeated"),
        ("{ttl: {succeeded: &a 1h, failed: &a 2h}, minAge: x}", "minAge: 'x' is not a duration"),
        ("maxPerOwner: 0", "maxPerOwner: expected an integer >= 1"),
        ("threshold: true", "threshold: expected an integer"),
        ("overrides: [{ttl: {failed: 1h}}]", "is missing the key `match`"),
        ("overrides: [{match: {}}]", "overrides[0].match: is empty"),
        ("overrides: [{match: {namespaces: []}}]", "overrides[0].match.namespaces"),
        ("overrides: [{match: {selector: ''}}]", "selector: is empty"),
        ("overrides:\n- match:\n    selector:\n    reasons: [A]", "selector: has no value"),
        ("overrides: [{match: {reasons: ['A,B']}}]", "reasons[0]: expected one name"),
        ("exclude: {namespaces: ['a, b']}", "is not one namespace"),
        ("exclude: {namespaces: ['']}", "is not one namespace"),
        ("exclude: {namespaces: kube-system}", "exclude.namespaces: expected a list"),
        ("exclude: {selector: {app: web}}", "kubectl's -l syntax"),
        ("exclude:\n  selector: !canary", "quote a value that starts with !"),
        ("# nothing", "is empty"),
        ("threshold: 1\n---\nthreshold: 2", "several YAML documents"),
        ("ttl:\n\tfailed: 1h", "line 2"),
        pytest.param("a: " + "[" * 10**5, "nesting", id="flow-nesting"),
        pytest.param("- " * 10**5, "nesting is deeper", id="block-nesting"),
        pytest.param("#" * 2**20 + "\n", "larger than the limit", id="size"),
        pytest.param(
            "a0: &a0 x\n" + "".join(f"a{i + 1}: &a{i + 1} [{f'*a{i},' * 9}]\n" for i in range(30)),
            "aliases expand",
            id="alias-width",
        ),
        pytest.param(
            "a0: &a0 x\n" + "".join(f"a{i + 1}: &a{i + 1} [*a{i}]\n" for i in range(2000)),
            "nesting is deeper",
            id="alias-depth",
        ),
    ],
)
def test_invalid_policy_error_names_the_cause(text, message):
    with pytest.raises(InputError, match=re.escape(message)):
        load_policy(text)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_crlf_and_byte_order_mark_do_not_change_the_policy(encoding):
    text = EXAMPLES[0].read_text()
    assert (
        parse_policy(text.replace("\n", "\r\n").encode(encoding), "").digest
        == load_policy(text).digest
    )


def test_yaml_anchors_and_merge_keys_are_resolved():
    text = """
    ttl: &t {failed: 1h, succeeded: 2h}
    overrides: [{match: {selector: a}, ttl: {<<: *t, failed: 3h}}]
    """
    ttl = load_policy(text).overrides[0].ttl
    assert (ttl.succeeded, ttl.failed) == (7200, 10800)
