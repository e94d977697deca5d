"""The pods at one point in time, indexed so that verifying a cap needs no full scan."""

from bisect import bisect_left, bisect_right, insort
from collections import defaultdict


class PodIndex:
    def __init__(self, caps, counts_towards_caps=lambda pod: True):
        self.pods = {}
        # Includes terminating and protected pods.
        self.finished_count = 0
        self.caps, self._counts_towards_caps = caps, counts_towards_caps
        # Owner UID -> pod key -> pod.
        self._owned = defaultdict(dict)
        # The sorted, non-empty list of sort keys for each group that `_get_group_key` returns.
        self._sort_keys = {}

    def put(self, key, pod):
        """Store `pod` under `key`, or remove the key if `pod` is None. Return the previous pod."""
        if previous := self.pods.pop(key, None):
            self._remove_from_index(previous)
        if pod:
            self.pods[key] = pod
            self._add_to_index(pod)
        return previous

    def get_siblings(self, pod):
        return self._owned.get(pod.owner, {}).values()

    def get_dependents(self, pod):
        return [other for other in self._owned.get(pod.uid, {}).values() if other.grace is None]

    def find_exceeded_cap(self, pod, now):
        return next(self.iter_exceeded_caps(pod, now), None)

    def iter_exceeded_caps(self, pod, now):
        """Yield each cap that pods ranking above `pod` fill.

        A pod that a TTL or a narrower cap deletes does not count.
        """
        owner_count, namespace_count, total_count = self.count_higher_ranking(pod, now)
        if pod.owner and owner_count >= self.caps.owner and not pod.is_exempt:
            yield "owner-cap"
        if namespace_count >= self.caps.namespace and not pod.is_exempt:
            yield "namespace-cap"
        if total_count >= self.caps.threshold:
            yield "terminated"

    def count_higher_ranking(self, pod, now):
        """Count the pods above `pod` under its owner's cap, its namespace's, and the threshold."""
        caps, sort_key = self.caps, get_sort_key(pod)
        by_owner, exempt_count = defaultdict(int), 0
        for (namespace, owner, outcome, ttl, is_exempt), sort_keys in self._sort_keys.items():
            if is_exempt:
                exempt_count += len(sort_keys) - bisect_right(sort_keys, sort_key)
                continue
            last_expired = (_get_outcome_rank(outcome), now - ttl, "~")
            higher_count = len(sort_keys) - bisect_right(sort_keys, max(sort_key, last_expired))
            by_owner[namespace, owner, outcome] += higher_count
        by_namespace = defaultdict(int)
        for (namespace, owner, _), higher_count in by_owner.items():
            by_namespace[namespace] += min(higher_count, caps.owner) if owner else higher_count
        return (
            by_owner[pod.namespace, pod.owner, pod.outcome],
            by_namespace[pod.namespace],
            exempt_count
            + sum(min(higher_count, caps.namespace) for higher_count in by_namespace.values()),
        )

    def _add_to_index(self, pod):
        self.finished_count += bool(pod.outcome)
        if pod.owner:
            self._owned[pod.owner][pod.key] = pod
        if pod.is_retained and self._counts_towards_caps(pod):
            insort(self._sort_keys.setdefault(_get_group_key(pod), []), get_sort_key(pod))

    def _remove_from_index(self, pod):
        self.finished_count -= bool(pod.outcome)
        if pod.owner:
            del self._owned[pod.owner][pod.key]
        if pod.is_retained and self._counts_towards_caps(pod):
            sort_keys = self._sort_keys[_get_group_key(pod)]
            del sort_keys[bisect_left(sort_keys, get_sort_key(pod))]
            if not sort_keys:
                del self._sort_keys[_get_group_key(pod)]


def _get_group_key(pod):
    return pod.namespace, pod.owner, pod.outcome, pod.ttl, pod.is_exempt


def get_sort_key(pod):
    """Return the sort key of `pod` in the ranking. The lowest is deleted first."""
    return _get_outcome_rank(pod.outcome), pod.finished_at, pod.name, pod.namespace


def _get_outcome_rank(outcome):
    return outcome != "Disrupted"
