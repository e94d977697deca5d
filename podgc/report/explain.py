"""The rows of `podgc explain`: a pod's state, and how each rule and guard evaluates it."""

from collections.abc import Iterator

from podgc.archive.format import PodRecord
from podgc.model import NODE_RULES, Pod, Rule, Termination
from podgc.planning.decisions import Limit
from podgc.planning.resolved_policy import RetentionEntry
from podgc.report import messages
from podgc.report.notes import (
    describe_uncertainty,
    iter_input_notes,
    iter_pvc_notes,
    iter_untrusted_kind_notes,
)
from podgc.report.report import Report
from podgc.report.snapshot import Note
from podgc.util.text import pluralize
from podgc.util.time import NEVER, format_age, format_time, parse_time

# A label and its value.
type Row = tuple[str, str]
_UNTRUSTED = "skipped: the owner's kind is not trusted"
_UNKNOWN = "cannot be evaluated with your permissions"


class Explanation:
    def __init__(self, report: Report, pod: Pod) -> None:
        self._report, self._snapshot, self._index = report, report.snapshot, report.cluster_index
        self._now = report.snapshot.now
        self._pod = pod.adjust_clock_skew(self._now)
        self.entry = report.build_entry(pod)

    def format_headline(self) -> str:
        """Return one line that says whether the pod is due, or how long it is kept."""
        pod, entry, decision = self._pod, self.entry, self._report.deletions.get(self._pod.uid)
        removals = self._report.find_job_removals(pod, parse_time(entry.due_at) or NEVER)
        is_upper_bound = any(not removal.is_certain for removal in removals)
        if entry.rule:
            action = "release" if entry.action == "release" else "deletion"
            clause = f"is due for {action} (rule {entry.rule})"
        elif entry.due_at:
            clause = f"is kept until {entry.due_at}{' at the latest' if is_upper_bound else ''}"
        else:
            clause = f"is kept{' while its Job exists' if is_upper_bound else ''}"
        if describe_uncertainty(self._snapshot, pod, decision):
            clause += ", as far as your permissions show"
        return f"{pod.namespaced_name} {clause}"

    def iter_state_rows(self) -> Iterator[Row]:
        pod = self._pod
        yield "Status", f"{pod.status} (phase {pod.phase or 'not set'})"
        yield "Owner", str(pod.owner or "none")
        yield "Node", self._describe_node()
        if pod.termination:
            yield "Finished", format_moment(pod.finished_at, self._now)
            yield from iter_termination_rows(pod.termination)
        if pod.deletion:
            yield "Terminating", f"deadline {format_moment(pod.deletion.deadline, self._now)}"
        if pod.metadata.finalizers:
            yield "Finalizers", ", ".join(pod.metadata.finalizers)
        if reserved := messages.format_requests(self._index.get_reserved_resources(pod)):
            yield "Reserves", reserved
        if self.entry.claims:
            yield "PVCs", ", ".join(self.entry.claims)
        yield from self._iter_stuck_rows()

    def iter_rule_rows(self) -> Iterator[Row]:
        """Yield the pod's protection, the result of each rule, and the active waits."""
        pod, index = self._pod, self._index
        if protection := index.get_retention_protection(pod):
            extent = "every rule" if index.get_protection(pod) else "retention"
            reason = messages.describe_protection(protection, pod, index)
            yield "Protection", f"from {extent}: {reason}"
        else:
            yield "Protection", "none"
        if not index.resolved_policy.uses_annotations(pod):
            yield "Annotations", "ignored: the matching override has annotations: false"
        for rule in NODE_RULES:
            if index.has_node_list or rule is Rule.UNSCHEDULED:
                yield rule, "matches" if index.get_node_rule(pod) is rule else "does not match"
            else:
                yield rule, _UNKNOWN if self._snapshot.are_nodes_unknown else "off"
        if entry := index.retained.get(pod.uid):
            yield from self._iter_retention_rows(index.adjust_entry(entry, self._now))
        elif pod.is_delete_incomplete and not protection:
            yield "Retention", "the pod's deletion was interrupted; a matching rule completes it"
        elif not protection:
            yield "Retention", "only for finished pods that are not terminating"
        may_wait = entry or pod.uid in self._report.waiting
        if clauses := self._report.describe_waits(pod)[0] if may_wait else []:
            yield from (("Waiting", clause) for clause in clauses)
        elif entry:
            yield "Waiting", f"no: {messages.format_limit(entry.min_age)} has passed"

    def get_notes(self) -> list[Note]:
        deletions, entry = self._report.deletions, self._index.retained.get(self._pod.uid)
        result = list(iter_input_notes(self._snapshot))
        result += iter_pvc_notes(self._snapshot, [self._pod], deletions)
        if entry and not entry.is_owner_trusted:
            result += iter_untrusted_kind_notes(self._index, deletions)
        limit = self._index.resolved_policy.policy.cluster_threshold
        pod_gc = (
            "PodGC in kube-controller-manager ignores this policy. It deletes any pod about a "
            "minute after its node is deleted"
            + (f", and finished pods once the cluster has over {limit:,}." if limit > 0 else ".")
        )
        return [*result, Note(pod_gc)]

    def _describe_node(self) -> str:
        name = self._pod.node
        if not name or not self._index.has_node_list:
            return name or "none"
        if (node := self._index.nodes.get(name)) is None:
            return f"{name} (not found)"
        state = "out of service" if node.out_of_service else "Ready" if node.ready else "not Ready"
        return f"{name} ({state})"

    def _iter_stuck_rows(self) -> Iterator[Row]:
        pod, report = self._pod, self._report
        if finding := report.stuck.get(pod.uid):
            detail = f" ({finding.detail})" if finding.detail else ""
            yield "Stuck", f"{finding.cause.name}: {finding.cause.description}{detail}"
            yield "Since", format_moment(finding.since, self._now)
            yield "Manual fix", finding.cause.advice
            remedy = report.evaluate_remedy(pod)
            yield "Remedy", report.describe_remedy(remedy, pod) if remedy else "none in the policy"
        elif (finding := report.predict_stuck_finding(pod)) and not self.entry.rule:
            start = format_moment(finding.stuck_at, self._now)
            yield "Stuck", f"not yet; if nothing changes, {finding.cause.name} from {start}"

    def _iter_retention_rows(self, entry: RetentionEntry) -> Iterator[Row]:
        policy, snapshot = self._index.resolved_policy, self._snapshot
        matched_uids = self._report.deletions.keys() | self._report.waiting.keys()
        with self._index.open_ranking(self._now) as (ranking, _):
            higher = [e for e in ranking.entries if e > entry and e.uid not in matched_uids]
        ttl = messages.format_limit(entry.ttl)
        if entry.expires_at != NEVER:
            ttl += f", expires {format_moment(entry.expires_at, self._now)}"
        owner_count = sum(e.owner_group == entry.owner_group for e in higher)
        namespace_count = sum(e.namespace == entry.namespace and e.is_owner_trusted for e in higher)
        for rule, text in (
            (Rule.TTL, ttl),
            (Rule.OWNER_CAP, _describe_cap(entry.owner_cap, owner_count)),
            (Rule.NAMESPACE_CAP, _describe_cap(policy.namespace_cap, namespace_count)),
        ):
            yield rule, text if entry.is_owner_trusted else _UNTRUSTED
        threshold = messages.format_limit(policy.threshold)
        if snapshot.is_threshold_unknown:
            yield Rule.TERMINATED, f"{threshold}; {_UNKNOWN}"
        elif policy.threshold and (count := snapshot.cluster_pod_count):
            yield Rule.TERMINATED, f"{threshold}; the cluster has only {pluralize(count, 'pod')}"
        else:
            yield Rule.TERMINATED, _describe_cap(policy.threshold, len(higher))


def _describe_cap(cap: Limit | None, higher_count: int) -> str:
    suffix = f"; kept pods that rank higher: {higher_count:,}" if cap else ""
    return messages.format_limit(cap) + suffix


def format_moment(at: float, now: float) -> str:
    """Return the timestamp `at`, followed by its distance from `now`."""
    distance = f"{format_age(now - at)} ago" if at <= now else f"in {format_age(at - now)}"
    return f"{format_time(at)} ({distance})"


def iter_termination_rows(termination: Termination | PodRecord) -> Iterator[Row]:
    if termination.outcome:
        cause = termination.reason or termination.disruption_reason
        yield "Outcome", f"{termination.outcome} ({cause})" if cause else termination.outcome
    if termination.message:
        yield "Message", termination.message
    for exit in termination.exits:
        kind = "Sidecar" if exit.sidecar else "Container"
        yield kind, f"{exit.container} exited with {exit.code} {exit.reason}"
    if termination.termination_message:
        yield "Termination message", termination.termination_message.strip()
