"""Reads the objects of an installed podgc, and annotates its Lease."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from email.utils import parsedate_to_datetime
from typing import Literal, NamedTuple

import msgspec
from msgspec import Struct

from podgc.kube import types
from podgc.kube.client import GuardedBody, Reader, Writer
from podgc.kube.errors import ApiError, retry_transient
from podgc.kube.leader_election import LEASE_LABELS, Lease
from podgc.kube.transport import API_GROUPS, JSON, METADATA_LIST, build_api_path
from podgc.util.time import parse_time

LEASES, DEPLOYMENTS, CONFIG_MAPS = "leases", "deployments", "configmaps"
SETTINGS_SUFFIX = "-settings"
REQUEST_TIMEOUT_SECONDS = 10


class InstallName(NamedTuple):
    """The namespace and name of an install's Deployment, or of one of its other objects."""

    namespace: str
    name: str

    def __str__(self) -> str:
        return f"{self.namespace}/{self.name}"

    def build_path(self, resource: str) -> str:
        return build_api_path(resource, self.name, namespace=self.namespace)


class ConfigMap(Struct, frozen=True):
    metadata: types.Metadata
    data: dict[str, str] = {}


class ForbiddenError(ApiError):
    def __init__(self, permission: str) -> None:
        super().__init__(f"permission denied: this user cannot {permission}", 403)
        self.permission = permission


class LeaseSnapshot(NamedTuple):
    lease: Lease
    # The time of the read on the API server's clock, so that local clock skew has no effect.
    read_at: float

    @property
    def leader(self) -> str | None:
        """The holder's identity. None if the Lease has no holder or has expired."""
        spec = self.lease.spec
        expires_at = parse_time(spec.renew_time) + (spec.lease_duration_seconds or 0)
        return spec.holder_identity if spec.holder_identity and self.read_at <= expires_at else None


class InstallClient:
    def __init__(self, reader: Reader) -> None:
        self._reader = reader

    async def get_object[T](
        self, resource: str, target: InstallName, object_type: type[T]
    ) -> T | None:
        found = await self._get(resource, target, object_type)
        return found[0] if found else None

    async def get_lease(self, target: InstallName) -> LeaseSnapshot | None:
        found = await self._get(LEASES, target, Lease)
        return LeaseSnapshot(*found) if found else None

    async def discover_installs(self) -> tuple[set[InstallName], list[str]]:
        """Return the installs found by label, and the missing permissions that may hide others."""
        names: set[InstallName] = set()
        denied = []
        for resource, suffix in ((LEASES, ""), (CONFIG_MAPS, SETTINGS_SUFFIX)):
            try:
                for item in await self._list_labeled(resource):
                    if item.name.endswith(suffix):
                        names.add(InstallName(item.namespace, item.name.removesuffix(suffix)))
            except ForbiddenError as error:
                denied.append(error.permission)
        return names, denied

    @retry_transient
    async def _list_labeled(self, resource: str) -> list[types.Metadata]:
        """Return the metadata of the objects in all namespaces that have podgc's label."""
        query = {"labelSelector": ",".join(map("=".join, LEASE_LABELS.items()))}
        with _translate_forbidden("list", resource, None):
            return await self._list_metadata(build_api_path(resource), query)

    @retry_transient
    async def read_pod_labels(self, namespace: str, name: str) -> dict[str, str] | None:
        """Return None if the pod does not exist. Needs `list` on pods, and not `get`."""
        path = build_api_path("pods", namespace=namespace)
        query = {"fieldSelector": f"metadata.name={name}"}
        listed = await self._list_metadata(path, query)
        return dict(listed[0].labels or {}) if listed else None

    async def _list_metadata(self, path: str, query: dict[str, str]) -> list[types.Metadata]:
        list_type = types.ListOf[ConfigMap]
        listed = await self._reader.read("list", path, list_type, query, accept=METADATA_LIST)
        return [item.metadata for item in listed.items or ()]

    @retry_transient
    async def _get[T](
        self, resource: str, target: InstallName, object_type: type[T]
    ) -> tuple[T, float] | None:
        request = self._reader.open(
            "get", target.build_path(resource), None, accept=JSON, timeout=REQUEST_TIMEOUT_SECONDS
        )
        try:
            with _translate_forbidden("get", resource, target):
                async with request as response:
                    body, date = await response.read(), response.headers.get("Date")
            now = parsedate_to_datetime(date).timestamp() if date else self._reader.clock.now()
            return msgspec.json.decode(body, type=object_type), now
        except (ValueError, msgspec.DecodeError) as error:
            raise ApiError.from_decode_error(self._reader.server, error) from None
        except ApiError as error:
            if not error.is_not_found(resource, target.name):
                raise
            return None


@retry_transient
async def annotate_lease(
    writer: Writer,
    target: InstallName,
    changes: Mapping[str, str | None],
    expected: Lease | None = None,
) -> bool:
    """Patch the annotations in `changes`; None removes one. Return False if the Lease is absent.

    With `expected`, the patch fails with 409 if the Lease's resourceVersion has changed.
    """
    condition = {"resourceVersion": expected.metadata["resourceVersion"]} if expected else {}
    body = GuardedBody({"metadata": {"annotations": changes, **condition}}, is_patch=True)
    try:
        with _translate_forbidden("patch", LEASES, target):
            await writer.send(
                "patch", target.build_path(LEASES), body, types.AnyObject, REQUEST_TIMEOUT_SECONDS
            )
    except ApiError as error:
        if not error.is_not_found(LEASES, target.name):
            raise
        return False
    return True


@contextmanager
def _translate_forbidden(
    verb: Literal["get", "list", "patch"], resource: str, target: InstallName | None
) -> Iterator[None]:
    """Convert an RBAC denial to a ForbiddenError that names the missing permission."""
    try:
        yield
    except ApiError as error:
        if error.code != 403 or error.status is None or error.is_from_admission:
            raise
        location = f"named {target.name} in {target.namespace}" if target else "in all namespaces"
        qualified = f"{resource}.{API_GROUPS[resource]}" if resource in API_GROUPS else resource
        raise ForbiddenError(f"{verb} {qualified} {location}") from None
