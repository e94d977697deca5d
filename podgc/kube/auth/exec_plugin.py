"""Runs a client-go exec credential plugin, as used by EKS, GKE and AKS kubeconfigs."""

import asyncio
import os
import shutil
import subprocess
import sys
from datetime import datetime

from msgspec import DecodeError, Struct, json

from podgc.kube.auth.kubeconfig import Cluster, ExecConfig
from podgc.kube.errors import ApiError

# With a terminal, the user may have to log in through a browser.
_INTERACTIVE_TIMEOUT_SECONDS = 300
_TIMEOUT_SECONDS = 30


class ExecCredentialStatus(Struct, rename="camel", frozen=True):
    token: str | None = None
    client_certificate_data: str | None = None
    client_key_data: str | None = None
    expiration_timestamp: datetime | None = None


class _ExecCredential(Struct, rename="camel"):
    api_version: str = ""
    status: ExecCredentialStatus = ExecCredentialStatus()


class _PluginProtocol(asyncio.SubprocessProtocol):
    """Replaces asyncio's Process, which hangs if the plugin's child keeps stdout open."""

    def __init__(self) -> None:
        self.output = bytearray()
        self.exited, self.stdout_closed = asyncio.Event(), asyncio.Event()

    def pipe_data_received(self, fd: int, data: bytes) -> None:
        self.output += data

    def pipe_connection_lost(self, fd: int, exc: Exception | None) -> None:
        self.stdout_closed.set()

    def process_exited(self) -> None:
        self.exited.set()


async def run_plugin(
    plugin: ExecConfig, cluster: Cluster, ca_pem: bytes | None
) -> ExecCredentialStatus:
    has_terminal = sys.stdin is not None and sys.stdin.isatty()
    interactive = has_terminal and plugin.interactive_mode != "Never"
    if plugin.interactive_mode == "Always" and not interactive:
        raise _make_plugin_error(plugin, "needs a terminal (interactiveMode: Always)")
    spec: dict[str, object] = {"interactive": interactive}
    if plugin.provide_cluster_info:
        spec["cluster"] = _build_cluster_info(cluster, ca_pem)
    request = {"kind": "ExecCredential", "apiVersion": plugin.api_version, "spec": spec}
    env = os.environ | {variable.name: variable.value or "" for variable in plugin.env or ()}
    env["KUBERNETES_EXEC_INFO"] = json.encode(request).decode()
    hint = " ".join((plugin.install_hint or "").split())
    # Like kubectl, search podgc's PATH. subprocess would search the PATH in the plugin's `env`.
    program = plugin.command if os.sep in plugin.command else shutil.which(plugin.command)
    if not program:
        raise _make_plugin_error(plugin, f"is not on PATH. {hint}".strip())
    try:
        # The plugin inherits stderr, because it prints its login prompts there.
        process, protocol = await asyncio.get_running_loop().subprocess_exec(
            _PluginProtocol,
            program,
            *plugin.args or (),
            stdin=None if interactive else subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=None,
            env=env,
        )
    except OSError as error:
        raise _make_plugin_error(
            plugin, f"cannot be run ({error.strerror}). {hint}".strip()
        ) from None
    except ValueError:
        raise _make_plugin_error(plugin, "has invalid args or env names") from None
    timeout = _INTERACTIVE_TIMEOUT_SECONDS if has_terminal else _TIMEOUT_SECONDS
    try:
        async with asyncio.timeout(timeout):
            await protocol.stdout_closed.wait()
            await protocol.exited.wait()
    except TimeoutError:
        raise _make_plugin_error(plugin, f"timed out after {timeout} s") from None
    finally:
        process.close()  # This kills the plugin if it is still running.
        await protocol.exited.wait()
    if code := process.get_returncode():
        raise _make_plugin_error(plugin, f"failed with exit code {code}; log in again")
    return _parse_output(plugin, bytes(protocol.output))


def _parse_output(plugin: ExecConfig, output: bytes) -> ExecCredentialStatus:
    try:
        credential = json.decode(output, type=_ExecCredential)
    except DecodeError, UnicodeDecodeError:
        raise _make_plugin_error(plugin, "did not print an ExecCredential as JSON") from None
    if credential.api_version != plugin.api_version:
        raise _make_plugin_error(plugin, f"returned an apiVersion other than {plugin.api_version}")
    status = credential.status
    if bool(status.client_certificate_data) != bool(status.client_key_data):
        raise _make_plugin_error(plugin, "returned only one of a certificate and its key")
    if not (status.token or status.client_certificate_data):
        raise _make_plugin_error(plugin, "returned neither a token nor a certificate")
    return status


def _build_cluster_info(cluster: Cluster, ca_pem: bytes | None) -> dict[str, object]:
    extensions = {extension.name: extension.extension for extension in cluster.extensions or ()}
    info = {
        "server": cluster.server,
        "tls-server-name": cluster.tls_server_name,
        "insecure-skip-tls-verify": cluster.insecure_skip_tls_verify,
        "certificate-authority-data": bytes(ca_pem or b""),
        "proxy-url": cluster.proxy_url,
        "disable-compression": cluster.disable_compression,
        "config": extensions.get("client.authentication.k8s.io/exec"),
    }
    return {key: value for key, value in info.items() if value}


def _make_plugin_error(plugin: ExecConfig, problem: str) -> ApiError:
    return ApiError(f"the exec credential plugin {plugin.command} {problem}", 401)
