"""Leader election on a coordination.k8s.io Lease, compatible with client-go's."""

import asyncio
import contextlib
import secrets
import socket
from collections.abc import Callable, Mapping
from enum import IntEnum
from typing import Any

from msgspec import Struct

from podgc.errors import PodgcError
from podgc.kube.client import GuardedBody, Reader, Writer
from podgc.kube.errors import ApiError
from podgc.kube.rbac import Permission
from podgc.kube.transport import build_api_path
from podgc.util.asyncio import get_loop_time
from podgc.util.backoff import Backoff
from podgc.util.time import NEVER, format_time

REQUEST_TIMEOUT_SECONDS = 3
_LEASE_DURATION_SECONDS = 15
_RENEW_INTERVAL_SECONDS = 2
_POLL_INTERVAL_SECONDS = 1
_INITIAL_BACKOFF_SECONDS, _MAX_BACKOFF_SECONDS = 0.25, 0.8
# `podgc status` selects Leases by these labels to find every installation.
LEASE_LABELS = {"app.kubernetes.io/name": "podgc"}


class LeaseSpec(Struct, rename="camel", frozen=True, omit_defaults=True):
    holder_identity: str | None = None
    lease_duration_seconds: int | None = None
    acquire_time: str | None = None
    renew_time: str | None = None
    lease_transitions: int | None = None


class Lease(Struct, frozen=True):
    # An update sends all metadata back. Its resourceVersion makes the update a compare-and-swap.
    metadata: dict[str, Any]
    spec: LeaseSpec = LeaseSpec()

    @property
    def annotations(self) -> dict[str, str]:
        return self.metadata.get("annotations") or {}


class LeaseLock:
    """Reads and writes one Lease."""

    def __init__(self, reader: Reader, writer: Writer, namespace: str, name: str) -> None:
        self._reader, self._writer = reader, writer
        self._namespace, self.name = namespace, name
        self._path = build_api_path("leases", name, namespace=namespace)
        self.required_permissions = [
            Permission("create", "leases", namespace),
            *(Permission(verb, "leases", namespace, name=name) for verb in ("get", "update")),
        ]

    async def read(self) -> Lease | None:
        return await self._reader.find(
            "leases", self.name, Lease, namespace=self._namespace, timeout=REQUEST_TIMEOUT_SECONDS
        )

    def format_timestamp(self) -> str:
        """Return the API server's time, which is the clock that `podgc status` compares with."""
        # A metav1.MicroTime must have exactly six fractional digits.
        return format_time(self._reader.clock.get_server_time(), "microseconds")

    async def write(
        self, spec: LeaseSpec, annotations: Mapping[str, str], current: Lease | None
    ) -> Lease:
        """Update `current`, or create the Lease if that is None. A concurrent write causes 409."""
        metadata: dict[str, Any] = current.metadata if current else {"name": self.name}
        labels = LEASE_LABELS | (metadata.get("labels") or {})
        body = GuardedBody(Lease(metadata | {"annotations": annotations, "labels": labels}, spec))
        if current:
            return await self._writer.send(
                "update", self._path, body, Lease, REQUEST_TIMEOUT_SECONDS
            )
        collection_path = self._path.rpartition("/")[0]
        return await self._writer.send(
            "create", collection_path, body, Lease, REQUEST_TIMEOUT_SECONDS
        )


class LeaseState(IntEnum):
    """Each value is the age of the last renewal, in seconds, at which that state begins.

    API Priority and Fairness puts all of podgc's requests in one flow, so a renewal can be queued
    behind podgc's own pod writes. When a renewal is late, those writes are therefore suspended.
    """

    LEADING = 0
    # No new write may start.
    RENEWAL_LATE = 3
    # Writes in flight are cancelled too.
    RENEWAL_OVERDUE = 5
    # Leadership ends five seconds before the Lease expires and another replica may acquire it.
    NOT_LEADING = 10


class LeaderElector:
    """Measures every deadline on the event loop's clock, never by timestamps in the Lease."""

    def __init__(
        self,
        lock: LeaseLock,
        update_annotations: Callable[[Mapping[str, str], str], Mapping[str, str]],
        on_failure: Callable[[ApiError], None],
        record_heartbeat: Callable[[], None],
    ) -> None:
        """`update_annotations(current, identity)` returns the annotations for each renewal."""
        self.identity = f"{socket.gethostname()}_{secrets.token_hex(4)}"
        self._lock, self._update_annotations = lock, update_annotations
        self._on_failure, self._record_heartbeat = on_failure, record_heartbeat
        # Retained if the Lease is deleted, so that the deletion does not undo `podgc stop`.
        self._annotations: Mapping[str, str] = {}
        # The Lease as last read or written; None if it does not exist.
        self._lease: Lease | None = None
        # The last spec observed, and when it last changed. Retained if the Lease is deleted,
        # because its holder continues to act as the leader.
        self._observed_spec, self._observed_at = LeaseSpec(), 0.0
        # When the last successful renewal was sent.
        self._renewed_at = -NEVER
        # Set before each acquire request, which can succeed even if its response is lost.
        self._may_hold_lease = False

    def get_state(self) -> LeaseState:
        age = get_loop_time() - self._renewed_at
        if age < LeaseState.RENEWAL_LATE:
            return LeaseState.LEADING
        return max(state for state in LeaseState if state <= age)

    def is_leader(self) -> bool:
        return self.get_state() is not LeaseState.NOT_LEADING

    async def acquire(self) -> None:
        """Block until this replica is the leader."""
        while not self.is_leader():
            self._record_heartbeat()
            try:
                await self._read()
                if self._can_acquire_lease():
                    await self._write_as_holder()
                    return
            except ApiError as error:
                if error.code != 409:
                    self._on_failure(error)
            await asyncio.sleep(_POLL_INTERVAL_SECONDS)

    async def renew_until_lost(self) -> None:
        """Renew the Lease periodically, and raise PodgcError when leadership is lost."""
        backoff = Backoff(_INITIAL_BACKOFF_SECONDS, _MAX_BACKOFF_SECONDS)
        renew_at = self._renewed_at + _RENEW_INTERVAL_SECONDS
        while self._is_holder():
            self._record_heartbeat()
            deadline = self._renewed_at + LeaseState.NOT_LEADING
            await asyncio.sleep(min(renew_at, deadline) - get_loop_time())
            if not self.is_leader():
                break
            try:
                async with asyncio.timeout_at(deadline):
                    await self._renew(must_read=backoff.failure_count > 0)
                backoff.reset()
                renew_at = self._renewed_at + _RENEW_INTERVAL_SECONDS
            except ApiError as error:
                self._on_failure(error)
                renew_at = get_loop_time() + backoff.get_next_delay()
            except TimeoutError:
                break
        self._renewed_at, self._may_hold_lease = -NEVER, False
        name = self._lock.name
        raise PodgcError(f"lost the Lease {name}; exiting, so that another replica leads")

    async def release(self) -> None:
        """Release the Lease, after the last pod write. On failure, the Lease is left to expire."""
        self._renewed_at = -NEVER
        with contextlib.suppress(ApiError, TimeoutError):
            async with asyncio.timeout(REQUEST_TIMEOUT_SECONDS):
                while self._may_hold_lease and await self._read() and self._is_holder():
                    now = self._lock.format_timestamp()
                    released = LeaseSpec("", 1, now, now, self._observed_spec.lease_transitions)
                    try:
                        await self._write(released, self._annotations)
                        return
                    except ApiError as error:
                        # A renewal in flight can be applied after the read, so retry a conflict.
                        if error.code != 409:
                            raise

    async def _renew(self, *, must_read: bool) -> None:
        """Update the cached Lease. With `must_read`, or after a conflict, read it first."""
        if not must_read:
            try:
                await self._write_as_holder()
                return
            except ApiError as error:
                if error.code != 409:
                    raise
        await self._read()
        if self._is_holder():
            await self._write_as_holder()

    def _is_holder(self) -> bool:
        return self._observed_spec.holder_identity == self.identity

    def _can_acquire_lease(self) -> bool:
        observed = self._observed_spec
        expires_at = self._observed_at + (
            observed.lease_duration_seconds or _LEASE_DURATION_SECONDS
        )
        return not observed.holder_identity or self._is_holder() or get_loop_time() > expires_at

    async def _write_as_holder(self) -> None:
        sent_at, now, observed = get_loop_time(), self._lock.format_timestamp(), self._observed_spec
        acquire_time, transitions = observed.acquire_time, observed.lease_transitions or 0
        if not self._is_holder():
            acquire_time, transitions = now, transitions + (self._lease is not None)
        self._may_hold_lease = True
        annotations = self._update_annotations(self._annotations, self.identity)
        await self._write(
            LeaseSpec(self.identity, _LEASE_DURATION_SECONDS, acquire_time, now, transitions),
            annotations,
        )
        self._renewed_at = sent_at

    async def _read(self) -> bool:
        """Refresh the cached Lease, and return True if it exists."""
        self._observe(await self._lock.read())
        return self._lease is not None

    async def _write(self, spec: LeaseSpec, annotations: Mapping[str, str]) -> None:
        self._observe(await self._lock.write(spec, annotations, self._lease))

    def _observe(self, lease: Lease | None) -> None:
        self._lease, self._annotations = lease, lease.annotations if lease else self._annotations
        if lease and lease.spec != self._observed_spec:
            self._observed_spec, self._observed_at = lease.spec, get_loop_time()
