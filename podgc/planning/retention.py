"""The rules for finished pods: TTLs, and the owner, namespace and `threshold` caps."""

import sys
from collections.abc import Iterable

from podgc.model import Rule
from podgc.planning.decisions import Decision, Plan
from podgc.planning.guards import Guards
from podgc.planning.headroom import RetainedPods, plan_headroom
from podgc.planning.index import ClusterIndex
from podgc.planning.ranking import Ranking
from podgc.planning.resolved_policy import RetentionEntry
from podgc.util.time import NEVER

# Every forced delete is incomplete for a few milliseconds. After this long it was interrupted.
_INTERRUPTED_AFTER_SECONDS = 1


def plan_retention(index: ClusterIndex, now: float) -> Plan:
    """Return the plan for the rules `ttl`, `owner-cap`, `namespace-cap` and `terminated`."""
    guards = Guards(index, now)
    interrupted, next_interrupted_at = _find_interrupted_deletes(index, now, guards)
    with index.open_ranking(now) as (ranking, reorder_at):
        plan, retained = _apply_limits(index, now, guards, ranking, interrupted)
        if index.finished_count - len(plan.deletions) > index.max_finished_count:
            plan_headroom(index, now, guards, retained, plan, {e.uid for e in interrupted})
    plan.requeue_by(reorder_at, next_interrupted_at, guards.requeue_at)
    return plan


def _find_interrupted_deletes(
    index: ClusterIndex, now: float, guards: Guards
) -> tuple[list[RetentionEntry], float]:
    """Return the terminating pods that the rules evaluate again, and when that list may grow.

    Without a kubelet, nothing else would complete their deletion.
    """
    interrupted, next_at = [], NEVER
    for entry in index.iter_incomplete_deletes(now):
        deadline = entry.pod.deletion.deadline if entry.pod.deletion else NEVER
        ready_at = max(deadline + _INTERRUPTED_AFTER_SECONDS, guards.get_ready_time(entry))
        if ready_at <= now:
            interrupted.append(entry)
        else:
            next_at = min(next_at, ready_at)
    return interrupted, next_at


def _apply_limits(
    index: ClusterIndex,
    now: float,
    guards: Guards,
    ranking: Ranking,
    interrupted: list[RetentionEntry],
) -> tuple[Plan, RetainedPods]:
    """Scan `ranking` from the highest rank, and retain each unexpired pod that fits all caps.

    Only retained pods count toward a cap, so no deletion changes the decision for another pod.
    """
    namespace_cap, threshold = index.resolved_policy.namespace_cap, index.resolved_policy.threshold
    # The rule `orphaned` deletes these pods, so they count toward no cap.
    orphans = index.get_retained_orphans(now)
    candidates, requeue_at = ranking.get_candidates(now, list(orphans.values()))
    omitted_count = len(ranking.entries) - len(candidates)
    if interrupted:
        # The ranking's indexes do not count these pods, so every pod is a candidate.
        candidates, omitted_count = sorted([*ranking.entries, *interrupted]), 0
    capacity = (int(threshold.value) if threshold else sys.maxsize) - omitted_count
    max_per_namespace = int(namespace_cap.value) if namespace_cap else sys.maxsize
    owner_counts: dict[str, int] = {}
    namespace_counts: dict[str, int] = {}
    deletions, waiting, owner_deletions, retained, retained_interrupted = [], [], [], [], []
    for entry in reversed(candidates):
        if orphans and entry.uid in orphans:
            continue
        cap, expires_at = entry.owner_cap, entry.expires_at
        if expires_at <= now:
            decision = Decision(entry.pod, Rule.TTL, entry.ttl)
        elif cap and (owner_count := owner_counts.get(entry.owner_group, 0)) >= cap.value:
            decision = Decision(entry.pod, Rule.OWNER_CAP, cap)
        elif (
            namespace_count := namespace_counts.get(entry.namespace, 0)
        ) >= max_per_namespace and entry.is_owner_trusted:
            decision = Decision(entry.pod, Rule.NAMESPACE_CAP, namespace_cap)
        elif capacity <= 0:
            decision = Decision(entry.pod, Rule.TERMINATED, threshold)
        else:
            requeue_at = min(requeue_at, expires_at)
            if interrupted and entry.pod.deletion:
                retained_interrupted.append(entry)
                continue
            capacity -= 1
            retained.append(entry)
            namespace_counts[entry.namespace] = namespace_count + entry.is_owner_trusted
            if cap:
                owner_counts[entry.owner_group] = owner_count + 1
            continue
        ready_at = guards.get_ready_time(entry) if entry.waits_for_siblings else entry.ready_at
        if ready_at > now:
            waiting.append(decision)
            requeue_at = min(requeue_at, ready_at)
        elif index.owner_index.dependents and index.owner_index.has_dependents(entry.pod):
            owner_deletions.append(decision)
        else:
            deletions.append(decision)
    all_retained: Iterable[RetentionEntry] = reversed(retained)
    if omitted_count:
        matched_uids = {entry.uid for entry in candidates} - {entry.uid for entry in retained}
        all_retained = (entry for entry in ranking.entries if entry.uid not in matched_uids)
    return (
        Plan(deletions[::-1], waiting, owner_deletions[::-1], requeue_at),
        RetainedPods(all_retained, omitted_count + len(retained), retained_interrupted[::-1]),
    )
