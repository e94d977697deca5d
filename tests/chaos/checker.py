"""Verifies a chaos run against etcd's history. Independent of podgc's code.

Every change that the workload did not make is attributed to podgc, and is verified against the pod
version that it actually modified. A deletion is valid if a rule matched the pod, and no guard
protected it, at some time after the pod's last change and at most MAX_STALENESS_SECONDS before
podgc sent the write. `remedy_checker` verifies remedies.
"""

import contextlib
import functools
import math
from collections import Counter, defaultdict
from dataclasses import dataclass, field

from tests.chaos.headroom import HeadroomOracle
from tests.chaos.history import JOB, NAMESPACE, NODE, POD
from tests.chaos.oracle import find_deletion_rule, get_node_rule
from tests.chaos.pod_index import PodIndex
from tests.chaos.policy import MAX_STALENESS_SECONDS, NAMESPACE_DELAY_SECONDS, QUARANTINE_SECONDS
from tests.chaos.remedy_checker import RemedyContext, WriteKind, classify_write, match_remedy
from tests.chaos.states import PodState

# The time that podgc may take to observe a change through a healthy watch.
_WATCH_DELAY_SECONDS = 1
# The time that a watch may still lag after a fault has ended.
_WATCH_RECOVERY_SECONDS = 5
# The maximum time between a live read and the write that depends on it.
_MAX_LIVE_READ_AGE_SECONDS = 3
_DELETES = (WriteKind.DELETE, WriteKind.FORCED_DELETE)
_INDIRECT_DELETES = (WriteKind.GRACEFUL_DELETE, WriteKind.RELEASE)
NODE_RULES = ("orphaned", "out-of-service", "unscheduled")


@dataclass
class RunLog:
    """What the workload and the fault injection did. Timestamps are from `time.time()`."""

    # The revisions of the workload's pod writes, and the UIDs of the pods that it removed.
    revisions: set = field(default_factory=set)
    removed_uids: set = field(default_factory=set)
    # By node name: the (created, deleted) spans during which the node certainly existed.
    node_lifetimes: dict = field(default_factory=lambda: defaultdict(list))
    # The (start, end) spans in which a watch of podgc was stalled without an error.
    stall_spans: list = field(default_factory=list)
    # By pod key: the (sent, answered) times of each write by podgc.
    writes: dict = field(default_factory=dict)
    # From the audit log: the revisions of the pods that podgc force-deleted.
    force_deleted_revisions: set = field(default_factory=set)
    # Spans in which the archive's store was failing.
    outages: list = field(default_factory=list)


@dataclass(slots=True)
class PodLifecycle:
    """The timeline of one pod, and podgc's part in it."""

    # The pod's last state.
    pod: PodState
    ended_at: float = math.inf
    gone_at: float = math.inf
    is_deleted_by_podgc: bool = False
    # The rule or remedy cause that allowed podgc's last write, and the latest time it was sent.
    rule: str | None = None
    sent_at: float = math.inf
    # True if the threshold or headroom required the deletion during a store outage.
    may_skip_archive: bool = False
    # The latest send time of a remedy's first write, and whether the pod had finished by then.
    remedied_at: float = math.inf
    had_ended: bool = False
    # True if podgc deleted the pod gracefully or removed a finalizer, whoever then removed the pod.
    is_deletion_started_by_podgc: bool = False
    # The number of times that podgc repeated its own interrupted delete.
    repeated_delete_count: int = 0


class Checker:
    def __init__(self, changes, run_log, caps):
        # (pod key, message) pairs.
        self.wrong_deletions = []
        # The keys of the pods that podgc deleted or patched.
        self.modified_keys = set()
        # The number of valid writes, by rule or remedy cause.
        self.rule_counts = Counter()
        # By pod UID.
        self.lifecycles = {}
        self._run_log = run_log
        # Pods on a deleted node count towards the caps, because podgc's node cache may be behind.
        self._pod_index = PodIndex(caps)
        # (change, previous state) for each pod change so far.
        self._pod_changes = []
        # The changes to nodes and Namespaces, by (kind, name).
        self._object_changes = defaultdict(list)
        # The UID of each Job by key, or None once the Job is deleted.
        self._jobs = {}
        self._last_change = {}
        self._keys_being_removed = set()
        for change in changes:
            if change.kind == POD:
                self._replay(change)
            elif change.kind == JOB:
                self._jobs[change.key] = change.state
            else:
                self._object_changes[change.kind, change.key].append(change)

    def _replay(self, change):
        before = self._pod_index.pods.get(change.key)
        pod, write_kind = change.state or before, None
        if not self._is_workload_change(before, change):
            is_forced = (
                self._last_change[change.key].revision in self._run_log.force_deleted_revisions
            )
            write_kind = classify_write(before, change.state, is_force_requested=is_forced)
        lifecycle = self.lifecycles.setdefault(pod.uid, PodLifecycle(pod))
        lifecycle.pod = pod
        lifecycle.is_deletion_started_by_podgc |= write_kind in _INDIRECT_DELETES
        if pod.outcome:
            lifecycle.ended_at = min(lifecycle.ended_at, change.observed_at)
        if not change.state:
            lifecycle.gone_at, lifecycle.is_deleted_by_podgc = (
                change.observed_at,
                write_kind in _DELETES,
            )
        # Deleting a pod can change it three times: status patch, deletionTimestamp and removal.
        # Only the first of these changes is verified.
        is_later_step = write_kind in _DELETES and change.key in self._keys_being_removed
        is_repeated = is_later_step and self._is_repeated_delete(before, change)
        lifecycle.repeated_delete_count += is_repeated
        if write_kind and (is_repeated or not is_later_step):
            self._check_write(before, change, write_kind)
        if write_kind in (WriteKind.FAIL, *_DELETES):
            self._keys_being_removed.add(change.key)
        else:
            self._keys_being_removed.discard(change.key)
        self._pod_index.put(change.key, change.state)
        self._pod_changes.append((change, before))
        self._last_change[change.key] = change

    def _is_repeated_delete(self, before, change):
        """Whether `change` comes from a new request, after an interrupted delete of `before`."""
        interrupted_at = self._last_change[change.key].observed_at
        first_sent, _ = self._get_send_time_bounds(change)
        return before.is_delete_incomplete and first_sent > interrupted_at

    def _is_workload_change(self, before, change):
        if before is None or change.revision in self._run_log.revisions:
            return True
        is_removal = change.state is None or (change.state.grace == 0 and before.grace != 0)
        return is_removal and before.uid in self._run_log.removed_uids

    def _check_write(self, pod, change, write_kind):
        self.modified_keys.add(pod.key)
        first_sent, last_sent = self._get_send_time_bounds(change)
        since, revision = first_sent - MAX_STALENESS_SECONDS, self._last_change[pod.key].revision
        lifecycle = self.lifecycles[pod.uid]
        nodes = self._iter_states(NODE, pod.node, first_sent - _MAX_LIVE_READ_AGE_SECONDS, revision)
        context = RemedyContext(list(nodes), self._jobs.values(), last_sent)
        if rule := match_remedy(write_kind, pod, change.state, context):
            if lifecycle.remedied_at == math.inf:
                lifecycle.remedied_at, lifecycle.had_ended = last_sent, bool(pod.outcome)
        elif write_kind in (WriteKind.FAIL, *_DELETES):
            rule = self._find_matching_rule(pod, revision, first_sent, last_sent)
        # A stalled watch justifies a missed `podgc/keep` for at most MAX_STALENESS_SECONDS.
        observed_until = max(self._get_observed_until(first_sent, NAMESPACE_DELAY_SECONDS), since)
        if all(self._iter_states(NAMESPACE, pod.namespace, observed_until)):
            rule = None
        lifecycle.rule, lifecycle.sent_at = rule, last_sent
        lifecycle.may_skip_archive = self._can_skip_archive(pod, since, revision, last_sent)
        if rule:
            self.rule_counts[rule] += 1
        else:
            message = (
                f"{write_kind.name} at revision {change.revision}, sent at {last_sent:.2f}: {pod}"
            )
            self.wrong_deletions.append((pod.key, message))

    def _find_matching_rule(self, pod, revision, first_sent, last_sent):
        """Return a rule that allowed deleting `pod` in some state that podgc may have seen."""
        since = first_sent - MAX_STALENESS_SECONDS

        def match_node_rule(candidate):
            states = self._iter_states(NODE, candidate.node, since, revision)
            rules = [get_node_rule(candidate, state) for state in states]
            is_early = self._is_quarantined(candidate.node, first_sent, last_sent)
            return next((r for r in rules if r and not (r == "orphaned" and is_early)), None)

        is_due = self._create_headroom_oracle(since, last_sent).allows_delete
        with contextlib.closing(self._iter_past_indexes(since, revision)) as past_indexes:
            rules = (
                find_deletion_rule(pod, pods, match_node_rule, is_due, since, last_sent)
                for pods in past_indexes
            )
            return next(filter(None, rules), None)

    def _create_headroom_oracle(self, since, last_sent):
        # podgc does a live read only of the deleted pod's Namespace. Others may be stale in a
        # stall.
        observed_until = self._get_observed_until(
            since + MAX_STALENESS_SECONDS, MAX_STALENESS_SECONDS
        )

        @functools.cache
        def get_namespace_states(name):
            return set(self._iter_states(NAMESPACE, name, observed_until))

        return HeadroomOracle(since, last_sent, get_namespace_states)

    def _can_skip_archive(self, pod, since, revision, sent):
        sent_from = since + MAX_STALENESS_SECONDS - _WATCH_DELAY_SECONDS
        if not any(start <= sent and sent_from <= end for start, end in self._run_log.outages):
            return False
        headroom = self._create_headroom_oracle(since, sent)
        with contextlib.closing(self._iter_past_indexes(since, revision)) as past_indexes:
            return any(
                "terminated" in pods.iter_exceeded_caps(pod, since) or headroom.is_needed(pods)
                for pods in past_indexes
            )

    def _get_send_time_bounds(self, change):
        """Return the earliest and latest time at which podgc can have sent the write of `change`.

        A proxy or a webhook may have delayed the request.
        """
        writes = [w for w in self._run_log.writes.get(change.key, ()) if w[0] <= change.observed_at]
        last_sent = max((sent for sent, _ in writes), default=change.observed_at)
        in_flight = [
            sent
            for sent, answered in writes
            if answered >= change.observed_at - _WATCH_DELAY_SECONDS
        ]
        return min(in_flight, default=last_sent), last_sent

    def _iter_past_indexes(self, since, revision):
        """Yield the pod index as it is now, and then as it was before each recent change.

        Rewinds to the time `since` or to `revision`, whichever is later. The index is restored when
        the generator is closed.
        """
        undone = []
        try:
            yield self._pod_index
            for change, before in reversed(self._pod_changes):
                if change.observed_at < since or change.revision <= revision:
                    return
                undone.append(change)
                self._pod_index.put(change.key, before)
                yield self._pod_index
        finally:
            for change in reversed(undone):
                self._pod_index.put(change.key, change.state)

    def _iter_states(self, kind, name, since, revision=-1):
        """Yield the states of a node or Namespace, newest first, back to `since` or `revision`.

        No precondition covers these objects, so states after podgc's write are included too.
        """
        for change in reversed(self._object_changes[kind, name]):
            yield change.state
            if change.observed_at < since or change.revision <= revision:
                return
        yield None

    def _get_observed_until(self, sent, delay):
        """Return the time up to which podgc must have observed every change, by the time `sent`."""
        observed_until = sent - delay
        for start, end in reversed(self._run_log.stall_spans):
            if start - delay < observed_until <= end + _WATCH_RECOVERY_SECONDS:
                observed_until = start - delay
        return observed_until

    def _is_quarantined(self, node, first_sent, last_sent):
        """Whether podgc must have observed `node`, and its deletion is still in quarantine."""
        observed_until = self._get_observed_until(first_sent, _WATCH_DELAY_SECONDS)
        return any(
            created_at <= observed_until
            and last_sent - QUARANTINE_SECONDS < deleted_at <= first_sent
            for created_at, deleted_at in self._run_log.node_lifetimes[node]
        )
