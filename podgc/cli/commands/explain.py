"""`podgc explain`."""

lazy import asyncio

import click
import msgspec

from podgc.cli import options
from podgc.cli.streams import get_program_name, print_message
from podgc.errors import PodgcError
from podgc.util.text import decode_log_lines, get_last_lines, truncate
lazy from podgc.archive.format import UnreadableObjectError
lazy from podgc.archive.reader import ArchiveReader
lazy from podgc.archive.store import Store
lazy from podgc.cli.installed import load_install
lazy from podgc.cli.render.formats import write_data
lazy from podgc.cli.render.page import Page
lazy from podgc.cli.render.table import write_header, write_notes
lazy from podgc.cli.request import build_query_request
lazy from podgc.cli.snapshot import load_snapshot
lazy from podgc.report.archived import (
    build_archived_entry,
    format_log_title,
    iter_state_rows,
    select_primary_log,
)
lazy from podgc.report.explain import Explanation
lazy from podgc.report.report import Report
lazy from podgc.report.snapshot import ClusterSnapshot, Note

_LOG_TAIL_LINES = 15
_MAX_LINE_CHARACTERS = 1000


@options.command("explain")
@click.argument("pod", type=options.POD, metavar="NAMESPACE/POD")
@options.output("text", "json", "yaml")
@options.uid
@options.archive
@options.installed
@options.saved_input
@options.common
@options.pass_shared
def explain_pod(
    shared: options.SharedOptions,
    pod: str,
    output: str,
    uid: str | None,
    files: tuple[str, ...],
    now: float | None,
) -> None:
    """Explain why a pod is retained, is due, or was deleted."""
    request = build_query_request(shared, files, pod)
    namespace, name = options.parse_pod_argument(pod, request.namespace)
    snapshot = load_snapshot(request, files, now, (namespace, name))
    same_name = (p for p in snapshot.cluster_index.pods.values() if p.name == name)
    found = next((p for p in same_name if p.namespace == namespace and uid in (None, p.uid)), None)
    if found is None:
        _explain_missing_pod(snapshot, namespace, name, uid, output)
        return
    explanation, blocked_notes = Explanation(Report(snapshot), found), []
    # The leader's counts apply only to its own settings, in the live cluster, at the current time.
    if explanation.entry.rule and request.installed and not (files or now):
        install = load_install(shared)
        if request.approval_hash == install.state.hash:
            sentences = install.state.describe_blocked_pods()
            prefix = f"For all of {install.name}, not necessarily for this pod"
            blocked_notes = [Note(f"{prefix}: {text}") for text in sentences]
    if output != "text":
        write_data(explanation.entry, output)
        for note in (*blocked_notes, *request.install_notes):
            print_message(note.format(get_program_name()))
        return
    page = Page()
    write_header(page, snapshot)
    page.write_heading(explanation.format_headline(), "red" if explanation.entry.rule else "")
    page.write_paragraph(explanation.entry.reason, "  ")
    page.write_fields("State", explanation.iter_state_rows())
    page.write_fields("Rules and guards", explanation.iter_rule_rows())
    write_notes(page, [*blocked_notes, *explanation.get_notes()])


def _explain_missing_pod(
    snapshot: ClusterSnapshot, namespace: str, name: str, uid: str | None, output: str
) -> None:
    """Explain the pod from the archive, or raise PodgcError."""
    request = snapshot.request
    searched = f"{snapshot.origin}, {request.scope}"
    unselected_pods = snapshot.cluster_index.unselected_pods.values()
    is_unselected = any(p.namespaced_name == f"{namespace}/{name}" for p in unselected_pods)
    if request.archive and not is_unselected:
        if _explain_archived_pod(request.archive, namespace, name, uid, snapshot.now, output):
            return
        searched += f", or in {request.archive}"
    elif request.installed and request.installed.archive_access_error:
        print_message(request.installed.archive_access_error)
    for note in request.notes:
        print_message(note.format(get_program_name()))
    raise PodgcError(
        f"no pod {namespace}/{name} in {searched}. If podgc deleted the pod, its log has the "
        f"reason: search for {name}. Pods are also deleted by PodGC in kube-controller-manager, "
        "a Job's ttlSecondsAfterFinished, a CronJob's history limits, node drains, and the "
        "deletion of their owner"
    )


def _explain_archived_pod(
    address: str, namespace: str, name: str, uid: str | None, now: float, output: str
) -> bool:
    """Return False if the archive has no record of the pod."""
    archive = ArchiveReader(Store(address))
    pod = asyncio.run(archive.find_by_name(namespace, name, uid))
    if pod is None:
        if archive.errors:
            raise PodgcError(archive.errors[0])
        return False
    log, lines = select_primary_log(pod.record), []
    try:
        data = asyncio.run(archive.read_log(pod.record, log)) if log else b""
        tail = decode_log_lines(get_last_lines(data, _LOG_TAIL_LINES))
        lines = [truncate(line, _MAX_LINE_CHARACTERS) for line in tail]
    except UnreadableObjectError as error:
        archive.errors.append(str(error))
    if output == "text":
        page = Page()
        page.write_paragraph(address, "Archive: ", "bold")
        page.write_heading(f"{pod.record.namespaced_name} is gone")
        page.write_paragraph(build_archived_entry(pod).reason, "  ")
        page.write_fields("State", iter_state_rows(pod, now))
        if log and lines:
            page.write_heading(f"End of the log of {format_log_title(log)}")
            page.write_verbatim(lines)
    else:
        fields = msgspec.to_builtins(build_archived_entry(pod))
        fields |= {"logEnd": lines, "logs": pod.record.logs, "events": pod.record.events}
        write_data(fields | ({"pod": pod.record.pod} if output == "yaml" else {}), output)
    for problem in archive.errors:
        print_message(f"skipped: {problem}")
    return True
