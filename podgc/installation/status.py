"""Derives the state of an install from its Lease and its settings."""

from collections.abc import Iterator
from typing import Any

from msgspec import Struct

from podgc import __version__
from podgc.installation.client import ForbiddenError, InstallClient, InstallName, LeaseSnapshot
from podgc.installation.lease_annotations import (
    APPROVED,
    BRAKED,
    LAST_LIVE,
    STOPPED,
    InstallPhase,
    parse_last_live_archive,
    parse_leader_status,
)
from podgc.installation.settings import EnvParser, InstallSettings, read_policy, read_settings
from podgc.kube.errors import ApiError
from podgc.policy.schema import Policy
from podgc.util.asyncio import gather_or_cancel
from podgc.util.text import pluralize
from podgc.util.time import NEVER, format_duration

# The keys of `LeaderStatus.blocked`.
_BLOCK_REASONS = {
    "not-leader": "the leader's renewal of the Lease is late",
    "stopped": "`podgc stop` is in effect, or the leader is shutting down",
    "log-backlog": "the leader's log output is blocked, so a deletion could not be logged",
    "braked": "the settings wait for `podgc approve`",
    "brake-undecided": "the leader is still counting what its new settings would remove",
    "archive-pending": "the pod's record and logs are not stored in the archive yet",
    "dependents": "the pod owns other pods, which must be deleted first",
    "sibling-running": "another pod of the same owner has not finished",
    "cache-stale": "no recent consistent read confirms the leader's informer caches",
    "retrying": "the last attempt failed; see `delete failed` or `pod kept` in the leader's log",
}


class InstallState:
    """`settings` and `policy` are None if unread. `lease_error` is set if the Lease is unread."""

    def __init__(
        self,
        lease: InstallName,
        snapshot: LeaseSnapshot | None,
        settings: InstallSettings | None = None,
        policy: Policy | None = None,
        lease_error: ApiError | None = None,
    ) -> None:
        self.lease, self.lease_error, self.lease_exists = lease, lease_error, snapshot is not None
        self._settings, self._policy = settings if policy else None, policy
        self._installed_hash = (
            policy.compute_approval_hash(settings.scope) if settings and policy else None
        )
        self._annotations = snapshot.lease.annotations if snapshot else {}
        self.leader = snapshot.leader if snapshot else None
        status = parse_leader_status(self._annotations)
        # A status that a previous leader wrote is stale.
        self.status = status if status and status.leader == self.leader else None
        self.stop_requested_at = self._annotations.get(STOPPED)
        self.last_live_archive = parse_last_live_archive(self._annotations)

    @property
    def phase(self) -> InstallPhase:
        if self.leader:
            return self.status.state if self.status else InstallPhase.LIVE
        if self._settings and self._settings.is_dry_run:
            return InstallPhase.DRY_RUN
        if self._settings and not self._settings.elects_leader:
            return InstallPhase.LIVE
        if self.stop_requested_at is not None:
            return InstallPhase.STOPPED
        return InstallPhase.BRAKED if self.braked_hash else InstallPhase.NO_LEADER

    @property
    def hash(self) -> str | None:
        """The approval hash of the leader's settings, or else of the installed settings."""
        return self.status.hash if self.status else self._installed_hash

    @property
    def braked_hash(self) -> str | None:
        """The hash that the brake holds. None if those settings have since been replaced."""
        braked_hash = self._annotations.get(BRAKED)
        return braked_hash if self.hash in (None, braked_hash) else None

    @property
    def awaits_approval(self) -> bool:
        return self.braked_hash not in (None, self._annotations.get(APPROVED))

    @property
    def has_pending_settings(self) -> bool:
        """Whether the installed settings differ from those that last ran live."""
        installed = self._installed_hash
        return bool(installed and self._annotations.get(LAST_LIVE, installed) != installed)

    def describe(self) -> Iterator[str]:
        """Yield a sentence for each reason why the install may not be applying its settings."""
        status, settings = self.status, self._settings
        if self.phase is InstallPhase.DRY_RUN:
            yield "The install is a dry run, and deletes nothing."
        elif settings and not settings.elects_leader and not self.leader:
            yield "The install runs without --leader-elect, so it ignores the brake and a stop."
            return
        elif self.lease_error:
            return
        elif not self.leader:
            yield "No replica holds the Lease, so nothing is deleted until one acquires it."
        elif not status:
            yield f"The leader, {self.leader}, has not written its status to the Lease."
        elif status.version != __version__:
            yield f"The leader runs podgc {status.version}, and this client is {__version__}."
        if self.leader and settings and settings.is_dry_run:
            yield "The install is set to a dry run, but a live replica is still the leader."
        elif status and settings and status.hash != self._installed_hash:
            yield (
                f"The leader runs other settings ({status.hash}) than the installed ones "
                f"({self._installed_hash}); a rollout may be in progress, or have failed."
            )
        yield from self._describe_stop()
        yield from self._describe_brake()

    def describe_lease_error(self) -> Iterator[str]:
        if error := self.lease_error:
            cause = (
                f"this user cannot {error.permission}"
                if isinstance(error, ForbiddenError)
                else error
            )
            yield f"The install may be braked or stopped; {cause}."

    def describe_blocked_pods(self) -> Iterator[str]:
        """Yield a sentence for each reason that blocks the deletion of due pods."""
        if self.status and self.status.backlog is None:
            yield "The leader's informer caches are not synced, so it is deleting nothing."
        for reason, count in (self.status.blocked if self.status else {}).items():
            # A newer leader may report a reason that this client cannot describe.
            detail = f": {_BLOCK_REASONS[reason]}" if reason in _BLOCK_REASONS else ""
            if count:
                yield f"Deletion of {pluralize(count, 'due pod')} is blocked ({reason}){detail}."

    def _describe_stop(self) -> Iterator[str]:
        requested_at = self.stop_requested_at
        if requested_at is None:
            if self.phase is InstallPhase.STOPPED:
                yield "A resume was requested, but the leader has not acknowledged it."
        elif self.phase is InstallPhase.STOPPED:
            yield f"The install is stopped, since {requested_at}, and deletes nothing."
        elif self.leader:
            yield f"A stop was requested at {requested_at}, but the leader has not acknowledged it."
        else:
            yield "A stop is set on the Lease, and will apply when the install runs live."

    def _describe_brake(self) -> Iterator[str]:
        if self.awaits_approval:
            yield (
                "The install is braked: retention, remedies and archive.keep wait for approval. "
                "The node rules still apply."
            )
        elif self.braked_hash:
            yield "The install is braked, and no leader has acknowledged the approval yet."
        if self.braked_hash and self.status and self.status.expired_records:
            records = pluralize(self.status.expired_records, "record")
            yield f"Once approved, archive.keep removes at least {records} from the archive."
        if self.braked_hash and self.status and self.status.archive_removed:
            yield "The archive was removed: once approved, podgc deletes pods without a record."
        archive = self._policy and self._policy.archive
        if archive and self._annotations.get(LAST_LIVE) != self._installed_hash:
            previous_keep = self.last_live_archive and self.last_live_archive.keep_seconds
            if archive.keep < (previous_keep or NEVER):
                keep = format_duration(archive.keep)
                yield f"archive.keep={keep} has not run live yet, and removes every older record."


class Install(Struct, frozen=True):
    name: InstallName
    # None if the install does not exist, or if `access_error` prevented the read.
    settings: InstallSettings | None
    policy: Policy | None
    # The 403 or 404 response that left `settings` or `policy` unread.
    access_error: ApiError | None
    state: InstallState

    @property
    def is_visible(self) -> bool:
        """Whether a readable object shows that the install exists."""
        return self.settings is not None or self.state.lease_exists


def is_access_error(error: Exception) -> bool:
    """Whether `error` is a 403 or a 404, from the API server or from a gateway in front of it."""
    return isinstance(error, ApiError) and error.code in (403, 404)


async def read_install(client: InstallClient, name: InstallName, parse_env: EnvParser) -> Install:
    """Read as much of the install as the user is permitted to read.

    Raises PodgcError if it cannot be interpreted, or if a read fails with neither 403 nor 404.
    """
    # The Lease almost always has the install's name, so both reads start concurrently.
    results: list[Any] = await gather_or_cancel(
        _read_configuration(client, name, parse_env), _read_lease(client, name)
    )
    (settings, policy, access_error), (snapshot, lease_error) = results
    lease = settings.lease if settings else name
    if lease != name:
        snapshot, lease_error = await _read_lease(client, lease)
    state = InstallState(lease, snapshot, settings, policy, lease_error)
    return Install(name, settings, policy, access_error, state)


async def _read_configuration(
    client: InstallClient, name: InstallName, parse_env: EnvParser
) -> tuple[InstallSettings | None, Policy | None, ApiError | None]:
    settings = None
    try:
        settings = await read_settings(client, name, parse_env)
        return settings, await read_policy(client, settings) if settings else None, None
    except ApiError as error:
        if not is_access_error(error):
            raise
        return settings, None, error


async def _read_lease(
    client: InstallClient, lease: InstallName
) -> tuple[LeaseSnapshot | None, ApiError | None]:
    try:
        return await client.get_lease(lease), None
    except ApiError as error:
        if not is_access_error(error):
            raise
        return None, error
