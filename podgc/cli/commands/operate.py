"""`podgc status`, `stop`, `resume` and `approve`, which operate an install through its Lease."""

import functools
import shlex
import time
from collections.abc import Callable
lazy import asyncio

import click
from msgspec import Struct

from podgc.cli import options
from podgc.cli.streams import print_message
from podgc.errors import PodgcError
from podgc.util.text import escape_control_characters
from podgc.util.time import format_time
lazy from podgc.cli.connection import get_connection
lazy from podgc.cli.installed import (
    create_install_client,
    format_lease_command,
    get_connection_flags,
    parse_run_env,
)
lazy from podgc.cli.render.formats import write_data
lazy from podgc.cli.render.page import Page
lazy from podgc.installation.client import InstallClient, InstallName, LeaseSnapshot, annotate_lease
lazy from podgc.installation.lease_annotations import APPROVED, STOPPED, InstallPhase
lazy from podgc.installation.settings import read_policy, read_settings
lazy from podgc.installation.status import InstallState
lazy from podgc.kube.client import Writer
lazy from podgc.kube.errors import ApiError

# The leader acknowledges a change when it renews the Lease. This allows for three renewals.
ACKNOWLEDGE_TIMEOUT_SECONDS = 6
_POLL_INTERVAL_SECONDS = 0.2
_MAX_APPROVE_ATTEMPTS = 5


def _pass_lease(function: Callable[..., None]) -> Callable[..., None]:
    """Pass the Lease options as one `InstallName`. `get_connection` reads the other options."""

    @functools.wraps(function)
    def call_with_lease(lease_namespace: str, lease_name: str, **params: object) -> None:
        del params["kubeconfig"], params["context"]
        function(InstallName(lease_namespace, lease_name), **params)

    return call_with_lease


_DEFAULT_NAMESPACE, _DEFAULT_NAME = options.DEFAULT_INSTALL.split("/")
_lease_options = options.combine(
    options.env_option(
        "--lease-namespace",
        type=options.NAMESPACE,
        default=_DEFAULT_NAMESPACE,
        show_default=True,
        help="Namespace of the install and of its Lease.",
    ),
    options.env_option(
        "--lease-name",
        type=options.OBJECT_NAME,
        default=_DEFAULT_NAME,
        show_default=True,
        help="Name of the install and of its Lease.",
    ),
    options.connection,
    _pass_lease,
)


class _StatusRow(Struct, rename="camel"):
    namespace: str
    name: str
    leader: str | None
    state: str
    hash: str | None
    scope: str | None
    backlog: int | None
    blocked: dict[str, int]
    version: str | None
    stop_asked_at: str | None
    braked_hash: str | None
    notes: list[str]
    commands: list[str]


@options.command("status")
@options.output("table", "json", "yaml")
@_lease_options
def print_status(lease: InstallName, output: str) -> None:
    """Show each install's leader, state, backlog and blocked pods."""
    rows, problems = get_connection().run(_read_status_rows(create_install_client(), lease))
    if not rows:
        raise PodgcError("; ".join(problems))
    if output == "table":
        _write_status_table(rows)
    else:
        write_data({"installs": rows}, output)
    for problem in problems:
        print_message(problem)


async def _read_status_rows(
    client: InstallClient, requested: InstallName
) -> tuple[list[_StatusRow], list[str]]:
    is_explicit = any(
        options.is_on_command_line(name) or options.is_from_environment(name)
        for name in ("lease_namespace", "lease_name")
    )
    discovered, denied = (set(), []) if is_explicit else await client.discover_installs()
    rows, problems = [], []
    for name in (requested, *sorted(discovered - {requested})):
        try:
            if row := await _read_status_row(client, name):
                rows.append(row)
            elif not discovered:
                problems.append(
                    f"there is no Lease or Deployment {name}; select the install with "
                    "--lease-namespace and --lease-name"
                )
        except PodgcError as error:
            problems.append(str(error))
    if denied:
        problems.append(f"other installs may be missing: this user cannot {' or '.join(denied)}")
    return rows, problems


async def _read_status_row(client: InstallClient, name: InstallName) -> _StatusRow | None:
    lease, snapshot = name, await client.get_lease(name)
    settings, policy, error_notes = None, None, []
    try:
        if settings := await read_settings(client, name, parse_run_env):
            policy = await read_policy(client, settings)
            if not snapshot and settings.lease != name:
                lease, snapshot = settings.lease, await client.get_lease(settings.lease)
    except PodgcError as error:
        if not snapshot:
            raise PodgcError(f"there is no Lease {name}, as in a dry run; {error}") from None
        settings, error_notes = None, [f"The install's settings were not read: {error}."]
    if not (snapshot or settings):
        return None
    state = InstallState(lease, snapshot, settings, policy)
    status = state.status
    return _StatusRow(
        *name,
        leader=state.leader,
        state=state.phase,
        hash=state.hash or state.braked_hash,
        scope=status.scope if status else str(settings.scope) if settings else None,
        backlog=status.backlog if status else None,
        blocked=status.blocked if status else {},
        version=status.version if status else None,
        stop_asked_at=state.stop_requested_at,
        braked_hash=state.braked_hash,
        notes=[*state.describe(), *(state.describe_blocked_pods() if status else error_notes)],
        commands=_suggest_commands(state),
    )


def _suggest_commands(state: InstallState) -> list[str]:
    """Return the commands that release the stop and the brake, where those are set."""
    commands = []
    if state.stop_requested_at is not None:
        commands.append(format_lease_command(state.lease, "resume"))
    if state.braked_hash and state.awaits_approval:
        commands.append(format_lease_command(state.lease, "approve", state.braked_hash))
    return commands


def _write_status_table(rows: list[_StatusRow]) -> None:
    page, header = Page(), ["INSTALL", "STATE", "HASH", "BACKLOG", "LEADER"]
    cells = [
        [
            f"{row.namespace}/{row.name}",
            row.state,
            row.hash or "-",
            "-" if row.backlog is None else f"{row.backlog:,}",
            # The leader's identity is its pod name, then "_" and a suffix for each process.
            row.leader.rsplit("_", 1)[0] if row.leader else "-",
        ]
        for row in rows
    ]
    scopes = [f"Scope: {row.scope}" if row.scope else "" for row in rows]
    page.write_table(header, cells, fit=False, details=scopes)
    for row in rows:
        if row.notes:
            page.write_heading(f"{row.namespace}/{row.name}")
        for note in row.notes:
            page.write_paragraph(note, "  ")
        for command in row.commands:
            page.write_command(command)


@options.command("stop")
@_lease_options
def stop_install(lease: InstallName) -> None:
    """Stop all deletions by an install, until `podgc resume`."""
    state = get_connection().run(_set_stopped(lease, is_stopped=True))
    if state.phase is not InstallPhase.STOPPED:
        scale = f"kubectl scale deployment/{lease.name} --replicas=0 -n {lease.namespace}".split()
        raise PodgcError(
            f"{_describe_unacknowledged(state)}, and may still delete pods. To force a stop: "
            + shlex.join(scale + get_connection_flags())
        )
    if state.leader:
        _print_result(state, f"{lease} is stopped: its leader, {state.leader}, deletes no pods.")
    else:
        _print_result(state, f"{lease} has no live leader. The next leader will start stopped.")


@options.command("resume")
@_lease_options
def resume_install(lease: InstallName) -> None:
    """Resume deletions after `podgc stop`."""
    state = get_connection().run(_set_stopped(lease, is_stopped=False))
    if state.phase is InstallPhase.STOPPED:
        status_command = format_lease_command(lease, "status")
        raise PodgcError(f"{_describe_unacknowledged(state)}; see `{status_command}`")
    _print_result(state, f"{lease} is not stopped any more.", *state.describe())


async def _set_stopped(lease: InstallName, *, is_stopped: bool) -> InstallState:
    """Annotate the Lease, and poll it until the leader acknowledges or the timeout expires."""
    transport = get_connection().transport
    # Write before any read, so that a failing read cannot prevent an emergency stop.
    change = {STOPPED: format_time(transport.clock.now()) if is_stopped else None}
    if not await annotate_lease(Writer(transport), lease, change):
        raise _make_no_lease_error(lease)
    deadline = time.monotonic() + ACKNOWLEDGE_TIMEOUT_SECONDS
    while True:
        try:
            state = InstallState(lease, await _require_lease(lease))
        except ApiError as error:
            raise PodgcError(
                f"the Lease {lease} was updated, but reading the leader's acknowledgement failed: "
                f"{error}"
            ) from None
        if (state.phase is InstallPhase.STOPPED) == is_stopped or time.monotonic() > deadline:
            return state
        await asyncio.sleep(_POLL_INTERVAL_SECONDS)


def _describe_unacknowledged(state: InstallState) -> str:
    return f"the Lease {state.lease} was updated, but its leader, {state.leader}, has not confirmed"


def _print_result(state: InstallState, *lines: str) -> None:
    for line in (*lines, *(f"To continue: {command}" for command in _suggest_commands(state))):
        click.echo(escape_control_characters(line))


@options.command("approve")
@click.argument("approved", type=options.HASH, metavar="HASH")
@_lease_options
def approve_settings(lease: InstallName, approved: str) -> None:
    """Release the brake for the settings with this hash."""
    state = get_connection().run(_write_approval(lease, approved))
    result = "its leader releases" if state.leader else "its next leader will release"
    resume = format_lease_command(lease, "resume")
    condition = "" if state.stop_requested_at is None else f" after `{resume}`"
    text = f"Approved {approved} for {lease}: {result} the brake{condition}."
    click.echo(escape_control_characters(text))


async def _write_approval(lease: InstallName, approved: str) -> InstallState:
    """Annotate the Lease with the hash `approved`, and return the state before that patch."""
    writer = Writer(get_connection().transport)
    for _ in range(_MAX_APPROVE_ATTEMPTS):
        snapshot = await _require_lease(lease)
        state = InstallState(lease, snapshot)
        if state.braked_hash != approved:
            raise PodgcError(f"nothing was approved: {_describe_mismatch(state, approved)}")
        try:
            if await annotate_lease(writer, lease, {APPROVED: approved}, snapshot.lease):
                return state
        except ApiError as error:
            # A renewal between the read and the patch causes a conflict.
            if not error.is_conflict:
                raise
    raise PodgcError(f"nothing was approved: the Lease {lease} keeps changing; try again")


def _describe_mismatch(state: InstallState, approved: str) -> str:
    if state.braked_hash:
        arguments = shlex.join(["--installed", str(state.lease), *get_connection_flags()])
        return (
            f"the brake of {state.lease} holds {state.braked_hash}, not {approved}; "
            f"`podgc report {arguments}` shows what those settings would delete"
        )
    settings = f", with the settings {state.hash}" if state.hash else ""
    return f"the brake of {state.lease} is off (it is {state.phase}{settings})"


async def _require_lease(lease: InstallName) -> LeaseSnapshot:
    if snapshot := await create_install_client().get_lease(lease):
        return snapshot
    raise _make_no_lease_error(lease)


def _make_no_lease_error(lease: InstallName) -> PodgcError:
    return PodgcError(
        f"there is no Lease {lease}; a dry run has none. `podgc status` lists the installs, and "
        "--lease-namespace and --lease-name select one"
    )
