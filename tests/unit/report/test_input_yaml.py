"""Saved YAML: splitting into items, scalar types, aliases, duplicate keys and limits."""

import io
import json
import random
import subprocess
import sys

import pytest
import yaml

from podgc.errors import InputError
from podgc.model import SelectorKeys
from podgc.report.input import stream
from podgc.report.input.snapshot import Snapshot, read_sections
from tests.support.planning import REAL_PODS_PATH, make_pod

WORD_TEXT = (
    "a word é 😀 0 -0 7 -7 017 0x1f 0o7 0b1 1.5 1. .5 -.5 1e3 +1 1_0 1:30 10.0.0.1 5m = "
    "null Null ~ true True no .inf -.inf .NaN inf nan infinity 9999999999999999999 2027-01-02 "
    "- -- --- ... --x ? : a: a:b # a#b &a *a !a | > % @ ` , [ ] { } {} [] ' \" \\ << $(A) items:"
)
WORDS = [*WORD_TEXT.split(), " ", "\n", "\n", "\n\n", "\n- ", "\t", "\r", "\x85", "\x1b"]


class KubectlDumper(yaml.CSafeDumper):
    """Writes multi-line strings as literal blocks, and no aliases."""

    def ignore_aliases(self, data):
        return True


KubectlDumper.add_representer(
    str,
    lambda dumper, text: dumper.represent_scalar(
        "tag:yaml.org,2002:str", text, "|" if "\n" in text else None
    ),
)


class RecordingSink:
    def __init__(self):
        self.objects = []

    def add_object(self, group, kind, item):
        self.objects.append(json.loads(bytes(item)))

    def end_list(self, header, item_count):
        assert item_count == len(self.objects)


def dump_yaml(value, dumper=KubectlDumper, **options):
    return yaml.dump(value, Dumper=dumper, allow_unicode=True, **options)


def read_objects(text):
    sink = RecordingSink()
    read_sections(io.BytesIO(text.encode()), sink, ignores_unrelated=False)
    return sink.objects


def read_pods(data):
    snapshot = Snapshot(None, SelectorKeys())
    snapshot.read_file(io.BytesIO(data), "file")
    return snapshot.pods


def make_random_value(rng, depth=0):
    if depth > 3 or rng.random() < 0.5:
        return rng.choice([" ", " ", ""]).join(rng.choices(WORDS, k=rng.choice([1, 1, 2, 6])))
    values = [make_random_value(rng, depth + 1) for _ in range(rng.randrange(3))]
    return values if rng.random() < 0.4 else {rng.choice(WORDS): value for value in values}


def test_random_lists_round_trip(monkeypatch):
    rng = random.Random(1)
    for _ in range(1000):
        monkeypatch.setattr(stream, "CHUNK_BYTES", rng.choice([7, 2**19]))
        items = [{"kind": "A", "z": make_random_value(rng)} for _ in range(rng.choice([1, 3, 20]))]
        dumper = rng.choice([KubectlDumper, yaml.CSafeDumper])
        text = dump_yaml({"items": items, "kind": "List"}, dumper, width=rng.choice([8, 80]))
        assert read_objects(text.replace("\n", rng.choice(["\n", "\r\n", "\r"]))) == items, text


def test_corrupted_list_is_rejected_or_read_as_pyyaml_reads_the_complete_text(capfd):
    rng, accepted_count = random.Random(2), 0
    items = [
        make_pod(f"p{i}", annotations={"a": "é\nb\n", "b": "word " * 20 + "."}) for i in range(3)
    ]
    original_lines = dump_yaml({"items": items, "kind": "List"}).splitlines(keepends=True)
    for _ in range(600):
        lines = original_lines.copy()
        line = lines[index := rng.randrange(1, len(lines) - 1)]
        column, word = rng.randrange(len(line)), rng.choice(WORDS)
        replacements = ["", line * 2, " " + line, line[2:], line.replace("- ", "  ", 1)]
        lines[index] = rng.choice([*replacements, line[:column] + word + line[column:]])
        try:
            pods = read_pods("".join(lines).encode())
        except InputError:
            continue
        accepted_count += 1
        expected = json.dumps(yaml.load("".join(lines), yaml.CSafeLoader), default=str)
        assert pods == read_pods(expected.encode()), lines[index]
    assert 100 < accepted_count < 500
    assert capfd.readouterr().err == ""


@pytest.mark.parametrize(
    "text",
    [
        "=",
        "<<",
        "1e3",
        "1234-56-78",
        "2027-01-02T03:04:05Z",
        "2027-01-02 03:04:05 +01:00",
        "0x" + "ab" * 20,
    ],
)
def test_unquoted_string_keeps_its_text(text):
    found = read_objects(f"kind: A\na: {text}\nb:\n- {text}\nc: |\n  d: {text}\n")
    assert found == [{"kind": "A", "a": text, "b": [text], "c": f"d: {text}\n"}]


@pytest.mark.parametrize("value", ["no", "on", "0123", "1.10", "1:30"])
def test_label_that_kubectl_would_not_read_as_a_string_is_rejected(value):
    with pytest.raises(InputError, match=r"pod 'p': Expected `str`.*metadata.labels"):
        read_pods(f"kind: Pod\nmetadata:\n  name: p\n  labels:\n    a: {value}\n".encode())


@pytest.mark.parametrize(
    "text",
    [
        "items:\n  - kind: A\n  # a: comment\n\n  -\n    kind: B\nkind: List\n",
        "kind: List\nitems: # two\n\n# first\n- kind: A\n# second\n- {kind: B}",
        "%YAML 1.1\n---\n# first\n- kind: A\n- kind: B\n...\n",
        "--- # first\nkind: A\n--- {kind: B}\n",
        "kind: List\nitems: [\n{kind: A},\n{kind: B}\n]\n",
        '---\n{\n  items: [{\n    kind: "A",\n  }, {\n    kind: "B",\n  }],\n  kind: "List",\n}\n',
        "kind: List\nbase: &base {kind: A}\nitems:\n- *base\n- <<: *base\n  kind: B\n",
    ],
)
def test_list_layouts(text):
    assert read_objects(text) == [{"kind": "A"}, {"kind": "B"}]


def test_alias_may_refer_to_an_earlier_item():
    labels = {"app": "a"}
    spec = {"labels": labels, "script": "a\nb\n"}
    items = [{"kind": "A", "z": value} for value in (labels, spec, 1, spec, labels)]
    text = dump_yaml({"items": items, "kind": "List"}, yaml.CSafeDumper)
    assert text.count("*id") == 3
    assert read_objects(text) == items


def test_repeated_lines_in_a_string_are_not_duplicate_keys():
    text = "kind: A # a: comment\na: |\n  b: 1\n  b: 1\nc:\n- |\n  d: 1\n  d: 1\n- e: 1\n- e: 1\n"
    expected = {"kind": "A", "a": "b: 1\nb: 1\n", "c": ["d: 1\nd: 1\n", {"e": 1}, {"e": 1}]}
    assert read_objects(text) == [expected]


def make_alias_bomb(template):
    levels = (f"  a{i}: &a{i} {template % ', '.join([f'*a{i - 1}'] * 9)}\n" for i in range(1, 30))
    return "- a0: &a0 {a: b}\n" + "".join(levels)


INVALID_ITEMS = {
    "duplicate key": ("- kind: A\n  kind: B\n", "line 5: the key 'kind' is repeated"),
    "nested duplicate": ("- a:\n    b:\n    - c\n    b: 1\n", "line 7: the key 'b' is repeated"),
    "indentation": ("- a: 1\n   b: 2\n", "line 5: mapping values are not allowed"),
    "redacted": ("- a: ***HIDDEN***\n", "line 4: .* alias"),
    "undefined alias": ("- a: *b\n", "line 4: .*undefined alias"),
    "boolean key": ("- on: 1\n", "line 4: a key is not a string"),
    "tag": ("- a: !!python/name:os.getcwd\n", "line 4: .* tag"),
    "wrong tag": ("- a: !!timestamp b\n", "line 4: "),
    "control character": ("- a: \0\n", "line 4: .*control characters"),
    "open quote": ('- "a\n- kind: A"\n', "line 5: found unexpected end"),
    "long key": (f"- a: 1\n  {'k' * 2000}: 1\n", "line 5: "),
    "flow nesting": ("- " + "[" * 10**6 + "\n", "nested too deeply"),
    "block nesting": ("- " * 10**5 + "a\n", "nested too deeply"),
    "alias cycle": ("- &a [*a]\n", "nested too deeply"),
    "alias bomb": (make_alias_bomb("[%s]"), "limit of 16 MiB"),
    "merge bomb": (make_alias_bomb("{<<: [%s]}"), "aliases expand past the limit"),
    "long aliased string": (f"- [&a {'x' * 10**5}{', *a' * 10**4}]\n", "limit of 16 MiB"),
    "wide merge": (
        f"- [&a {{{', '.join(f'k{i}: 1' for i in range(20_000))}}}{', {<<: *a}' * 20_000}]\n",
        "aliases expand past the limit",
    ),
}


@pytest.mark.parametrize("name", INVALID_ITEMS)
def test_invalid_item_is_rejected_with_its_cause(name, capfd):
    item, message = INVALID_ITEMS[name]
    with pytest.raises(InputError, match=message):
        read_pods(f"items:\n- kind: A\n- kind: A\n{item}- kind: A\nkind: List\n".encode())
    assert capfd.readouterr().err == ""


def test_json_input_does_not_import_ryaml():
    script = (
        "import sys; from podgc.model import SelectorKeys;"
        "from podgc.report.input.snapshot import Snapshot;"
        "Snapshot(None, SelectorKeys()).read_paths(sys.argv[1:]); assert 'ryaml' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", script, REAL_PODS_PATH], check=True)
