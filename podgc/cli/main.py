"""The entry point: the command group, and the conversion of errors to exit codes."""

import gc
import sys
from collections.abc import Sequence
from typing import Any

import click

from podgc import __version__
from podgc.cli import completion, options
from podgc.cli.commands import archive, demo, explain, operate, report, run, sweep
from podgc.cli.streams import (
    WRITE_ERRNOS,
    exit_with_message,
    get_program_name,
    prepare_streams,
    substitute_program_name,
)
from podgc.errors import PodgcError


class _Group(click.Group):
    def get_help(self, ctx: click.Context) -> str:
        return substitute_program_name(super().get_help(ctx))

    def main(self, args: Sequence[str] | None = None, *rest: Any, **extra: Any) -> Any:
        """Run a command. Report an expected failure as one line on stderr and an exit code."""
        prepare_streams()
        try:
            extra |= {"prog_name": get_program_name(), "complete_var": completion.ENV_VAR}
            extra["standalone_mode"] = False
            sys.exit(super().main(args, *rest, **extra))
        except click.exceptions.NoArgsIsHelpError as error:
            error.show()
            sys.exit(error.exit_code)
        except click.ClickException as error:
            exit_with_message(error.format_message(), error.exit_code)
        except PodgcError as error:
            exit_with_message(str(error), error.exit_code)
        except click.Abort:
            exit_with_message("interrupted", 130)
        except OSError as error:
            if error.errno not in WRITE_ERRNOS:
                raise
            exit_with_message(f"cannot write {error.filename or 'the output'}: {error.strerror}", 1)


@options.command("version")
def print_version() -> None:
    """Print the version of podgc."""
    click.echo(f"podgc {__version__}")


@options.command("completion")
@click.argument("shell", type=click.Choice(["bash", "zsh", "fish"], case_sensitive=False))
def print_completion_script(shell: str) -> None:
    """Print the shell completion script.

    \b
    In ~/.bashrc:                   source <(podgc completion bash)
    In ~/.zshrc, after compinit:    source <(podgc completion zsh)
    In ~/.config/fish/config.fish:  podgc completion fish | source

    As a kubectl plugin, podgc needs only kubectl's completion script.
    """
    click.echo(completion.generate_script(shell, main))


@click.group(
    cls=_Group,
    commands=[
        report.print_report,
        explain.explain_pod,
        archive.print_logs,
        archive.print_history,
        sweep.sweep_pods,
        run.run_controller,
        operate.print_status,
        operate.stop_install,
        operate.resume_install,
        operate.approve_settings,
        demo.run_demo,
        print_version,
        print_completion_script,
    ],
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
    epilog="Start with `podgc report`, which is read-only.",
)
@click.version_option(__version__, message="podgc %(version)s")
def main() -> None:
    """A pod garbage collector for Kubernetes that explains every decision.

    podgc applies the rules of PodGC in kube-controller-manager, and adds TTLs, caps, remedies for
    stuck pods and a log archive. It is also a kubectl plugin: `kubectl podgc report`.

    Each flag --some-name of `run` can also be set with the environment variable PODGC_SOME_NAME,
    which applies to every command that has the flag.
    """
    # Decoding pods allocates millions of short-lived lists, which would trigger frequent GC runs.
    gc.set_threshold(50_000)


def complete_for_kubectl() -> None:
    completion.print_kubectl_completions(main)
