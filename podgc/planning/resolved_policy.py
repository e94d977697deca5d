"""Applies a policy to a single pod: its protection, TTL, rank, caps and waits."""

from collections.abc import Iterator
from enum import Enum, auto
from functools import lru_cache

from msgspec import UNSET

from podgc.model import NO_SETTINGS, AnnotatedSettings, Outcome, Owner, Pod, Record, Termination
from podgc.planning.decisions import TOP_LEVEL, Limit
from podgc.pods import integrations
from podgc.pods.metadata import TTL_KEY
from podgc.policy import schema
from podgc.policy.matcher import Matcher
from podgc.policy.schema import Exclude, Override, Policy, Remedy, Ttl
from podgc.util.time import NEVER

# The values of the log field `limitSource` for a TTL that an annotation sets.
POD_SOURCE, NAMESPACE_SOURCE = "annotation", "its Namespace"
# How long a pod waits for an acknowledgement that its owner does not send by default.
_UNEXPECTED_ACK_TIMEOUT_SECONDS = 3600
# A rank is a combination of the two bits below. Caps delete the lowest rank first.
RANKS = range(4)
_RANK_NOT_DISRUPTED, _RANK_POLICY_TTL_NEVER = 1, 2


class Protection(Enum):
    """Why a pod must not be deleted."""

    # These protect a pod from every rule.
    UNKNOWN_NAMESPACE = auto()
    KEEP = auto()
    NAMESPACE_KEEP = auto()
    EXCLUDED_NAMESPACE = auto()
    EXCLUDED_LABELS = auto()
    EXCLUDED_ANNOTATIONS = auto()
    EXCLUDED_BY_INSTALL = auto()
    # These protect a pod from TTLs, caps and remedies, but not from the node rules.
    MIRROR = auto()
    RERUN_BY_OWNER = auto()
    INVALID_TTL = auto()
    TRACKED = auto()

    @property
    def needs_headroom(self) -> bool:
        """Whether podgc deletes other pods to keep PodGC from deleting one with this protection.

        A Namespace is unknown only until its watch event arrives.
        """
        return self is not Protection.UNKNOWN_NAMESPACE


class WaitReason(Enum):
    """Why the deletion of a pod that matches a rule is delayed."""

    MIN_AGE = auto()
    # The owner, such as a DaemonSet, computes its restart back-off from the pod.
    BACK_OFF = auto()
    # The owner has not recorded the pod's result.
    OWNER = auto()
    SIBLINGS = auto()


class InvalidTtl(Limit, frozen=True):
    """An unparsable TTL or an unknown key. Its value is `never`, so that the pod is kept."""

    # The value that could not be parsed. None if the key itself is unknown.
    text: str | None = None


class RetentionEntry(Record, frozen=True, order=True):
    """The limits that apply to one finished pod. Caps delete entries in ascending order."""

    # The first five fields are the sort key.
    rank: int
    finished_at: float
    name: str
    namespace: str
    uid: str
    pod: Pod
    ttl: Limit | None
    expires_at: float
    min_age: Limit
    # When the waits that depend on no other pod end. It may be NEVER.
    ready_at: float
    waits_for_siblings: bool
    owner_cap: Limit | None
    # The key of the pods that count toward the same `owner_cap`. Empty if there is no cap.
    owner_group: str
    # If False, `ttl`, `owner-cap` and `namespace-cap` neither delete the pod nor count it.
    is_owner_trusted: bool


class ResolvedPolicy:
    """An immutable policy, compiled for evaluating many pods.

    A `namespace` parameter takes the settings of the pod's Namespace, or None if it is unknown.
    """

    def __init__(self, policy: Policy, install_exclude: Exclude | None = None) -> None:
        """`install_exclude` protects pods in addition to `policy.exclude`."""
        self.policy, self.install_exclude = policy, install_exclude
        self._install_policy = install_exclude and ResolvedPolicy(Policy(exclude=install_exclude))
        self.threshold = Limit("threshold", policy.threshold) if policy.threshold > 0 else None
        self.cluster_threshold = Limit("clusterThreshold", policy.cluster_threshold)
        self.quarantine = Limit("nodeQuarantine", policy.node_quarantine)
        self.archive = policy.archive or schema.ArchivePolicy()
        cap = policy.max_per_namespace
        self.namespace_cap = Limit("maxPerNamespace", cap) if cap else None
        self._owner_caps = {outcome: _get_owner_cap(policy, outcome) for outcome in Outcome}
        self._max_ttl = NEVER if policy.max_ttl is UNSET else policy.max_ttl
        self._may_ignore_annotations = any(o.annotations is False for o in policy.overrides)
        excluded_namespaces = schema.compile_patterns(policy.exclude.namespaces)
        self._is_namespace_excluded = lru_cache(8192)(excluded_namespaces.match)
        self._trusted_kinds = {kind.strip().lower() for kind in policy.trusted_owner_kinds or ()}
        self._matcher = Matcher([override.match for override in policy.overrides])
        top_level = _Limits(policy, TOP_LEVEL, None)
        # Indexed by the result of `find_first_match`.
        self._limits = [top_level] + [
            _Limits(override, f"override {override.name or f'#{number}'}", top_level)
            for number, override in enumerate(policy.overrides, 1)
        ]
        self._remedies = [
            (Limit("after", remedy.after, f"remedy {remedy.name or f'#{number}'}"), remedy)
            for number, remedy in enumerate(policy.remedies or (), 1)
        ]
        self._remedy_matcher = Matcher([r.match or schema.MATCH_ALL for _, r in self._remedies])

    def iter_matching_remedies(self, pod: Pod) -> Iterator[tuple[Limit, Remedy]]:
        """Yield the remedies whose `match` selects `pod`, regardless of their `cause`."""
        return (self._remedies[index] for index in self._remedy_matcher.iter_matches(pod))

    def uses_annotations(self, pod: Pod) -> bool:
        """Return False if the override that matches `pod` has `annotations: false`."""
        if not self._may_ignore_annotations:
            return True
        return self._limits[self._matcher.find_first_match(pod)].uses_annotations

    def get_protection(self, pod: Pod, namespace: AnnotatedSettings | None) -> Protection | None:
        """Return what protects `pod` from every rule."""
        if namespace is None:
            return Protection.UNKNOWN_NAMESPACE
        keep = pod.metadata.settings.keep
        if (keep or (keep is None and namespace.keep)) and self.uses_annotations(pod):
            return Protection.KEEP if keep else Protection.NAMESPACE_KEEP
        return self._get_exclusion(pod)

    def get_retention_protection(
        self, pod: Pod, namespace: AnnotatedSettings | None
    ) -> Protection | None:
        """Return what protects `pod` from TTLs, caps and remedies."""
        if protection := self.get_protection(pod, namespace):
            return protection
        if pod.metadata.is_mirror:
            return Protection.MIRROR
        if pod.owner and pod.owner.full_kind in integrations.RERUNNING_OWNER_KINDS:
            return Protection.RERUN_BY_OWNER
        ttl = self.get_requested_ttl(pod, namespace)
        # `maxTtl` counts from the finish, so it cannot bound the protection of an unfinished pod.
        if isinstance(ttl, InvalidTtl) and (self._max_ttl == NEVER or not pod.termination):
            return Protection.INVALID_TTL
        if not pod.metadata.tracked_by:
            return None
        # A GitOps tool would recreate the pod. Only the pod's own TTL annotation accepts that,
        # and `never` does not accept it when `maxTtl` would shorten it.
        if ttl and ttl.source == POD_SOURCE and (ttl.value != NEVER or self._max_ttl == NEVER):
            return None
        return Protection.TRACKED

    def get_requested_ttl(self, pod: Pod, namespace: AnnotatedSettings | None) -> Limit | None:
        """Return the TTL that annotations on `pod` or its Namespace request, before `maxTtl`."""
        own, inherited = pod.metadata.settings, namespace or NO_SETTINGS
        tool = pod.termination and pod.termination.retained_by
        if not (own.ttls or own.unknown_key or inherited.ttls or inherited.unknown_key or tool):
            return None
        if not self.uses_annotations(pod):
            own = inherited = NO_SETTINGS
        # An unknown key may be a misspelled `podgc/keep`, so it precedes every valid TTL.
        for settings, source in ((own, POD_SOURCE), (inherited, NAMESPACE_SOURCE)):
            if settings.unknown_key:
                return InvalidTtl(settings.unknown_key, Ttl(NEVER), source)
        if ttl := _get_annotated_ttl(own, pod, POD_SOURCE):
            return ttl
        if tool:
            return Limit("ttl", Ttl(NEVER), f"{tool} was asked to retain it")
        return _get_annotated_ttl(inherited, pod, NAMESPACE_SOURCE)

    def should_archive(
        self, pod: Pod, namespace: AnnotatedSettings | None, *, by_podgc: bool = False
    ) -> bool:
        """Return True if the archive must store `pod`, which is finished or terminating.

        A pod that a rollout replaces is not stored. With `by_podgc`, no deletion is a rollout.
        """
        is_rollout = pod.deletion and pod.deletion.is_rollout and not by_podgc
        if is_rollout or self._get_exclusion(pod):
            return False
        if (is_enabled := pod.metadata.settings.archive) is None:
            is_enabled = (namespace or NO_SETTINGS).archive
        if is_enabled is False and self.uses_annotations(pod):
            return False
        if pod.termination:
            return pod.termination.outcome in self.archive.outcomes
        return self.archive.outcomes != (Outcome.SUCCEEDED,)

    def is_owner_trusted(self, pod: Pod, termination: Termination, requested: Limit | None) -> bool:
        """Return False if the pod's owner may run it again. `requested` is its annotated TTL."""
        owner = pod.owner
        if not owner or owner.full_kind in integrations.TRUSTED_OWNER_KINDS:
            return True
        if termination.outcome is Outcome.DISRUPTED or termination.restarts_always:
            return True
        if not self._trusted_kinds.isdisjoint(("*", owner.full_kind.lower(), owner.kind.lower())):
            return True
        # A TTL on the pod or in an `ownerKinds` override implies trust, unless it is `never`,
        # which must not expose the pod to the caps.
        if requested and requested.source == POD_SOURCE and requested.value != NEVER:
            return True
        limits = self._limits[self._matcher.find_first_match(pod)]
        ttl, _ = limits.ttl_and_rank[termination.outcome, pod.phase]
        is_trusted_by_kind = limits.has_owner_kinds and not (ttl and ttl.value == NEVER)
        return is_trusted_by_kind or not limits.waits_for_owner

    def build_entry(
        self, pod: Pod, termination: Termination, namespace: AnnotatedSettings | None
    ) -> RetentionEntry:
        limits, owner = self._limits[self._matcher.find_first_match(pod)], pod.owner
        ttl, rank = limits.ttl_and_rank[termination.outcome, pod.phase]
        if requested := self.get_requested_ttl(pod, namespace):
            ttl = self._choose_ttl(ttl, requested)
            # An annotation can lower the rank but never raise it. Otherwise one tenant could make
            # the caps delete another tenant's pods.
            if ttl and ttl.value != NEVER:
                rank &= ~_RANK_POLICY_TTL_NEVER
        ready_at = pod.result_visible_at + limits.min_age.value
        if termination.pending_ack or (
            owner and owner.full_kind in integrations.BACKOFF_SECONDS_BY_KIND
        ):
            ready_at = max(self.get_own_waits(pod, termination).values())
        owner_cap, owner_group, waits_for_siblings, is_owner_trusted = None, "", False, True
        if owner:
            if owner.full_kind not in integrations.SAFE_OWNER_KINDS:
                waits_for_siblings = limits.waits_for_owner and not termination.restarts_always
                is_owner_trusted = self.is_owner_trusted(pod, termination, requested)
            if is_owner_trusted and (owner_cap := self._owner_caps[termination.outcome]):
                owner_group = _get_owner_group(owner, termination.outcome)
        return RetentionEntry(
            rank,
            pod.finished_at,
            pod.name,
            pod.namespace,
            pod.uid,
            pod,
            ttl,
            pod.finished_at + ttl.value if ttl and is_owner_trusted else NEVER,
            limits.min_age,
            ready_at,
            waits_for_siblings,
            owner_cap,
            owner_group,
            is_owner_trusted,
        )

    def get_own_waits(self, pod: Pod, termination: Termination) -> dict[WaitReason, float]:
        """Return the end time of each wait that depends on no other pod."""
        limits, start = self._limits[self._matcher.find_first_match(pod)], pod.result_visible_at
        waits = {WaitReason.MIN_AGE: start + limits.min_age.value}
        if limits.waits_for_owner:
            if pod.owner and (
                back_off := integrations.BACKOFF_SECONDS_BY_KIND.get(pod.owner.full_kind)
            ):
                waits[WaitReason.BACK_OFF] = start + back_off
            if ack := termination.pending_ack:
                timeout = NEVER if ack.is_expected else _UNEXPECTED_ACK_TIMEOUT_SECONDS
                waits[WaitReason.OWNER] = start + timeout
        return waits

    def _choose_ttl(self, policy_ttl: Limit | None, requested: Limit) -> Limit | None:
        """Return `requested`, bounded by `maxTtl`. An invalid key or value never shortens a TTL."""
        if isinstance(requested, InvalidTtl) and (
            policy_ttl.value > self._max_ttl if policy_ttl else requested.text is None
        ):
            return policy_ttl
        if requested.value > self._max_ttl:
            return Limit("maxTtl", Ttl(self._max_ttl), f"top level, which bounds {requested.key}")
        return requested

    def _get_exclusion(self, pod: Pod) -> Protection | None:
        exclude = self.policy.exclude
        if self._is_namespace_excluded(pod.namespace):
            return Protection.EXCLUDED_NAMESPACE
        if exclude.selector and exclude.selector.matches(pod.metadata.labels):
            return Protection.EXCLUDED_LABELS
        if exclude.annotations and exclude.annotations.matches(pod.metadata.annotations):
            return Protection.EXCLUDED_ANNOTATIONS
        if self._install_policy and self._install_policy._get_exclusion(pod):
            return Protection.EXCLUDED_BY_INSTALL
        return None


class _Limits:
    """The settings of the top level or of an override. Unset keys are inherited from `parent`."""

    def __init__(self, section: Policy | Override, source: str, parent: _Limits | None) -> None:
        def get_ttl(key: str) -> Limit | None:
            value = getattr(section.ttl, key)
            return None if value is UNSET else Limit(f"ttl.{key}", value, source)

        # Keyed by outcome and phase.
        self.ttl_and_rank: dict[tuple[Outcome, str | None], tuple[Limit | None, int]] = {}
        for outcome in Outcome:
            for phase in ("Succeeded", "Failed"):
                is_disrupted = outcome is Outcome.DISRUPTED
                ttl = get_ttl(outcome) or (get_ttl(phase.lower()) if is_disrupted else None)
                ttl = ttl or (parent.ttl_and_rank[outcome, phase][0] if parent else None)
                rank = 0 if is_disrupted else _RANK_NOT_DISRUPTED
                if ttl and ttl.value == NEVER:
                    rank |= _RANK_POLICY_TTL_NEVER
                self.ttl_and_rank[outcome, phase] = ttl, rank
        if section.min_age is not UNSET:
            self.min_age = Limit("minAge", section.min_age, source)
        elif parent:
            self.min_age = parent.min_age
        self.waits_for_owner = isinstance(section, Policy) or section.wait_for_owner is not False
        self.uses_annotations = isinstance(section, Policy) or section.annotations is not False
        self.has_owner_kinds = isinstance(section, Override) and bool(section.match.owner_kinds)


def _get_annotated_ttl(settings: AnnotatedSettings, pod: Pod, source: str) -> Limit | None:
    """Return the TTL for the pod's outcome, else (if disrupted) for its phase, else `podgc/ttl`."""
    if not settings.ttls:
        return None
    keys = [f"{TTL_KEY}-{pod.termination.outcome}"] if pod.termination else []
    if pod.termination and pod.termination.outcome is Outcome.DISRUPTED:
        keys.append(f"{TTL_KEY}-{pod.phase}".lower())
    texts = dict(settings.ttls)
    return next((_parse_limit(k, texts[k], source) for k in (*keys, TTL_KEY) if k in texts), None)


@lru_cache(1024)
def _parse_limit(key: str, text: str, source: str) -> Limit:
    try:
        return Limit(key, Ttl.parse(text), source)
    except ValueError:
        return InvalidTtl(key, Ttl(NEVER), source, text)


def _get_owner_cap(policy: Policy, outcome: Outcome) -> Limit | None:
    if isinstance(caps := policy.max_per_owner, int):
        return Limit("maxPerOwner", caps)
    cap = getattr(caps, outcome)
    return Limit(f"maxPerOwner.{outcome}", cap) if cap else None


@lru_cache(4096)
def _get_owner_group(owner: Owner, outcome: Outcome) -> str:
    """Return the group key. Sharing one string among siblings makes a plan about 15% faster."""
    return f"{owner.namespace}/{owner.uid or owner}/{outcome}"
