"""`podgc sweep`, and the restrictions that an install places on a sweep."""

import io
import signal
import sys
from collections import Counter

import click
from msgspec.structs import replace

from podgc.cli import options
from podgc.errors import InputError, PodgcError
from podgc.policy.schema import Exclude
from podgc.util.text import pluralize
lazy import podgc.cli.render.table as table
lazy from podgc.cli.connection import get_connection
lazy from podgc.cli.installed import (
    create_install_client,
    format_lease_command,
    get_install_name,
    try_load_install,
)
lazy from podgc.cli.render.page import Page
lazy from podgc.cli.render.progress import restart_progress_delay, show_progress
lazy from podgc.cli.request import build_request, open_writable_archive, require_archive_address
lazy from podgc.cli.snapshot import build_live_snapshot, load_snapshot
lazy from podgc.controller.reconciler import Triggers
lazy from podgc.controller.sweep import Sweep
lazy from podgc.installation.lease_annotations import InstallPhase
lazy from podgc.installation.status import Install, InstallState
lazy from podgc.kube.client import Reader, Writer
lazy from podgc.planning.decisions import Action, Decision
lazy from podgc.report.report import Report
lazy from podgc.report.snapshot import ClusterSnapshot, Note, ReportRequest
lazy from podgc.util.logging import configure_logs


@options.command("sweep")
@click.option("-y", "--yes", is_flag=True, help="Skip the confirmation prompt. Requires -n or -A.")
@options.env_option("--dry-run", is_flag=True, help="Dry run: show the plan and write nothing.")
@options.qps
@options.archive
@options.installed
@options.common
@options.pass_shared
def sweep_pods(shared: options.SharedOptions, yes: bool, dry_run: bool, qps: float) -> None:
    """Delete the due pods once, after confirmation, and exit."""
    request = build_request(shared)
    if yes and not (request.namespace or shared.all_namespaces):
        raise InputError("--yes needs an explicit scope; add -n NAMESPACE or -A")
    if not (request.installed and request.installed.archive_access_error):
        require_archive_address(request)
    if not (dry_run or yes or sys.stdin.isatty()):
        raise InputError("there is no terminal for the prompt; add --yes, with -n NAMESPACE or -A")
    if install := _find_install(shared):
        request = _apply_install_exclude(install, request)
    if dry_run:
        # A dry run reads as `report` does, so it never creates a client that can write.
        report, page = _build_report(load_snapshot(request)), Page()
        _write_plan(page, report)
        page.write_heading("This is a dry run. Nothing was deleted.")
    if install:
        _check_install_state(install, request)
        _check_install_archive(install, request)
    if not dry_run:
        _run_sweep(request, qps, install, prompt=not yes)


def _find_install(shared: options.SharedOptions) -> Install | None:
    """Return the install that restricts this sweep, if the user can see one."""
    if shared.no_installed:
        return None
    install = try_load_install(shared)
    if isinstance(install, PodgcError):
        raise PodgcError(
            f"{install}. A sweep must know what the install {get_install_name(shared)} protects; "
            "--no-installed skips that check"
        )
    return install if install.is_visible else None


def _apply_install_exclude(install: Install, request: ReportRequest) -> ReportRequest:
    """Return `request` with the install's `exclude`, and notes on what could not be read."""
    name, notes = install.name, []
    if not request.installed:
        notes += [f"{name}: {text}" for text in install.state.describe_lease_error()]
    elif install.state.phase in (InstallPhase.DRY_RUN, InstallPhase.NO_LEADER):
        notes.append(f"Unlike the install {name}, this sweep does delete pods.")
    if error := install.access_error:
        notes.append(f"The `exclude` of the install {name} does not apply here: {error}.")
    exclude = install.policy.exclude if install.policy else Exclude()
    if exclude not in (Exclude(), request.policy.exclude):
        notes.append(f"Pods that the install {name} excludes are skipped.")
        # The suggested command must be a sweep to have these exclusions, so it needs --archive.
        arguments = (*request.arguments, *options.repeat_flags("archive"))
        request = replace(request, install_exclude=exclude, arguments=arguments)
    return replace(request, notes=tuple(map(Note, notes)))


def _check_install_state(install: Install, request: ReportRequest) -> None:
    """Raise PodgcError if the install is stopped, or if `request` uses unapproved settings."""
    state = install.state
    _raise_if_stopped(state)
    if request.installed and state.braked_hash and state.awaits_approval:
        approve = format_lease_command(state.lease, "approve", state.braked_hash)
        raise PodgcError(
            f"the brake holds the settings of the install {install.name}, so a sweep does not "
            f"apply them; run `{approve}` first"
        )
    if request.installed and state.has_pending_settings:
        raise PodgcError(
            f"the settings of the install {install.name} have not run live, so the brake has "
            "not checked them; wait for the rollout, or sweep without --installed"
        )


def _check_install_archive(install: Install, request: ReportRequest) -> None:
    """Raise PodgcError if the sweep has no archive, and the install archives the same pods."""

    def overlaps_request(namespace: str | None) -> bool:
        return len({namespace, request.namespace} - {None}) <= 1

    if request.archive:
        return
    settings, last_live = install.settings, install.state.last_live_archive
    if settings and (address := settings.archive) and overlaps_request(settings.scope.namespace):
        value = address if "://" in address else "with a bucket or a mount of that directory"
        raise PodgcError(
            f"the install {install.name} archives to {address}, and this sweep would delete "
            f"pods without a record; add --archive {value}, or sweep with --no-installed"
        )
    is_running = settings is not None or install.state.leader is not None
    if (
        is_running
        and last_live
        and last_live.address_digest
        and overlaps_request(last_live.namespace)
    ):
        raise PodgcError(
            f"the last live settings of the install {install.name} have an archive, and this "
            "sweep would delete pods without a record; add --archive, or --no-installed"
        )


def _raise_if_stopped(state: InstallState) -> None:
    if state.stop_requested_at is not None:
        resume = format_lease_command(state.lease, "resume")
        raise PodgcError(
            f"the install {state.lease} is stopped, since {state.stop_requested_at}, which also "
            f"stops a sweep; run `{resume}`, or sweep with --no-installed"
        )


def _run_sweep(
    request: ReportRequest, qps: float, install: Install | None, *, prompt: bool
) -> None:
    async def check_lease() -> None:
        assert install
        lease = install.state.lease
        _raise_if_stopped(InstallState(lease, await create_install_client().get_lease(lease)))

    check_stop = check_lease if install and not install.state.lease_error else None
    archive = open_writable_archive(request, dry_run=False)
    # Both signals raise KeyboardInterrupt, so that the log and the summary are still printed.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    signal.signal(signal.SIGTERM, lambda *_: signal.raise_signal(signal.SIGINT))
    connection, triggers = get_connection(), Triggers()
    connection.clock_step_listeners.append(triggers.request_reconcile)
    transport, scope, snapshot = connection.transport, request.scope, None
    if request.installed and request.scope_text != str(scope):
        # -n and -l select a part of the install's plan. Caps still count over its entire scope.
        snapshot = load_snapshot(request)
        scope = (
            replace(scope, namespace=request.namespace) if snapshot.is_namespace_limited else scope
        )
    index = request.create_index(scope)
    with show_progress("Listing pods") as bar:
        reader, writer = Reader(transport), Writer(transport)
        sweep = Sweep(reader, writer, index, triggers, qps, archive, bar.update, check_stop)
        connection.run(sweep.cache.load())
    report = _build_report(snapshot or build_live_snapshot(transport, request, index))
    planned = report.plan.deletions
    with show_progress("Checking permissions"):
        connection.run(sweep.check_permissions(planned, request.namespace))
    _write_plan(page := Page(), report)
    if not planned or (prompt and not _confirm_plan(page, report)):
        page.write_heading("Nothing was deleted.")
        return
    try:
        connection.run(_execute_plan(sweep, planned, is_archiving=archive is not None))
    finally:
        _write_summary(page, sweep, len(planned))
    if sweep.failures:
        verbs = " or ".join(f"{verb}d" for verb in _get_failed_action_verbs(sweep))
        raise PodgcError(f"{pluralize(len(sweep.failures), 'pod')} could not be {verbs}; see above")


def _build_report(snapshot: ClusterSnapshot) -> Report:
    with show_progress("Planning"):
        report = Report(snapshot)
        # Compute the cached notes under the progress bar, because they can need a second plan.
        _ = report.notes
    return report


def _confirm_plan(page: Page, report: Report) -> bool:
    releases = table.count_releases(report.plan.deletions)
    deletions = len(report.deletions) - releases
    actions = [f"delete {pluralize(deletions, 'pod')}"] if deletions else []
    actions += [f"remove finalizers from {pluralize(releases, 'pod')}"] if releases else []
    location = f"{'in' if releases else 'from'} {report.snapshot.origin}"
    lines = page.wrap_text(f"{' and '.join(actions).capitalize()} {location}? [y/N]:")
    question = "\n".join(["", *lines])
    is_confirmed = click.confirm(question, show_default=False, prompt_suffix=" ", err=True)
    restart_progress_delay()
    return is_confirmed


async def _execute_plan(sweep: Sweep, planned: list[Decision], *, is_archiving: bool) -> None:
    activity = "Archiving and deleting" if is_archiving else "Deleting"
    log_buffer = io.StringIO()
    configure_logs("text", log_buffer.write)
    with show_progress(activity) as bar:

        def refresh_display() -> None:
            label = "Waiting out the node quarantine" if sweep.awaits_quarantine else activity
            bar.update(len(sweep.removed) + len(sweep.failures), len(planned), label)
            bar.print_above(log_buffer.getvalue())
            log_buffer.seek(0)
            log_buffer.truncate()

        try:
            await sweep.run(planned, refresh_display)
        finally:
            refresh_display()


def _write_plan(page: Page, report: Report) -> None:
    table.write_header(page, report.snapshot)
    table.write_deletions(page, report, list_all=True, with_reasons=True)
    table.write_notes(page, report.notes)
    table.write_totals(page, report)


def _write_summary(page: Page, sweep: Sweep, planned_count: int) -> None:
    by_rule = Counter(d.rule for d in sweep.removed.values() if d.action is not Action.RELEASE)
    detail = ", ".join(f"{count:,} {rule}" for rule, count in by_rule.items())
    deleted = pluralize(by_rule.total(), "pod")
    page.write_heading(f"Deleted {deleted}{f' ({detail})' if detail else ''}.")
    if releases := table.count_releases(sweep.removed.values()):
        page.write_paragraph(f"Removed finalizers from {pluralize(releases, 'pod')}.", style="bold")
    if skipped := planned_count - len(sweep.removed) - len(sweep.failures):
        causes = "changed, no longer due, already deleted, or not attempted"
        page.write_paragraph(f"Skipped {skipped:,}: {causes}.")
    if sweep.failures:
        page.write_heading(f"Could not {' or '.join(_get_failed_action_verbs(sweep))}", "red")
        rows = [[decision.pod.namespaced_name] for decision, _ in sweep.failures.values()]
        page.write_table([], rows, details=[error for _, error in sweep.failures.values()])


def _get_failed_action_verbs(sweep: Sweep) -> list[str]:
    return table.get_action_verbs(decision for decision, _ in sweep.failures.values())
