"""The cached pods, nodes and Namespaces, indexed so that planning visits only candidates."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from copy import copy
from enum import IntFlag

from msgspec.structs import replace

from podgc.model import (
    NO_SETTINGS,
    AnnotatedSettings,
    Node,
    Outcome,
    Owner,
    Pod,
    Requests,
    Rule,
    Termination,
)
from podgc.planning.ranking import Ranking
from podgc.planning.resolved_policy import Protection, ResolvedPolicy, RetentionEntry
from podgc.pods.integrations import SAFE_OWNER_KINDS
from podgc.policy.schema import Exclude, Policy, Ttls
from podgc.policy.scope import Scope
from podgc.util.time import NEVER


class DirtyFlags(IntFlag):
    """The parts of the plan that must be recomputed after a change to the index."""

    NOTHING = 0
    NODE_RULES = 1
    RETENTION = 2
    STUCK = 4
    REMEDIES = 8
    EVERYTHING = 15


# The per-event code combines plain ints: IntFlag operators make a pod update about 25% slower.
_NODE_RULES, _RETENTION = DirtyFlags.NODE_RULES.value, DirtyFlags.RETENTION.value
_STUCK = (DirtyFlags.STUCK | DirtyFlags.REMEDIES).value
_EVERYTHING = DirtyFlags.EVERYTHING.value
_FLAGS_BY_VALUE = [DirtyFlags(value) for value in range(_EVERYTHING + 1)]
_MAX_PERCENT_OF_CLUSTER_THRESHOLD = 95
_NO_REQUESTS = Requests()
_CLUSTER_SCOPE = Scope()


def match_node_rule(pod: Pod, node: Node | None, *, has_node_list: bool = True) -> Rule | None:
    """Return the node rule that matches `pod`, ignoring guards. `node` is None if it is missing."""
    if node:
        return Rule.OUT_OF_SERVICE if node.out_of_service and pod.deletion else None
    if pod.node:
        return Rule.ORPHANED if has_node_list else None
    return Rule.UNSCHEDULED if pod.deletion else None


def can_delay_deletions(owner: Owner | None, owner_pod_uids: tuple[str, ...]) -> bool:
    """Return True if an unfinished pod with these owners can delay the deletion of another pod."""
    return bool(owner_pod_uids or (owner and owner.full_kind not in SAFE_OWNER_KINDS))


class NamespaceIndex:
    """The `podgc/` settings of each Namespace. A Namespace is cached, absent or not read."""

    def __init__(self) -> None:
        # The cached Namespaces, by name.
        self.settings: dict[str, AnnotatedSettings] = {}
        # Namespaces that still have pods but do not exist, as after a forced deletion.
        self.absent: set[str] = set()
        # If True, a Namespace that is neither cached nor absent is unknown, which protects its
        # pods. If False, Namespaces are not read, and such a Namespace has no settings.
        self.is_required = False

    def get_settings(self, name: str) -> AnnotatedSettings | None:
        """Return the settings of the Namespace `name`, or None if it is unknown."""
        if settings := self.settings.get(name):
            return settings
        return None if self.is_required and name not in self.absent else NO_SETTINGS

    def is_known(self, name: str) -> bool:
        return self.get_settings(name) is not None

    def is_change(self, name: str, settings: AnnotatedSettings | None) -> bool:
        """Return True if `update` with these arguments can change a decision in that namespace."""
        return settings != self.get_settings(name) if settings else name not in self.absent

    def update(self, name: str, settings: AnnotatedSettings | None, *, has_pods: bool) -> None:
        """Cache `settings`. With None, remove the Namespace, and mark it absent if it has pods."""
        if settings:
            self.settings[name] = settings
            self.absent.discard(name)
        else:
            self.settings.pop(name, None)
            if has_pods:
                self.absent.add(name)


class Siblings:
    """The pods of one owner."""

    __slots__ = ("_last_finish", "_last_removal", "pending_ack_count", "pods", "unfinished_count")

    def __init__(self) -> None:
        self.pods: dict[str, Pod] = {}
        self.unfinished_count = self.pending_ack_count = 0
        # The cached maximum of `settled_at`. None if it must be recomputed.
        self._last_finish: float | None = None
        # A deleted pod still delays its siblings, because the owner may be about to replace it.
        self._last_removal = 0.0

    def add(self, pod: Pod) -> None:
        self.pods[pod.uid] = pod
        if pod.termination:
            self.pending_ack_count += pod.termination.pending_ack is not None
            self._last_finish = None
        else:
            self.unfinished_count += 1

    def remove(self, pod: Pod, removed_at: float) -> None:
        del self.pods[pod.uid]
        if pod.termination:
            self.pending_ack_count -= pod.termination.pending_ack is not None
            self._last_finish = None
            removed_at = min(removed_at, pod.adjust_clock_skew(removed_at).result_visible_at)
        else:
            self.unfinished_count -= 1
        self._last_removal = max(self._last_removal, removed_at)

    def get_last_active(self, now: float) -> float:
        """Return when the last pod finished or was deleted, or NEVER while one is unfinished."""
        if self.unfinished_count:
            return NEVER
        if self._last_finish is None:
            self._last_finish = max(pod.result_visible_at for pod in self.pods.values())
        last_finish = self._last_finish
        if last_finish > now:
            last_finish = max(
                pod.adjust_clock_skew(now).result_visible_at for pod in self.pods.values()
            )
        return max(self._last_removal, last_finish)

    def get_next_finish(self, now: float) -> float:
        """Return the earliest finish time after `now`, which a fast node clock can report."""
        if self.unfinished_count or (self._last_finish is not None and self._last_finish <= now):
            return NEVER
        times = (pod.finished_at for pod in self.pods.values() if pod.finished_at > now)
        return min(times, default=NEVER)


class OwnerIndex:
    """Pods by owner, including the pods that the scope's label selector does not match."""

    def __init__(self) -> None:
        self.siblings: dict[Owner, Siblings] = {}
        # The pods that a pod owns, by the owner's UID. Terminating pods are omitted.
        self.dependents: dict[str, dict[str, Pod]] = {}

    def iter_dependents(self, owner: Pod) -> Iterator[Pod]:
        """Yield the pods that `owner` owns. A cross-namespace ownerReference is invalid."""
        dependents = self.dependents.get(owner.uid, {}).values()
        return (pod for pod in dependents if pod.namespace == owner.namespace)

    def has_dependents(self, pod: Pod) -> bool:
        return pod.uid in self.dependents and any(self.iter_dependents(pod))

    def add(self, pod: Pod) -> None:
        if pod.owner:
            if (siblings := self.siblings.get(pod.owner)) is None:
                siblings = self.siblings[pod.owner] = Siblings()
            siblings.add(pod)
        if pod.metadata.owner_pod_uids and not pod.deletion:
            for uid in pod.metadata.owner_pod_uids:
                self.dependents.setdefault(uid, {})[pod.uid] = pod

    def remove(self, pod: Pod, removed_at: float) -> None:
        if pod.owner:
            self.siblings[pod.owner].remove(pod, removed_at)
        if pod.metadata.owner_pod_uids and not pod.deletion:
            for uid in pod.metadata.owner_pod_uids:
                _remove_from_group(self.dependents, uid, pod)

    def prune_owner(self, owner: Owner | None) -> None:
        """Drop the owner's entry if it has no pods.

        Separate from `remove`, so that the entry survives an update of the owner's only pod.
        """
        if owner and not self.siblings[owner].pods:
            del self.siblings[owner]


class ClusterIndex:
    """The planner's input. Callers read its dicts, but change them only through its methods.

    Pods are keyed by UID, because names are reused. No group is empty, and no counter is zero.
    """

    def __init__(
        self,
        policy: Policy,
        scope: Scope = _CLUSTER_SCOPE,
        *,
        has_node_list: bool = True,
        install_exclude: Exclude | None = None,
    ) -> None:
        self.resolved_policy, self.scope = ResolvedPolicy(policy, install_exclude), scope
        # False if nodes could not be listed. No node then counts as missing.
        self.has_node_list = has_node_list
        # The most finished pods that leave headroom below PodGC's threshold. Infinite unless the
        # scope is the whole cluster and `threshold` is at most `clusterThreshold`.
        self.max_finished_count = NEVER
        if scope == _CLUSTER_SCOPE and 0 < policy.threshold <= (limit := policy.cluster_threshold):
            self.max_finished_count = limit * _MAX_PERCENT_OF_CLUSTER_THRESHOLD // 100
        self.namespaces = NamespaceIndex()
        self.nodes: dict[str, Node] = {}
        # The names of the nodes that are not Ready.
        self.not_ready_nodes: set[str] = set()
        self.pods: dict[str, Pod] = {}
        # The pods that the scope's selector does not match. They are indexed only in `owner_index`.
        self.unselected_pods: dict[str, Pod] = {}
        self.owner_index = OwnerIndex()
        self.pods_by_node: dict[str, dict[str, Pod]] = {}
        self.namespace_pod_counts: Counter[str] = Counter()
        # The number of finished pods by namespace and outcome.
        self.finished_counts: Counter[tuple[str, Outcome]] = Counter()
        self.finished_count = 0
        # The terminating pods, except those that only a finalizer blocks.
        self.terminating: dict[str, Pod] = {}
        # The pods that are stuck, or will be if their state does not change.
        self.stuck_candidates: dict[str, Pod] = {}
        # The UIDs of the protected finished pods that PodGC must not delete either.
        self.headroom_uids: set[str] = set()
        # The finished pods that are neither terminating nor protected.
        self.retained: dict[str, RetentionEntry] = {}
        # The subset of `retained` whose TTL is `never`.
        self.never_expiring: dict[str, RetentionEntry] = {}
        # The subset of `retained` that an owner or a sibling can delay indefinitely.
        self.waiting_for_owner: dict[str, RetentionEntry] = {}
        # The number of retained pods for each untrusted owner kind.
        self.untrusted_kind_counts: Counter[str] = Counter()
        # None until the first plan, so that the initial list is sorted only once.
        self._ranking: Ranking | None = None
        self._has_changed_since_ranking = False

    @classmethod
    def from_objects(
        cls,
        policy: Policy,
        pods: Iterable[Pod],
        nodes: Iterable[Node] | None,
        scope: Scope = _CLUSTER_SCOPE,
        namespaces: Mapping[str, AnnotatedSettings | None] | None = None,
    ) -> ClusterIndex:
        """Build an index. `nodes` is None if nodes could not be listed."""
        index = cls(policy, scope, has_node_list=nodes is not None)
        if namespaces and policy.reads_namespaces:
            index.update_namespaces(namespaces)
        for node in nodes or ():
            index.upsert_node(node)
        for pod in pods:
            index.upsert_pod(pod)
        return index

    def with_ttls(self, ttls: Ttls) -> ClusterIndex:
        """Return a read-only copy with other top-level TTLs. It shares the unaffected dicts."""
        trial, policy = copy(self), replace(self.resolved_policy.policy, ttl=ttls)
        trial.resolved_policy = ResolvedPolicy(policy, self.resolved_policy.install_exclude)
        trial.retained, trial.never_expiring, trial.waiting_for_owner = {}, {}, {}
        trial.untrusted_kind_counts = Counter()
        trial._ranking, trial._has_changed_since_ranking = None, False
        # Inserting in rank order makes the copy's own sort almost linear.
        for entry in self._ranking.entries if self._ranking else self.retained.values():
            if termination := entry.pod.termination:
                trial._add_retained(entry.pod, termination)
        return trial

    def find_pod(self, uid: str) -> Pod | None:
        """Return the pod with `uid`, even if the scope's selector does not match it."""
        return self.pods.get(uid) or self.unselected_pods.get(uid)

    def is_node_missing(self, node: str | None) -> bool:
        return self.has_node_list and node is not None and node not in self.nodes

    def get_missing_nodes(self) -> set[str]:
        """Return the names of the nodes that pods are bound to, but that do not exist."""
        return self.pods_by_node.keys() - self.nodes.keys() if self.has_node_list else set()

    def get_node_rule(self, pod: Pod) -> Rule | None:
        return match_node_rule(
            pod, self.nodes.get(pod.node or ""), has_node_list=self.has_node_list
        )

    def iter_node_rule_matches(self) -> Iterator[tuple[Pod, Rule]]:
        """Yield the pods that a node rule matches, except those that only a finalizer blocks."""
        candidates = self.terminating.copy()
        for name in self.get_missing_nodes():
            candidates |= self.pods_by_node[name]
        for pod in candidates.values():
            if (rule := self.get_node_rule(pod)) and not pod.is_blocked_by_finalizer:
                yield pod, rule

    def iter_unfinished_on_not_ready_nodes(self) -> Iterator[Pod]:
        groups = (self.pods_by_node.get(name, {}).values() for name in self.not_ready_nodes)
        return (pod for pods in groups for pod in pods if not pod.termination)

    def get_reserved_resources(self, pod: Pod) -> Requests:
        """Return the requests that the scheduler reserves for `pod`: none on a missing node."""
        if pod.diagnostics and not self.is_node_missing(pod.node):
            return pod.diagnostics.requests
        return _NO_REQUESTS

    def get_protection(self, pod: Pod) -> Protection | None:
        """Return what protects `pod` from every rule."""
        return self.resolved_policy.get_protection(pod, self.namespaces.get_settings(pod.namespace))

    def get_retention_protection(self, pod: Pod) -> Protection | None:
        """Return what protects `pod` from TTLs, caps and remedies."""
        settings = self.namespaces.get_settings(pod.namespace)
        return self.resolved_policy.get_retention_protection(pod, settings)

    def should_archive(self, pod: Pod, *, by_podgc: bool = False) -> bool:
        settings = self.namespaces.get_settings(pod.namespace)
        return self.resolved_policy.should_archive(pod, settings, by_podgc=by_podgc)

    def build_entry(self, pod: Pod, termination: Termination) -> RetentionEntry:
        settings = self.namespaces.get_settings(pod.namespace)
        return self.resolved_policy.build_entry(pod, termination, settings)

    def adjust_entry(self, entry: RetentionEntry, now: float) -> RetentionEntry:
        """Return `entry`, corrected for clock skew if its finish time is after `now`."""
        pod = entry.pod.adjust_clock_skew(now)
        if pod is entry.pod or not pod.termination:
            return entry
        return self.build_entry(pod, pod.termination)

    def iter_incomplete_deletes(self, now: float) -> Iterator[RetentionEntry]:
        """Yield the unprotected pods with `is_delete_incomplete` that no node rule matches."""
        for pod in self.terminating.values():
            if not (pod.termination and pod.is_delete_incomplete) or self.get_node_rule(pod):
                continue
            if not self.get_retention_protection(pod):
                yield self.build_entry(pod.adjust_clock_skew(now), pod.termination)

    def get_retained_orphans(self, now: float) -> dict[str, RetentionEntry]:
        """Return the entries in `retained` of the pods on missing nodes, by UID."""
        uids = (uid for node in self.get_missing_nodes() for uid in self.pods_by_node[node])
        return {u: self.adjust_entry(self.retained[u], now) for u in uids if u in self.retained}

    @contextmanager
    def open_ranking(self, now: float) -> Iterator[tuple[Ranking, float]]:
        """Yield the ranking, corrected for clock skew at `now`, and when that correction expires.

        The correction is reverted when the block exits.
        """
        ranking = self._ranking or Ranking(self.resolved_policy, self.retained.values())
        self._ranking = ranking
        if self._has_changed_since_ranking:
            ranking.build_indexes()
        skewed = [entry for entry in ranking.find_finished_after(now) if entry.pod.phase_set_at]
        pairs = [(entry, self.adjust_entry(entry, now)) for entry in skewed]
        for original, adjusted in pairs:
            ranking.remove(original)
            ranking.add(adjusted)
        try:
            yield ranking, min((entry.finished_at for entry in skewed), default=NEVER)
        finally:
            for original, adjusted in pairs:
                ranking.remove(adjusted)
                ranking.add(original)

    def update_namespaces(self, changes: Mapping[str, AnnotatedSettings | None]) -> list[Pod]:
        """Apply `changes` and return the re-indexed pods. None marks a Namespace as absent."""
        changed = {
            name
            for name, settings in changes.items()
            if name in self.namespace_pod_counts and self.namespaces.is_change(name, settings)
        }
        # Pods are not indexed by namespace, because these changes are rare and arrive in batches.
        pods = [pod for pod in self.pods.values() if pod.namespace in changed] if changed else []
        for pod in pods:
            self._unindex_pod(pod)
        for name, settings in changes.items():
            self.namespaces.update(name, settings, has_pods=name in changed)
        for pod in pods:
            self._index_pod(pod)
        return pods

    def upsert_node(self, node: Node) -> DirtyFlags:
        previous, self.nodes[node.name] = self.nodes.get(node.name), node
        (self.not_ready_nodes.discard if node.ready else self.not_ready_nodes.add)(node.name)
        return DirtyFlags.NOTHING if node == previous else DirtyFlags.EVERYTHING

    def remove_node(self, name: str) -> DirtyFlags:
        self.not_ready_nodes.discard(name)
        return DirtyFlags.EVERYTHING if self.nodes.pop(name, None) else DirtyFlags.NOTHING

    def upsert_pod(self, pod: Pod) -> DirtyFlags:
        flags, affects_related = 0, True
        if previous := self.pods.get(pod.uid) or self.unselected_pods.get(pod.uid):
            affects_related = _get_related_state(previous) != _get_related_state(pod)
            flags = self._remove_pod(previous, 0, affects_related=affects_related)
        is_selected = not self.scope.selector or self.scope.selector.matches(pod.metadata.labels)
        if is_selected:
            self._index_pod(pod)
        else:
            self.unselected_pods[pod.uid] = pod
        self.owner_index.add(pod)
        if previous:
            self.owner_index.prune_owner(previous.owner)
        if not self._ranking:
            # No plan exists yet, so the initial list does not need precise flags.
            return DirtyFlags.EVERYTHING
        if is_selected:
            flags |= self._get_own_flags(pod)
        return _FLAGS_BY_VALUE[flags | self._get_related_flags(pod) if affects_related else flags]

    def remove_pod(self, uid: str, now: float) -> DirtyFlags:
        """Remove the pod. Its siblings wait as if it had finished at `now` at the latest."""
        if (pod := self.find_pod(uid)) is None:
            return DirtyFlags.NOTHING
        is_settled = (
            pod.termination and pod.result_visible_at <= now and not pod.metadata.owner_pod_uids
        )
        flags = self._remove_pod(pod, now, affects_related=not is_settled)
        self.owner_index.prune_owner(pod.owner)
        if pod.namespace not in self.namespace_pod_counts:
            self.namespaces.absent.discard(pod.namespace)
        return _FLAGS_BY_VALUE[flags]

    def _remove_pod(self, pod: Pod, removed_at: float, *, affects_related: bool) -> int:
        """Remove `pod`, and return the DirtyFlags of the plan parts that this affects."""
        flags = self._get_related_flags(pod) if affects_related else 0
        self.owner_index.remove(pod, removed_at)
        if not self.unselected_pods.pop(pod.uid, None):
            flags |= self._get_own_flags(pod)
            self._unindex_pod(pod)
        return flags

    def _index_pod(self, pod: Pod) -> None:
        uid, termination = pod.uid, pod.termination
        self.pods[uid] = pod
        self.namespace_pod_counts[pod.namespace] += 1
        if pod.node:
            self.pods_by_node.setdefault(pod.node, {})[uid] = pod
        if pod.deletion and not pod.is_blocked_by_finalizer:
            self.terminating[uid] = pod
        if not termination:
            if pod.deletion or (pod.diagnostics and pod.diagnostics.stalls):
                self.stuck_candidates[uid] = pod
            return
        if pod.deletion or termination.pending_ack or (pod.owner and pod.owner.is_stateful_set):
            self.stuck_candidates[uid] = pod
        self.finished_counts[pod.namespace, termination.outcome] += 1
        self.finished_count += 1
        if pod.deletion:
            return
        if not (protection := self.get_retention_protection(pod)):
            self._add_retained(pod, termination)
        # Deleting a mirror pod loses nothing: the kubelet creates it again.
        elif protection.needs_headroom and not pod.metadata.is_mirror:
            self.headroom_uids.add(uid)

    def _add_retained(self, pod: Pod, termination: Termination) -> None:
        entry = self.retained[pod.uid] = self.build_entry(pod, termination)
        if entry.ttl and entry.ttl.value == NEVER:
            self.never_expiring[pod.uid] = entry
        if pod.owner and not entry.is_owner_trusted:
            self.untrusted_kind_counts[pod.owner.full_kind] += 1
        if entry.waits_for_siblings or entry.ready_at == NEVER:
            self.waiting_for_owner[pod.uid] = entry
        if self._ranking:
            self._ranking.add(entry)
            self._has_changed_since_ranking = True

    def _unindex_pod(self, pod: Pod) -> None:
        uid = pod.uid
        del self.pods[uid]
        self.terminating.pop(uid, None)
        self.stuck_candidates.pop(uid, None)
        _decrement_count(self.namespace_pod_counts, pod.namespace)
        if pod.node:
            _remove_from_group(self.pods_by_node, pod.node, pod)
        if not pod.termination:
            return
        _decrement_count(self.finished_counts, (pod.namespace, pod.termination.outcome))
        self.finished_count -= 1
        self.headroom_uids.discard(uid)
        if entry := self.retained.pop(uid, None):
            self.never_expiring.pop(uid, None)
            self.waiting_for_owner.pop(uid, None)
            if pod.owner and not entry.is_owner_trusted:
                _decrement_count(self.untrusted_kind_counts, pod.owner.full_kind)
            if self._ranking:
                self._ranking.remove(entry)
                self._has_changed_since_ranking = True

    def _get_own_flags(self, pod: Pod) -> int:
        """Return the DirtyFlags of the plan parts that evaluate `pod`, which must be indexed."""
        uid, flags = pod.uid, 0
        if uid in self.retained or (
            pod.termination
            and (self.finished_count > self.max_finished_count or pod.is_delete_incomplete)
        ):
            flags = _RETENTION
        if (
            uid in self.stuck_candidates
            or uid in self.waiting_for_owner
            or pod.node in self.not_ready_nodes
        ):
            flags |= _STUCK
        if self.get_node_rule(pod) and not pod.is_blocked_by_finalizer:
            flags |= _NODE_RULES
        return flags

    def _get_related_flags(self, pod: Pod) -> int:
        """Return the DirtyFlags of the plan parts that evaluate the pod's siblings and owners."""
        if pod.metadata.owner_pod_uids:
            return _EVERYTHING
        if not pod.owner:
            return 0
        siblings = self.owner_index.siblings[pod.owner]
        if pod.owner.full_kind in SAFE_OWNER_KINDS:
            return _STUCK if siblings.pending_ack_count else 0
        return _EVERYTHING if len(siblings.pods) > siblings.unfinished_count else 0


def _get_related_state(pod: Pod) -> object:
    """Return the fields of `pod` that affect the decisions for its siblings and owners."""
    owner_pod_uids = () if pod.deletion else pod.metadata.owner_pod_uids
    return pod.owner, owner_pod_uids, pod.result_visible_at, pod.phase_set_at


def _decrement_count[K](counts: Counter[K], key: K) -> None:
    counts[key] -= 1
    if not counts[key]:
        del counts[key]


def _remove_from_group(groups: dict[str, dict[str, Pod]], key: str, pod: Pod) -> None:
    del groups[key][pod.uid]
    if not groups[key]:
        del groups[key]
