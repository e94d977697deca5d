"""Writes a report or other data to stdout, in the format that -o selects."""

import codecs
import csv
import json
import re
import sys
from collections.abc import Iterable

import msgspec
lazy import yaml

from podgc.cli.render.progress import show_progress
from podgc.cli.streams import get_program_name, substitute_program_name
from podgc.report.report import Report, ReportEntry
from podgc.util.text import escape_control_characters
lazy from podgc.cli.render.table import write_table

# Control and bidirectional characters that JSON does not escape, but a terminal may interpret.
_UNSAFE_CHARACTERS = re.compile("[\x7f-\x9f\u200e\u200f\u2028-\u202e\u2066-\u2069]")
_FORMULA_PREFIXES = ("=", "+", "-", "@")
# In a namespace called `services`, kubectl would take NAMESPACE/POD for a Service of that name.
_KUBECTL_RESOURCE_NAMES = re.compile(
    r"(pod|job|cronjob|deployment|replicaset|statefulset|daemonset|service|secret|configmap|event"
    r"|endpoint|lease|role|node|namespace)s?|ingress(es)?"
    r"|po|cj|deploy|rs|rc|sts|ds|svc|sa|cm|ev|ep|ing|no|ns|pv|pvc|sc|hpa|pdb|crd|quota|limits"
)


def write_report(report: Report, output: str, only: str | None) -> None:
    if output in ("table", "wide"):
        write_table(report, only, is_wide=output == "wide")
        return
    with show_progress("Planning"):
        entries = [entry for entry in report.iter_entries() if _matches_filter(entry, only)]
        notes = [substitute_program_name(note.format(get_program_name())) for note in report.notes]
        data = b""
        if output in ("json", "yaml"):
            head = {"summary": report.build_summary(), "notes": notes}
            document = {key: _encode_lossy(part) for key, part in head.items()} | {"pods": entries}
            data = _encode(document, output)
    if data:
        _write_bytes(data)
        return
    if output == "name":
        sys.stdout.writelines(f"{_format_name(entry)}\n" for entry in entries)
    else:
        _write_csv(entries)
        request = report.snapshot.request
        notes.insert(0, f"Policy: {request.policy_source} ({request.approval_hash})")
    sys.stdout.flush()
    sys.stderr.writelines(f"{escape_control_characters(note)}\n" for note in notes)


def write_data(value: object, output: str) -> None:
    """Write `value` to stdout. `output` is "json" or "yaml"."""
    _write_bytes(_encode(value, output))


def _matches_filter(entry: ReportEntry, only: str | None) -> bool:
    if only == "stuck":
        return entry.stuck is not None
    return only is None or (entry.action == "keep") == (only == "keep")


def _format_name(entry: ReportEntry) -> str:
    """Return NAMESPACE/POD, or NAMESPACE/pod/POD, which kubectl rejects but podgc accepts."""
    kind = "pod/" if _KUBECTL_RESOURCE_NAMES.fullmatch(entry.namespace) else ""
    return escape_control_characters(f"{entry.namespace}/{kind}{entry.name}")


def _encode(value: object, output: str) -> bytes:
    data = msgspec.json.encode(value)
    return _format_yaml(data) if output == "yaml" else _format_json(data)


def _write_bytes(data: bytes) -> None:
    sys.stdout.buffer.writelines([data] if data.endswith(b"\n") else [data, b"\n"])
    sys.stdout.buffer.flush()


def _format_json(data: bytes) -> bytes:
    data = msgspec.json.format(data, indent=2)
    if not data.isascii() or b"\x7f" in data:
        data = _UNSAFE_CHARACTERS.sub(lambda m: f"\\u{ord(m[0]):04x}", data.decode()).encode()
    return data


def _format_yaml(data: bytes) -> bytes:
    # The dumper escapes all non-ASCII characters, so the output is safe for a terminal.
    text = yaml.dump(
        msgspec.json.decode(data), Dumper=yaml.CSafeDumper, sort_keys=False, width=1000
    )
    return text.encode()


def _encode_lossy(value: object) -> msgspec.Raw:
    """Encode `value`, replacing the surrogates of non-UTF-8 file names, which msgspec rejects."""
    text = json.dumps(msgspec.to_builtins(value), ensure_ascii=False)
    return msgspec.Raw(text.encode(errors="replace"))


def _write_csv(entries: Iterable[ReportEntry]) -> None:
    # Always UTF-8, like JSON, because other programs read this output.
    writer = csv.writer(codecs.getwriter("utf-8")(sys.stdout.buffer), lineterminator="\n")
    writer.writerow(field.encode_name for field in msgspec.structs.fields(ReportEntry))
    writer.writerows(map(_format_cell, msgspec.structs.astuple(entry)) for entry in entries)


def _format_cell(value: str | float | tuple[str, ...] | None) -> str | float | None:
    if isinstance(value, tuple):
        value = " ".join(value)
    if not isinstance(value, str):
        return value
    text = escape_control_characters(value)
    # The quote makes a spreadsheet show the cell instead of evaluating it.
    return f"'{text}" if text.lstrip().startswith(_FORMULA_PREFIXES) else text
