"""`podgc logs` and `podgc history`, which read the archive."""

import shlex
import sys
import time
lazy import asyncio

import click

from podgc.cli import options
from podgc.cli.streams import print_message
from podgc.errors import InputError, PodgcError
from podgc.model import Outcome
from podgc.util.text import decode_log_lines, get_last_lines
from podgc.util.time import format_age, format_duration, parse_time
lazy from podgc.archive.format import PodRecord, StoredLog
lazy from podgc.archive.reader import ArchivedPod, ArchiveReader
lazy from podgc.archive.store import Store
lazy from podgc.cli.render.formats import write_data
lazy from podgc.cli.render.page import Page
lazy from podgc.cli.request import resolve_archive
lazy from podgc.report.archived import (
    HistoryQuery,
    build_archived_entry,
    describe_log_problem,
    format_log_title,
)

_JOB_KINDS = ("job", "jobs", "job.batch", "jobs.batch")


@options.command("logs")
@click.argument("pod", type=options.POD, metavar="NAMESPACE/POD | job/NAME")
@click.option(
    "-c", "--container", type=options.NAME, help="Container name. Default: the main container."
)
@click.option("--all-containers", is_flag=True, help="Print the logs of all containers in turn.")
@click.option("-p", "--previous", is_flag=True, help="Print the log from before the last restart.")
@click.option(
    "--tail", type=click.IntRange(-1), default=-1, metavar="N", help="Print only the last N lines."
)
@options.uid
@options.archive
@options.installed
@options.connection
@options.namespace
@options.pass_shared
def print_logs(
    shared: options.SharedOptions,
    pod: str,
    container: str | None,
    all_containers: bool,
    previous: bool,
    tail: int,
    uid: str | None,
) -> None:
    """Print a pod's log from the archive."""
    if container and all_containers:
        raise InputError("-c and --all-containers are mutually exclusive")
    address, scope = resolve_archive(shared)
    archive = ArchiveReader(Store(address))
    record = asyncio.run(_find_pod(archive, pod, scope.namespace, uid)).record
    for log in _select_logs(record, container, all_containers=all_containers, previous=previous):
        if note := describe_log_problem(log):
            print_message(f"log of {format_log_title(log)}: {note}")
        if log.file:
            data = asyncio.run(archive.read_log(record, log))
            _write_log(data if tail < 0 else get_last_lines(data, tail))


async def _find_pod(
    archive: ArchiveReader, target: str, namespace: str | None, uid: str | None
) -> ArchivedPod:
    kind, _, job = target.strip().lower().partition("/")
    if is_job := bool(namespace and job and kind in _JOB_KINDS):
        found = await archive.find_by_job(namespace or "", job, uid)
    else:
        namespace, name = options.parse_pod_argument(target, namespace)
        found = await archive.find_by_name(namespace, name, uid)
    if found is None and archive.errors:
        raise PodgcError(archive.errors[0])
    if found is None:
        subject = f"a pod of Job/{job} in {namespace}" if is_job else f"{namespace}/{name}"
        hint = "for a Job, add -n NAMESPACE" if kind in _JOB_KINDS and not is_job else None
        flags = options.repeat_flags("archive", "installed", "kubeconfig", "context")
        raise PodgcError(
            f"{archive.address} has no record of {subject}{f' with the uid {uid}' if uid else ''}; "
            + (hint or f"see `podgc history {shlex.join(['-n', namespace or '', *flags])}`")
        )
    for problem in archive.errors:
        print_message(f"skipped: {problem}")
    if is_job:
        print_message(f"showing {found.record.namespaced_name}, the Job's pod that ended last")
    return found


def _select_logs(
    record: PodRecord, container: str | None, *, all_containers: bool, previous: bool
) -> list[StoredLog]:
    pod_name = record.namespaced_name
    if not record.logs:
        raise PodgcError(f"{pod_name} was deleted before its logs could be read")
    names = list(dict.fromkeys(log.container for log in record.logs))
    if container and container not in names:
        raise PodgcError(f"{pod_name} has no container {container}, only {', '.join(names)}")
    selected = names if all_containers else [container or record.default_container or names[0]]
    logs = [log for log in record.logs if log.container in selected and log.previous == previous]
    if not any(log.file for log in logs):
        reason = logs[0].problem if logs else "it was never restarted"
        stored = ", ".join(format_log_title(log) for log in record.logs if log.file)
        raise PodgcError(
            f"{pod_name} has no {'previous ' if previous else ''}log of {', '.join(selected)}: "
            + (f"{reason}. Logs that it has: {stored}" if stored else f"{reason}")
        )
    if len(names) > 1 and not (container or all_containers):
        print_message(f"showing the container {selected[0]}, of {', '.join(names)}")
    return logs


def _write_log(data: bytes) -> None:
    """Escape control characters for a terminal, and write the exact bytes anywhere else."""
    if sys.stdout.isatty():
        sys.stdout.writelines(f"{line}\n" for line in decode_log_lines(data))
    else:
        sys.stdout.buffer.write(data)
    sys.stdout.flush()


@options.command("history")
@options.output("table", "wide", "json", "yaml")
@click.option("--owner", type=options.OWNER, help="List only this owner's pods, like Job/nightly.")
@click.option(
    "--outcome",
    type=click.Choice([outcome.value for outcome in Outcome], case_sensitive=False),
    multiple=True,
    help="List only pods with this outcome. Can be repeated.",
)
@click.option(
    "--since",
    type=options.DURATION,
    default="24h",
    show_default=True,
    help="List only pods that ended within this duration.",
)
@options.archive
@options.installed
@options.connection
@options.scope
@options.pass_shared
def print_history(
    shared: options.SharedOptions,
    output: str,
    owner: str | None,
    outcome: tuple[str, ...],
    since: float,
) -> None:
    """List the pods in the archive, newest first."""
    address, scope = resolve_archive(shared)
    archive, now = ArchiveReader(Store(address)), time.time()
    query = HistoryQuery(scope.selector, owner, outcome)
    listed = asyncio.run(archive.list_since(scope.namespace, now - since))
    pods = [pod for pod in listed if query.matches(pod.record)]
    if output in ("json", "yaml"):
        write_data({"pods": [build_archived_entry(pod) for pod in pods]}, output)
    elif pods:
        _write_history_table(pods, now, is_wide=output == "wide")
    else:
        print_message(f"no matching pod ended in the last {format_duration(since)}; raise --since")
    for problem in sorted(archive.errors):
        print_message(f"skipped: {problem}")


def _write_history_table(pods: list[ArchivedPod], now: float, *, is_wide: bool) -> None:
    header = ["POD", "STATUS", "ENDED", "DELETED BY", *(["OWNER", "UID"] if is_wide else [])]
    rows = [
        [
            pod.record.namespaced_name,
            pod.record.status,
            format_age(now - parse_time(pod.record.ended_at)),
            (pod.deletion_record.rule or pod.deletion_record.by) if pod.deletion_record else "-",
            pod.record.owner or "-",
            pod.record.uid,
        ][: len(header)]
        for pod in pods
    ]
    Page().write_table(header, rows, fit=not is_wide)
