"""Builds the complete plan from the node rules, retention and remedies."""

from collections.abc import Container

from podgc.model import NODE_RULES, Rule
from podgc.planning.decisions import Action, Decision, Plan
from podgc.planning.guards import Guards, find_deletable_owners
from podgc.planning.index import ClusterIndex
from podgc.planning.retention import plan_retention
from podgc.planning.stuck import plan_remedies


def build_plan(index: ClusterIndex, now: float) -> Plan:
    """Return the plan at `now`. Executing part of it and planning again retains the same pods."""
    retention, remedies = plan_retention(index, now), plan_remedies(index, now)
    if remedies.deletions:
        # Retention and a remedy can both match an interrupted delete on an unreachable node.
        resumed = {decision.pod.uid for decision in retention.deletions if decision.pod.deletion}
        remedies.deletions = [d for d in remedies.deletions if d.pod.uid not in resumed]
    parts = plan_node_rules(index, now), retention, remedies
    deletions = [decision for part in parts for decision in part.deletions]
    waiting = [decision for part in parts for decision in part.waiting]
    if owners := [decision for part in parts for decision in part.owner_deletions]:
        deletable, blocked = split_owners(index, owners, {d.pod.uid for d in deletions})
        deletions += deletable
        waiting += blocked
    return Plan(deletions, waiting, requeue_at=min(part.requeue_at for part in parts))


def split_owners(
    index: ClusterIndex, owners: list[Decision], uids_to_delete: Container[str]
) -> tuple[list[Decision], list[Decision]]:
    """Return the `owners` that are deletable after `uids_to_delete`, in order, and the rest."""
    by_uid = {decision.pod.uid: decision for decision in owners}
    deletable = find_deletable_owners(index, (d.pod for d in owners), uids_to_delete)
    return [by_uid.pop(pod.uid) for pod in deletable], list(by_uid.values())


def plan_node_rules(index: ClusterIndex, now: float) -> Plan:
    """Return the plan for the rules `out-of-service`, `orphaned` and `unscheduled`."""
    guards, plan = Guards(index, now), Plan()
    for pod, rule in index.iter_node_rule_matches():
        if index.get_protection(pod):
            continue
        limit, ready_at = None, now
        if rule is Rule.ORPHANED:
            limit, ready_at = index.resolved_policy.quarantine, guards.get_orphan_ready_time(pod)
        action = Action.DELETE if pod.termination else Action.FAIL_AND_DELETE
        decision = Decision(pod.adjust_clock_skew(now), rule, limit, action)
        if ready_at > now:
            plan.waiting.append(decision)
            plan.requeue_by(ready_at)
        elif index.owner_index.has_dependents(pod):
            plan.owner_deletions.append(decision)
        else:
            plan.deletions.append(decision)
        if decision.pod is not pod:
            # The clock skew adjustment ends at the reported finish time.
            plan.requeue_by(pod.finished_at)
    plan.requeue_by(guards.requeue_at)
    for decisions in (plan.deletions, plan.owner_deletions):
        decisions.sort(key=lambda d: (NODE_RULES.index(d.rule), d.pod.namespace, d.pod.name))
    return plan
