"""Splits YAML into objects by indentation, and converts each to JSON with one call to ryaml."""

import re
from collections.abc import Iterator
from typing import Any

import msgspec
import ryaml

from podgc.report.input.json_reader import EMPTY_LIST, NOT_KUBECTL_OUTPUT, ListDecoder
from podgc.report.input.stream import MAX_OBJECT_BYTES, YAML_BYTE_WEIGHT, Stream, check_object_size
from podgc.util.text import quote_value, truncate

# ryaml has no limits of its own. Its run time is quadratic in flow depth and exponential in merges.
_MAX_FLOW_DEPTH = 10_000
_MAX_ALIAS_COST_BYTES = 256 * 2**20
_KEY = rb"(\w[\w./-]*+):\s"
_DOCUMENT_MARKER = rb"(?:---|\.\.\.)(?!\S)|%(?:YAML|TAG) [^\r\n]*"
_COMMENTS = rb"(?:\s*+#[^\r\n]*+)*+"
_SEQUENCE_START = re.compile(rb"(items:)?%b(?:\s*[\r\n]|\A)(?=( *)-\s)" % _COMMENTS)
_KYAML_LIST_START = re.compile(rb"\s*\{\r?\n(?:  \w+: .*\n)*?  items: (?=\[\{\r?\n)")
_KYAML_ITEM_END = re.compile(rb"\n  \}")
_ANCHOR = re.compile(rb"&(?<![^\s\[{,]&)[\w-]+\s")
# Strings that kubectl leaves unquoted, but that ryaml would reject or read as another type:
# `=`, `<<`, hexadecimal numbers of over 64 bits, and text that resembles a timestamp.
_AMBIGUOUS_STRING = rb"(?=(?:=|<<|0x[\da-fA-F_]{17,}+|\d{4}-\d\d?-\d[\d:.TtZ +-]*+)\r?\n)"
# Two searches with a literal prefix are four times as fast as one without.
_AMBIGUOUS_VALUES = {
    prefix: re.compile(rb"%b(?=[=<\d])%b" % (prefix, _AMBIGUOUS_STRING))
    for prefix in (b": ", b"- ")
}
_STRING_TAG = b"!<tag:yaml.org,2002:str> "
_NON_BRACKETS = bytes(set(range(256)) - set(b"[]{}"))
# Indentation and dashes, then a key and the first character of its value, or a block scalar header.
_BLOCK_LINE = re.compile(
    rb"(?m)^([ -]*+)(?:([^\s#{\[|>].*?):(?: +(?:&\S+ *)?([^\s#&])?|\r?$)|(?<=- )[|>])"
)


class YamlReader:
    """Reads up to the end of the stream, or up to a line that matches `section_end`."""

    def __init__(self, stream: Stream, section_end: bytes) -> None:
        self._stream, self._start_offset, self._line = stream, stream.offset, 1
        self._newline = b"\r" if re.match(rb"[^\n]*?\r[^\r\n]", stream.peek()) else b"\n"
        self._section_end = re.compile(rb"\Z|%b" % section_end)
        self._document_end = re.compile(rb"\Z|%b|%b" % (_DOCUMENT_MARKER, section_end))
        self._field_end = re.compile(
            rb"%b(?! )(?:%b|%b|%b)" % (self._newline, _KEY, _DOCUMENT_MARKER, section_end)
        )
        # The blocks of this document that define anchors, as the entries of one YAML sequence.
        self._anchor_blocks = bytearray()
        self._alias_cost_bytes = 0

    def read_documents(self, documents: ListDecoder) -> None:
        while True:
            self._stream.count_object()
            self._anchor_blocks.clear()
            if marker := re.match(rb"(?:%b)[ \t]*\r?\n?" % _DOCUMENT_MARKER, self._stream.peek()):
                self._read_text(marker.end())
            else:
                self._read_object(documents)
            if self._section_end.match(self._stream.peek()):
                return

    def _read_object(self, documents: ListDecoder) -> None:
        """Read one object into `documents`. It ends at `---`, or where its first key repeats.

        A key repeats because appending with `>>` writes no `---`.
        """
        text, first_line, keys = bytearray(), self._line, dict[bytes, None]()
        items, header, last_item = None, b"", b""
        while not (text and self._document_end.match(self._stream.peek())):
            ahead = self._stream.peek()
            if key := re.match(_KEY, ahead):
                if key[1] == next(iter(keys), None):
                    break
                if key[1] in keys:
                    raise self._make_error(self._line, _describe_duplicate(key[1]))
                keys[key[1]] = None
            block = _SEQUENCE_START.match(ahead)
            if block and not (block[1] or text):
                self._read_top_level_sequence(documents, block)
                return
            if not (start := block if block and block[1] else _KYAML_LIST_START.match(ahead)):
                text += self._read_block(self._field_end)
                check_object_size(len(text))
                continue
            prefix = self._read_text(start.end())
            header = self._convert(
                bytes(text + (b"items: []" if block else prefix + b"[]}")), first_line
            )
            items = documents.open_list(header)
            # The last item is decoded after the list's `kind`, to report a truncation as such.
            for item in self._read_block_items(block[2]) if block else self._read_kyaml_items():
                if last_item:
                    items.add_item(last_item)
                last_item = item
            text = bytearray(b"items: []\n" if block else b"{items: []")
            first_line = self._line - bool(block)
        fields = self._convert(bytes(text), first_line)
        if items:
            items.close(b'%b,%b,"items":[%b]}' % (header[:-1], fields[1:-1], last_item))
        elif fields.startswith((b"{", b"[")):
            documents.add_item(fields)
        elif fields != b"null":
            raise ValueError(NOT_KUBECTL_OUTPUT)

    def _read_top_level_sequence(self, documents: ListDecoder, start: re.Match[bytes]) -> None:
        self._read_text(start.end())
        items = documents.open_list(EMPTY_LIST)
        for item in self._read_block_items(start[2]):
            items.add_item(item)
        if not self._document_end.match(self._stream.peek()):
            raise self._make_error(self._line, "expected a sequence item or `---`")
        items.close(EMPTY_LIST)

    def _read_block_items(self, indent: bytes) -> Iterator[bytes]:
        item_end = re.compile(rb"%b {0,%d}+[^\s#]" % (self._newline, len(indent)))
        while self._stream.peek(len(indent) + 2).rstrip() == indent + b"-":
            first_line = self._line
            yield self._convert(self._read_block(item_end), first_line)[1:-1]

    def _read_kyaml_items(self) -> Iterator[bytes]:
        """`kubectl -o kyaml` writes `[{`, `}, {` and `}]` around the items, at a fixed indent."""
        while separator := re.match(rb"\[(?=\{)|, (?=\{)", self._stream.peek(3)):
            self._read_text(separator.end())
            first_line = self._line
            text = self._read_block(_KYAML_ITEM_END) + self._read_text(3)
            yield self._convert(text, first_line)
        if self._read_text(1) != b"]":
            raise self._make_error(self._line, "expected `}, {` or `}]` after a list item")

    def _read_block(self, end: re.Pattern[bytes]) -> bytes:
        return self._read_text(self._stream.find_pattern(end) + 1)

    def _read_text(self, size: int) -> bytes:
        text = self._stream.peek(size)
        if self._newline == b"\r":
            text = text.replace(b"\r", b"\n")
        self._stream.position += len(text)
        self._line += text.count(b"\n")
        # The stream has counted each byte once. The cap lets a single large object pass.
        self._stream.count_bytes(min(len(text), MAX_OBJECT_BYTES // 2) * (YAML_BYTE_WEIGHT - 1))
        return text

    def _convert(self, text: bytes, first_line: int) -> bytes:
        """Return `text` as JSON. `first_line` is its line number, for errors."""
        try:
            try:
                value = self._parse(text)
            except ryaml.ComposerError:
                # An alias may refer to an anchor in an earlier item, so parse those items again.
                if not self._anchor_blocks:
                    raise
                self._add_alias_cost(len(self._anchor_blocks))
                first_line -= self._anchor_blocks.count(b"\n") + 1
                value = self._parse(bytes(self._anchor_blocks) + _make_sequence_entry(text))[-1]
            # A tag that was inserted inside a multi-line string is still there as text.
            encoded = msgspec.json.encode(value).replace(_STRING_TAG, b"")
        except TypeError:
            problem = "a key is not a string; quote keys such as on, no and null"
            raise self._make_error(first_line, problem) from None
        except (ValueError, AttributeError, LookupError) as error:
            # ryaml raises the last two for a value that does not match its explicit tag.
            match = re.match(r"\w+ error: line (\d+) column \d+: (.*?)(?: \(line .*)?$", str(error))
            line, problem = (int(match[1]) - 1, match[2]) if match else (0, str(error))
            raise self._make_error(first_line + line, truncate(problem, 200)) from None
        # ryaml keeps the last of two equal keys, and so drops at least the colon of the first.
        if encoded.count(b":") != text.count(b":") and (duplicate := _find_duplicate_key(text)):
            line = self._line - text.count(b"\n", duplicate.start())
            raise self._make_error(line, _describe_duplicate(duplicate[2]))
        if b"&" in text and _ANCHOR.search(text) and len(self._anchor_blocks) < MAX_OBJECT_BYTES:
            self._anchor_blocks += _make_sequence_entry(text)
        return encoded

    def _parse(self, text: bytes) -> Any:
        """Call ryaml, within the limits on nesting and aliases."""
        if len(text) > _MAX_FLOW_DEPTH:
            depth = 0
            for bracket in text.replace(b"{}", b"").translate(None, _NON_BRACKETS):
                depth = depth + 1 if bracket in b"[{" else max(depth - 1, 0)
                if depth > _MAX_FLOW_DEPTH:
                    raise RecursionError
        if b"<" in text and (merge_count := len(re.findall(rb"<<\s*:", text))):
            # An upper bound: each anchored merge can multiply the keys by its number of aliases.
            levels = max(1, min(merge_count, text.count(b"&"), 32))
            copies = (1 + max(merge_count, text.count(b"*")) / levels) ** levels
            self._add_alias_cost(int(copies) * len(text))
        for prefix, pattern in _AMBIGUOUS_VALUES.items():
            text = pattern.sub(prefix + _STRING_TAG, text)
        value = ryaml.loads(text)
        anchor_names = set(re.findall(rb"&([\w-]+)", text) if b"*" in text else ())
        if anchor_names and anchor_names.intersection(re.findall(rb"\*([\w-]+)", text)):
            check_object_size(size := _get_expanded_size(value, {}))
            self._add_alias_cost(max(0, size - len(text)))
        return value

    def _add_alias_cost(self, size: int) -> None:
        self._alias_cost_bytes += size
        if self._alias_cost_bytes > _MAX_ALIAS_COST_BYTES:
            raise ValueError(f"aliases expand past the limit of {_MAX_ALIAS_COST_BYTES >> 20} MiB")

    def _make_error(self, line: int, problem: str) -> ValueError:
        origin = f" from byte {self._start_offset}" if self._start_offset else ""
        return ValueError(f"line {line}{origin}: {problem}")


def _make_sequence_entry(text: bytes) -> bytes:
    return b"-\n %b\n" % text.replace(b"\n", b"\n ")


def _get_expanded_size(value: object, sizes: dict[int, int]) -> int:
    """Return the approximate size with all aliases expanded. `sizes` caches it by object id."""
    if not isinstance(value, dict | list | tuple | set):
        return len(str(value)) + 1
    if id(value) not in sizes:
        children = [*value, *value.values()] if isinstance(value, dict) else value
        sizes[id(value)] = 1 + sum([_get_expanded_size(child, sizes) for child in children])
    return sizes[id(value)]


def _find_duplicate_key(text: bytes) -> re.Match[bytes] | None:
    """Return the first line that repeats a key of its block mapping."""
    keys_by_column: dict[int, set[bytes]] = {}
    scalar_column = len(text)
    for line in _BLOCK_LINE.finditer(text):
        # Skip the continuation lines of a multi-line scalar.
        if (indent := len(line[1]) - len(line[1].lstrip())) > scalar_column:
            continue
        keys_by_column = {c: keys for c, keys in keys_by_column.items() if c <= indent}
        if not line[2]:
            scalar_column = line[1].rindex(b"-")
            continue
        keys = keys_by_column.setdefault(len(line[1]), set())
        if line[2] in keys:
            return line
        keys.add(line[2])
        scalar_column = len(line[1]) if line[3] else len(text)
    return None


def _describe_duplicate(key: bytes) -> str:
    return f"the key {quote_value(key.decode(errors='replace'))} is repeated"
