"""The archive format, version 1. The keys, relative to the archive's address, are:

NAMESPACE/pods/NAME/UID/               a pod's record, logs and deletion record
NAMESPACE/days/DAY/TIME_UID_NAME       index of pods by the time at which they ended
NAMESPACE/jobs/JOB/TIME_UID_NAME       index of pods by their Job

Every later release must read the JSON documents below: add keys, but never change one.
"""

import hashlib
import re
from typing import Literal, Self

import msgspec
from msgspec import Raw, Struct, field

from podgc.errors import PodgcError

RECORD_FILE, INTERIM_FILE, DELETION_FILE = "record.json", "interim.json", "deleted.json"

_UNSAFE_BYTE = re.compile(rb"[^a-z0-9.-]|^\.")
# Two segments and a timestamp must fit in a file name of 255 bytes.
_MAX_SEGMENT_LENGTH = 100
_SEGMENT = r"[a-z0-9=-][a-zA-F0-9.=-]*"
_INDEX_NAME = re.compile(rf"(\d{{8}}T\d{{6}}Z)_({_SEGMENT})_({_SEGMENT})")
_LOG_NAME = re.compile(rf"{_SEGMENT}(_previous)?\.log\.gz")


def encode_segment(text: str) -> str:
    """Escape `text` as one path segment of a key. Typical Kubernetes names are unchanged."""
    data = text.encode(errors="surrogatepass")
    escaped = _UNSAFE_BYTE.sub(lambda match: b"=%02X" % match[0][0], data).decode() or "="
    if len(escaped) <= _MAX_SEGMENT_LENGTH:
        return escaped
    return f"{escaped[: _MAX_SEGMENT_LENGTH - 34]}=={hashlib.sha256(data).hexdigest()[:32]}"


def format_key_time(time: str) -> str:
    """Remove `-` and `:` from an RFC 3339 time, for use in a file name. The order is preserved."""
    return time.replace("-", "").replace(":", "")


def get_log_file_name(container: str, *, previous: bool) -> str:
    return f"{encode_segment(container)}{'_previous' if previous else ''}.log.gz"


def is_log_file_name(name: str) -> bool:
    return _LOG_NAME.fullmatch(name) is not None


def get_pod_prefix(namespace: str, name: str) -> str:
    return f"{encode_segment(namespace)}/pods/{encode_segment(name)}"


def get_job_prefix(namespace: str, job: str) -> str:
    return f"{encode_segment(namespace)}/jobs/{encode_segment(job)}"


def get_days_prefix(namespace: str) -> str:
    return f"{encode_segment(namespace)}/days"


class PodKey(Struct, frozen=True):
    """The location of one pod's files. Each field is already escaped by `encode_segment`."""

    namespace: str
    name: str
    uid: str

    @classmethod
    def from_names(cls, namespace: str, name: str, uid: str) -> Self:
        return cls(encode_segment(namespace), encode_segment(name), encode_segment(uid))

    def get_file_key(self, file: str) -> str:
        return f"{self.namespace}/pods/{self.name}/{self.uid}/{file}"


class IndexKey(Struct, frozen=True):
    """The key of an index entry.

    A pod can have several entries, and an entry may have no record.
    """

    # When the pod ended, as formatted by `format_key_time`.
    timestamp: str
    pod_key: PodKey

    @classmethod
    def parse(cls, key: str) -> Self | None:
        """Parse an index key. Return None if `key` does not have the format that podgc writes."""
        parts = key.split("/")
        match = _INDEX_NAME.fullmatch(parts[-1]) if len(parts) == 4 else None
        return cls(match[1], PodKey(parts[0], name=match[3], uid=match[2])) if match else None

    @property
    def day_key(self) -> str:
        return self._build_key("days", self.timestamp[:8])

    def get_job_key(self, job: str) -> str:
        return self._build_key("jobs", encode_segment(job))

    def _build_key(self, index: str, group: str) -> str:
        pod_key = self.pod_key
        return f"{pod_key.namespace}/{index}/{group}/{self.timestamp}_{pod_key.uid}_{pod_key.name}"


FORMAT_VERSION = 1


class StoredStruct(Struct, rename="camel", frozen=True, kw_only=True):
    """Base class that derives camelCase JSON keys from the field names."""


class Document(StoredStruct, frozen=True, kw_only=True):
    version: int = FORMAT_VERSION


class StoredExit(StoredStruct, frozen=True, kw_only=True):
    container: str
    code: int
    reason: str
    sidecar: bool


class StoredLog(StoredStruct, frozen=True, kw_only=True):
    container: str
    # True for the log of the run before the container's last restart.
    previous: bool
    # The file name under the pod's prefix, or None if the log could not be read.
    file: str | None = None
    read_at: str | None = None
    # The stored size in bytes, before compression.
    size: int = field(name="bytes", default=0)
    # The number of bytes removed from the start of the log to fit `archive.logBytes`.
    dropped_bytes: int = 0
    # Why the log is missing or incomplete, or None if it was read to its end.
    problem: str | None = None


class StoredEvent(StoredStruct, frozen=True, kw_only=True, gc=False):
    time: str
    type: str
    reason: str
    message: str
    count: int


class StoredJob(StoredStruct, frozen=True, kw_only=True):
    """The settings under which Kubernetes can delete the pod's Job, and the pod with it."""

    ttl_seconds_after_finished: int | None
    cron_job: str | None


class PodRecord(Document, frozen=True, kw_only=True):
    namespace: str
    name: str
    uid: str
    node: str | None
    owner: str | None
    labels: dict[str, str]
    created_at: str | None
    # The time under which the pod is indexed: its finish time or, without one, `stored_at`.
    ended_at: str
    stored_at: str
    phase: str | None
    status: str
    outcome: str | None
    finished_at: str | None
    reason: str | None
    message: str | None
    # The reason of the DisruptionTarget condition, if its status is True.
    disruption: str | None
    exits: list[StoredExit]
    termination_message: str | None
    job: StoredJob | None
    # The container whose log `podgc logs` prints when `--container` is not given.
    default_container: str | None
    logs: list[StoredLog]
    events: list[StoredEvent]
    # The redacted Pod object, or JSON null if the pod was deleted while podgc's watch was down.
    pod: Raw

    @property
    def namespaced_name(self) -> str:
        return f"{self.namespace}/{self.name}"

    @property
    def disruption_reason(self) -> str | None:
        return self.disruption


class DeletionRecord(Document, frozen=True, kw_only=True):
    deleted_at: str
    by: Literal["podgc", "other", "unknown"]
    rule: str | None = None
    limit: str | None = None
    limit_source: str | None = None
    # The stuck cause, if a remedy was applied to the pod.
    stuck: str | None = None
    disruption: str | None = None


class IndexEntry(Document, frozen=True, kw_only=True):
    """Written before the pod's other files, so that `archive.keep` finds those left by a crash."""

    # The names of the log files under the pod's prefix.
    logs: list[str]
    job: str | None


class UnreadableObjectError(PodgcError):
    """One stored object is corrupt or has a newer format version. Others may be readable."""


class _VersionHeader(Struct):
    version: int


def decode_document[D: Document](data: bytes, kind: type[D], address: str) -> D:
    """Decode a stored document, or raise an UnreadableError that names `address`."""
    try:
        version = msgspec.json.decode(data, type=_VersionHeader).version
        if version > FORMAT_VERSION:
            raise UnreadableObjectError(
                f"{address} has format version {version}, and this podgc reads up to "
                f"{FORMAT_VERSION}; upgrade podgc"
            )
        return msgspec.json.decode(data, type=kind)
    except (msgspec.DecodeError, RecursionError, UnicodeError) as error:
        raise UnreadableObjectError(f"{address} is damaged: {error}") from None


def encode_document(document: Document) -> bytes:
    return msgspec.json.encode(document) + b"\n"
