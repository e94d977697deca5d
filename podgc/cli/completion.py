"""Shell completion for bash, zsh, fish and kubectl.

Names are looked up in a subprocess that runs this module, so that a slow server or an interactive
login cannot block the shell.
"""

import os
import re
import sys
from collections.abc import Awaitable, Callable
from contextlib import suppress
from pathlib import Path
lazy import asyncio
lazy import signal
lazy import subprocess

import click
from click import shell_completion
from click.shell_completion import CompletionItem

from podgc.errors import InputError
lazy from podgc.archive.format import encode_segment, get_pod_prefix
lazy from podgc.archive.store import Store
lazy from podgc.cli.connection import open_transport
lazy from podgc.kube.auth.kubeconfig import get_kubeconfig_paths, read_kubeconfig
lazy from podgc.kube.client import Reader, list_names
lazy from podgc.kube.errors import ApiError

ENV_VAR = "_PODGC_COMPLETE"
LOOKUP_TIMEOUT_SECONDS = 3
# Cobra's completion directives, which kubectl reads from the last line of output.
_DIRECTIVE_DEFAULT, _DIRECTIVE_NO_FILES = ":0", ":4"

# Lists the pod names in a namespace, or the namespace names if the argument is None.
type _NameLister = Callable[[str | None], Awaitable[list[str]]]


@shell_completion.add_completion_class
class _BashComplete(shell_completion.BashComplete):
    """Rejoins the words that bash splits at = and :, as in --context=arn:aws:eks."""

    def get_completion_args(self) -> tuple[list[str], str]:
        pieces, last = super().get_completion_args()
        *words, prefix = re.sub(r"\0([=:]+)(\0|$)", r"\1", "\0".join([*pieces, last])).split("\0")
        value = prefix.partition("=")[2] if prefix.startswith("-") else prefix
        # bash replaces only the text after the last separator.
        self._replace_from = max(value.rfind(":"), value.rfind("=")) + 1
        return words, prefix

    def format_completion(self, item: CompletionItem[str]) -> str:
        return f"{item.type},{item.value[self._replace_from :]}"


def generate_script(shell: str, command: click.Command) -> str:
    completion_class = shell_completion.get_completion_class(shell)
    assert completion_class
    return completion_class(command, {}, "podgc", ENV_VAR).source()


def print_kubectl_completions(command: click.Command) -> None:
    *words, prefix = sys.argv[1:] or [""]
    items = shell_completion.ShellComplete(command, {}, "podgc", "").get_completions(words, prefix)
    names = [item.value for item in items if item.type == "plain"]
    print(*names, _DIRECTIVE_NO_FILES if len(names) == len(items) else _DIRECTIVE_DEFAULT, sep="\n")


def complete_names(kind: str, context: click.Context, prefix: str) -> list[CompletionItem[str]]:
    """Complete `prefix`. `kind` is "files", "contexts", "namespaces" or "pods"."""
    if kind == "files":
        return [CompletionItem(prefix, "file")]
    values = {name: value for name, value in context.params.items() if isinstance(value, str)}
    reads_archive = context.command.name in ("logs", "history") and kind != "contexts"
    if context.params.get("files") or (reads_archive and "archive" not in values):
        return []
    arguments = [values.get(name, "") for name in ("namespace", "kubeconfig", "context")]
    names = _run_lookup(kind, prefix, *arguments, values["archive"] if reads_archive else "")
    return [CompletionItem(name) for name in names]


def _run_lookup(*arguments: str) -> list[str]:
    """Run `_print_names` without a terminal or a display, so that no login plugin can prompt."""
    env = {k: v for k, v in os.environ.items() if k not in ("DISPLAY", "WAYLAND_DISPLAY")}
    with subprocess.Popen(
        # -P prevents imports from the current directory, which may be untrusted.
        [sys.executable, "-P", "-m", "podgc.cli.completion", *arguments],
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
        env=env | {"BROWSER": "false"},
        start_new_session=True,
    ) as process:
        try:
            return os.fsdecode(process.communicate(timeout=LOOKUP_TIMEOUT_SECONDS)[0]).splitlines()
        except subprocess.TimeoutExpired:
            return []
        finally:
            if process.returncode is None:
                with suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)


def _print_names(
    kind: str, prefix: str, namespace: str, kubeconfig: str, context: str, archive: str
) -> None:
    if kind == "contexts":
        names = _list_contexts(kubeconfig)
    elif archive:
        names = asyncio.run(_search_archive(Store(archive), kind, prefix, namespace))
    else:
        names = asyncio.run(_search_cluster(kubeconfig, context, kind, prefix, namespace))
    # bash inserts a completion without quoting, so names with shell metacharacters are omitted.
    safe_names = {name for name in names if all(c.isalnum() or c in "-_./:@+=" for c in name)}
    sys.stdout.writelines(f"{name}\n" for name in sorted(safe_names) if name.startswith(prefix))


def _list_contexts(kubeconfig: str) -> list[str]:
    names = []
    for path in get_kubeconfig_paths(kubeconfig):
        with suppress(InputError):
            names += [entry.name for entry in read_kubeconfig(Path(path)).contexts or ()]
    return names


async def _search_cluster(kubeconfig: str, context: str, *query: str) -> list[str]:
    async def list_children(namespace: str | None) -> list[str]:
        resource = "pods" if namespace else "namespaces"
        try:
            return await list_names(Reader(transport), resource, namespace)
        except ApiError as error:
            if namespace or error.code != 403:
                raise
            return [transport.config.namespace]

    async with open_transport(kubeconfig, context) as transport:
        return await _find_candidates(list_children, *query)


async def _search_archive(store: Store, *query: str) -> list[str]:
    async def list_children(namespace: str | None) -> list[str]:
        parent = get_pod_prefix(namespace, "").rpartition("/")[0] if namespace else ""
        # The key of a very long name is truncated, so the name cannot be recovered from the key.
        segments = await store.list_prefixes(parent)
        return [name for name in segments if encode_segment(name) == name]

    return await _find_candidates(list_children, *query)


async def _find_candidates(
    list_children: _NameLister, kind: str, prefix: str, namespace: str
) -> list[str]:
    if kind == "namespaces":
        return await list_children(None)
    if "/" in prefix:
        namespace = prefix.partition("/")[0]
    elif namespace:
        return await list_children(namespace)
    else:
        # Complete the namespace first, because a cluster has too many pods to list them all.
        matches = [name for name in await list_children(None) if name.startswith(prefix)]
        if len(matches) != 1:
            return [f"{name}/" for name in matches]
        (namespace,) = matches
    return [f"{namespace}/{name}" for name in await list_children(namespace)]


if __name__ == "__main__":
    _print_names(*sys.argv[1:])
