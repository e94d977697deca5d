"""The order in which caps delete pods, indexed so that a plan visits only candidates."""

from bisect import bisect_left, bisect_right, insort
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable
from operator import attrgetter

from podgc.planning.decisions import Limit
from podgc.planning.resolved_policy import RANKS, ResolvedPolicy, RetentionEntry
from podgc.util.time import NEVER

_get_expiry = attrgetter("expires_at")
_get_rank_and_finish = attrgetter("rank", "finished_at")
# If a larger fraction of the pods are candidates, scanning all is faster than sorting those.
_MAX_CANDIDATE_FRACTION = 1 / 8


class _CapGroups:
    """Groups the pods that share a cap, by owner or by namespace. Each group is sorted by rank."""

    def __init__(
        self,
        get_key: Callable[[RetentionEntry], str],
        get_cap: Callable[[RetentionEntry], Limit | None],
        sorted_entries: Iterable[RetentionEntry],
    ) -> None:
        """`get_key` returns an empty string for a pod that the cap does not count."""
        self._get_key, self._get_cap = get_key, get_cap
        self._groups: dict[str, list[RetentionEntry]] = defaultdict(list)
        for entry in filter(get_key, sorted_entries):
            self._groups[get_key(entry)].append(entry)
        self.over_cap = {k: group for k, group in self._groups.items() if self._exceeds_cap(group)}

    def add(self, entry: RetentionEntry) -> None:
        if key := self._get_key(entry):
            insort(group := self._groups[key], entry)
            if self._exceeds_cap(group):
                self.over_cap[key] = group

    def remove(self, entry: RetentionEntry) -> None:
        if key := self._get_key(entry):
            group = self._groups[key]
            del group[bisect_left(group, entry)]
            if not group:
                del self._groups[key]
            elif not self._exceeds_cap(group):
                self.over_cap.pop(key, None)

    def _exceeds_cap(self, group: list[RetentionEntry]) -> bool:
        cap = self._get_cap(group[0])
        return cap is not None and len(group) > cap.value


class Ranking:
    """The unprotected finished pods. A cap deletes from the start of `entries`."""

    def __init__(self, policy: ResolvedPolicy, entries: Collection[RetentionEntry]) -> None:
        self._policy = policy
        self.entries = sorted(entries)
        # Both are empty until `build_indexes`. A report plans only once, so it needs neither.
        self._by_expiry: list[RetentionEntry] = []
        self._caps: list[_CapGroups] = []

    def build_indexes(self) -> None:
        """Index the entries by expiry time and by cap, so that `get_candidates` can omit pods."""
        if self._caps:
            return
        self._by_expiry = sorted(self.entries, key=_get_expiry)
        self._caps = [_CapGroups(attrgetter("owner_group"), attrgetter("owner_cap"), self.entries)]
        if cap := self._policy.namespace_cap:
            self._caps.append(_CapGroups(attrgetter("namespace"), lambda _: cap, self.entries))

    def add(self, entry: RetentionEntry) -> None:
        insort(self.entries, entry)
        if self._caps:
            insort(self._by_expiry, entry, key=_get_expiry_key)
            for groups in self._caps:
                groups.add(entry)

    def remove(self, entry: RetentionEntry) -> None:
        del self.entries[bisect_left(self.entries, entry)]
        if self._caps:
            key = _get_expiry_key(entry)
            del self._by_expiry[bisect_left(self._by_expiry, key, key=_get_expiry_key)]
            for groups in self._caps:
                groups.remove(entry)

    def get_candidates(
        self, now: float, required: list[RetentionEntry]
    ) -> tuple[list[RetentionEntry], float]:
        """Return the sorted entries to evaluate, and the earliest expiry time of the others.

        The entries include `required`, the expired pods and every pod under an exceeded owner or
        namespace cap, and the pods over `threshold`. No rule matches an omitted pod.
        """
        if not self._caps:
            return self.entries, NEVER
        total, threshold = len(self.entries), self._policy.threshold
        expired_count = bisect_right(self._by_expiry, now, key=_get_expiry)
        excess = max(total - int(threshold.value), 0) if threshold else 0
        over_cap = [group for groups in self._caps for group in groups.over_cap.values()]
        count = len(required) + expired_count + excess + sum(map(len, over_cap))
        if count > total * _MAX_CANDIDATE_FRACTION:
            return self.entries, NEVER
        parts = required, self._by_expiry[:expired_count], self.entries[:excess], *over_cap
        candidates = {entry.uid: entry for part in parts for entry in part}
        next_expiry = self._by_expiry[expired_count].expires_at if expired_count < total else NEVER
        return sorted(candidates.values()), next_expiry

    def find_finished_after(self, now: float) -> list[RetentionEntry]:
        """Return the entries whose finish time is in the future, as with a fast node clock."""
        entries = []
        for rank in RANKS:
            start = bisect_right(self.entries, (rank, now), key=_get_rank_and_finish)
            end = bisect_right(self.entries, (rank, NEVER), key=_get_rank_and_finish)
            entries += self.entries[start:end]
        return entries


def _get_expiry_key(entry: RetentionEntry) -> tuple[float, RetentionEntry]:
    return entry.expires_at, entry
