"""The brake and the emergency stop. Both are annotations of the Lease, so they survive restarts."""

import hashlib
import os
from collections.abc import Callable, Mapping
from enum import Enum, auto

import msgspec

from podgc import __version__
from podgc.controller.attempt import BlockReason
from podgc.controller.deletion_queue import DeletionQueue
from podgc.installation.lease_annotations import (
    APPROVED,
    BRAKED,
    LAST_LIVE,
    LAST_LIVE_ARCHIVE,
    STATUS,
    STOPPED,
    ArchiveSettings,
    InstallPhase,
    LeaderStatus,
    parse_last_live_archive,
    parse_leader_status,
)
from podgc.model import NODE_RULES
from podgc.planning.index import ClusterIndex
from podgc.util.logging import log
from podgc.util.time import NEVER


class BrakeState(Enum):
    # This leader does not have a complete plan or the count of expired records yet.
    UNDECIDED = auto()
    ON = auto()
    OFF = auto()


class LeaseControls:
    """Reads the stop and the approval from the Lease, and writes the brake and the status to it."""

    def __init__(
        self,
        cluster_index: ClusterIndex,
        queue: DeletionQueue,
        *,
        approved_hash: str | None = None,
        archive_address: str | None = None,
        get_pause_reason: Callable[[], BlockReason | None] = lambda: None,
    ) -> None:
        """`approved_hash` is --approved-policy. `get_pause_reason` is reported in the status."""
        policy, scope = cluster_index.resolved_policy.policy, cluster_index.scope
        self._cluster_index, self._queue = cluster_index, queue
        self._hash, self._limit = policy.compute_approval_hash(scope), policy.brake_limit
        self._approved_hash, self._get_pause_reason = approved_hash, get_pause_reason
        # The Lease's annotations at this replica's last claim. None before the first claim.
        self._annotations: Mapping[str, str] | None = None
        self.brake_state = BrakeState.UNDECIDED
        keep = policy.archive.keep if policy.archive and archive_address else NEVER
        self._archive = ArchiveSettings(
            self._hash,
            archive_address and hashlib.sha256(os.fsencode(archive_address)).hexdigest()[:16],
            scope.namespace,
            None if keep == NEVER else float(keep),
        )
        self._expired_record_count: int | None = None
        self._has_count_failed = False
        # The brake is on only because the count failed, so a successful count can release it.
        self._is_provisional = False

    @property
    def needs_record_count(self) -> bool:
        """Whether the brake's decision or the status waits for `set_expired_records`."""
        if self._annotations is None or self.is_stopped or self.brake_state is BrakeState.OFF:
            return False
        return self._expired_record_count is None and self._is_keep_stricter(self._annotations)

    @property
    def is_stopped(self) -> bool:
        return STOPPED in (self._annotations or ())

    @property
    def brake_reason(self) -> BlockReason | None:
        """Why retention, remedies and `archive.keep` must wait, or None. Node rules never wait."""
        if self.brake_state is BrakeState.OFF:
            return None
        is_on = self.brake_state is BrakeState.ON
        return BlockReason.BRAKED if is_on else BlockReason.BRAKE_UNDECIDED

    def update_annotations(self, annotations: Mapping[str, str], leader: str) -> dict[str, str]:
        """Read the Lease's `annotations` before a claim by `leader`, and return those to write."""
        was_stopped, self._annotations = self.is_stopped, annotations
        if self.is_stopped != was_stopped:
            log.info("emergency stop" if self.is_stopped else "resumed")
        if (previous := parse_leader_status(annotations)) is None or previous.leader != leader:
            # `brake_state` is stale unless this replica wrote the Lease's last status.
            self.brake_state, self._expired_record_count = BrakeState.UNDECIDED, None
        if was_stopped and not self.is_stopped:
            # More records have expired during the stop.
            self._expired_record_count = None
            self._queue.work.notify()
        self.evaluate_brake()
        updated = dict(annotations)
        if self.brake_state is BrakeState.ON:
            updated[BRAKED] = self._hash
        elif self.brake_state is BrakeState.OFF:
            # An approval covers one rollout, and not a later rollout of the same settings.
            updated.pop(APPROVED, None)
            updated.pop(BRAKED, None)
            updated[LAST_LIVE] = self._hash
            updated[LAST_LIVE_ARCHIVE] = msgspec.json.encode(self._archive).decode()
        updated[STATUS] = msgspec.json.encode(self._build_status(annotations, leader)).decode()
        return updated

    def set_expired_records(self, record_count: int) -> None:
        """Set the number of expired records. It must be final, or above the `brake` limit."""
        self._expired_record_count = record_count
        self.evaluate_brake()

    def set_count_failed(self) -> None:
        """Engage the brake until the records are counted or the settings are approved."""
        self._has_count_failed = True
        self.evaluate_brake()

    def evaluate_brake(self) -> None:
        """Engage or release the brake, if the plan and the record count suffice to decide."""
        annotations = self._annotations
        # Settings that are rolled out during a stop must not be recorded as having run live.
        if annotations is None or self.is_stopped or self.brake_state is BrakeState.OFF:
            return
        is_archive_removed = self._is_archive_removed(annotations)
        is_changed = is_archive_removed or annotations.get(LAST_LIVE, self._hash) != self._hash
        is_keep_stricter = self._is_keep_stricter(annotations)
        is_exempt = self._is_approved(annotations) or not self._limit
        if is_exempt or not (is_changed or is_keep_stricter):
            self._release_brake()
            return
        was_on = self.brake_state is BrakeState.ON
        if was_on and not self._is_provisional:
            return
        due_by_rule = self._queue.count_due()
        due_count = sum(n for rule, n in (due_by_rule or {}).items() if rule not in NODE_RULES)
        is_uncounted = is_keep_stricter and self._expired_record_count is None
        needs_approval = (
            # Settings that an earlier leader braked remain braked, with or without a plan.
            (not was_on and annotations.get(BRAKED) == self._hash)
            # Every later deletion would lose logs, however few pods are due now.
            or is_archive_removed
            or (is_changed and due_count > self._limit)
            or (self._expired_record_count or 0) > self._limit
        )
        if needs_approval or (is_uncounted and self._has_count_failed):
            if not was_on:
                log.warning(
                    "braked: approve these settings, or go back",
                    hash=self._hash,
                    due=None if due_by_rule is None else due_count,
                    expiredRecords=self._expired_record_count,
                    archiveRemoved=is_archive_removed,
                )
            self.brake_state, self._is_provisional = BrakeState.ON, not needs_approval
        elif due_by_rule is not None and not is_uncounted:
            self._release_brake()

    def _release_brake(self) -> None:
        if self.brake_state is BrakeState.ON:
            log.info("brake released", hash=self._hash)
        self.brake_state = BrakeState.OFF
        self._queue.unblock()

    def _build_status(self, annotations: Mapping[str, str], leader: str) -> LeaderStatus:
        is_on, due = self.brake_state is BrakeState.ON, self._queue.count_due()
        phase = InstallPhase.BRAKED if is_on else InstallPhase.LIVE
        # The status is stored only if the claim succeeds, so it never reports `not-leader`.
        pause_reason = BlockReason.STOPPED if self.is_stopped else self._get_pause_reason()
        blocked = self._queue.count_blocked(pause_reason, self.brake_reason)
        return LeaderStatus(
            leader=leader,
            version=__version__,
            state=InstallPhase.STOPPED if self.is_stopped else phase,
            scope=str(self._cluster_index.scope),
            hash=self._hash,
            backlog=None if due is None else due.total(),
            reads_nodes=self._cluster_index.has_node_list,
            expired_records=self._expired_record_count if is_on else None,
            archive_removed=is_on and self._is_archive_removed(annotations),
            blocked={reason.value: count for reason, count in blocked.items()},
        )

    def _is_keep_stricter(self, annotations: Mapping[str, str]) -> bool:
        """Whether `archive.keep` may remove records that the last live settings retained."""
        current, previous = self._archive, parse_last_live_archive(annotations)
        if current.keep_seconds is None:
            return False
        if previous is None:
            # A first install, or a Lease of podgc 0.2.0, where an equal hash implies an equal keep.
            return annotations.get(LAST_LIVE) != self._hash
        return (
            previous.address_digest != current.address_digest
            or previous.namespace not in (None, current.namespace)
            or previous.keep_seconds is None
            or previous.keep_seconds > current.keep_seconds
        )

    def _is_archive_removed(self, annotations: Mapping[str, str]) -> bool:
        previous = parse_last_live_archive(annotations)
        return bool(previous and previous.address_digest and not self._archive.address_digest)

    def _is_approved(self, annotations: Mapping[str, str]) -> bool:
        # If this hash is already live, only the archive's address has changed. --approved-policy
        # does not cover the address, whereas `podgc approve` covers whatever engaged the brake.
        is_preapproved = self._approved_hash == self._hash != annotations.get(LAST_LIVE)
        return is_preapproved or annotations.get(APPROVED) == self._hash
