"""Verifies deletions for headroom below `clusterThreshold`. Independent of podgc's code."""

import math
from collections.abc import Callable
from dataclasses import dataclass

from tests.chaos.pod_index import get_sort_key
from tests.chaos.policy import JOB_TRACKING_FINALIZER

_LONG_OWNER_WAIT_SECONDS = 3600


@dataclass(frozen=True)
class HeadroomOracle:
    """Decides for one write, given a clock that shows a time from `earliest` to `latest`."""

    earliest: float
    latest: float
    # Maps a Namespace's name to the states that podgc may have cached: True with `podgc/keep`,
    # False without it, None if it did not exist.
    get_namespace_states: Callable[[str], set]

    def is_needed(self, pod_index):
        """Whether there are too many finished pods, and one of them justifies headroom."""
        return pod_index.finished_count > pod_index.caps.max_finished_count and any(
            self._justifies_headroom(pod, pod_index) for pod in pod_index.pods.values()
        )

    def allows_delete(self, pod, pod_index):
        if not self.is_needed(pod_index):
            return False
        # An interrupted delete is completed first, and does not reduce the retained pods.
        if pod.is_delete_incomplete:
            return True
        *_, higher_count = pod_index.count_higher_ranking(pod, self.earliest)
        if higher_count < pod_index.caps.min_retained_count:
            return False
        lower_keys = {
            other.key
            for other in pod_index.pods.values()
            if other.is_retained
            and get_sort_key(other) < get_sort_key(pod)
            and self._is_certainly_deletable(other, pod_index)
        }
        if pod_index.finished_count - len(lower_keys) <= pod_index.caps.max_finished_count:
            return False
        # A TTL of `never` does not justify headroom if that pod is itself among the deleted pods.
        return any(
            self._justifies_headroom(other, pod_index)
            if other.key != pod.key
            else self._is_protected(other)
            for other in pod_index.pods.values()
            if other.key not in lower_keys
        )

    def _justifies_headroom(self, pod, pod_index):
        if not pod.outcome or pod.grace is not None or pod.is_mirror:
            return False
        if self._is_protected(pod) or pod.ttl == math.inf:
            return True
        has_unfinished_sibling = pod.is_in_gang and not all(
            sibling.outcome for sibling in pod_index.get_siblings(pod)
        )
        is_waiting = has_unfinished_sibling or JOB_TRACKING_FINALIZER in pod.finalizers
        return is_waiting and self.latest >= pod.result_visible_at + _LONG_OWNER_WAIT_SECONDS

    def _is_protected(self, pod):
        return pod.keep or pod.is_tracked or True in self.get_namespace_states(pod.namespace)

    def _is_certainly_deletable(self, pod, pod_index):
        """Whether no guard can protect `pod`, so that it is deleted before higher-ranking pods."""
        if pod.is_in_gang or pod.is_tracked or pod.finalizers or pod_index.get_dependents(pod):
            return False
        is_old_enough = self.earliest >= pod.result_visible_at + pod.min_age
        return is_old_enough and self.get_namespace_states(pod.namespace) == {False}
