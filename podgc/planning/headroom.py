"""Keeps the number of finished pods below the threshold of PodGC in kube-controller-manager.

Above that threshold PodGC deletes the oldest finished pods, including those that podgc protects.
"""

import math
from collections.abc import Iterable
from itertools import chain, islice

from msgspec import Struct

from podgc.model import Rule
from podgc.planning.decisions import Decision, Plan
from podgc.planning.guards import Guards, find_deletable_owners
from podgc.planning.index import ClusterIndex
from podgc.planning.resolved_policy import RetentionEntry
from podgc.util.time import NEVER

# A pod that has waited this long for its owner needs headroom, like a protected pod.
_LONG_WAIT_SECONDS = 3600
# A terminating pod is not counted for this long. Otherwise every deletion that a finalizer
# delays would cause another deletion.
_TERMINATING_GRACE_SECONDS = 60


class RetainedPods(Struct, frozen=True):
    """The finished pods that no TTL or cap matches, lowest rank first."""

    entries: Iterable[RetentionEntry]
    count: int
    # Pods whose delete was interrupted. They are deleted first, and are not part of `count`.
    interrupted: list[RetentionEntry]


def plan_headroom(
    index: ClusterIndex,
    now: float,
    guards: Guards,
    retained: RetainedPods,
    plan: Plan,
    interrupted_uids: set[str],
) -> None:
    """Add the lowest-ranked `retained` pods to `plan` until `max_finished_count` is met."""
    is_needed = bool(index.headroom_uids) or _check_long_waits(index, now, guards, plan)
    if not (is_needed or index.never_expiring):
        return
    to_delete = _collect_uncounted_uids(index, now, plan) - interrupted_uids
    excess = index.finished_count - index.max_finished_count - len(plan.deletions) - len(to_delete)
    # Adding a large backlog to `to_delete` is slow, so do it only if the result is used.
    if index.owner_index.dependents or not is_needed:
        to_delete.update(decision.pod.uid for decision in plan.deletions)
        owners = find_deletable_owners(index, (d.pod for d in plan.owner_deletions), to_delete)
        to_delete.update(pod.uid for pod in owners)
        excess -= len(owners)
    extra, policy = Plan(), index.resolved_policy
    # Half of `threshold` is reserved for unprotected pods, however many pods are protected.
    max_count = max(retained.count - math.ceil(policy.policy.threshold / 2), 0)
    for entry in chain(retained.interrupted, islice(retained.entries, max_count)):
        if excess <= 0:
            break
        decision = Decision(entry.pod, Rule.TERMINATED, policy.cluster_threshold)
        if (ready_at := guards.get_ready_time(entry)) > now:
            extra.waiting.append(decision)
            plan.requeue_by(ready_at)
            continue
        if index.owner_index.has_dependents(entry.pod):
            extra.owner_deletions.append(decision)
            if any(p.uid not in to_delete for p in index.owner_index.iter_dependents(entry.pod)):
                continue
        else:
            extra.deletions.append(decision)
        to_delete.add(entry.uid)
        excess -= 1
    # Headroom for the pods with a TTL of `never` is useless if it would delete all of them.
    if is_needed or not to_delete.issuperset(index.never_expiring):
        plan.deletions += extra.deletions
        plan.waiting += extra.waiting
        plan.owner_deletions += extra.owner_deletions


def reclassify_for_headroom(index: ClusterIndex, due: list[Decision]) -> list[Decision]:
    """Return `due`, with the rule `terminated` on as many decisions as headroom requires.

    During an outage of the archive store, that is the only retention rule that deletes pods.
    """
    excess = index.finished_count - index.max_finished_count
    excess -= sum(decision.rule is Rule.TERMINATED for decision in due)
    if excess <= 0 or not (index.headroom_uids or index.never_expiring):
        return due
    decisions, limit = list(due), index.resolved_policy.cluster_threshold
    positions = (i for i, decision in enumerate(due) if decision.rule is not Rule.TERMINATED)
    for position in islice(positions, int(excess)):
        decisions[position] = Decision(due[position].pod, Rule.TERMINATED, limit)
    return decisions


def _check_long_waits(index: ClusterIndex, now: float, guards: Guards, plan: Plan) -> bool:
    """Return True if a pod whose wait has no known end has waited for _LONG_WAIT_SECONDS.

    Otherwise, requeue `plan` for the time at which that becomes true.
    """
    for entry in index.waiting_for_owner.values():
        if guards.get_ready_time(entry) == NEVER:
            long_at = entry.pod.adjust_clock_skew(now).result_visible_at + _LONG_WAIT_SECONDS
            if long_at <= now:
                return True
            plan.requeue_by(long_at)
    return False


def _collect_uncounted_uids(index: ClusterIndex, now: float, plan: Plan) -> set[str]:
    """Return the UIDs of the finished pods that a node rule matches or that were just deleted.

    Also requeue `plan` for when a terminating pod is counted again.
    """
    uids = {pod.uid for pod, _ in index.iter_node_rule_matches() if pod.termination}
    for uid, pod in index.stuck_candidates.items():
        if pod.termination and pod.deletion:
            counted_at = pod.deletion.deadline + _TERMINATING_GRACE_SECONDS
            if counted_at > now:
                uids.add(uid)
                plan.requeue_by(counted_at)
    return uids
