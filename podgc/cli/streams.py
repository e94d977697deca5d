"""Writes messages to the standard streams, which may be closed, full or limited to ASCII."""

import errno
import io
import os
import re
import sys
from contextlib import suppress
from pathlib import Path
from typing import NoReturn

import click

from podgc.util.text import escape_control_characters

# EPIPE is omitted: click exits silently on a closed pipe, as `podgc report | head` requires.
WRITE_ERRNOS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EIO, errno.EBADF, errno.EAGAIN)
_PROGRAM_IN_BACKTICKS = re.compile(r"(?<=`)podgc(?= )")


def get_program_name() -> str:
    """Return the command that the user typed to start podgc."""
    return "kubectl podgc" if Path(sys.argv[0]).stem == "kubectl-podgc" else "podgc"


def substitute_program_name(text: str) -> str:
    """Make each `podgc ...` command in `text` start with the name from `get_program_name`."""
    return _PROGRAM_IN_BACKTICKS.sub(get_program_name(), text)


def prepare_streams() -> None:
    # Python sets a closed stream to None. The replacement for stdout is a read-only descriptor,
    # so that writing a result fails instead of discarding the result.
    sys.stdin = sys.stdin or os.fdopen(os.open(os.devnull, os.O_RDONLY))
    sys.stdout = sys.stdout or os.fdopen(os.open(os.devnull, os.O_RDONLY), "w")
    sys.stderr = sys.stderr or os.fdopen(os.open(os.devnull, os.O_WRONLY), "w")
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")


def print_message(message: str) -> None:
    """Write one line to stderr, and ignore write errors."""
    text = escape_control_characters(substitute_program_name(message))
    with suppress(OSError):
        click.echo(f"podgc: {text}", err=True)


def exit_with_message(message: str, exit_code: int) -> NoReturn:
    print_message(message)
    for stream in (sys.stdout, sys.stderr):
        try:
            stream.flush()
        except OSError:
            # Otherwise the interpreter repeats the flush at exit, and changes the exit code.
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
    sys.exit(exit_code)
