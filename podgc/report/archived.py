"""Archived pods, as data and sentences for `history` and `explain`."""

from collections.abc import Iterator

from msgspec import Struct

from podgc.archive.format import DeletionRecord, PodRecord, StoredExit, StoredLog
from podgc.archive.reader import ArchivedPod
from podgc.kube.selectors import Selector
from podgc.model import POD_GC_REASON, Rule
from podgc.report import messages
from podgc.report.explain import Row, format_moment, iter_termination_rows
from podgc.report.report import ReportEntry
from podgc.util.text import pluralize
from podgc.util.time import parse_time

# Keyed by the DisruptionTarget reason. TerminationByKubelet is absent: it deletes no pod object.
_DELETERS = {
    "EvictionByEvictionAPI": "an eviction, as from a drain or an autoscaler",
    "PreemptionByScheduler": "the scheduler, which preempted it for a pod of higher priority",
    "DeletionByTaintManager": "Kubernetes, for a NoExecute taint on its node",
    POD_GC_REASON: "a pod garbage collector, since its node no longer existed",
}
# A pod's finish time and deletion time come from different clocks, and are rounded to seconds.
_CLOCK_TOLERANCE_SECONDS = 2
_MAX_LISTED_EVENTS = 10


class ArchivedEntry(ReportEntry, kw_only=True):
    deleted_at: str | None
    deleted_by: str | None
    exits: list[StoredExit]
    termination_message: str | None


class HistoryQuery(Struct, frozen=True):
    """The filters of `podgc history`."""

    selector: Selector | None
    # Kind/name in lower case.
    owner: str | None
    outcomes: tuple[str, ...]

    def matches(self, record: PodRecord) -> bool:
        return (
            (not self.selector or self.selector.matches(record.labels))
            and self.owner in (None, (record.owner or "").lower())
            and (not self.outcomes or record.outcome in self.outcomes)
        )


def build_archived_entry(pod: ArchivedPod) -> ArchivedEntry:
    record, deletion = pod.record, pod.deletion_record
    return ArchivedEntry(
        namespace=record.namespace,
        name=record.name,
        uid=record.uid,
        node=record.node,
        owner=record.owner,
        phase=record.phase,
        status=record.status,
        action="delete" if deletion and deletion.rule else "keep",
        rule=deletion.rule if deletion else None,
        reason=_describe_deletion(record, deletion),
        outcome=record.outcome,
        finished_at=record.finished_at,
        due_at=None,
        stuck=deletion.stuck if deletion else None,
        remedy=None,
        deleted_at=deletion.deleted_at if deletion else None,
        deleted_by=deletion.by if deletion else None,
        exits=record.exits,
        termination_message=record.termination_message,
    )


def _describe_deletion(record: PodRecord, deletion: DeletionRecord | None) -> str:
    if not deletion:
        return "The pod still exists, or its deletion was not observed."
    sentence = _describe_deleter(record, deletion)
    if deletion.stuck and deletion.rule != Rule.STUCK:
        sentence += f" Before that, podgc's {deletion.stuck} remedy had set it to Succeeded."
    return sentence


def _describe_deleter(record: PodRecord, deletion: DeletionRecord) -> str:
    if deletion.rule:
        limit = deletion.limit and f"{deletion.limit} ({deletion.limit_source})"
        cause = deletion.stuck if deletion.rule == Rule.STUCK else None
        details = ", ".join(
            filter(None, [messages.RULE_DESCRIPTIONS.get(deletion.rule), cause, limit])
        )
        return f"Deleted by podgc, rule {deletion.rule}: {details}."
    deleter = _DELETERS.get(deletion.disruption or record.disruption or "")
    deleter = deleter or _guess_job_deleter(record, deletion)
    if deletion.by == "unknown":
        return "podgc cannot tell what deleted it" + (f"; perhaps {deleter}." if deleter else ".")
    if deleter:
        return f"Not deleted by podgc: most likely by {deleter}."
    return (
        "Not deleted by podgc, but by a user, the pod's owner or PodGC in kube-controller-manager. "
        "The API server's audit log names the client."
    )


def _guess_job_deleter(record: PodRecord, deletion: DeletionRecord) -> str | None:
    if not (record.job and record.finished_at):
        return None
    lifetime = parse_time(deletion.deleted_at) - parse_time(record.finished_at)
    ttl = record.job.ttl_seconds_after_finished
    if ttl is not None and lifetime + _CLOCK_TOLERANCE_SECONDS >= ttl:
        return f"the ttlSecondsAfterFinished={ttl} of {record.owner}"
    return record.job.cron_job and f"the history limit of CronJob/{record.job.cron_job}"


def iter_state_rows(pod: ArchivedPod, now: float) -> Iterator[Row]:
    record = pod.record
    yield "Status", f"{record.status} (phase {record.phase or 'not set'})"
    yield "UID", record.uid
    yield "Owner", record.owner or "none"
    yield "Node", record.node or "none"
    if record.finished_at:
        yield "Finished", format_moment(parse_time(record.finished_at), now)
    yield from iter_termination_rows(record)
    if pod.deletion_record:
        yield "Deleted", format_moment(parse_time(pod.deletion_record.deleted_at), now)
    for log in record.logs:
        yield (
            "Log",
            f"{format_log_title(log)}: {describe_log_problem(log) or pluralize(log.size, 'byte')}",
        )
    for event in record.events[-_MAX_LISTED_EVENTS:]:
        yield "Event", f"{event.time} {event.reason}: {event.message}"


def format_log_title(log: StoredLog) -> str:
    return f"{log.container} (previous run)" if log.previous else log.container


def describe_log_problem(log: StoredLog) -> str | None:
    """Return why `log` is missing or truncated. Log rotation on the node is not detected."""
    if not log.file:
        return f"missing: {log.problem}"
    dropped = f"the first {pluralize(log.dropped_bytes, 'byte')} were dropped (archive.logBytes)"
    notes = [dropped if log.dropped_bytes else None, log.problem and f"truncated: {log.problem}"]
    return "; ".join(filter(None, notes)) or None


def select_primary_log(record: PodRecord) -> StoredLog | None:
    """Return the log to show first: that of a failed container, else of the default container."""
    failed = {exit.container for exit in record.exits if exit.code and not exit.sidecar}
    return min(
        (log for log in record.logs if log.file),
        key=lambda log: (
            log.container not in failed,
            log.container != record.default_container,
            log.previous,
        ),
        default=None,
    )
