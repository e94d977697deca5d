"""Finds stuck pods, and decides what the policy's remedies do with them."""

from collections.abc import Container, Iterator
from itertools import chain

from msgspec import Struct
from msgspec.structs import replace

from podgc.model import (
    JOB_TRACKING_FINALIZER,
    AppState,
    Cause,
    Deletion,
    Node,
    Pod,
    RemedySkip,
    Rule,
    SkipCode,
)
from podgc.planning.decisions import Action, Decision, Limit, Plan, RemedyTarget, StuckFinding
from podgc.planning.guards import Guards
from podgc.planning.index import ClusterIndex
from podgc.planning.resolved_policy import Protection, WaitReason
from podgc.pods import integrations
from podgc.stuck import causes
from podgc.util.time import NEVER

# After its node becomes Ready, a kubelet updates pod statuses within two 10-second sync periods.
_KUBELET_RESYNC_SECONDS = 20
# The default tolerationSeconds: Kubernetes evicts no pod from a node that is down for less.
_NODE_RECOVERY_SECONDS = 300


class StuckPods(Struct, frozen=True):
    # Keyed by pod UID.
    findings: dict[str, StuckFinding]
    # The next time at which a timeout expires, which adds a finding or changes its cause.
    requeue_at: float


class RemedyEvaluation(Struct, frozen=True):
    """The result of the first remedy that matches a stuck pod."""

    limit: Limit
    due_at: float
    # The decision to execute at `due_at`, or the reason why the remedy does not apply.
    result: Decision | Protection | RemedySkip


def find_stuck_pods(index: ClusterIndex, now: float, uids_to_delete: Container[str]) -> StuckPods:
    """Return the pods that are stuck at `now`. Other rules delete those in `uids_to_delete`."""
    findings, requeue_at, guards = {}, NEVER, Guards(index, now)
    for pod in chain(
        index.stuck_candidates.values(),
        (entry.pod for entry in index.waiting_for_owner.values() if entry.waits_for_siblings),
        index.iter_unfinished_on_not_ready_nodes(),
    ):
        is_being_deleted = pod.uid in uids_to_delete
        for finding in iter_stuck_findings(
            index, guards, pod.adjust_clock_skew(now), is_being_deleted=is_being_deleted
        ):
            if finding.stuck_at <= now:
                findings[pod.uid] = finding
                break
            requeue_at = min(requeue_at, finding.stuck_at)
    return StuckPods(findings, requeue_at)


def iter_stuck_findings(
    index: ClusterIndex, guards: Guards, pod: Pod, *, is_being_deleted: bool
) -> Iterator[StuckFinding]:
    """Yield the findings for `pod` by priority, including those with a future `stuck_at`.

    If another rule is about to delete the pod, only a finalizer can make it stuck.
    """
    node = index.nodes.get(pod.node or "")
    if pod.deletion:
        # Finalizers block a scheduled pod only after the force delete that its kubelet sends.
        if pod.metadata.finalizers and (is_being_deleted or pod.deletion.is_forced or not pod.node):
            yield _build_finalizer_finding(guards, pod, pod.deletion)
        elif not is_being_deleted:
            cause = _get_terminating_cause(index, pod, node)
            yield _build_finding(cause, pod.deletion.deadline, f"node {pod.node}")
    elif not is_being_deleted:
        yield from (
            _iter_owner_findings(index, guards, pod)
            if pod.termination
            else _iter_unfinished_findings(index, pod, node)
        )


def _iter_unfinished_findings(
    index: ClusterIndex, pod: Pod, node: Node | None
) -> Iterator[StuckFinding]:
    # Container statuses are stale if the node is missing or not Ready.
    is_stale = index.is_node_missing(pod.node) or (node is not None and not node.ready)
    for stall in pod.diagnostics.stalls if pod.diagnostics else ():
        if not is_stale or stall.cause is causes.PHASE_UNKNOWN:
            detail = stall.detail or (f"node {pod.node}" if pod.node else "")
            yield replace(_build_finding(stall.cause, stall.since, detail), stall=stall)
    is_per_node = pod.metadata.is_mirror or (pod.owner and pod.owner.kind == "DaemonSet")
    if node and node.ready_changed_at and not node.ready and not is_per_node:
        cause = _adapt_advice_to_node(causes.NOT_EVICTED, node)
        since = pod.diagnostics.progressed_at if pod.diagnostics else node.ready_changed_at
        yield StuckFinding(cause, since, node.ready_changed_at + cause.timeout, f"node {node.name}")


def _iter_owner_findings(index: ClusterIndex, guards: Guards, pod: Pod) -> Iterator[StuckFinding]:
    owner, last_active_at = str(pod.owner or "no owner"), guards.get_owner_last_active(pod.owner)
    has_pending_ack = pod.termination and pod.termination.pending_ack
    if pod.owner and pod.owner.is_stateful_set:
        yield _build_finding(causes.NOT_REPLACED, pod.finished_at, owner)
    elif last_active_at == NEVER:
        entry = index.waiting_for_owner.get(pod.uid)
        if entry and entry.waits_for_siblings and entry.is_owner_trusted:
            yield _build_finding(causes.SIBLING_UNFINISHED, pod.finished_at, owner)
    elif has_pending_ack and guards.get_waits(pod).get(WaitReason.OWNER) == NEVER:
        # Some owners record results only after their last pod finishes, so count from then.
        stuck_at = max(pod.finished_at, last_active_at) + causes.OWNER_ACK_PENDING.timeout
        yield StuckFinding(causes.OWNER_ACK_PENDING, pod.finished_at, stuck_at, owner)


def _build_finding(cause: Cause, since: float, detail: str) -> StuckFinding:
    return StuckFinding(cause, since, since + cause.timeout, detail)


def _build_finalizer_finding(guards: Guards, pod: Pod, deletion: Deletion) -> StuckFinding:
    cause, finalizers = causes.FINALIZER, pod.metadata.finalizers
    is_in_group = pod.owner and pod.owner.full_kind not in integrations.SAFE_OWNER_KINDS
    is_kueue_member = pod.termination and is_in_group and integrations.KUEUE_FINALIZER in finalizers
    if is_kueue_member and guards.get_owner_last_active(pod.owner) == NEVER:
        cause = causes.KUEUE_GROUP_ACTIVE
    return _build_finding(cause, deletion.deadline, ", ".join(finalizers))


def _get_terminating_cause(index: ClusterIndex, pod: Pod, node: Node | None) -> Cause:
    if node and not node.ready:
        return _adapt_advice_to_node(causes.NODE_UNREACHABLE, node)
    if not node and index.is_node_missing(pod.node):
        return causes.NODE_DELETED
    if pod.is_delete_incomplete:
        return causes.INTERRUPTED_DELETE
    return causes.KUBELET if node else causes.NODE_STATE_UNKNOWN


def _adapt_advice_to_node(cause: Cause, node: Node) -> Cause:
    if finalizers := ", ".join(node.blocking_finalizers):
        return replace(cause, advice=causes.TERMINATING_NODE_ADVICE.format(finalizers=finalizers))
    return cause


def plan_remedies(index: ClusterIndex, now: float) -> Plan:
    """Return the remedies that are due, starting with the pod that has been stuck longest."""
    if not index.resolved_policy.policy.remedies:
        return Plan()
    uids_to_delete = {pod.uid for pod, _ in index.iter_node_rule_matches()}
    stuck_pods = find_stuck_pods(index, now, uids_to_delete)
    plan, findings = Plan(requeue_at=stuck_pods.requeue_at), stuck_pods.findings
    pods = [index.pods[uid] for uid in findings if uid not in uids_to_delete]
    for pod in sorted(pods, key=lambda pod: (findings[pod.uid].since, pod.namespaced_name)):
        evaluation = evaluate_remedy(index, pod, findings[pod.uid])
        if not (evaluation and isinstance(decision := evaluation.result, Decision)):
            continue
        if evaluation.due_at > now:
            plan.requeue_at = min(plan.requeue_at, evaluation.due_at)
        elif index.owner_index.has_dependents(pod):
            plan.owner_deletions.append(decision)
        else:
            plan.deletions.append(decision)
    return plan


def evaluate_remedy(
    index: ClusterIndex, pod: Pod, finding: StuckFinding
) -> RemedyEvaluation | None:
    """Evaluate the first remedy that matches `pod` and `finding`. Return None if none matches."""
    for limit, remedy in index.resolved_policy.iter_matching_remedies(pod):
        finalizers = tuple(f for f in pod.metadata.finalizers if f in (remedy.finalizers or ()))
        if remedy.cause != finding.cause.name or (remedy.finalizers and not finalizers):
            continue
        result = index.get_retention_protection(pod) or _select_action(pod, finding)
        due_at = max(finding.stuck_at, finding.since + remedy.after)
        if stall := finding.stall:
            due_at = max(due_at, stall.failing_since + remedy.after)
            if isinstance(result, Action) and stall.failing_seconds < remedy.after:
                result = RemedySkip(SkipCode.FAILURE_STREAK_TOO_SHORT)
        # Pod statuses and the node's state are unreliable just after its Ready condition changes.
        node = index.nodes.get(pod.node or "")
        if node and finding.cause.name == causes.NODE_UNREACHABLE.name:
            due_at = max(due_at, node.ready_changed_at + _NODE_RECOVERY_SECONDS)
        elif node and node.ready and stall:
            due_at = max(due_at, node.ready_changed_at + _KUBELET_RESYNC_SECONDS)
        if not isinstance(result, Action):
            return RemedyEvaluation(limit, due_at, result)
        decision = Decision(pod, Rule.STUCK, limit, result, RemedyTarget(finding, finalizers))
        return RemedyEvaluation(limit, due_at, decision)
    return None


def _select_action(pod: Pod, finding: StuckFinding) -> Action | RemedySkip:
    cause, stall, diagnostics = finding.cause, finding.stall, pod.diagnostics
    if cause.is_guess:
        return RemedySkip(SkipCode.CAUSE_IS_GUESS)
    if cause is causes.KUEUE_GROUP_ACTIVE:
        return RemedySkip(SkipCode.KUEUE_GROUP_ACTIVE)
    if cause.name == causes.FINALIZER.name:
        return Action.RELEASE if pod.is_blocked_by_finalizer else RemedySkip(SkipCode.NOT_FINISHED)
    if diagnostics and diagnostics.remedy_skip:
        return diagnostics.remedy_skip
    if cause.name == causes.NODE_UNREACHABLE.name:
        return _select_force_delete_action(pod)
    if not (stall and diagnostics):
        return RemedySkip(SkipCode.NO_DIAGNOSTICS)
    if stall.remedy_skip:
        return stall.remedy_skip
    if cause is causes.SIDECAR:
        return _select_sidecar_action(
            pod, stall.app_state, has_pending_ack=diagnostics.has_pending_ack
        )
    if diagnostics.restarts_always and cause.name != causes.DEAD.name:
        return RemedySkip(SkipCode.RESTARTS_ALWAYS)
    return Action.DELETE_GRACEFULLY


def _select_force_delete_action(pod: Pod) -> Action | RemedySkip:
    if not pod.deletion:
        return RemedySkip(SkipCode.NOT_TERMINATING)
    # A StatefulSet of any API group guarantees at most one running pod for each ordinal.
    is_stateful = pod.owner and pod.owner.kind == "StatefulSet"
    if is_stateful or (pod.diagnostics and pod.diagnostics.pvc_names):
        return RemedySkip(SkipCode.STATEFUL)
    return Action.DELETE if pod.termination else Action.FAIL_AND_DELETE


def _select_sidecar_action(
    pod: Pod, app_state: AppState | None, *, has_pending_ack: bool
) -> Action | RemedySkip:
    if not pod.owner:
        return RemedySkip(SkipCode.ACK_PENDING) if has_pending_ack else Action.DELETE_GRACEFULLY
    if not pod.owner.is_job:
        return RemedySkip(SkipCode.OWNER_NOT_JOB)
    if app_state is AppState.FAILED:
        return Action.DELETE_GRACEFULLY
    if JOB_TRACKING_FINALIZER in pod.metadata.finalizers:
        return Action.SUCCEED_AND_DELETE
    if app_state is AppState.MARKED_SUCCEEDED:
        return Action.DELETE_GRACEFULLY
    return RemedySkip(SkipCode.UNTRACKED_BY_JOB)
