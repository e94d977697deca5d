"""Resolves the shared options to a policy, a scope and an archive, before any pod is read."""

from pathlib import Path

import click
from msgspec.structs import replace

from podgc.cli import options
from podgc.cli.options import POLICY_FLAGS, SharedOptions
from podgc.errors import InputError
from podgc.policy.schema import Policy
from podgc.policy.scope import Scope
from podgc.report.snapshot import ReportRequest
from podgc.util.time import format_duration, format_time
lazy import podgc.cli.installed as installed
lazy from podgc.archive.store import Store
lazy from podgc.policy.loader import MAX_POLICY_BYTES, parse_policy

# A suggested `podgc report` command omits these: they only affect output, or `report` lacks them.
_NOT_REPEATED = ("output", "only", "fail_on", "yes", "dry_run", "qps", "pod", "archive", "uid")


def build_request(shared: SharedOptions) -> ReportRequest:
    """Combine the policy file or the `--installed` settings with the policy flags."""
    if shared.installed:
        shared = installed.drop_env_values(shared)
    file_policy = _read_policy_file(shared.policy) if shared.policy else None
    request = ReportRequest(
        file_policy or Policy(),
        shared.policy or "defaults",
        shared.scope,
        shared.kubeconfig,
        shared.context,
        _get_repeatable_arguments(),
        shared.archive,
    )
    if shared.installed:
        request = installed.apply_install(shared, request, file_policy)
    policy, sources = request.policy, [request.policy_source]
    for flag in POLICY_FLAGS:
        if flag.name in shared.limits:
            policy = flag.apply(policy, shared.limits[flag.name])
            env_vars = options.get_env_vars(flag.option_names)
            sources.append(
                (env_vars if options.is_from_environment(flag.name) else flag.option_names)[0]
            )
    return replace(request, policy=policy, policy_source=" + ".join(sources))


def build_query_request(
    shared: SharedOptions, files: tuple[str, ...], pod_argument: str | None = None
) -> ReportRequest:
    """Like `build_request`, but use the default install if no file, policy or limit is given."""
    request = build_request(shared)
    if files or shared.policy or shared.limits or shared.installed or shared.no_installed:
        return request
    pod = (
        None
        if pod_argument is None
        else options.parse_pod_argument(pod_argument, request.namespace)
    )
    return installed.apply_default_install(shared, request, pod)


def resolve_archive(shared: SharedOptions) -> tuple[str, Scope]:
    """Return the address of the archive to read, and the scope to read in it."""
    if shared.installed:
        return installed.get_installed_archive(shared)
    if shared.archive:
        return shared.archive, shared.scope
    if shared.no_installed:
        raise InputError(options.ARCHIVE_HINT)
    return installed.find_default_archive(shared)


def require_archive_address(request: ReportRequest) -> None:
    if request.policy.archive and not request.archive:
        raise InputError(
            f"policy {request.policy_source} has `archive`, but no --archive is set; add "
            "--archive, or pods would be deleted without a record"
        )


def open_writable_archive(request: ReportRequest, *, dry_run: bool) -> Store | None:
    require_archive_address(request)
    return Store(request.archive, for_writing=True) if request.archive and not dry_run else None


def _get_repeatable_arguments() -> tuple[str, ...]:
    """Return the typed options that a suggested command needs to repeat this request."""
    context, arguments = click.get_current_context(), []
    for option in context.command.params:
        name = option.name or ""
        if name in _NOT_REPEATED or not options.is_on_command_line(name):
            continue
        values = context.params[name]
        format_seconds = format_time if name == "now" else format_duration
        for value in values if isinstance(values, tuple) else [values]:
            text = format_seconds(value) if isinstance(value, float) else str(value)
            arguments += [option.opts[0]] if value is True else [option.opts[0], text]
    return tuple(arguments)


def _read_policy_file(path: str) -> Policy:
    try:
        with Path(path).open("rb") as file:
            return parse_policy(file.read(MAX_POLICY_BYTES + 1), path)
    except OSError as error:
        raise InputError(f"policy {path}: {error.strerror}") from None
