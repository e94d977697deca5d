"""The options that commands share, their parsers, and their environment variables."""

import functools
import math
import os
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, cast
lazy import difflib

import click
from click.core import ParameterSource
from click.shell_completion import CompletionItem
from msgspec import Struct

from podgc.archive.store import parse_address
from podgc.cli.completion import complete_names
from podgc.cli.streams import substitute_program_name
from podgc.errors import InputError
from podgc.kube.selectors import Selector
from podgc.policy.schema import PolicyFlag, get_policy_flags
from podgc.policy.scope import Scope, parse_namespace
from podgc.util.text import quote_value, truncate
from podgc.util.time import MAX_TIMESTAMP, parse_duration, parse_time

type Decorator = Callable[[Any], Any]

ENV_PREFIX = "PODGC_"
DEFAULT_INSTALL = "podgc/podgc"
ARCHIVE_HINT = "set the archive location with --archive or PODGC_ARCHIVE"
POLICY_FLAGS = get_policy_flags()
_FILE_FLAG = re.compile(r"-A?f|--filename")
# The environment variables that the kubelet injects for a Service named podgc or podgc-*.
_SERVICE_LINK = re.compile(
    r"[A-Z0-9_]+_(SERVICE_HOST|SERVICE_PORT(_[A-Z0-9_]+)?"
    r"|PORT(_[0-9]+_(TCP|UDP|SCTP)(_PROTO|_PORT|_ADDR)?)?)"
)


class SharedOptions(Struct, frozen=True):
    """The parsed values of the shared options. An option that a command lacks has its default."""

    # The values of the policy flags that are set, by `PolicyFlag.name`.
    limits: Mapping[str, object]
    kubeconfig: str | None = None
    context: str | None = None
    namespace: str | None = None
    all_namespaces: bool = False
    selector: Selector | None = None
    policy: str | None = None
    archive: str | None = None
    installed: str | None = None
    no_installed: bool = False

    def __post_init__(self) -> None:
        if self.installed and self.no_installed:
            raise InputError("--installed and --no-installed are mutually exclusive")
        if self.all_namespaces and is_on_command_line("namespace"):
            raise InputError("-n and -A are mutually exclusive")

    @property
    def scope(self) -> Scope:
        return Scope(None if self.all_namespaces else self.namespace, self.selector)


def pass_shared(function: Callable[..., None]) -> Callable[..., None]:
    """Pass the shared options to a command as one `SharedOptions`, in its first parameter."""

    @functools.wraps(function)
    def call_with_shared(**params: Any) -> None:
        values = {flag.name: params.pop(flag.name, None) for flag in POLICY_FLAGS}
        limits = {name: value for name, value in values.items() if value is not None}
        fields = {n: params.pop(n) for n in SharedOptions.__struct_fields__ if n in params}
        function(SharedOptions(limits, **fields), **params)

    return call_with_shared


class _Command(click.Command):
    def get_help(self, ctx: click.Context) -> str:
        return substitute_program_name(super().get_help(ctx))

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        """Extend click's parser with several files after one -f, and a bare --installed."""

        def add_file_flags(indexes: set[int]) -> list[str]:
            return [f"--filename={word}" if i in indexes else word for i, word in enumerate(args)]

        if "--installed" in args and any(param.name == "pod" for param in self.params):
            # In `explain --installed NAMESPACE/POD`, the last word is the pod, not the install.
            pod = self.make_parser(ctx).parse_args(list(args))[0].get("pod")
            if not isinstance(pod, str):
                args = [f"{a}={DEFAULT_INSTALL}" if a == "--installed" else a for a in args]
        file_indexes = _find_extra_file_indexes(args)
        try:
            return super().parse_args(ctx, add_file_flags(set(file_indexes)))
        except click.MissingParameter:
            # In `explain -f a b NAMESPACE/POD`, the last word is the pod, not a file.
            return super().parse_args(ctx, add_file_flags(set(file_indexes[:-1])))

    def invoke(self, ctx: click.Context) -> Any:
        _reject_unknown_env_vars()
        return super().invoke(ctx)


def command(name: str) -> Callable[[Callable[..., None]], click.Command]:
    return click.command(name, cls=_Command)


def get_commands() -> Mapping[str, click.Command]:
    return cast("click.Group", click.get_current_context().find_root().command).commands


def _find_extra_file_indexes(args: Sequence[str]) -> list[int]:
    """Return the indexes of the words that follow the value of a -f, as in `-f *.json`."""
    indexes, follows_file = [], False
    for index, word in enumerate(args):
        if index and _FILE_FLAG.fullmatch(args[index - 1]):
            follows_file = True
        elif word.startswith("-") and word != "-":
            follows_file = bool(_FILE_FLAG.match(word))
        elif follows_file:
            indexes.append(index)
    return indexes


def _reject_unknown_env_vars() -> None:
    """Fail on a misspelled variable, because ignoring PODGC_DRYRUN would delete pods."""
    params = [param for each in get_commands().values() for param in each.params]
    known = {name for p in params if isinstance(p, EnvOption) for name in p.env_vars}
    for name in sorted(os.environ.keys() - known):
        if not name.upper().startswith(ENV_PREFIX) or _SERVICE_LINK.fullmatch(name):
            continue
        if flag := next((p.opts[-1] for p in params if name in get_env_vars(p.opts)), None):
            raise InputError(f"{name} is set, but {flag} has no environment variable; unset {name}")
        (closest,) = difflib.get_close_matches(name.upper(), known, n=1, cutoff=0)
        raise InputError(
            f"{truncate(name, 80)} is not a known environment variable; did you mean {closest}? "
            "Rename or unset it"
        )


class EnvOption(click.Option):
    """An option --some-name that also reads the environment variable PODGC_SOME_NAME."""

    def __init__(self, declarations: Sequence[str], **attributes: Any) -> None:
        self.env_vars = get_env_vars(declarations)
        super().__init__(declarations, envvar=self.env_vars, **attributes)

    def resolve_envvar_value(self, ctx: click.Context) -> str | None:
        # click treats an empty variable as unset, so PODGC_NAMESPACE="" would mean all namespaces.
        for name in self.env_vars:
            if not os.environ.get(name, "unset").strip():
                raise click.UsageError(f"{name} is set but empty; give it a value, or unset it")
        return super().resolve_envvar_value(ctx)

    def get_error_hint(self, ctx: click.Context | None) -> str:
        set_vars = [name for name in self.env_vars if name in os.environ]
        return " / ".join([super().get_error_hint(ctx), *set_vars])


def env_option(*declarations: str, **attributes: Any) -> Decorator:
    return click.option(*declarations, cls=EnvOption, **attributes)


def get_env_vars(flags: Sequence[str]) -> list[str]:
    long_flags = (flag[2:] for flag in flags if flag.startswith("--"))
    return [ENV_PREFIX + flag.upper().replace("-", "_") for flag in long_flags]


def is_on_command_line(name: str) -> bool:
    return click.get_current_context().get_parameter_source(name) is ParameterSource.COMMANDLINE


def is_from_environment(name: str) -> bool:
    return click.get_current_context().get_parameter_source(name) is ParameterSource.ENVIRONMENT


def repeat_flags(*names: str) -> list[str]:
    """Return the string options in `names` that were typed, as words for a suggested command."""
    params = click.get_current_context().params
    return [word for n in names if is_on_command_line(n) for word in (f"--{n}", params[n])]


class ParsedType(click.ParamType[Any]):
    """A parameter type whose `parse` raises ValueError. For `completes`, see `complete_names`."""

    def __init__(self, name: str, parse: Callable[[str], object], completes: str = "") -> None:
        self.name, self._parse, self._completes = name, parse, completes

    def shell_complete(
        self, ctx: click.Context, param: click.Parameter, incomplete: str
    ) -> list[CompletionItem[str]]:
        return complete_names(self._completes, ctx, incomplete) if self._completes else []

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        try:
            return self._parse(value) if isinstance(value, str) else value
        except ValueError as error:
            self.fail(str(error), param, ctx)

    def split_envvar_value(self, rv: str) -> Sequence[str]:
        return [rv]


def _require_non_empty(text: str) -> str:
    if not text.strip():
        raise ValueError("is empty")
    return text


def _parse_timestamp(text: str) -> float:
    seconds = parse_time(text.strip().upper())
    if seconds in (0, MAX_TIMESTAMP):
        raise ValueError(f"{quote_value(text)} is not an RFC 3339 time like 2027-01-02T15:04:05Z")
    return seconds


def _parse_qps(text: str) -> float:
    if not 0 <= float(text) < math.inf:
        raise ValueError("must be a number of requests per second, or 0 for no rate limit")
    return float(text)


def _parse_listen_address(text: str) -> tuple[str, int]:
    host, colon, port = text.strip().rpartition(":")
    if not (colon and port.isdecimal() and int(port) < 2**16):
        raise ValueError(f"{quote_value(text)} is not HOST:PORT, like 127.0.0.1:8080")
    return host.strip("[]"), int(port)


def _parse_owner(text: str) -> str:
    """Return Kind/name in lower case, without the kind's API group."""
    kind, _, name = text.strip().lower().partition("/")
    if not (kind and name):
        raise ValueError(f"{quote_value(text)} is not Kind/name, like Job/nightly")
    return f"{kind.partition('.')[0]}/{name}"


def _parse_hash(text: str) -> str:
    if not re.fullmatch("[0-9a-f]{8}", text.strip().lower()):
        raise ValueError(f"{quote_value(text)} is not a hash of 8 hex digits; see `podgc status`")
    return text.strip().lower()


def _parse_object_name(text: str) -> str:
    if not re.fullmatch(r"[a-z0-9][a-z0-9.-]{0,252}", text.strip().lower()):
        raise ValueError(f"{quote_value(text)} is not a valid Kubernetes object name")
    return text.strip().lower()


def _parse_install_name(text: str) -> str:
    namespace, _, name = text.partition("/")
    if not (namespace.strip() and name):
        raise ValueError(f"{quote_value(text)} is not NAMESPACE/NAME, like {DEFAULT_INSTALL}")
    return f"{parse_namespace(namespace)}/{_parse_object_name(name)}"


def parse_pod_argument(text: str, scope_namespace: str | None) -> tuple[str, str]:
    """Return the namespace and the name in NAMESPACE/POD, or in POD if `scope_namespace` is set."""
    match = re.fullmatch(r"(?:([a-z0-9-]+)/)?([a-z0-9.-]+)", text.strip().lower())
    # With -n, `pod/NAME` is the output of `kubectl get -o name`, and `pod` is not a namespace.
    given_namespace = match and (None if scope_namespace and match[1] == "pod" else match[1])
    if not match or not (namespace := given_namespace or scope_namespace):
        raise InputError(f"{quote_value(text)} is not NAMESPACE/POD")
    if scope_namespace not in (None, namespace):
        raise InputError(f"{text} is outside the scope, which is the namespace {scope_namespace}")
    return namespace, match[2]


NAME = ParsedType("name", _require_non_empty)
FILE = ParsedType("file", _require_non_empty, "files")
# `report -o name` prints NAMESPACE/pod/POD if kubectl would take NAMESPACE for a resource type.
POD = ParsedType("pod", lambda text: text.replace("/pod/", "/"), "pods")
NAMESPACE = ParsedType("namespace", parse_namespace, "namespaces")
ADDRESS = ParsedType("host:port", _parse_listen_address)
OBJECT_NAME = ParsedType("name", _parse_object_name)
HASH = ParsedType("hash", _parse_hash)
OWNER = ParsedType("kind/name", _parse_owner)
DURATION = ParsedType("duration", parse_duration)


def combine(*decorators: Decorator) -> Decorator:
    def decorate(function: Any) -> Any:
        for decorator in reversed(decorators):
            function = decorator(function)
        return function

    return decorate


def _make_single_option(*declarations: str, **attributes: Any) -> Decorator:
    """Declare an option that is an error when repeated. click would keep the last value."""

    def get_single_value(_: click.Context, param: click.Parameter, values: Sequence[Any]) -> Any:
        if len(values) > 1:
            raise InputError(f"--{param.name} is given more than once; give one")
        return values[0] if values else None

    return env_option(*declarations, multiple=True, callback=get_single_value, **attributes)


def _make_policy_option(flag: PolicyFlag) -> Decorator:
    if duration := flag.duration_type:
        attributes: dict[str, Any] = {"type": ParsedType(duration.__name__.lower(), duration.parse)}
    else:
        attributes = {"type": click.IntRange(flag.declaration.minimum, 2**31), "metavar": "N"}
    return env_option(*flag.option_names, flag.name, help=flag.help, **attributes)


def output(*formats: str) -> Decorator:
    choice = click.Choice(formats, case_sensitive=False)
    return click.option(
        "-o", "--output", type=choice, default=formats[0], show_default=True, help="Output format."
    )


connection = combine(
    env_option("--kubeconfig", type=FILE, help="Path of the kubeconfig file, as in kubectl."),
    env_option(
        "--context",
        type=ParsedType("name", _require_non_empty, "contexts"),
        help="The kubeconfig context to use.",
    ),
)
namespace = _make_single_option(
    "-n", "--namespace", type=NAMESPACE, help="Limit the scope to this namespace."
)
scope = combine(
    namespace,
    click.option("-A", "--all-namespaces", is_flag=True, help="Use all namespaces (the default)."),
    _make_single_option(
        "-l",
        "--selector",
        type=ParsedType("selector", Selector),
        help="Limit the scope to pods that match this label selector.",
    ),
)
policy = combine(
    _make_single_option("--policy", type=FILE, help="Policy file. Flags override its values."),
    *map(_make_policy_option, POLICY_FLAGS),
)
common = combine(connection, scope, policy)
archive = env_option(
    "--archive",
    type=ParsedType("url", parse_address, "files"),
    help="Location of the log archive: a directory, s3://bucket/prefix, gs://... or az://...",
)
installed = combine(
    click.option(
        "--installed",
        type=ParsedType("install", _parse_install_name),
        is_flag=False,
        flag_value=DEFAULT_INSTALL,
        metavar="[NAMESPACE/NAME]",
        help="Use the policy, scope and archive of this podgc Deployment. "
        f"Without a value: {DEFAULT_INSTALL}.",
    ),
    click.option(
        "--no-installed",
        is_flag=True,
        help=f"Do not read the install {DEFAULT_INSTALL}, which is used by default.",
    ),
)
uid = click.option("--uid", type=NAME, help="Select by UID among pods that have the same name.")
saved_input = combine(
    click.option(
        "-f",
        "--filename",
        "files",
        type=FILE,
        multiple=True,
        metavar="PATH...",
        help="Read kubectl's JSON or YAML from files or directories, not a cluster; - is stdin.",
    ),
    click.option(
        "--now",
        type=ParsedType("time", _parse_timestamp),
        help="Evaluate the policy at this RFC 3339 time instead of the current time.",
    ),
)
qps = env_option(
    "--qps",
    type=ParsedType("rate", _parse_qps),
    default=100,
    show_default=True,
    help="Rate limit for write requests, per second. 0 disables the limit.",
)
