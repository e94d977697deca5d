"""Splits JSON into objects, and determines the kind of each. msgspec does all the scanning."""

import re
from typing import Protocol

import msgspec
from msgspec import UNSET, Raw, UnsetType

from podgc.kube import types
from podgc.report.input.stream import CHUNK_BYTES, MAX_OBJECT_BYTES, Stream, check_object_size
from podgc.util.text import quote_value

Json = bytes | memoryview | Raw
# The header of a plain array, which has no fields of its own.
EMPTY_LIST = b'{"kind": "List", "items": []}'
NOT_KUBECTL_OUTPUT = "is not JSON or YAML that kubectl wrote"
_MAX_PENDING_BYTES = 256 * 2**20
_PENDING_ITEM_OVERHEAD_BYTES = 64
_TRUNCATED = "is truncated"
_MAX_FIELDS_BEFORE_ITEMS = 16
_MAX_BATCH_BYTES = 2 * CHUNK_BYTES
_validate_json = msgspec.json.Decoder(msgspec.Raw).decode
_SYNTAX_ERROR = re.compile(r"JSON is malformed: (.*) \(byte (\d+)\)")
_NON_WHITESPACE = re.compile(rb"[^ \t\r\n]")
_FIELD = re.compile(rb'\s*[{,]\s*"([^"\\]*)"\s*:\s*(?=(\S))')
# A comma and the start of the next item, such as `,{"apiVersion":"v1","kind":"Pod","metadata":{`.
_ITEM_SEPARATOR = re.compile(rb"\s*(,\s*\{[^{]{0,200}\{)")


class ListHeader(types.ApiObject, frozen=True):
    api_version: str = ""
    kind: str = ""
    items: list[Raw] | UnsetType | None = UNSET
    metadata: types.ListMetadata = types.ListMetadata()


class _DistinctiveFields(types.ApiObject, frozen=True):
    containers: Raw = Raw()
    container_statuses: Raw = Raw()
    node_info: Raw = Raw()
    finalizers: Raw = Raw()


class _UntypedObject(types.ApiObject, frozen=True):
    spec: _DistinctiveFields = _DistinctiveFields()
    status: _DistinctiveFields = _DistinctiveFields()


class ObjectSink(Protocol):
    def add_pod(self, item: types.Pod) -> None: ...
    def add_object(self, group: str, kind: str, item: Json) -> None: ...
    def end_list(self, header: ListHeader, item_count: int) -> None: ...


_pod_decoder = msgspec.json.Decoder(types.Pod)
_decode_lines = msgspec.json.Decoder(Raw).decode_lines
_decode_pods = msgspec.json.Decoder(list[types.Pod]).decode
_decode_array = msgspec.json.Decoder(list[Raw]).decode
_decode_object = msgspec.json.Decoder(types.AnyObject).decode
_decode_header = msgspec.json.Decoder(ListHeader).decode


class ListDecoder(msgspec.Struct):
    """Passes the items of one list, or the documents of one file, to `sink`."""

    sink: ObjectSink
    stream: Stream
    # A directory may hold JSON and YAML that is unrelated to Kubernetes.
    ignores_unrelated: bool
    is_yaml: bool
    header: ListHeader = ListHeader(kind="List")
    item_count: int = 0
    # Items without a kind, held until the list's own `kind` has been read.
    _pending_items: list[bytes] = msgspec.field(default_factory=list)
    _pending_bytes: int = 0

    def open_list(self, header_json: Json) -> ListDecoder:
        """Start a nested list. `header_json` has the fields that precede its items."""
        self.item_count += 1
        header = _decode_header(header_json)
        return ListDecoder(self.sink, self.stream, self.ignores_unrelated, self.is_yaml, header)

    def close(self, list_json: Json) -> None:
        """`list_json` is the complete list, except for the items that were added already."""
        header = _decode_header(list_json)
        if header.items is UNSET:
            raise ValueError("is a list without `items`")
        # kubectl prints `kind` after `items`, so truncated YAML is valid but has no `kind`.
        if not header.kind.endswith("List") and (self.is_yaml or header.kind):
            raise ValueError("has items but no `kind: List` after them, so it seems truncated")
        self.header = msgspec.structs.replace(header, kind=header.kind or "List")
        for item in self._pending_items:
            self._dispatch_item(item, _decode_object(item))
        for raw_item in header.items or ():
            self.add_item(raw_item)
        self.stream.count_object()
        self.sink.end_list(self.header, self.item_count)

    def add_batch(self, batch: memoryview, *, has_commas: bool) -> bool:
        """Add nothing and return False unless `batch` consists of complete JSON values."""
        text = b"".join([b"[", batch, b"]"]) if has_commas else batch
        try:
            pods = (_decode_pods if has_commas else _pod_decoder.decode_lines)(text)
        except msgspec.ValidationError, UnicodeDecodeError:
            pods = []
        except msgspec.DecodeError:
            return False
        if pods and all(map(self._is_pod, pods)):
            for pod in pods:
                self._count_item(pod)
                self.sink.add_pod(pod)
            return True
        try:
            items = (_decode_array if has_commas else _decode_lines)(text)
        except msgspec.DecodeError:
            return False
        for item in items:
            self.add_item(item)
        return True

    def add_item(self, item: Json) -> None:
        # Nearly every object is a pod, so decoding it as one first saves a second pass.
        decoded: types.Pod | types.AnyObject
        try:
            decoded = _pod_decoder.decode(item)
        except msgspec.ValidationError:
            text = bytes(item)
            if text.startswith(b"["):
                self.open_list(EMPTY_LIST).close(b'{"kind": "List", "items": %b}' % text)
                return
            if self.ignores_unrelated and b'"metadata"' not in text:
                self.item_count += 1
                return
            if not text.startswith(b"{"):
                raise ValueError("holds a scalar value, not a Kubernetes object") from None
            decoded = _decode_object(item)
        if isinstance(decoded, types.Pod) and self._is_pod(decoded):
            self._count_item(decoded)
            self.sink.add_pod(decoded)
        elif _is_list(item, decoded):
            self.open_list(EMPTY_LIST).close(item)
        else:
            self._count_item(decoded)
            self._dispatch_item(item, decoded)

    def _get_group_kind(self, item: types.Pod | types.AnyObject) -> tuple[str, str]:
        """The items of a typed list, such as a PodList, default to its API group and kind."""
        default_kind = self.header.kind.removesuffix("List")
        api_version = item.api_version or (default_kind and self.header.api_version)
        return api_version.rpartition("/")[0], item.kind or default_kind

    def _is_pod(self, item: types.Pod) -> bool:
        group, kind = self._get_group_kind(item)
        return not group and (kind == "Pod" if kind else bool(item.spec.containers))

    def _count_item(self, item: types.Pod | types.AnyObject) -> None:
        self.item_count += 1
        self.stream.count_object((item.kind, item.metadata.name, item.metadata.uid))

    def _dispatch_item(self, item: Json, decoded: types.Pod | types.AnyObject) -> None:
        group, kind = self._get_group_kind(decoded)
        kind = kind or _infer_kind(item)
        if not kind and not self.header.kind:
            self._pending_items.append(bytes(item))
            self._pending_bytes += len(item) + _PENDING_ITEM_OVERHEAD_BYTES
            if self._pending_bytes > _MAX_PENDING_BYTES:
                limit = f"{_MAX_PENDING_BYTES >> 20} MiB"
                raise ValueError(f"has more than the limit of {limit} of items before their `kind`")
        elif (group, kind) == ("", "Pod"):
            try:
                self.sink.add_pod(_pod_decoder.decode(item))
            except msgspec.ValidationError as error:
                raise ValueError(f"pod {quote_value(decoded.metadata.name)}: {error}") from None
        elif kind or decoded.api_version or not self.ignores_unrelated:
            has_wrong_case = kind != kind.title() and kind.title() in ("Pod", "Node")
            if has_wrong_case or not (kind.isascii() and kind.isalnum()):
                description = f"of kind {quote_value(kind)}" if kind else "without a kind"
                raise ValueError(f"holds a value {description}, not a Kubernetes object")
            self.sink.add_object(group, kind, item)


def _is_list(item: Json, decoded: types.Pod | types.AnyObject) -> bool:
    # A custom kind may end in List, but its objects have names. Discovery documents have no items.
    if decoded.metadata.name or decoded.kind in ("APIResourceList", "APIGroupList"):
        return False
    return decoded.kind.endswith("List") or _decode_header(item).items is not UNSET


def _infer_kind(item: Json) -> str:
    """client-go clears `kind` when it decodes an object, so tools built on it may save none."""
    try:
        fields = msgspec.json.decode(item, type=_UntypedObject)
    except msgspec.ValidationError:
        return ""
    if fields.spec.containers or fields.status.container_statuses:
        return "Pod"
    if fields.status.node_info:
        return "Node"
    return "Namespace" if b'"kubernetes"' in bytes(fields.spec.finalizers) else ""


class JsonReader:
    def __init__(self, stream: Stream) -> None:
        self._stream = stream
        # A batch failed to decode before this offset, so values are read one by one up to it.
        self._next_batch_offset = 0

    def read_documents(self, documents: ListDecoder) -> None:
        """Read one document, and one batch of JSON Lines if they follow it."""
        self._skip_whitespace()
        self._read_value(documents)
        if self._stream.peek(1) == b"{":
            self._read_batch(documents, self._stream.position, b"\n{")

    def _read_value(self, parent: ListDecoder) -> None:
        stream = self._stream
        stream.fill_buffer(CHUNK_BYTES // 2)
        if stream.peek(1) == b"[":
            self._read_array(items := parent.open_list(EMPTY_LIST))
            items.close(EMPTY_LIST)
        elif isinstance(size := self._scan_value(0, CHUNK_BYTES // 2), int):
            parent.add_item(stream.read(size))
        elif header_size := self._find_items_array():
            header = bytes(stream.read(header_size)) + b"[]"
            self._read_array(items := parent.open_list(header + b"}"))
            # Without its items, the list is small enough to read as one value.
            stream.unread(header)
            items.close(stream.read(self._find_value_end()))
        else:
            parent.add_item(stream.read(self._find_value_end()))

    def _read_array(self, items: ListDecoder) -> None:
        stream = self._stream
        stream.position += 1
        token = self._skip_whitespace()
        while token != b"]":
            self._read_value(items)
            while separator := _ITEM_SEPARATOR.match(stream.data, stream.position):
                was_read = self._read_batch(items, separator.start(1) + 1, separator[1])
                # If many bytes are still buffered, the next items have another kind and separator.
                if not was_read or stream.buffered_bytes >= CHUNK_BYTES // 2:
                    break
                stream.fill_buffer(CHUNK_BYTES // 2)
            token = self._skip_whitespace()
            if token == b",":
                stream.position += 1
                self._skip_whitespace()
            elif not token:
                raise ValueError(_TRUNCATED)
            elif token != b"]":
                raise ValueError(f"JSON is malformed: expected ',' or ']' (byte {stream.offset})")
        stream.position += 1

    def _read_batch(self, items: ListDecoder, start: int, separator: bytes) -> bool:
        """Fast path: decode all values up to the last buffered `separator` in one call. If that
        separator is inside a value, the batch is invalid JSON: consume nothing, return False."""
        stream = self._stream
        if stream.offset < self._next_batch_offset:
            return False
        end = stream.data.rfind(separator, start, start + _MAX_BATCH_BYTES)
        batch = memoryview(stream.data)[start:end]
        if end > 0 and items.add_batch(batch, has_commas=separator.startswith(b",")):
            stream.position = end
            return True
        self._next_batch_offset = stream.offset + min(stream.buffered_bytes, _MAX_BATCH_BYTES)
        return False

    def _skip_whitespace(self) -> bytes:
        """Return the next byte, or b"" at the end of the file."""
        self._stream.read(self._stream.find_pattern(_NON_WHITESPACE))
        return self._stream.peek(1)

    def _find_items_array(self) -> int | None:
        """If the next value is a Kubernetes list, return the size of what precedes its items."""
        stream, size = self._stream, 0
        for _ in range(_MAX_FIELDS_BEFORE_ITEMS):
            stream.fill_buffer(size + CHUNK_BYTES // 2)
            if not (field := _FIELD.match(stream.data, stream.position + size)):
                break
            size = field.end() - stream.position
            if field.groups() == (b"items", b"["):
                return size
            size = self._find_value_end(size)
        return None

    def _find_value_end(self, start: int = 0) -> int:
        """Buffer the value at `start` and return its end, both relative to the stream position."""
        size = start + CHUNK_BYTES
        while True:
            is_at_end = not self._stream.fill_buffer(size)
            if isinstance(result := self._scan_value(start, size), int):
                return result
            if is_at_end or (size > MAX_OBJECT_BYTES and result != _TRUNCATED):
                raise ValueError(result)
            check_object_size(size)
            size = min(2 * size, MAX_OBJECT_BYTES + 1)

    def _scan_value(self, start: int, limit: int) -> int | str:
        """Return the end of the value at `start`, or an error that a higher `limit` may resolve."""
        stream = self._stream
        text = memoryview(stream.data)[stream.position + start : stream.position + limit]
        try:
            _validate_json(text)
        except msgspec.DecodeError as error:
            if not (match := _SYNTAX_ERROR.fullmatch(str(error))):
                return _TRUNCATED
            # msgspec cannot stop after one value, but its error says where the next one starts.
            # That text is undocumented, so pyproject.toml has an upper bound for msgspec.
            if match[1] == "trailing characters":
                return start + int(match[2]) - 1
            return f"JSON is malformed: {match[1]} (byte {stream.offset + start + int(match[2])})"
        # A number may continue beyond `limit`.
        return _TRUNCATED if bytes(text[-1:]).isdigit() else start + len(text)
