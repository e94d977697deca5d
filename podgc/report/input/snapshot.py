"""Collects the objects in input files and directories, which can mix JSON, YAML and logs."""

import codecs
import re
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import BinaryIO

import msgspec

from podgc.errors import InputError
from podgc.kube import types
from podgc.model import AnnotatedSettings, Node, Pod, SelectorKeys
from podgc.pods.convert import convert_namespace, convert_node, convert_pod
from podgc.report.input.json_reader import (
    NOT_KUBECTL_OUTPUT,
    Json,
    JsonReader,
    ListDecoder,
    ListHeader,
    ObjectSink,
)
from podgc.report.input.stream import CHUNK_BYTES, MAX_LINE_BYTES, EndlessInputError, Stream
from podgc.report.jobs import JobIndex
from podgc.report.snapshot import find_terminating_pvcs
from podgc.util.text import quote_value
from podgc.util.time import MAX_TIMESTAMP, parse_time
lazy from podgc.report.input.yaml_reader import YamlReader

_SAVE_HINT = (
    "save one with `kubectl get pods,nodes,namespaces -A -o json --show-managed-fields > pods.json`"
)
# Not .txt, which `kubectl cluster-info dump` uses for container logs.
_SUFFIXES = (".json", ".jsonl", ".ndjson", ".yaml", ".yml")
_MAX_TITLE_LINES = 20
_NON_WHITESPACE = re.compile(rb"\S")
_LOG_START = re.compile(rb"==== START (logs for [^\r\n]+ ====)")
_JSON_START = re.compile(rb"\s*(?:\{|\[\s*(?:[\[\]{\"]|\Z))")
_YAML_START = re.compile(rb"---\s|%YAML|- +\S+:\s|(apiVersion|kind|items|metadata|spec|status):\s")
# A line from the middle of a document. Skipping it as a title would hide that the start is missing.
_FRAGMENT = re.compile(rb"(?!.*kubectl )[ \t]+\S|.*\":|.*\}[\s,\]]*$|[\]},]|- +\S+:")
# A Markdown fence, the last line of a cluster dump, or a shell prompt.
_TRAILER = re.compile(
    rb"(?:```|Cluster info dumped to |(?![\s#-]|\S+:\s)[^\r\n]{0,200}?(?:[$#>%]|\xe2\x9d\xaf)"
    rb"(?: +(?:kubectl|oc|k) | *(?![^\r\n])))[^\r\n]*"
)
# YAML ends before a log, appended JSON, another file's byte order mark, or a trailer.
_YAML_END = rb'==== (?:START|END) |\{\s*"|%b|%b' % (codecs.BOM_UTF8, _TRAILER.pattern)
_WRONG_FORMATS = {
    rb"\s*((NAMESPACE\s+)?NAME\s+(READY|STATUS)\s|([\w./-]+ +){1,2}\d+/\d+ )": (
        "is kubectl's table, which lacks most of the fields that podgc needs"
    ),
    rb"\s*Name: +\S": "is the output of `kubectl describe`",
    rb"\s*(pod|node)/": "is a list of names",
    rb"\s*(error:|Error from server|No resources)": "is a message from kubectl",
    rb"\x1f\x8b|PK\x03\x04": "is compressed; unpack it",
    rb"==== END ": "has the end of a log without its start",
}
# Matches "parent/stem" of pods/default.json or all-nodes.json, but not of nodes-errors.json.
_REQUIRED_PATH = (
    r"(?i)^(?:pods|nodes|namespaces)/|/(?:pod|node|namespace|ns)$"
    r"|[/_.-](?:pods|nodes|namespaces)(?!.*-errors$)(?:[_.-][^/]*)?$"
)
# In a support bundle these hold only other API groups, which may have a kind named Node too.
_NON_CORE_DIRECTORIES = frozenset({"custom-resources", "node-metrics"})
_KIND_FIELD = rb"""kind["']?\s*:\s*["']?(\w+)"""
# A field that only a pod, node or Namespace has, or one of these kinds at the top level.
_REQUIRED_FIELD = (
    rb'containerStatuses|qosClass|nodeInfo|finalizers"?:[\s\["-]*kubernetes["\s]'
    rb'|\n(?:kind|(?: {0,4}|\{.{0,20})"kind"): ?"?(?:Pod|Node|Namespace)\b'
)


class _WrongFormatError(ValueError):
    """The input is kubectl output that podgc cannot read, so it may describe pods or nodes."""


class _ParseError(InputError):
    def __init__(self, label: str, problem: str) -> None:
        super().__init__(f"{label}: {problem}; {_SAVE_HINT}")
        self.problem = problem


class Snapshot:
    """Of two copies of a pod, node or Namespace, the newer one is used."""

    def __init__(self, namespace: str | None, keys: SelectorKeys) -> None:
        """If `namespace` is set, the pods of other namespaces are dropped."""
        self._namespace, self._keys = namespace, keys
        self.jobs, self.terminating_pvcs = JobIndex(), set[tuple[str, str]]()
        self.nodes: dict[str, Node] = {}
        self.namespaces: dict[str, AnnotatedSettings] = {}
        self.skipped_files: list[str] = []
        self.is_partial = False
        # (namespace, name) -> ((creationTimestamp, resourceVersion), pod or None if dropped)
        self._pods: dict[tuple[str, str], tuple[tuple[str, int], Pod | None]] = {}
        # (kind, name) -> resourceVersion, for nodes and Namespaces
        self._versions: dict[tuple[str, str], int] = {}
        self._has_pod_list = False

    @property
    def pods(self) -> list[Pod]:
        return [pod for _, pod in self._pods.values() if pod]

    def read_paths(self, names: Sequence[str]) -> None:
        for name in names:
            try:
                if name == "-":
                    self.read_file(sys.stdin.buffer, "standard input")
                elif Path(name).is_dir():
                    self._read_directory(Path(name))
                else:
                    with Path(name).open("rb") as file:
                        self.read_file(file, name)
            except OSError as error:
                label = error.filename or ("standard input" if name == "-" else name)
                raise InputError(f"{label}: {error.strerror}") from None
        if not (self._pods or self.nodes or self._has_pod_list):
            skipped = "".join(f" (skipped {error})" for error in self.skipped_files[:1])
            raise InputError(f"{', '.join(names)}: holds no pods or nodes{skipped}; {_SAVE_HINT}")
        pods_by_uid: dict[str, Pod] = {}
        for pod in self.pods:
            if (other := pods_by_uid.setdefault(pod.uid, pod)) is not pod:
                pair = f"{other.namespaced_name} and {pod.namespaced_name}"
                raise InputError(f"{pair} have the same uid; {_SAVE_HINT}")

    def _read_directory(self, directory: Path) -> None:
        """Skip an unreadable file, unless the report could be wrong without its objects."""
        for path in _find_files(directory):
            initial_counts = len(self._pods), len(self._versions)
            try:
                with path.open("rb") as file:
                    self.read_file(file, str(path), ignores_unrelated=True)
            except (_ParseError, FileNotFoundError) as error:
                has_added_objects = initial_counts != (len(self._pods), len(self._versions))
                if has_added_objects or _may_contain_required_objects(path):
                    raise
                problem = error.problem if isinstance(error, _ParseError) else error.strerror
                self.skipped_files.append(f"{path}: {problem}")

    def read_file(self, file: BinaryIO, label: str, *, ignores_unrelated: bool = False) -> None:
        try:
            read_sections(file, self, ignores_unrelated=ignores_unrelated)
        except MemoryError:
            self._pods.clear()
            raise InputError(f"{label}: holds more than fits in memory") from None
        except EndlessInputError as error:
            hint = "if it does end, write it to a file first"
            raise InputError(f"{label}: seems endless: {error}; {hint}") from None
        except _WrongFormatError as error:
            raise InputError(f"{label}: {error}; {_SAVE_HINT}") from None
        except RecursionError:
            raise _ParseError(label, "is nested too deeply") from None
        except (ValueError, msgspec.DecodeError) as error:
            raise _ParseError(label, str(error)) from None

    def end_list(self, header: ListHeader, item_count: int) -> None:
        is_empty = not item_count and header.kind in ("List", "NodeList")
        self._has_pod_list |= is_empty or header.kind == "PodList"
        self.is_partial |= bool(header.metadata.continue_token)

    def add_object(self, group: str, kind: str, item: Json) -> None:
        match group, kind:
            case "", "Node":
                node = msgspec.json.decode(item, type=types.Node)
                if not node.metadata.name:
                    raise ValueError("holds a node without a name")
                if self._record_version(kind, node.metadata):
                    self.nodes[node.metadata.name] = convert_node(node)
            case "", "Namespace":
                namespace = msgspec.json.decode(item, type=types.Namespace)
                if self._record_version(kind, namespace.metadata):
                    self.namespaces[namespace.metadata.name] = convert_namespace(namespace)
            case "", "PersistentVolumeClaim":
                claim = msgspec.json.decode(item, type=types.PersistentVolumeClaim)
                self.terminating_pvcs |= find_terminating_pvcs([claim])
            case "batch", "Job":
                self.jobs.add(msgspec.json.decode(item, type=types.Job))
            case "batch", "CronJob":
                self.jobs.add_cron_job(msgspec.json.decode(item, type=types.CronJob))

    def add_pod(self, item: types.Pod) -> None:
        metadata = item.metadata
        if not metadata.name:
            raise ValueError("holds a pod without a name")
        key = metadata.namespace or "default", metadata.name
        if not (metadata.uid and metadata.namespace):
            uid = metadata.uid or "/".join(key)
            metadata = msgspec.structs.replace(metadata, namespace=key[0], uid=uid)
            item = msgspec.structs.replace(item, metadata=metadata)
        recency = metadata.creation_timestamp or "", _parse_version(metadata)
        if key in self._pods and recency < self._pods[key][0]:
            return
        # Diagnostics are needed if the pod's node, which usually follows it, is not Ready.
        pod = convert_pod(item, self._keys, with_diagnostics=True)
        if MAX_TIMESTAMP in (pod.finished_at, pod.deletion and pod.deletion.deadline):
            _validate_timestamps(item, pod.namespaced_name)
        self._pods[key] = recency, pod if self._namespace in (None, key[0]) else None

    def _record_version(self, kind: str, metadata: types.Identity) -> bool:
        """Return False if a newer copy of the object was read already."""
        key, version = (kind, metadata.name), _parse_version(metadata)
        self._versions[key] = max(version, self._versions.get(key, 0))
        return self._versions[key] == version


def _parse_version(metadata: types.Identity) -> int:
    return int(metadata.resource_version) if metadata.resource_version.isdecimal() else 0


def _validate_timestamps(pod: types.Pod, name: str) -> None:
    """Reject a malformed timestamp. A pod without any is valid, and its TTL never expires."""
    metadata, status = pod.metadata, pod.status
    containers = *(status.init_container_statuses or ()), *(status.container_statuses or ())
    timestamps = [metadata.creation_timestamp, metadata.deletion_timestamp, status.start_time]
    timestamps += [condition.last_transition_time for condition in status.conditions or ()]
    timestamps += [entry.time for entry in metadata.managed_fields or ()]
    timestamps += [c.state.terminated.finished_at for c in containers if c.state.terminated]
    for timestamp in timestamps:
        if parse_time(timestamp) == MAX_TIMESTAMP:
            raise ValueError(f"pod {name}: the timestamp {quote_value(timestamp)} is not RFC 3339")


def _find_files(root: Path) -> Iterator[Path]:
    """Yield the JSON and YAML files at any depth, in a fixed order, except hidden ones."""
    directories, visited = [root], set()
    while directories:
        directory = directories.pop()
        # Symbolic links can form a cycle.
        if (target := directory.resolve()) in visited:
            continue
        visited.add(target)
        for path in sorted(directory.iterdir()):
            if path.name.startswith("."):
                continue
            if path.is_dir():
                directories.append(path)
            elif path.suffix.lower() in _SUFFIXES and not path.is_fifo():
                yield path


def _may_contain_required_objects(path: Path) -> bool:
    """Return True if the name or text of an unreadable file suggests pods, nodes or Namespaces."""
    if not _NON_CORE_DIRECTORIES.isdisjoint(path.parts[-3:-1]):
        return False
    if re.search(_REQUIRED_PATH, f"{path.parent.name}/{path.stem}"):
        return True
    if not path.is_file():
        # A dangling symbolic link has no content. A device may have any.
        return path.exists()
    kinds: dict[bytes, None] = {}
    text, has_items, has_containers = b"", False, False
    with path.open("rb") as file:
        while chunk := file.read(CHUNK_BYTES):
            # Without its NUL bytes, ASCII text in UTF-16 matches the same patterns.
            text = text[-MAX_LINE_BYTES:] + chunk.replace(b"\0", b"")
            if re.search(_REQUIRED_FIELD, text):
                return True
            has_items |= not kinds and bool(re.search(rb'\bitems"?:', text[:200]))
            has_containers |= b"containers" in text
            kinds |= dict.fromkeys(kind.lower() for kind in re.findall(_KIND_FIELD, text))
    if kinds.keys() & {b"podlist", b"nodelist", b"namespacelist"}:
        return True
    # In a typed list of another kind, such as an EventList, `kind: Pod` is an object reference.
    if re.fullmatch(rb"\w+list", next(iter(kinds), b"")) and b"list" not in kinds:
        return False
    is_truncated_list = has_items and not any(kind.endswith(b"list") for kind in kinds)
    has_required_kind = bool(kinds.keys() & {b"pod", b"node", b"namespace"})
    return has_required_kind or is_truncated_list or (has_containers and not kinds)


def read_sections(file: BinaryIO, sink: ObjectSink, *, ignores_unrelated: bool) -> None:
    """Pass the objects in `file` to `sink`. Skip shell prompts, titles and container logs."""
    stream = Stream(file)
    json_reader = JsonReader(stream)
    json_documents = ListDecoder(sink, stream, ignores_unrelated, is_yaml=False)
    yaml_documents = ListDecoder(sink, stream, ignores_unrelated, is_yaml=True)
    if not _skip_blank_lines(stream):
        raise ValueError("is empty")
    while _skip_blank_lines(stream):
        if _JSON_START.match(text := stream.peek()):
            json_reader.read_documents(json_documents)
            continue
        stream.count_object()
        if log := _LOG_START.match(text):
            # Only this container's end marker counts. It may follow the log without a newline.
            stream.skip_log(b"==== END " + log[1])
        elif size := _get_title_size(text):
            stream.position += size
        else:
            YamlReader(stream, _YAML_END).read_documents(yaml_documents)
    if not (json_documents.item_count or yaml_documents.item_count or ignores_unrelated):
        raise ValueError(NOT_KUBECTL_OUTPUT)


def _skip_blank_lines(stream: Stream) -> bool:
    """Return False at the end of the file. Keep the next line's indentation, which YAML needs."""
    while True:
        whitespace = stream.peek(stream.find_pattern(_NON_WHITESPACE))
        if len(whitespace) == stream.buffered_bytes:
            return False
        stream.position += len(whitespace.rstrip(b" \t"))
        if stream.peek(3) != codecs.BOM_UTF8:
            return True
        stream.position += 3
        stream.count_object()


def _get_title_size(text: bytes) -> int:
    """Return how many leading bytes of `text` are titles or shell prompts."""
    size = 0
    for line in text.splitlines(keepends=True)[: _MAX_TITLE_LINES + 1]:
        is_json = not line[:1].isspace() and _JSON_START.match(text, size)
        if is_json or _YAML_START.match(line) or _LOG_START.match(line):
            return size
        for pattern, problem in _WRONG_FORMATS.items():
            if re.match(pattern, line):
                raise _WrongFormatError(problem)
        if _FRAGMENT.match(line) and not _TRAILER.match(line):
            break
        size += len(line)
    trailer = _TRAILER.match(text)
    return trailer.end() if trailer and trailer.end() < MAX_LINE_BYTES else 0
