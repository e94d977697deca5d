"""For any input, each parser returns a result or raises its documented error type."""

import io
import json
import random

import pytest
import yaml

from podgc.demo.objects import make_node
from podgc.errors import InputError
from podgc.kube.selectors import Selector
from podgc.model import SelectorKeys
from podgc.policy.loader import parse_policy
from podgc.report.input.snapshot import Snapshot
from podgc.util.time import format_duration, parse_ttl
from tests.support.generated import ROOT
from tests.support.planning import NOW_TEXT, encode_list, load_real_objects, run_cli

SYNTAX_BYTES = [*b"{}[]:,\"'\n\t -!&*#|>%@\\0.e", 0, 0xFF, 0xC3]
EDGE_VALUES = [
    None,
    True,
    -1,
    10**30,
    1.5,
    "",
    "\x1b",
    "9999-12-31T23:59:59-10:00",
    "1e999",
    [],
    {},
    [None],
    [{}],
]
REAL_OBJECTS = load_real_objects()
SAMPLE_PODS = [
    REAL_OBJECTS[name]
    for name in ("evicted", "job-sidecar-137-rszwd", "init-crashloop", "terminating")
]


def mutate_bytes(rng, data):
    data = bytearray(data)
    for _ in range(rng.randint(1, 4)):
        offset, source_offset = rng.randrange(len(data) + 1), rng.randrange(len(data) + 1)
        data[offset : offset + rng.choice([0, 1, 1, 8])] = rng.choice(
            [b"", bytes([rng.choice(SYNTAX_BYTES)]), data[source_offset : source_offset + 12]]
        )
    return bytes(data)


def mutate_value(rng, value):
    if not isinstance(value, dict | list) or not value or rng.random() < 0.1:
        return rng.choice(EDGE_VALUES)
    copy = value.copy()
    key = rng.choice(list(value) if isinstance(value, dict) else range(len(value)))
    copy[key] = mutate_value(rng, value[key])
    return copy


def has_successes_and_errors(read, inputs, error_type):
    outcomes = set()
    for data in inputs:
        try:
            read(data)
            outcomes.add("result")
        except error_type as exception:
            assert 5 < len(str(exception)) < 1000
            outcomes.add("error")
    return outcomes == {"result", "error"}


def test_fuzzed_duration_round_trips_or_is_rejected():
    def read(data):
        seconds = parse_ttl(data.decode("latin-1"))
        assert parse_ttl(format_duration(seconds)) == pytest.approx(seconds, abs=0.001)

    rng = random.Random(1)
    seeds = [b"1h30m", b"1.5d", b"never", b"2w 500ms"]
    assert has_successes_and_errors(
        read, (mutate_bytes(rng, rng.choice(seeds)) for _ in range(5000)), ValueError
    )


def test_fuzzed_selector_parses_or_is_rejected():
    rng, seed = random.Random(2), b"a.io/b in (x, y),!c,d!=e,f>3"
    inputs = (mutate_bytes(rng, seed).decode("latin-1") for _ in range(5000))
    assert has_successes_and_errors(
        lambda text: Selector(text).matches({"f": "4"}), inputs, ValueError
    )


def test_fuzzed_policy_parses_or_is_rejected():
    rng, seed = random.Random(3), (ROOT / "examples/policies/batch.yaml").read_bytes()
    inputs = [mutate_bytes(rng, seed) for _ in range(2000)]
    policy = yaml.safe_load(seed)
    inputs += [json.dumps(mutate_value(rng, policy)).encode() for _ in range(300)]
    assert has_successes_and_errors(
        lambda data: parse_policy(data, "fuzz").digest, inputs, InputError
    )


def test_fuzzed_snapshot_parses_or_is_rejected():
    rng, seeds = random.Random(4), [encode_list(*SAMPLE_PODS), yaml.dump(SAMPLE_PODS[0]).encode()]
    inputs = (mutate_bytes(rng, rng.choice(seeds)) for _ in range(1500))
    assert has_successes_and_errors(
        lambda data: Snapshot(None, SelectorKeys()).read_file(io.BytesIO(data), "fuzz"),
        inputs,
        InputError,
    )


def test_edge_values_crash_no_output_format():
    rng, exit_codes = random.Random(5), set()
    for _ in range(400):
        data = encode_list(
            make_node("127.0.0.1"),
            *(mutate_value(rng, item) for item in rng.sample(SAMPLE_PODS, 2)),
        )
        output = rng.choice(["table", "wide", "json", "csv"])
        flags = ["--now", NOW_TEXT.replace("14:", "19:"), "--ttl-failed=1m", "-o", output]
        exit_codes.add(run_cli("report", "-f", "-", *flags, stdin=data).exit_code)
    assert exit_codes == {0, 2}
