"""The namespace and label selector that limit which pods a command evaluates."""

import re
from collections.abc import Collection, Iterable
lazy import difflib

from msgspec import Struct

from podgc.errors import PodgcError
from podgc.kube.selectors import Selector
from podgc.util.text import quote_value


class Scope(Struct, frozen=True):
    namespace: str | None = None
    selector: Selector | None = None

    def __str__(self) -> str:
        namespaces = f"namespace {self.namespace}" if self.namespace else "all namespaces"
        return f"{namespaces}, labels {self.selector}" if self.selector else namespaces


def parse_namespace(text: str) -> str:
    name = text.strip().lower()
    if not name:
        raise ValueError("is empty; for all namespaces, use -A")
    if not re.fullmatch(r"[a-z0-9]([a-z0-9-]{0,61}[a-z0-9])?", name):
        raise ValueError(f"{quote_value(text)} is not the name of one namespace")
    return name


class MissingNamespaceError(PodgcError):
    def __init__(self, name: str, origin: str, known: Iterable[str]) -> None:
        nearest = difflib.get_close_matches(name, list(known), n=1, cutoff=0.5)
        advice = f"did you mean {nearest[0]}?" if nearest else "check its spelling"
        super().__init__(f"{origin} has no namespace {name}; {advice}")
        self.origin = origin


def require_namespace(
    name: str | None, origin: str, known: Collection[str], *, has_pods: bool
) -> None:
    """Raise MissingNamespaceError if the namespace `name` has no pods and is not in `known`.

    Otherwise a misspelled name would look like a clean namespace. An empty `known` is not checked.
    """
    if name and known and name not in known and not has_pods:
        raise MissingNamespaceError(name, origin, known)
