"""Finds the overrides or remedies whose `match` selects a pod, without a linear search.

A set of matches is a bit mask, with one bit per match. Each key of `match` yields the mask of the
matches that reject the pod. The lowest remaining bit is the first match.
"""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from functools import lru_cache, reduce
from operator import or_

from msgspec import UnsetType

from podgc.kube.selectors import Requirement, Selector
from podgc.model import Pod, Termination
from podgc.policy.schema import Match, compile_patterns

_memoize = lru_cache(8192)


class Matcher:
    def __init__(self, matches: Sequence[Match]) -> None:
        self._full_mask = (1 << len(matches)) - 1
        self._kinds = _ValueIndex(_normalize_names(m.owner_kinds) for m in matches)
        self._reasons = _ValueIndex(_normalize_names(m.reasons) for m in matches)
        self._exit_codes = _ValueIndex(m.exit_codes or () for m in matches)
        self._namespaces = _ValueIndex(m.namespaces or () for m in matches)
        self._labels = _SelectorIndex([m.selector for m in matches])
        self._annotations = _SelectorIndex([m.annotations for m in matches])
        # The namespace patterns with a wildcard, keyed by the text before the first wildcard.
        self._wildcards: dict[str, list[tuple[str, Callable[[str], object]]]] = defaultdict(list)
        for pattern in {pattern for m in matches for pattern in m.namespaces or ()}:
            prefix, has_wildcard, _ = pattern.replace("?", "*").partition("*")
            if has_wildcard:
                self._wildcards[prefix].append((pattern, compile_patterns((pattern,)).match))
        self._get_namespace_rejections = _memoize(self._reject_by_namespace)
        self._get_kind_rejections = _memoize(self._reject_by_kind)
        self._get_termination_rejections = _memoize(self._reject_by_termination)

    def find_first_match(self, pod: Pod) -> int:
        """Return the 1-based position of the first match that selects `pod`, or 0 if none does."""
        mask = self._full_mask and self._compute_match_mask(pod)
        return (mask & -mask).bit_length()

    def iter_matches(self, pod: Pod) -> Iterator[int]:
        """Yield the 0-based index of each match that selects `pod`, in order."""
        mask = self._compute_match_mask(pod)
        while mask:
            yield (mask & -mask).bit_length() - 1
            mask &= mask - 1

    def _compute_match_mask(self, pod: Pod) -> int:
        """Return a bit mask with one bit set for each match that selects `pod`."""
        mask = self._full_mask & ~self._get_namespace_rejections(pod.namespace)
        if mask & self._kinds.mask:
            mask &= ~self._get_kind_rejections(pod.owner.full_kind if pod.owner else "")
        if mask & (self._reasons.mask | self._exit_codes.mask):
            mask &= ~self._get_termination_rejections(pod.termination)
        if mask & self._labels.mask:
            mask &= ~self._labels.get_rejections(pod.metadata.labels)
        if mask & self._annotations.mask:
            mask &= ~self._annotations.get_rejections(pod.metadata.annotations)
        return mask

    def _reject_by_namespace(self, namespace: str) -> int:
        patterns = [
            pattern
            for length in range(len(namespace) + 1)
            for pattern, is_match in self._wildcards.get(namespace[:length], ())
            if is_match(namespace)
        ]
        return self._namespaces.get_rejections([namespace, *patterns])

    def _reject_by_kind(self, full_kind: str) -> int:
        return self._kinds.get_rejections([full_kind.lower(), full_kind.lower().partition(".")[0]])

    def _reject_by_termination(self, termination: Termination | None) -> int:
        if termination is None:
            return self._reasons.mask | self._exit_codes.mask
        reasons = [termination.reason, termination.disruption_reason]
        # The kubelet kills a native sidecar when the pod ends, so its exit code and the reasons
        # Error and Completed say nothing about the pod. Other reasons, such as OOMKilled, count.
        for exit in termination.exits:
            if not (exit.sidecar and exit.reason in ("Error", "Completed")):
                reasons.append(exit.reason)
        codes = (exit.code for exit in termination.exits if not exit.sidecar)
        by_reason = self._reasons.get_rejections(map(str.lower, reasons))
        return by_reason | self._exit_codes.get_rejections(codes)


class _ValueIndex:
    """Indexes a key such as `reasons`, which selects the pods with any of the listed values."""

    def __init__(self, values_per_match: Iterable[Iterable[Hashable]]) -> None:
        self._masks: dict[Hashable, int] = defaultdict(int)
        for position, values in enumerate(values_per_match):
            for value in values:
                self._masks[value] |= 1 << position
        # A bit mask of the matches that set this key.
        self.mask = _combine_masks(self._masks.values())

    def get_rejections(self, values: Iterable[Hashable]) -> int:
        """Return the mask of the matches that set this key, but list none of `values`."""
        return self.mask & ~_combine_masks(self._masks.get(value, 0) for value in values)


class _SelectorIndex:
    """Indexes the requirements of label or annotation selectors by the key that each one tests."""

    def __init__(self, selectors: Sequence[Selector | UnsetType]) -> None:
        self._requirements: dict[str, list[tuple[Requirement, int]]] = defaultdict(list)
        # A bit mask of the matches that have a selector.
        self.mask = 0
        for position, selector in enumerate(selectors):
            for requirement in selector.requirements if selector else ():
                self._requirements[requirement.key].append((requirement, 1 << position))
                self.mask |= 1 << position
        self._absence_masks = {key: self._reject_by_value(key, None) for key in self._requirements}
        self._get_value_rejections = _memoize(self._reject_by_value)
        self._get_absence_rejections = _memoize(self._reject_by_absent_keys)

    def get_rejections(self, values: Mapping[str, str]) -> int:
        """Return the mask of the matches with a requirement that `values` does not satisfy."""
        mask = self._get_absence_rejections(tuple(values))
        for key, value in values.items():
            mask |= self._get_value_rejections(key, value)
        return mask

    def _reject_by_value(self, key: str, value: str | None) -> int:
        requirements = self._requirements.get(key, ())
        return _combine_masks(bit for each, bit in requirements if not each.matches_value(value))

    def _reject_by_absent_keys(self, present: tuple[str, ...]) -> int:
        return _combine_masks(m for key, m in self._absence_masks.items() if key not in present)


def _normalize_names(names: tuple[str, ...] | UnsetType) -> list[str]:
    return [name.strip().lower() for name in names or ()]


def _combine_masks(masks: Iterable[int]) -> int:
    return reduce(or_, masks, 0)
