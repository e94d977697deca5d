"""Applies an install's settings to a command: with `--installed`, or by default."""

import shlex
from collections.abc import Mapping
from typing import Any, cast

import click
from msgspec.structs import replace

from podgc.cli import options
from podgc.cli.connection import get_connection
from podgc.cli.options import ARCHIVE_HINT, DEFAULT_INSTALL, POLICY_FLAGS, SharedOptions
from podgc.cli.streams import get_program_name
from podgc.errors import InputError, PodgcError
from podgc.installation.client import InstallClient, InstallName
from podgc.installation.settings import InstallSettings, read_settings
from podgc.installation.status import Install, is_access_error, read_install
from podgc.kube.client import Reader
from podgc.kube.errors import NO_RESPONSE, ApiError
from podgc.kube.selectors import Selector
from podgc.policy.schema import Policy
from podgc.policy.scope import Scope
from podgc.report.snapshot import InstallContext, Note, ReportRequest
from podgc.util.text import truncate

_CONTEXT_KEY = "podgc.install"
# The options whose environment variables `--installed` replaces with the install's values.
_REPLACED_OPTIONS = ("namespace", "selector", "policy", *(flag.name for flag in POLICY_FLAGS))
# The options of `run` that affect which pods are deleted, or where their records are stored.
_REQUIRED_OPTIONS = (*_REPLACED_OPTIONS, "dry_run", "archive")


def create_install_client() -> InstallClient:
    return InstallClient(Reader(get_connection().transport))


def get_install_name(shared: SharedOptions) -> InstallName:
    return InstallName(*(shared.installed or DEFAULT_INSTALL).split("/"))


def load_install(shared: SharedOptions) -> Install:
    """Call `read_install` once per command, and cache the result."""
    cache = click.get_current_context().meta
    if _CONTEXT_KEY not in cache:
        reading = read_install(create_install_client(), get_install_name(shared), parse_run_env)
        cache[_CONTEXT_KEY] = get_connection().run(reading)
    return cast("Install", cache[_CONTEXT_KEY])


def try_load_install(shared: SharedOptions) -> Install | PodgcError:
    """Return an error that concerns only the install. Raise one that any request would get."""
    # Outside the `try`, because an invalid kubeconfig or a failed login affects every request.
    get_connection()
    try:
        return load_install(shared)
    except PodgcError as error:
        if isinstance(error, ApiError) and (
            error.code == 401 or (error.code == NO_RESPONSE and not error.is_misconfigured)
        ):
            raise
        return error


def parse_run_env(env: Mapping[str, str | None]) -> dict[str, Any]:
    """Parse an install's environment variables as `podgc run` does. None is an unknown value."""
    run_options = [
        o for o in options.get_commands()["run"].params if isinstance(o, options.EnvOption)
    ]
    # Reversed, so that an option's first variable overrides its aliases, as it does in `run`.
    known = {name: option for option in run_options for name in reversed(option.env_vars)}
    if unknown := env.keys() - known.keys():
        raise ValueError(f"this podgc does not know {truncate(min(unknown), 80)}; is it too old?")
    values = {}
    for name, option in known.items():
        if name not in env:
            continue
        if (text := env[name]) is None:
            if option.name in _REQUIRED_OPTIONS:
                raise ValueError(f"{name} comes from valueFrom or $(...), not from a literal value")
            continue
        if not text.strip():
            raise ValueError(f"{name} is empty")
        try:
            values[option.name or ""] = option.type.convert(text, option, None)
        except click.BadParameter as error:
            raise ValueError(f"{name}: {error.message}") from None
    return values


def get_connection_flags() -> list[str]:
    """Return the typed flags that make a suggested command reach the same cluster."""
    return options.repeat_flags("kubeconfig", "context")


def format_lease_command(lease: InstallName, *arguments: str) -> str:
    """Return the shell command that runs podgc with `arguments` against `lease`."""
    lease_flags = ["--lease-namespace", lease.namespace, "--lease-name", lease.name]
    words = [*arguments, *([] if str(lease) == DEFAULT_INSTALL else lease_flags)]
    return shlex.join([*get_program_name().split(), *words, *get_connection_flags()])


def drop_env_values(shared: SharedOptions) -> SharedOptions:
    """Unset the options that come from environment variables which `--installed` ignores."""
    ignored = _get_replaced_env_vars()
    limits = {name: value for name, value in shared.limits.items() if name not in ignored}
    fields = dict.fromkeys(ignored.keys() - shared.limits.keys())
    return replace(shared, limits=limits, **fields)


def apply_install(
    shared: SharedOptions, request: ReportRequest, file_policy: Policy | None
) -> ReportRequest:
    """Return `request` with the install's policy, scope and archive.

    The scope of `request` only selects the pods to show. `file_policy` replaces the policy file.
    """
    install = load_install(shared)
    name, settings, status = install.name, install.settings, install.state.status
    if not (settings and install.policy):
        raise install.access_error or _make_not_found_error(name)
    shown_scope = _narrow_scope(settings, request.scope)
    sentences = [*install.state.describe(), *install.state.describe_lease_error()]
    # With a leader status, missed settings show up as a hash mismatch instead.
    if settings.may_be_incomplete and not status:
        sentences.append("The Deployment has envFrom; PODGC_ variables from there are not read.")
    notes = [f"{name}: {sentence}" for sentence in sentences]
    if shared.policy or shared.limits:
        notes.insert(0, f"This is a trial: the settings differ from those of the install {name}.")
    if shared.installed and (ignored := ", ".join(_get_replaced_env_vars().values())):
        notes.append(f"--installed ignores this shell's environment variables {ignored}.")
    # By default, the chart does not permit a single-namespace install to list nodes.
    reads_nodes = status.reads_nodes if status else not settings.scope.namespace
    if not (status or reads_nodes):
        notes.append(f"{name} has no leader status, and is assumed to lack access to nodes.")
    archive, archive_error = _select_archive(shared, settings)
    return replace(
        request,
        policy=settings.apply_limits(file_policy) if file_policy else install.policy,
        policy_source=f"install {name}" + (f" + {shared.policy}" if shared.policy else ""),
        scope=settings.scope,
        archive=archive,
        installed=InstallContext(str(name), shown_scope, reads_nodes, tuple(notes), archive_error),
    )


def apply_default_install(
    shared: SharedOptions, request: ReportRequest, pod: tuple[str, str] | None
) -> ReportRequest:
    """Return `request` with the default install's settings if its scope covers the request.

    Otherwise `request` only gains a note, provided that the install is known to exist.
    """
    preamble = f"This uses the default policy, not that of the install {DEFAULT_INSTALL}"
    install = try_load_install(shared)
    if isinstance(install, PodgcError):
        return replace(request, notes=(Note(f"{preamble}, which could not be read: {install}."),))
    if not (install.settings and install.policy):
        if not (install.is_visible and install.access_error):
            return request
        return replace(request, notes=(Note(f"{preamble}: {install.access_error}."),))
    scope = install.settings.scope
    if not _covers_request(scope, request.scope, pod):
        text = f"{preamble}, whose scope ({scope}) does not cover the request. For its plan"
        command = ("report", "--installed", *get_connection_flags())
        return replace(request, notes=(Note(text, command),))
    # A suggested command adds limits, which disable the default install. It therefore needs
    # --installed, and that ignores PODGC_NAMESPACE and PODGC_SELECTOR.
    arguments = [*request.arguments, "--installed", DEFAULT_INSTALL]
    for option in _get_replaced_env_vars():
        if value := getattr(request.scope, option):
            arguments += [f"--{option}", str(value)]
    return replace(apply_install(shared, request, None), arguments=tuple(arguments))


def get_installed_archive(shared: SharedOptions) -> tuple[str, Scope]:
    """Return the archive address of the `--installed` install, and the scope to read in it."""
    if not (settings := _load_settings(shared)):
        raise _make_not_found_error(get_install_name(shared))
    archive, archive_error = _select_archive(shared, settings)
    if not archive:
        raise PodgcError(archive_error or f"the install {settings.name} has no archive")
    return archive, _narrow_scope(settings, drop_env_values(shared).scope)


def find_default_archive(shared: SharedOptions) -> tuple[str, Scope]:
    """Return the default install's archive address and the scope to read in it."""
    name = DEFAULT_INSTALL
    try:
        settings = _load_settings(shared)
    except PodgcError as error:
        # Exit 1 only if a cluster is configured, and reading from it failed.
        is_failure = isinstance(error, ApiError) and not is_access_error(error)
        error_type = PodgcError if is_failure else InputError
        raise error_type(f"{ARCHIVE_HINT}; the install {name} was not read: {error}") from None
    if not settings:
        raise InputError(f"{ARCHIVE_HINT}, or use --installed; there is no install {name}")
    archive, archive_error = _select_archive(shared, settings)
    if archive_error:
        raise PodgcError(archive_error)
    if not archive:
        raise InputError(f"{ARCHIVE_HINT}; the install {name} has no archive")
    return archive, _narrow_scope(settings, shared.scope)


def _load_settings(shared: SharedOptions) -> InstallSettings | None:
    reading = read_settings(create_install_client(), get_install_name(shared), parse_run_env)
    return get_connection().run(reading)


def _make_not_found_error(name: InstallName) -> PodgcError:
    return PodgcError(f"there is no Deployment {name}; `podgc status` lists the installs")


def _covers_request(scope: Scope, requested: Scope, pod: tuple[str, str] | None) -> bool:
    """Whether `scope` contains `pod`, or without `pod` every pod in `requested`."""
    if scope.namespace not in (None, pod[0] if pod else requested.namespace):
        return False
    if not scope.selector or _is_subset(requested.selector, scope.selector):
        return True
    if not pod:
        return False
    labels = get_connection().run(create_install_client().read_pod_labels(*pod))
    # Only the install's archive can explain a pod that no longer exists.
    return labels is None or scope.selector.matches(labels)


def _is_subset(inner: Selector | None, outer: Selector) -> bool:
    """Whether each requirement of `outer` follows from a single requirement of `inner`."""
    return inner is not None and all(
        any(
            given == required
            or (given.operator == "in" and all(map(required.matches_value, given.values)))
            for given in inner.requirements
            if given.key == required.key
        )
        for required in outer.requirements
    )


def _narrow_scope(settings: InstallSettings, requested: Scope) -> Scope:
    """Return `requested`, restricted to the install's namespace if it has one."""
    namespace = settings.scope.namespace
    if namespace and requested.namespace not in (None, namespace):
        raise InputError(
            f"the install {settings.name} manages only the namespace {namespace}, "
            f"not {requested.namespace}"
        )
    return Scope(requested.namespace or namespace, requested.selector)


def _select_archive(
    shared: SharedOptions, settings: InstallSettings
) -> tuple[str | None, str | None]:
    """Return the archive address, or else the reason why the install's archive is unreachable."""
    # Only an explicit --installed takes precedence over PODGC_ARCHIVE.
    if shared.archive and (options.is_on_command_line("archive") or not shared.installed):
        return shared.archive, None
    if not settings.archive or "://" in settings.archive:
        return settings.archive, None
    # PODGC_ARCHIVE may name the directory's mount point, as it does in podgc's own pod.
    if shared.archive:
        return shared.archive, None
    return None, (
        f"the archive of {settings.name} is the directory {settings.archive} in its pods, which "
        "cannot be read from here; pass a copy with --archive, or run this in one of those pods"
    )


def _get_replaced_env_vars() -> dict[str, str]:
    """Return the environment variables in use that the install's settings replace, by option."""
    return {
        option.name: options.get_env_vars(option.opts)[0]
        for option in click.get_current_context().command.params
        if option.name in _REPLACED_OPTIONS and options.is_from_environment(option.name)
    }
