"""The Lease annotations through which the leader and the CLI exchange state."""

from collections.abc import Mapping
from enum import StrEnum

import msgspec
from msgspec import Struct

# Written by the leader: the approval hash of the settings that last ran live, the approval hash
# of the settings that await approval, and a `LeaderStatus` as JSON.
LAST_LIVE, BRAKED, STATUS = "podgc/last-live", "podgc/braked", "podgc/status"
# Written by the leader together with LAST_LIVE: an `ArchiveSettings` as JSON.
LAST_LIVE_ARCHIVE = "podgc/last-live-archive"
# `podgc approve` writes an approval hash to APPROVED. `podgc stop` writes a timestamp to STOPPED.
APPROVED, STOPPED = "podgc/approved", "podgc/stopped"


class InstallPhase(StrEnum):
    LIVE = "live"
    DRY_RUN = "dry-run"
    BRAKED = "braked"
    STOPPED = "stopped"
    NO_LEADER = "no-leader"


class LeaderStatus(Struct, frozen=True, rename="camel"):
    # The identity of the writer. The status is stale if another replica now holds the Lease.
    leader: str
    version: str
    state: InstallPhase
    scope: str
    hash: str
    # The number of pods that are due for deletion. None until the informer caches have synced.
    backlog: int | None
    # Whether the node rules are enabled, which depends on the leader's permission to list nodes.
    reads_nodes: bool = True
    # The number of records that the unapproved `archive.keep` would remove. None if not counted.
    expired_records: int | None = None
    # True if the unapproved settings have no archive, and the last live settings had one.
    archive_removed: bool = False
    # The number of due pods that cannot be deleted now, by the reason that blocks them.
    blocked: dict[str, int] = {}


class ArchiveSettings(Struct, frozen=True, rename="camel"):
    """The archive settings that the brake compares. The approval hash omits the address."""

    approval_hash: str
    # None without an archive.
    address_digest: str | None
    # The scope's namespace. None for all namespaces.
    namespace: str | None
    # `archive.keep`. None for `never`, and without an archive.
    keep_seconds: float | None


def parse_last_live_archive(annotations: Mapping[str, str]) -> ArchiveSettings | None:
    """Parse LAST_LIVE_ARCHIVE. Return None if it is invalid, or its hash is not LAST_LIVE.

    podgc 0.2.0 updates LAST_LIVE only, so after a rollback LAST_LIVE_ARCHIVE can be stale.
    """
    try:
        text = annotations.get(LAST_LIVE_ARCHIVE, "")
        settings = msgspec.json.decode(text, type=ArchiveSettings)
    except msgspec.DecodeError:
        return None
    return settings if settings.approval_hash == annotations.get(LAST_LIVE) else None


def parse_leader_status(annotations: Mapping[str, str]) -> LeaderStatus | None:
    try:
        return msgspec.json.decode(annotations.get(STATUS, "null"), type=LeaderStatus | None)
    except msgspec.DecodeError:
        return None
