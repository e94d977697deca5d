"""`podgc run`."""

import sys
lazy import asyncio

import click

from podgc.cli import options
lazy from podgc.cli.request import build_request, open_writable_archive
lazy from podgc.controller.service import ServiceSettings, run_service
lazy from podgc.controller.telemetry.log_stream import LogStream
lazy from podgc.kube.auth.kubeconfig import load_client_config
lazy from podgc.util.logging import configure_logs


@options.command("run")
@options.env_option(
    "--dry-run", is_flag=True, help="Dry run: write nothing, but log and count each deletion."
)
@options.qps
@options.archive
@options.env_option(
    "--listen",
    type=options.ADDRESS,
    default="127.0.0.1:8080",
    show_default=True,
    help="Address that serves /metrics, /healthz and /readyz.",
)
@options.env_option(
    "--leader-elect",
    is_flag=True,
    help="Enable leader election: delete only while holding a Lease. Required for the brake and "
    "for `podgc stop`.",
)
@options.env_option(
    "--lease-namespace",
    type=options.NAMESPACE,
    help="Namespace of the Lease. Default: that of podgc's pod, or of the kubeconfig context.",
)
@options.env_option(
    "--lease-name",
    type=options.OBJECT_NAME,
    default="podgc",
    show_default=True,
    help="Name of the Lease.",
)
@options.env_option(
    "--approved-policy",
    type=options.HASH,
    help="Approve the settings with this hash in advance, instead of with `podgc approve`.",
)
@options.env_option(
    "--log-format",
    type=click.Choice(["json", "text"], case_sensitive=False),
    help="Log format. Default: text on a terminal, otherwise json.",
)
@options.common
@options.pass_shared
def run_controller(
    shared: options.SharedOptions,
    dry_run: bool,
    qps: float,
    listen: tuple[str, int],
    leader_elect: bool,
    lease_namespace: str | None,
    lease_name: str,
    approved_policy: str | None,
    log_format: str | None,
) -> None:
    """Run the controller, which deletes pods as they become due."""
    request = build_request(shared)
    archive = open_writable_archive(request, dry_run=dry_run)
    config = load_client_config(shared.kubeconfig, shared.context)
    settings = ServiceSettings(
        policy=request.policy,
        policy_source=request.policy_source,
        scope=request.scope,
        qps=qps,
        dry_run=dry_run,
        listen=listen,
        lease=(lease_namespace or config.namespace, lease_name) if leader_elect else None,
        approved_hash=approved_policy,
        archive=archive,
    )
    with LogStream(sys.stderr) as logs:
        configure_logs(log_format or ("text" if sys.stderr.isatty() else "json"), logs.write)
        asyncio.run(run_service(config, settings, logs))
