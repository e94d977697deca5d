"""A plan with the reason for each pod, as data for every output format."""

from collections import Counter
from collections.abc import Iterator
from functools import cached_property
from itertools import chain

from msgspec import Struct

from podgc.model import CAP_RULES, Outcome, Pod, Requests, Rule
from podgc.planning.decisions import Action, Decision, StuckFinding
from podgc.planning.guards import Guards
from podgc.planning.plan import build_plan
from podgc.planning.stuck import (
    RemedyEvaluation,
    evaluate_remedy,
    find_stuck_pods,
    iter_stuck_findings,
)
from podgc.report import messages
from podgc.report.jobs import JobRemoval
from podgc.report.notes import count_untrusted_pods, describe_uncertainty, iter_report_notes
from podgc.report.snapshot import ClusterSnapshot, Note
from podgc.util.time import NEVER, format_time


class ReportEntry(Struct, rename="camel", gc=False):
    """One pod in a report. The field names are the public JSON keys and CSV columns."""

    namespace: str
    name: str
    uid: str
    node: str | None
    owner: str | None
    phase: str | None
    status: str
    action: str
    rule: str | None
    reason: str
    outcome: str | None
    finished_at: str | None
    due_at: str | None
    stuck: str | None
    remedy: str | None
    stuck_since: str | None = None
    cpu: float = 0
    memory_bytes: int = 0
    gpus: int = 0
    claims: tuple[str, ...] = ()


class Report:
    """The plan for a snapshot. Its dicts are keyed by pod UID."""

    def __init__(self, snapshot: ClusterSnapshot) -> None:
        index, now = snapshot.cluster_index, snapshot.now
        self.snapshot, self.cluster_index = snapshot, index
        self.plan = snapshot.plan or build_plan(index, now)
        self.deletions = {decision.pod.uid: decision for decision in self.plan.deletions}
        self.waiting = {decision.pod.uid: decision for decision in self.plan.waiting}
        # A pod that a remedy will delete is still reported as stuck.
        uids_to_delete = {d.pod.uid for d in self.plan.deletions if not d.remedy_target}
        self.stuck = find_stuck_pods(index, now, uids_to_delete).findings
        self._guards = Guards(index, now)
        self.deletion_counts = Counter(decision.rule for decision in self.plan.deletions)
        self.finished_count = index.finished_count

    def iter_entries(self) -> Iterator[ReportEntry]:
        """Yield the deletions in order, then finished, terminating, stuck and orphaned pods."""
        index = self.cluster_index
        kept = [
            pod
            for uid, pod in index.pods.items()
            if uid not in self.deletions
            if pod.termination
            or pod.deletion
            or uid in self.stuck
            or index.is_node_missing(pod.node)
        ]
        kept.sort(key=lambda pod: (pod.namespace, pod.name))
        return map(self.build_entry, chain((d.pod for d in self.plan.deletions), kept))

    def build_entry(self, pod: Pod) -> ReportEntry:
        now, decision = self.snapshot.now, self.deletions.get(pod.uid)
        if decision:
            action = "release" if decision.action is Action.RELEASE else "delete"
            reason, due_at = (
                messages.format_sentence(messages.describe_decision(decision, now)),
                NEVER,
            )
        else:
            clause, due_at = self._describe_kept_pod(pod)
            action, reason = "keep", messages.format_sentence(clause)
            for removal in self.find_job_removals(pod, due_at):
                reason += f" {messages.format_sentence(removal.clause)}"
                due_at = removal.at if removal.is_certain else due_at
        if uncertainty := describe_uncertainty(self.snapshot, pod, decision):
            reason += f" {uncertainty}"
        stuck, reserved = self.stuck.get(pod.uid), self.cluster_index.get_reserved_resources(pod)
        finished_at = pod.adjust_clock_skew(now).finished_at
        return ReportEntry(
            namespace=pod.namespace,
            name=pod.name,
            uid=pod.uid,
            node=pod.node,
            owner=str(pod.owner) if pod.owner else None,
            phase=pod.phase,
            status=pod.status,
            action=action,
            rule=decision.rule if decision else None,
            reason=reason,
            outcome=pod.termination.outcome if pod.termination else None,
            finished_at=format_time(finished_at) if pod.termination else None,
            due_at=None if due_at == NEVER else format_time(due_at),
            stuck=stuck.cause.name if stuck else None,
            remedy=stuck.cause.advice if stuck else None,
            stuck_since=format_time(stuck.since) if stuck else None,
            cpu=reserved.cores,
            memory_bytes=round(reserved.memory_bytes),
            gpus=round(reserved.gpus),
            claims=pod.diagnostics.pvc_names if pod.diagnostics else (),
        )

    def evaluate_remedy(self, pod: Pod) -> RemedyEvaluation | None:
        """Return None if `pod` is not stuck, another rule deletes it, or no remedy matches it."""
        finding, decision = self.stuck.get(pod.uid), self.deletions.get(pod.uid)
        if not finding or (decision and not decision.remedy_target):
            return None
        return evaluate_remedy(self.cluster_index, pod, finding)

    def describe_remedy(self, evaluation: RemedyEvaluation, pod: Pod) -> str:
        if isinstance(evaluation.result, Decision) and (kept := self.get_kept_dependents(pod)):
            return f"{evaluation.limit.source} waits, since {messages.describe_dependents(kept)}"
        return messages.describe_remedy(evaluation, pod, self.cluster_index)

    def get_kept_dependents(self, pod: Pod) -> list[Pod]:
        """Return the pods that `pod` owns and that the plan does not delete."""
        dependents = self.cluster_index.owner_index.iter_dependents(pod)
        return [dependent for dependent in dependents if dependent.uid not in self.deletions]

    def predict_stuck_finding(self, pod: Pod) -> StuckFinding | None:
        """Return the first finding that `pod` will have if its state does not change."""
        index, is_due = self.cluster_index, pod.uid in self.deletions
        findings = iter_stuck_findings(index, self._guards, pod, is_being_deleted=is_due)
        return min(findings, key=lambda finding: finding.stuck_at, default=None)

    def find_job_removals(self, pod: Pod, due_at: float) -> list[JobRemoval]:
        """Return how Kubernetes may delete the finished `pod` with its Job before `due_at`."""
        if not pod.termination or pod.deletion:
            return []
        return self.snapshot.jobs.find_removals(pod, due_at, self.snapshot.now)

    def describe_waits(self, pod: Pod) -> tuple[list[str], float]:
        """Return a clause for each wait that delays the deletion of `pod`, and when all end."""
        waits, clauses = self._guards.get_waits(pod), []
        if waits and pod.termination:
            min_age = self.cluster_index.build_entry(pod, pod.termination).min_age
            for wait, until in waits.items():
                clauses.append(messages.describe_wait(wait, until, pod, min_age, self._guards))
        if dependents := self.get_kept_dependents(pod):
            return [*clauses, messages.describe_dependents(dependents)], NEVER
        return clauses, max(waits.values(), default=-NEVER)

    def _describe_kept_pod(self, pod: Pod) -> tuple[str, float]:
        """Return a clause that says why `pod` is kept, and when it is due (NEVER if unknown)."""
        now, index = self.snapshot.now, self.cluster_index
        if decision := self.waiting.get(pod.uid):
            clauses, due_at = self.describe_waits(decision.pod)
            return (
                f"{messages.describe_decision(decision, now)}, but {', and '.join(clauses)}",
                due_at,
            )
        if (unadjusted := index.retained.get(pod.uid)) is None:
            clause = messages.describe_unmatched_pod(index, pod)
            if not (remedy := self.evaluate_remedy(pod)):
                return clause, NEVER
            applies = isinstance(remedy.result, Decision) and not self.get_kept_dependents(pod)
            due_at = remedy.due_at if applies else NEVER
            return f"{clause}; {self.describe_remedy(remedy, pod)}", due_at
        entry = index.adjust_entry(unadjusted, now)
        if not entry.is_owner_trusted:
            return messages.describe_untrusted_owner(pod), NEVER
        caps = "the caps of its namespace" if self.snapshot.is_threshold_unknown else "every cap"
        clause = f"no TTL applies to the pod, and it is within {caps}"
        if entry.ttl:
            clause = f"the pod is within {messages.format_limit(entry.ttl)} and {caps}"
        ready_at = self._guards.get_ready_time(entry)
        due_at = max(entry.expires_at, ready_at)
        if entry is not unadjusted and due_at >= unadjusted.finished_at:
            # By `due_at` the reported finish time has passed, so the skew adjustment has ended.
            due_at = max(unadjusted.expires_at, self._guards.get_ready_time(unadjusted))
        if ready_at == NEVER or index.owner_index.has_dependents(pod):
            clauses, until = self.describe_waits(entry.pod)
            return ", and ".join([clause, *clauses]), max(due_at, until)
        return clause, due_at

    @cached_property
    def notes(self) -> list[Note]:
        return list(iter_report_notes(self.snapshot, self.deletions, self._capped_before_ttl))

    @cached_property
    def _capped_before_ttl(self) -> int:
        """The number of pods that a cap deletes before their TTL expires."""
        capped = (uid for uid, decision in self.deletions.items() if decision.rule in CAP_RULES)
        entries = filter(None, map(self.cluster_index.retained.get, capped))
        return sum(entry.ttl is not None and entry.is_owner_trusted for entry in entries)

    @cached_property
    def kept_counts(self) -> Counter[str]:
        """The number of finished pods that the plan does not delete, by reason."""
        counts: Counter[str] = Counter()
        for uid, pod in self.cluster_index.pods.items():
            if not pod.termination or uid in self.deletions:
                continue
            if uid in self.waiting:
                counts["waiting"] += 1
            elif pod.deletion:
                counts["held" if pod.is_blocked_by_finalizer else "terminating"] += 1
            else:
                counts["retained" if uid in self.cluster_index.retained else "protected"] += 1
        return counts

    @cached_property
    def reserved_requests(self) -> Requests:
        """The sum of the requests that the scheduler reserves for the stuck pods."""
        index = self.cluster_index
        requests = [index.get_reserved_resources(index.pods[uid]) for uid in self.stuck]
        return Requests(
            cores=round(sum(r.cores for r in requests), 3),
            memory_bytes=round(sum(r.memory_bytes for r in requests)),
            gpus=round(sum(r.gpus for r in requests)),
        )

    def build_summary(self) -> dict[str, object]:
        """Return the `summary` object of the JSON output."""
        request, index, reserved = self.snapshot.request, self.cluster_index, self.reserved_requests
        outcomes = dict.fromkeys(Outcome, 0)
        for (_, outcome), count in index.finished_counts.items():
            outcomes[outcome] += count
        causes = Counter(finding.cause.name for finding in self.stuck.values())
        return {
            "source": self.snapshot.origin,
            "scope": request.scope_text,
            "now": format_time(self.snapshot.now),
            "policy": {
                "source": request.policy_source,
                "hash": request.policy.digest,
                "approvalHash": request.approval_hash,
            },
            "pods": len(index.pods),
            "nodes": len(index.nodes) if index.has_node_list else None,
            "finished": self.finished_count,
            "finishedByOutcome": outcomes,
            "delete": len(self.deletions),
            "deleteByRule": {rule: self.deletion_counts[rule] for rule in Rule},
            "deleteBeforeTtl": self._capped_before_ttl,
            "keepFinished": dict(sorted(self.kept_counts.items())),
            "keepUntrustedByKind": count_untrusted_pods(index, self.deletions),
            "stuck": len(self.stuck),
            "stuckByCause": dict(sorted(causes.items())),
            "stuckReserve": {
                "cpu": reserved.cores,
                "memoryBytes": reserved.memory_bytes,
                "gpus": reserved.gpus,
            },
        }
