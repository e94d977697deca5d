"""Writes the human-readable report."""

import bisect
from collections import Counter
from collections.abc import Callable, Iterable

from podgc.cli.render.page import Page
from podgc.cli.render.progress import show_progress
from podgc.cli.streams import get_program_name, substitute_program_name
from podgc.model import Cause, Pod, Rule
from podgc.planning.decisions import Action, Decision
from podgc.report import messages
from podgc.report.report import Report
from podgc.report.snapshot import ClusterSnapshot, Note
from podgc.util.text import pluralize
from podgc.util.time import format_age, format_time, parse_time

_MAX_TOP_ROWS = 5
_MAX_STUCK_PER_CAUSE = 3
_MAX_DELETION_ROWS = 10
_MAX_BAR_WIDTH = 50
_MIN_WIDTH_FOR_REASONS = 160
_AGE_BUCKET_SECONDS = {
    "under 1h": 3600,
    "1h to 1d": 86400,
    "1d to 7d": 7 * 86400,
    "7d to 30d": 30 * 86400,
}


def write_table(report: Report, only: str | None, *, is_wide: bool) -> None:
    with show_progress("Planning"):
        notes = report.notes
    page, list_all = Page(), is_wide or only is not None
    write_header(page, report.snapshot)
    write_totals(page, report)
    if not only:
        _write_finished_pods(page, report)
    if report.stuck and only in (None, "stuck"):
        _write_stuck_pods(page, report, list_all=list_all, is_wide=is_wide)
    if only in (None, "delete"):
        write_deletions(page, report, list_all=list_all, is_wide=is_wide)
    if only == "keep":
        _write_kept_pods(page, report, is_wide=is_wide)
    write_notes(page, notes)


def count_releases(decisions: Iterable[Decision]) -> int:
    """Count the decisions that only remove finalizers from a pod that is already terminating."""
    return sum(decision.action is Action.RELEASE for decision in decisions)


def get_action_verbs(decisions: Iterable[Decision]) -> list[str]:
    return sorted({"release" if d.action is Action.RELEASE else "delete" for d in decisions})


def write_header(page: Page, snapshot: ClusterSnapshot) -> None:
    request = snapshot.request
    page.write_paragraph(snapshot.origin, "File:    " if snapshot.files else "Cluster: ", "bold")
    page.write_paragraph(f"{request.scope_text}, as of {format_time(snapshot.now)}", "Scope:   ")
    page.write_paragraph(f"{request.policy_source} ({request.approval_hash})", "Policy:  ")


def write_totals(page: Page, report: Report) -> None:
    pods = pluralize(len(report.cluster_index.pods), "pod")
    releases = count_releases(report.plan.deletions)
    to_release = f"{releases:,} to release, " if releases else ""
    page.write_heading(
        f"{pods}: {report.finished_count:,} finished, "
        f"{len(report.deletions) - releases:,} to delete, {to_release}{len(report.stuck):,} stuck"
    )
    by_rule = report.deletion_counts - Counter({Rule.STUCK: releases})
    rows = [(by_rule[r], r, messages.RULE_DESCRIPTIONS[r]) for r in Rule if by_rule[r]]
    if rows:
        page.write_table(["DELETE", "RULE", ""], rows)
    if releases:
        page.write_paragraph(
            f"Remedies remove finalizers from {pluralize(releases, 'deleted pod')}.", "  "
        )
    if report.kept_counts:
        kept = ", ".join(
            f"{count:,} {reason}" for reason, count in report.kept_counts.most_common()
        )
        page.write_paragraph(f"Finished pods retained: {kept}.", "  ")


def write_deletions(
    page: Page, report: Report, *, list_all: bool, is_wide: bool = False, with_reasons: bool = False
) -> None:
    deletions, now = report.plan.deletions, report.snapshot.now
    listed = deletions if list_all else deletions[:_MAX_DELETION_ROWS]
    if not listed:
        return
    rows = [
        [
            d.pod.namespaced_name,
            d.pod.status,
            format_age(now - d.pod.finished_at) if d.pod.termination else "-",
            f"{d.rule}: release" if d.action is Action.RELEASE else d.rule,
        ]
        for d in listed
    ]
    page.write_heading(f"To {' or '.join(get_action_verbs(deletions))}, in order", "red")
    reasons = (messages.format_sentence(messages.describe_decision(d, now)) for d in listed)
    header = ["POD", "STATUS", "ENDED", "RULE"]
    _write_pods(page, header, rows, reasons, is_wide=is_wide, with_reasons=with_reasons)
    if unlisted := len(deletions) - len(listed):
        page.write_paragraph(f"and {unlisted:,} more; -o wide lists all, with reasons", "  ", "dim")


def _write_kept_pods(page: Page, report: Report, *, is_wide: bool) -> None:
    now, kept = report.snapshot.now, [e for e in report.iter_entries() if e.action == "keep"]
    rows = [
        [
            f"{entry.namespace}/{entry.name}",
            entry.status,
            format_age(now - parse_time(entry.finished_at)) if entry.finished_at else "-",
            format_age(parse_time(entry.due_at) - now) if entry.due_at else "-",
        ]
        for entry in kept
    ]
    if rows:
        page.write_heading("To keep")
        header, reasons = ["POD", "STATUS", "ENDED", "DUE IN"], (entry.reason for entry in kept)
        _write_pods(page, header, rows, reasons, is_wide=is_wide, with_reasons=False)


def _write_pods(
    page: Page,
    header: list[str],
    rows: list[list[str]],
    reasons: Iterable[str],
    *,
    is_wide: bool,
    with_reasons: bool,
) -> None:
    """Show `reasons` as a column in wide output, or else below each row if `with_reasons`."""
    if is_wide or page.width >= _MIN_WIDTH_FOR_REASONS:
        rows = [[*row, reason] for row, reason in zip(rows, reasons, strict=True)]
        page.write_table([*header, "REASON"], rows, fit=not is_wide)
    else:
        page.write_table(header, rows, details=list(reasons) if with_reasons else ())


def write_notes(page: Page, notes: list[Note]) -> None:
    if notes:
        page.write_heading("Notes")
    for note in notes:
        page.write_paragraph(
            substitute_program_name(note.text) + (":" if note.command else ""), "  - "
        )
        if note.command:
            page.write_command(note.format_command(get_program_name()))


def _write_finished_pods(page: Page, report: Report) -> None:
    finished = [
        p.adjust_clock_skew(report.snapshot.now)
        for p in report.cluster_index.pods.values()
        if p.termination
    ]
    if finished:
        _write_largest_groups(page, report, finished, "NAMESPACE", lambda pod: pod.namespace)
        owned = [pod for pod in finished if pod.owner]
        _write_largest_groups(
            page, report, owned, "OWNER", lambda pod: f"{pod.namespace} {pod.owner}"
        )
        _write_ages(page, report, finished)


def _is_planned_for_deletion(report: Report, pod: Pod) -> bool:
    decision = report.deletions.get(pod.uid)
    return decision is not None and decision.action is not Action.RELEASE


def _write_largest_groups(
    page: Page, report: Report, pods: list[Pod], title: str, group: Callable[[Pod], str]
) -> None:
    totals = Counter(map(group, pods))
    if not totals:
        return
    to_delete = Counter(group(pod) for pod in pods if _is_planned_for_deletion(report, pod))
    top = sorted(totals, key=lambda name: (-totals[name], name))[:_MAX_TOP_ROWS]
    page.write_heading(
        f"Top {title.lower()}s" + (f", of {len(totals):,}" if len(totals) > _MAX_TOP_ROWS else "")
    )
    page.write_table(["FINISHED", "DELETE", title], [(totals[n], to_delete[n], n) for n in top])


def _write_ages(page: Page, report: Report, finished: list[Pod]) -> None:
    bounds, labels = list(_AGE_BUCKET_SECONDS.values()), [*_AGE_BUCKET_SECONDS, "over 30d"]
    totals, to_delete = [0] * len(labels), [0] * len(labels)
    for pod in finished:
        bucket = bisect.bisect(bounds, report.snapshot.now - pod.finished_at)
        totals[bucket] += 1
        to_delete[bucket] += _is_planned_for_deletion(report, pod)
    delete, keep = "█░" if page.is_unicode else "#-"
    scale = max(min(_MAX_BAR_WIDTH, page.width - 24), 1) / max(totals)

    def draw_bar(mark: str, count: int) -> str:
        return mark * max(round(count * scale), count > 0)

    page.write_heading(f"Finished pods by age ({delete} delete, {keep} keep)")
    rows = zip(labels, totals, to_delete, strict=True)
    page.write_table(
        [], [(label, n, draw_bar(delete, d) + draw_bar(keep, n - d)) for label, n, d in rows]
    )


def _write_stuck_pods(page: Page, report: Report, *, list_all: bool, is_wide: bool) -> None:
    """Write the stuck pods by cause. Pods and causes are sorted by GPU, CPU and memory requests."""
    cluster_index, reserved = (
        report.cluster_index,
        messages.format_requests(report.reserved_requests),
    )
    page.write_heading(f"Stuck pods{f', reserving {reserved}' if reserved else ''}", "yellow")

    def get_sort_key(pod: Pod) -> tuple[float, float, float, float, str]:
        reserved = cluster_index.get_reserved_resources(pod)
        since = report.stuck[pod.uid].since
        return -reserved.gpus, -reserved.cores, -reserved.memory_bytes, since, pod.namespaced_name

    by_cause: dict[Cause, list[Pod]] = {}
    for pod in sorted((cluster_index.pods[uid] for uid in report.stuck), key=get_sort_key):
        by_cause.setdefault(report.stuck[pod.uid].cause, []).append(pod)
    for cause, pods in by_cause.items():
        page.write_paragraph(f"{cause.name} ({len(pods):,}): {cause.description}", "  ", "bold")
        rows, details = [], []
        for pod in pods if list_all else pods[:_MAX_STUCK_PER_CAUSE]:
            finding = report.stuck[pod.uid]
            age = format_age(report.snapshot.now - finding.since)
            requests = messages.format_requests(cluster_index.get_reserved_resources(pod))
            rows.append((f"  {pod.namespaced_name}", age, requests))
            claims = pod.diagnostics.pvc_names if pod.diagnostics else ()
            pvcs = ", ".join(f"PVC {name}" for name in claims)
            parts = [finding.detail, pvcs, _describe_remedy(report, pod)]
            details.append("; ".join(filter(None, parts)))
        page.write_table([], rows, fit=not is_wide, details=details)
        page.write_paragraph(cause.advice, "    > ", "dim")


def _describe_remedy(report: Report, pod: Pod) -> str | None:
    evaluation, now = report.evaluate_remedy(pod), report.snapshot.now
    if not evaluation:
        return "no remedy matches" if report.cluster_index.resolved_policy.policy.remedies else None
    if not isinstance(evaluation.result, Decision):
        return report.describe_remedy(evaluation, pod)
    if report.get_kept_dependents(pod):
        return f"{evaluation.limit.source} waits for the pods that it owns"
    when = "now" if evaluation.due_at <= now else f"in {format_age(evaluation.due_at - now)}"
    verb = "releases" if evaluation.result.action is Action.RELEASE else "ends"
    return f"{evaluation.limit.source} {verb} it {when}"
