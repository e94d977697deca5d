"""Reads policies and kubeconfigs as JSON-like data, within limits on nesting and aliases.

Only PyYAML's event parser is used. Its loader silently drops duplicate keys, reads `1:30` as a
number and `no` as a boolean, and overflows the C stack on deep nesting.
"""

import re
from collections.abc import Callable
from typing import Any

import yaml

from podgc.util.text import quote_value

MAX_NESTING_DEPTH = 100
MAX_ALIASED_BYTES = 16 * 2**20

_CONSTANTS: dict[str, object] = {
    **dict.fromkeys(["", "~", "null", "Null", "NULL"]),
    **dict.fromkeys(["true", "True", "TRUE"], True),
    **dict.fromkeys(["false", "False", "FALSE"], False),
}
_ERROR_HINTS: dict[str | None, str] = {
    "found character that cannot start any token": "YAML cannot start with a tab, ` or @ here",
    "mapping values are not allowed in this context": (
        "unexpected colon; check the indentation, and the space after the colon one line up"
    ),
}
_INTEGER_PATTERN = re.compile(r"0|-?[1-9][0-9]{0,18}")


def _make_error(event: Any, problem: str) -> ValueError:
    return ValueError(f"line {event.start_mark.line + 1}: {problem}")


def read_yaml(data: bytes) -> list[Any]:
    """Return the non-empty documents in `data`. A ValueError names the invalid line."""
    try:
        documents = _YamlParser(data).parse_documents()
    except yaml.MarkedYAMLError as error:
        # str(error) would quote the line, which in a kubeconfig can contain a credential.
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        raise ValueError(f"line {line}: {_ERROR_HINTS.get(error.problem, error.problem)}") from None
    except yaml.reader.ReaderError as error:
        raise ValueError(f"byte {error.position} is not text; save the file as UTF-8") from None
    return [document for document in documents if document is not None]


def find_line_number(data: bytes, path: str) -> int | None:
    """Return the line number of `path`, such as `a[1].b`. `read_yaml` must accept `data`."""
    documents = yaml.compose_all(data, Loader=yaml.CSafeLoader)
    try:
        node = next(document for document in documents if document.value)
    except yaml.YAMLError:
        # YAML lets an anchor be defined twice, but PyYAML does not.
        return None
    line = node.start_mark.line
    for segment in re.findall(r"\w+", path):
        is_mapping = isinstance(node, yaml.MappingNode)
        children = {key.value: (key, child) for key, child in node.value} if is_mapping else {}
        if isinstance(node, yaml.SequenceNode):
            children = {str(index): (child, child) for index, child in enumerate(node.value)}
        if segment not in children:
            break
        start, node = children[segment]
        line = start.start_mark.line
    return int(line) + 1


class _YamlParser:
    """Builds values from PyYAML's events."""

    def __init__(self, source: bytes) -> None:
        self._read_event: Callable[[], Any] = yaml.CSafeLoader(source).get_event
        # By anchor name: the value, and its size and height with all aliases expanded.
        self._anchors: dict[str, tuple[Any, int, int]] = {}
        self._aliased_bytes = 0
        self._max_depth = 0

    def parse_documents(self) -> list[Any]:
        starts = (e for e in iter(self._read_event, None) if type(e) is yaml.DocumentStartEvent)
        return [self._parse_value(self._read_event(), 0) for _ in starts]

    def _parse_value(self, event: Any, depth: int) -> Any:
        kind = type(event)
        if kind is yaml.AliasEvent:
            return self._resolve_alias(event, depth)
        if event.anchor:
            return self._parse_anchored_value(event, depth)
        if kind is yaml.ScalarEvent:
            text = event.value
            if event.tag:
                raise _make_error(event, "tags are not supported; quote a value that starts with !")
            if event.style:
                return text
            return int(text) if _INTEGER_PATTERN.fullmatch(text) else _CONSTANTS.get(text, text)
        self._record_depth(event, depth + 1)
        if kind is yaml.MappingStartEvent:
            return self._parse_mapping(depth + 1)
        items = []
        while type(event := self._read_event()) is not yaml.SequenceEndEvent:
            items.append(self._parse_value(event, depth + 1))
        return items

    def _parse_mapping(self, depth: int) -> dict[str, Any]:
        mapping: dict[str, Any] = {}
        while type(event := self._read_event()) is not yaml.MappingEndEvent:
            if type(event) is not yaml.ScalarEvent:
                raise _make_error(event, "a key must be plain text; quote a value that has { or [")
            if event.value in mapping:
                raise _make_error(event, f"the key {quote_value(event.value)} is repeated")
            mapping[event.value] = self._parse_value(self._read_event(), depth)
        merged = mapping.pop("<<", [])
        for defaults in merged if isinstance(merged, list) else [merged]:
            if not isinstance(defaults, dict):
                raise _make_error(event, "<< must merge a mapping")
            mapping = defaults | mapping
        return mapping

    def _parse_anchored_value(self, event: Any, depth: int) -> Any:
        name, event.anchor = event.anchor, None
        outer_max_depth, self._max_depth = self._max_depth, depth
        value = self._parse_value(event, depth)
        self._anchors[name] = (value, len(repr(value)), self._max_depth - depth)
        self._max_depth = max(self._max_depth, outer_max_depth)
        return value

    def _resolve_alias(self, event: Any, depth: int) -> Any:
        if event.anchor not in self._anchors:
            raise _make_error(event, "an alias has no anchor; quote a value that starts with *")
        value, size, height = self._anchors[event.anchor]
        self._aliased_bytes += size
        if self._aliased_bytes > MAX_ALIASED_BYTES:
            raise _make_error(
                event, f"aliases expand past the limit of {MAX_ALIASED_BYTES >> 20} MiB"
            )
        self._record_depth(event, depth + height)
        return value

    def _record_depth(self, event: Any, depth: int) -> None:
        if depth > MAX_NESTING_DEPTH:
            raise _make_error(event, f"nesting is deeper than the limit of {MAX_NESTING_DEPTH}")
        self._max_depth = max(self._max_depth, depth)
