"""Delays a deletion for other pods: siblings (same owner) and dependents (owned by the pod)."""

from collections.abc import Container, Iterable

from podgc.model import CAP_RULES, POD_GC_REASON, Owner, Pod
from podgc.planning.decisions import Decision
from podgc.planning.index import ClusterIndex
from podgc.planning.resolved_policy import RetentionEntry, WaitReason
from podgc.util.time import NEVER


class Guards:
    """Computes waits at the time `now`. It caches results, so discard it when `index` changes."""

    def __init__(self, index: ClusterIndex, now: float) -> None:
        self._index, self._now = index, now
        self._last_active: dict[Owner | None, float] = {None: -NEVER}
        self._last_sibling: dict[Owner, Pod] = {}
        # The earliest time at which a computed sibling wait can change without a watch event.
        self.requeue_at = NEVER

    def get_owner_last_active(self, owner: Owner | None) -> float:
        """Return when the last pod of `owner` finished, or NEVER if it has an unfinished pod."""
        if owner and owner not in self._last_active:
            siblings = self._index.owner_index.siblings[owner]
            self._last_active[owner] = siblings.get_last_active(self._now)
            self.requeue_at = min(self.requeue_at, siblings.get_next_finish(self._now))
        return self._last_active[owner]

    def get_last_sibling(self, owner: Owner) -> Pod:
        """Return an unfinished pod of `owner`, or else the pod that finished last."""
        if owner not in self._last_sibling:
            self._last_sibling[owner] = max(
                self._index.owner_index.siblings[owner].pods.values(),
                key=lambda pod: (not pod.termination, pod.result_visible_at, pod.name),
            )
        return self._last_sibling[owner]

    def get_ready_time(self, entry: RetentionEntry) -> float:
        """Return when the pod's waits end, except the wait for its dependents."""
        if not entry.waits_for_siblings:
            return entry.ready_at
        last_active = self.get_owner_last_active(entry.pod.owner)
        return max(entry.ready_at, last_active + entry.min_age.value)

    def get_orphan_ready_time(self, pod: Pod) -> float:
        """Return when the waits of `pod`, whose node is missing, end. -NEVER if none applies."""
        entry = self._build_entry_if_guarded(pod)
        return self.get_ready_time(entry) if entry else -NEVER

    def get_waits(self, pod: Pod) -> dict[WaitReason, float]:
        """Return the end time of each active wait, except the wait for dependents."""
        entry = self._build_entry_if_guarded(pod)
        if not (entry and pod.termination):
            return {}
        waits = self._index.resolved_policy.get_own_waits(entry.pod, pod.termination)
        if entry.waits_for_siblings:
            last_active = self.get_owner_last_active(pod.owner)
            if last_active > entry.pod.result_visible_at:
                waits[WaitReason.SIBLINGS] = last_active + entry.min_age.value
        return {reason: until for reason, until in waits.items() if until > self._now}

    def _build_entry_if_guarded(self, pod: Pod) -> RetentionEntry | None:
        if not pod.termination or pod.deletion or _is_marked_orphan(self._index, pod):
            return None
        return self._index.build_entry(pod.adjust_clock_skew(self._now), pod.termination)


def depends_on_other_pods(index: ClusterIndex, decision: Decision) -> bool:
    """Return True if `decision` relies on a pod count or on the state of the pod's siblings."""
    entry = index.waiting_for_owner.get(decision.pod.uid)
    return decision.rule in CAP_RULES or (entry is not None and entry.waits_for_siblings)


def has_unfinished_sibling(index: ClusterIndex, pod: Pod) -> bool:
    """Return True if `pod` must wait for an unfinished pod of the same owner. Takes O(1) time."""
    entry = index.waiting_for_owner.get(pod.uid)
    if not (entry and entry.waits_for_siblings and pod.owner):
        return False
    siblings = index.owner_index.siblings[pod.owner]
    return siblings.unfinished_count > 0 and not _is_marked_orphan(index, entry.pod)


def _is_marked_orphan(index: ClusterIndex, pod: Pod) -> bool:
    """Return True if the node is missing and podgc or PodGC has already failed the pod."""
    is_marked = pod.termination is not None and pod.termination.disruption_reason == POD_GC_REASON
    return is_marked and index.is_node_missing(pod.node)


def find_deletable_owners(
    index: ClusterIndex, owners: Iterable[Pod], uids_to_delete: Container[str]
) -> list[Pod]:
    """Return the `owners` whose dependents are all in `uids_to_delete` or in the result.

    Each pod is listed after its dependents. Pods in an ownership cycle are never listed.
    """
    candidates = {pod.uid: pod for pod in owners}
    blocking_uids = {
        uid: {p.uid for p in index.owner_index.iter_dependents(pod) if p.uid not in uids_to_delete}
        for uid, pod in candidates.items()
    }
    deletable = [candidates[uid] for uid, blocking in blocking_uids.items() if not blocking]
    for pod in deletable:
        for uid in pod.metadata.owner_pod_uids:
            if pod.uid in blocking_uids.get(uid, ()):
                blocking_uids[uid].remove(pod.uid)
                if not blocking_uids[uid]:
                    deletable.append(candidates[uid])
    return deletable
