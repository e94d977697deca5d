"""`podgc report`."""

import click

from podgc.cli import options
from podgc.errors import PodgcError
from podgc.util.text import pluralize
lazy from podgc.cli.render.formats import write_report
lazy from podgc.cli.render.progress import show_progress
lazy from podgc.cli.request import build_query_request
lazy from podgc.cli.snapshot import load_snapshot
lazy from podgc.report.report import Report


class FailOnError(PodgcError):
    """The report was printed completely, and contains a pod that matches --fail-on."""

    exit_code = 3


@options.command("report")
@options.output("table", "wide", "json", "yaml", "csv", "name")
@click.option(
    "--only",
    type=click.Choice(["delete", "keep", "stuck"], case_sensitive=False),
    help="List only the pods in this category. The totals still count all pods.",
)
@click.option(
    "--fail-on",
    type=click.Choice(["delete", "stuck"], case_sensitive=False),
    multiple=True,
    help="Exit with code 3 if any pod is in this category. Can be repeated.",
)
@options.installed
@options.saved_input
@options.common
@options.pass_shared
def print_report(
    shared: options.SharedOptions,
    output: str,
    only: str | None,
    fail_on: tuple[str, ...],
    files: tuple[str, ...],
    now: float | None,
) -> None:
    """Show which pods would be deleted and why. Read-only."""
    snapshot = load_snapshot(build_query_request(shared, files), files, now)
    with show_progress("Planning"):
        report = Report(snapshot)
    write_report(report, output, only)
    counts = {"delete": (len(report.deletions), "due"), "stuck": (len(report.stuck), "stuck")}
    findings = [
        f"{pluralize(count, 'pod')} {state} (--fail-on {category})"
        for category, (count, state) in counts.items()
        if count and category in fail_on
    ]
    if findings:
        raise FailOnError(", ".join(findings))
