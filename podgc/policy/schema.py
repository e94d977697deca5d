"""The policy's types. Validation, the JSON Schema and the policy flags are derived from them."""

import fnmatch
import re
from collections.abc import Iterator
from typing import Annotated, Self, get_args
lazy import hashlib

from msgspec import NODEFAULT, UNSET, Meta, Struct, UnsetType, field, json, structs

from podgc.kube.selectors import Selector
from podgc.model import Outcome, SelectorKeys
from podgc.policy.scope import Scope
from podgc.stuck import causes
from podgc.util.text import quote_value
from podgc.util.time import NEVER, format_duration, parse_duration, parse_ttl

# The causes whose remedy applies only to pods without restartPolicy Always.
_ONE_SHOT_CAUSES = [
    cause.name
    for cause in (causes.CANNOT_START, causes.UNSCHEDULABLE, causes.INIT, causes.CRASH_LOOP)
]
_FINALIZER, _UNREACHABLE = causes.FINALIZER.name, causes.NODE_UNREACHABLE.name
REMEDY_CAUSES = [
    *_ONE_SHOT_CAUSES,
    causes.DEAD.name,
    causes.SIDECAR.name,
    _FINALIZER,
    _UNREACHABLE,
]
_NO_REMEDY_REASONS = {
    causes.KUBELET.name: "a forced delete would leave the process running or the volume mounted",
    causes.OWNER_ACK_PENDING.name: "the owner still needs the pod; see waitForOwner and the TTLs",
}
_RESTART_ALWAYS_KINDS = {
    "replicaset",
    "replicationcontroller",
    "statefulset",
    "daemonset",
    "deployment",
}
_DEFAULT_BRAKE_LIMIT = 100
SIZE_PATTERN = r"([0-9]{1,10}) *(?:([kKMG]|[KMG]i)B?)?"
_UNIT_BYTES = {"": 1, "k": 10**3, "m": 10**6, "g": 10**9, "ki": 2**10, "mi": 2**20, "gi": 2**30}


class Duration(float):
    @classmethod
    def parse(cls, value: object) -> Self:
        return cls(parse_duration(value))

    def __str__(self) -> str:
        return format_duration(self)


class Ttl(Duration):
    """A duration, or `never`, which is infinity."""

    @classmethod
    def parse(cls, value: object) -> Self:
        return cls(parse_ttl(value))


class NamespacePattern(str):
    """A namespace's name, in which * and ? are wildcards."""

    __slots__ = ()

    @classmethod
    def parse(cls, value: object) -> Self:
        text = str(value).strip().lower() if type(value) in (str, int) else ""
        if not re.fullmatch(r"[a-z0-9*?-]{1,63}", text):
            raise ValueError(f'{quote_value(value)} is not one namespace, or a pattern like "ci-*"')
        return cls(text)


class Size(int):
    @classmethod
    def parse(cls, value: object) -> Self:
        match = re.fullmatch(SIZE_PATTERN, str(value).strip())
        size = int(match[1]) * _UNIT_BYTES[(match[2] or "").lower()] if match else 0
        if not 0 < size <= 2**30:
            raise ValueError(f"{quote_value(value)} is not a size from 1 to 1Gi, like 32Mi")
        return cls(size)


class Flag(Struct, frozen=True):
    """In `Annotated`, gives a policy key a flag and an environment variable of the same name."""

    help: str
    aliases: tuple[str, ...] = ()
    # The minimum value, if the key is an integer.
    minimum: int = 1


Cap = Annotated[int, Meta(ge=1)]
Name = Annotated[str, Meta(pattern=r"^\s*[^\s,]+\s*$", max_length=253)]
NotEmpty = Meta(min_length=1, max_length=1000)


class Section(Struct, frozen=True, forbid_unknown_fields=True, rename="camel"):
    pass


class Ttls(Section, frozen=True):
    """How long a finished pod is kept, by outcome."""

    succeeded: Annotated[Ttl | UnsetType, Flag("TTL of succeeded pods: 24h, 7d or never.")] = UNSET
    failed: Annotated[Ttl | UnsetType, Flag("TTL of failed pods.")] = UNSET
    disrupted: Annotated[Ttl | UnsetType, Flag("TTL of evicted, preempted or rejected pods.")] = (
        UNSET
    )


class OwnerCaps(Section, frozen=True):
    """The maximum number of finished pods per owner, by outcome."""

    succeeded: Cap | UnsetType = UNSET
    failed: Cap | UnsetType = UNSET
    disrupted: Cap | UnsetType = UNSET


class Exclude(Section, frozen=True):
    """Pods that podgc never deletes. A pod is excluded if any key matches it."""

    namespaces: Annotated[tuple[NamespacePattern, ...], Meta(max_length=1000)] = ()
    selector: Selector | UnsetType = UNSET
    annotations: Selector | UnsetType = UNSET


class Match(Section, frozen=True):
    """Selects the pods that match every key that is set."""

    namespaces: Annotated[tuple[NamespacePattern, ...], NotEmpty] | UnsetType = UNSET
    selector: Selector | UnsetType = UNSET
    annotations: Selector | UnsetType = UNSET
    owner_kinds: Annotated[tuple[Name, ...], NotEmpty] | UnsetType = UNSET
    reasons: Annotated[tuple[Name, ...], NotEmpty] | UnsetType = UNSET
    exit_codes: Annotated[tuple[int, ...], NotEmpty] | UnsetType = UNSET

    def __post_init__(self) -> None:
        if all(value is UNSET for value in structs.astuple(self)):
            raise ValueError('is empty; to match every pod, write namespaces: ["*"]')


MATCH_ALL = Match(namespaces=(NamespacePattern("*"),))


class Override(Section, frozen=True, kw_only=True):
    """Replaces top-level settings for the matching pods. The first matching override applies."""

    name: Annotated[str, Meta(min_length=1, max_length=253)] | UnsetType = UNSET
    match: Match
    ttl: Ttls = Ttls()
    min_age: Duration | UnsetType = UNSET
    wait_for_owner: bool | UnsetType = UNSET
    annotations: bool | UnsetType = UNSET


class Remedy(Section, frozen=True, kw_only=True):
    """Acts on the pods that are stuck with one cause. The first matching remedy applies."""

    name: Annotated[str, Meta(min_length=1, max_length=253)] | UnsetType = UNSET
    cause: Annotated[str, Meta(extra_json_schema={"enum": REMEDY_CAUSES})]
    after: Duration
    match: Match | UnsetType = UNSET
    finalizers: Annotated[tuple[Name, ...], NotEmpty] | UnsetType = UNSET

    def __post_init__(self) -> None:
        structs.force_setattr(self, "cause", self.cause.strip().lower())
        if self.finalizers:
            structs.force_setattr(self, "finalizers", tuple(map(str.strip, self.finalizers)))
        self._validate(self.match or MATCH_ALL)

    def _validate(self, match: Match) -> None:
        """Raise ValueError if the remedy could never apply to a pod."""
        cause = self.cause
        kinds = {kind.strip().lower().partition(".")[0] for kind in match.owner_kinds or ()}
        if cause in _NO_REMEDY_REASONS:
            raise ValueError(f"the cause {cause} has no remedy: {_NO_REMEDY_REASONS[cause]}")
        if cause not in REMEDY_CAUSES:
            allowed = ", ".join(REMEDY_CAUSES)
            raise ValueError(f"unknown cause {quote_value(cause)}; allowed: {allowed}")
        if bool(self.finalizers) != (cause == _FINALIZER):
            raise ValueError(
                f"`finalizers` is required for the cause {_FINALIZER}, and only for it"
            )
        if (match.reasons or match.exit_codes) and cause not in (_FINALIZER, _UNREACHABLE):
            raise ValueError(f"reasons and exitCodes match only finished pods, not {cause} pods")
        if kinds and cause in _ONE_SHOT_CAUSES and kinds <= _RESTART_ALWAYS_KINDS:
            raise ValueError("these ownerKinds recreate an identical pod, so no remedy deletes it")
        if kinds and cause == causes.SIDECAR.name and "job" not in kinds:
            raise ValueError(f"the {cause} remedy applies only to pods of a Job or with no owner")
        if cause == _UNREACHABLE and kinds == {"statefulset"}:
            raise ValueError("a StatefulSet's pod is never force-deleted: two copies could run")


class ArchivePolicy(Section, frozen=True):
    """What the archive stores, and for how long. It applies only with --archive."""

    outcomes: Annotated[tuple[Outcome, ...], NotEmpty] = tuple(Outcome)
    log_bytes: Size = field(default_factory=lambda: Size(32 * 2**20))
    max_wait: Duration = field(default_factory=lambda: Duration(3600))
    annotations: Annotated[tuple[Name, ...], Meta(max_length=1000)] = ()
    keep: Ttl = field(default_factory=lambda: Ttl(NEVER))

    def __post_init__(self) -> None:
        if not self.keep:
            raise ValueError("keep is 0, which would remove every record; to keep all, write never")


class Policy(Section, frozen=True):
    """Which pods podgc deletes. The defaults are those of PodGC in kube-controller-manager."""

    threshold: Annotated[
        int,
        Flag(
            "Maximum number of finished pods in the scope; 0 means no limit.",
            aliases=("--terminated-pod-gc-threshold",),
            minimum=-(2**31),
        ),
    ] = 12500
    min_age: Annotated[Duration, Flag("Keep a finished pod at least this long.")] = field(
        default_factory=lambda: Duration(60)
    )
    node_quarantine: Annotated[
        Duration, Flag("Delay before a missing node's pods are deleted.")
    ] = field(default_factory=lambda: Duration(40))
    cluster_threshold: int = 12500
    ttl: Ttls = Ttls()
    max_per_owner: Annotated[
        Cap | OwnerCaps, Flag("Maximum finished pods per owner and outcome.")
    ] = OwnerCaps()
    max_per_namespace: Annotated[Cap | UnsetType, Flag("Maximum finished pods per namespace.")] = (
        UNSET
    )
    exclude: Exclude = Exclude()
    overrides: Annotated[tuple[Override, ...], Meta(max_length=1000)] = ()
    max_ttl: Ttl | UnsetType = UNSET
    namespace_annotations: bool | UnsetType = UNSET
    brake: Annotated[int, Meta(ge=0)] | UnsetType = UNSET
    archive: ArchivePolicy | UnsetType = UNSET
    sidecars: Annotated[tuple[Name, ...], Meta(max_length=1000)] | UnsetType = UNSET
    remedies: Annotated[tuple[Remedy, ...], Meta(max_length=1000)] | UnsetType = UNSET
    trusted_owner_kinds: Annotated[tuple[Name, ...], Meta(max_length=1000)] | UnsetType = UNSET

    def __post_init__(self) -> None:
        catch_all_causes = set()
        for index, remedy in enumerate(self.remedies or ()):
            if remedy.cause in catch_all_causes:
                # The suffix has msgspec's format, from which the loader finds the line number.
                raise ValueError(
                    "an earlier remedy matches every pod with this cause; move this one before it"
                    f" - at `$.remedies[{index}]`"
                )
            if not (remedy.match or remedy.finalizers):
                catch_all_causes.add(remedy.cause)

    def get_selector_keys(
        self, scope: Scope, install_exclude: Exclude | None = None
    ) -> SelectorKeys:
        """Return the label and annotation keys that the cache must keep for all selectors."""
        sections: list[Exclude | Match] = [self.exclude, *(o.match for o in self.overrides)]
        sections += (remedy.match for remedy in self.remedies or () if remedy.match)
        sections += [install_exclude] if install_exclude else []
        labels = [scope.selector, *(section.selector for section in sections)]
        annotations = [section.annotations for section in sections]
        return SelectorKeys(
            labels=frozenset(key for s in labels if s for key in s.keys),
            annotations=frozenset(key for s in annotations if s for key in s.keys),
            sidecar_pattern=self.sidecar_pattern,
        )

    @property
    def sidecar_pattern(self) -> re.Pattern[str] | None:
        return compile_patterns(self.sidecars) if self.sidecars else None

    @property
    def reads_namespaces(self) -> bool:
        return self.namespace_annotations is not False

    @property
    def brake_limit(self) -> int:
        return _DEFAULT_BRAKE_LIMIT if self.brake is UNSET else self.brake

    @property
    def sets_retention(self) -> bool:
        """Whether a TTL, an owner or namespace cap, or a lower `threshold` is set."""
        return (
            any(ttl != Ttls() for ttl in (self.ttl, *(o.ttl for o in self.overrides)))
            or self.max_per_owner != OwnerCaps()
            or self.max_per_namespace is not UNSET
            or 0 < self.threshold < Policy().threshold
        )

    @property
    def digest(self) -> str:
        """A hash of all settings, regardless of whether flags or a policy file set them."""
        return _compute_hash(self)

    def compute_approval_hash(self, scope: Scope) -> str:
        """Hash `scope` and the non-default settings, so that a new key does not change the hash."""
        implied_defaults = Policy(
            max_ttl=Ttl(NEVER),
            namespace_annotations=True,
            brake=_DEFAULT_BRAKE_LIMIT,
            trusted_owner_kinds=(),
        )
        return _compute_hash(
            [scope.namespace, scope.selector, _strip_defaults(self, implied_defaults)]
        )


class PolicyFlag(Struct, frozen=True):
    """A command-line flag that sets a policy key."""

    # The attribute names from Policy to the key, such as ("ttl", "failed").
    path: tuple[str, ...]
    declaration: Flag
    # None if the flag's value is an integer.
    duration_type: type[Duration] | None
    default: object

    @property
    def name(self) -> str:
        return "_".join(self.path)

    @property
    def option_names(self) -> list[str]:
        return [f"--{self.name.replace('_', '-')}", *self.declaration.aliases]

    @property
    def help(self) -> str:
        return self.declaration.help + (
            "" if self.default is UNSET else f" Default {self.default}."
        )

    def apply(self, policy: Policy, value: object) -> Policy:
        """Return a copy of `policy` in which this flag's key is `value`."""
        return _replace_nested(policy, self.path, value)


def get_policy_flags() -> list[PolicyFlag]:
    return list(_iter_flags(Policy(), ()))


def _iter_flags(defaults: Section, path: tuple[str, ...]) -> Iterator[PolicyFlag]:
    for key, hint in type(defaults).__annotations__.items():
        default = getattr(defaults, key)
        value_type, *metadata = get_args(hint) if hasattr(hint, "__metadata__") else [hint]
        if flag := next((item for item in metadata if isinstance(item, Flag)), None):
            first = next(iter(get_args(value_type)), value_type)
            is_duration = isinstance(first, type) and issubclass(first, Duration)
            default = UNSET if isinstance(default, Section) else default
            yield PolicyFlag((*path, key), flag, first if is_duration else None, default)
        elif isinstance(default, Section):
            yield from _iter_flags(default, (*path, key))


def _replace_nested[S: Section](section: S, path: tuple[str, ...], value: object) -> S:
    if len(path) > 1:
        value = _replace_nested(getattr(section, path[0]), path[1:], value)
    return structs.replace(section, **{path[0]: value})


def _strip_defaults(value: object, extra_defaults: Section | None = None) -> object:
    """Return `value` as plain data, without the keys that equal a default or `extra_defaults`."""
    if isinstance(value, tuple):
        return [_strip_defaults(item) for item in value]
    if not isinstance(value, Section):
        return str(value) if isinstance(value, Duration) else value
    changed = {}
    for info in structs.fields(value):
        default = info.default if info.default_factory is NODEFAULT else info.default_factory()
        actual = getattr(value, info.name)
        if actual not in (default, getattr(extra_defaults, info.name, UNSET)):
            changed[info.encode_name] = _strip_defaults(actual)
    return dict(sorted(changed.items()))


def _compute_hash(value: object) -> str:
    return hashlib.sha256(json.encode(value, enc_hook=str)).hexdigest()[:8]


def compile_patterns(patterns: tuple[str, ...]) -> re.Pattern[str]:
    """Compile glob `patterns` into one regular expression. An empty tuple matches nothing."""
    return re.compile("|".join(fnmatch.translate(p.strip()) for p in patterns) or "(?!)")
