"""Checks permissions at startup, so that podgc never marks a pod Failed that it cannot delete."""

from collections.abc import Iterable

from msgspec import Struct, to_builtins

from podgc.errors import PodgcError
from podgc.kube.client import GuardedBody, Writer
from podgc.kube.errors import retry_transient
from podgc.kube.transport import API_GROUPS, build_api_path

_ACCESS_REVIEWS_PATH = build_api_path("selfsubjectaccessreviews")


class Permission(Struct, frozen=True, omit_defaults=True):
    verb: str
    resource: str
    namespace: str | None = None
    subresource: str | None = None
    name: str | None = None

    def __str__(self) -> str:
        resource = f"{self.resource}/{self.subresource}" if self.subresource else self.resource
        return f"{self.verb} {resource}" + (f" in {self.namespace}" if self.namespace else "")


class _AccessReviewStatus(Struct):
    allowed: bool


class _AccessReview(Struct):
    status: _AccessReviewStatus


@retry_transient
async def is_allowed(writer: Writer, permission: Permission) -> bool:
    attributes = to_builtins(permission) | {"group": API_GROUPS.get(permission.resource, "")}
    body = GuardedBody({"spec": {"resourceAttributes": attributes}})
    return (await writer.send("create", _ACCESS_REVIEWS_PATH, body, _AccessReview)).status.allowed


async def require_permissions(writer: Writer, permissions: Iterable[Permission]) -> None:
    """Raise a PodgcError that lists each of `permissions` that the current user lacks."""
    missing = [str(p) for p in dict.fromkeys(permissions) if not await is_allowed(writer, p)]
    if missing:
        raise PodgcError(
            f"permission denied: this user cannot {', '.join(missing)}; "
            "docs/install.md lists the required RBAC rules"
        )
