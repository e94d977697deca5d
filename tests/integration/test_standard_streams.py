"""Output to closed, full and ASCII-only streams, which needs a real process."""

import os
import subprocess

import pytest

from podgc import __version__
from tests.support.generated import ROOT
from tests.support.planning import NOW_TEXT, REAL_PODS_PATH, encode_list, make_pod
from tests.support.runner import PODGC, run_podgc


def test_module_entry_point_prints_to_ascii_terminal():
    assert run_podgc("--version").stdout == f"podgc {__version__}\n"
    result = run_podgc(
        "report", "-f", ROOT / "examples/cluster.json", env={"PYTHONIOENCODING": "ascii"}
    )
    assert (result.returncode, result.stderr) == (0, "")
    assert "(# delete, - keep)" in result.stdout


EXAMPLE_FLAGS = ("-f", str(ROOT / "examples/cluster.json"))
EXPLAIN_ARGUMENTS = ("explain", "default/running", "-f", str(REAL_PODS_PATH))
DISK_FULL_ERROR = "podgc: cannot write the output: No space left on device\n"
ASCII_LOCALE = {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}


def run_redirected(redirection, *args, stdout=None):
    command = ["sh", "-c", f'unset PYTHONUNBUFFERED; exec "$@" {redirection}', "sh", *PODGC, *args]
    result = subprocess.run(command, stdout=stdout, stderr=subprocess.PIPE, text=True, check=False)
    return result.returncode, result.stderr


@pytest.mark.parametrize(
    "command",
    [
        *(
            ("report", *EXAMPLE_FLAGS, "-o", output_format)
            for output_format in ("table", "json", "csv")
        ),
        EXPLAIN_ARGUMENTS,
        ["--help"],
    ],
)
def test_full_disk_prints_one_error_and_closed_pipe_prints_none(command):
    assert run_redirected(">/dev/full", *command) == (1, DISK_FULL_ERROR)
    reader, writer = os.pipe()
    os.close(reader)
    with os.fdopen(writer, "w") as pipe:
        assert run_redirected("", *command, stdout=pipe) == (1, "")


def test_closed_or_full_stream_gives_correct_exit_code():
    closed = "podgc: cannot write the output: Bad file descriptor\n"
    assert run_redirected(">&-", "report", *EXAMPLE_FLAGS, "-o", "json") == (1, closed)
    assert run_redirected(">/dev/null 2>&-", "report", *EXAMPLE_FLAGS, "-o", "csv") == (0, "")
    assert run_redirected("2>/dev/full", "report", "-n", "") == (2, "")
    assert "is empty" in run_redirected("<&-", "report", "-f", "-")[1]


@pytest.mark.parametrize(
    ("output_format", "text"), [("csv", "Zurück"), ("json", "Zurück"), ("wide", r"Zur\xfcck")]
)
def test_ascii_locale_preserves_non_ascii_text(tmp_path, output_format, text):
    file = tmp_path / "größe.json"
    file.write_bytes(
        encode_list(make_pod("p", "Failed", reason="Zurück", status={"containerStatuses": None}))
    )
    flags = "--now", NOW_TEXT, "--ttl-failed=1m", "-o", output_format
    result = run_podgc("report", "-f", file, *flags, env=ASCII_LOCALE)
    assert result.returncode == 0, result.stderr
    assert text in result.stdout
