"""Environment variables, and several files after one -f."""

import json

import click
import pytest

from podgc.cli.main import main
from tests.support.planning import encode_list, make_pod, run_cli, run_json_report


@pytest.mark.parametrize(
    ("command", "name", "expected_hint"),
    [
        ("sweep", "PODGC_DRYRUN", "did you mean PODGC_DRY_RUN?"),
        ("run", "PODGC_DRY-RUN", "did you mean PODGC_DRY_RUN?"),
        ("run", "podgc_dry_run", "did you mean PODGC_DRY_RUN?"),
        ("run", "PODGC_Dry_Run", "did you mean PODGC_DRY_RUN?"),
        ("report", "PODGC_NAMESPACES", "did you mean PODGC_NAMESPACE?"),
        ("report", "PODGC_EXPORT", "did you mean PODGC_"),
        ("report", "PODGC_YES", "--yes has no environment variable"),
    ],
)
def test_unknown_env_var_exits_2_and_suggests_closest_name(command, name, expected_hint):
    result = run_cli(command, env={name: "secret"})
    assert (result.exit_code, result.stdout) == (2, "")
    assert result.stderr.startswith(f"podgc: {name} ")
    assert expected_hint in result.stderr
    assert "secret" not in result.stderr
    assert run_cli(command, "--help", env={name: "secret"}).exit_code == 0


def test_env_vars_of_other_commands_and_service_links_are_ignored():
    links = ["SERVICE_HOST", "SERVICE_PORT", "SERVICE_PORT_HTTP_METRICS", "PORT", "PORT_53_UDP"]
    links += [f"PORT_8080_TCP{part}" for part in ("", "_PROTO", "_PORT", "_ADDR")]
    services = "PODGC", "PODGC_METRICS", "PODGC_CI_2"
    env = {f"{service}_{link}": "1" for service in services for link in links}
    env |= {"PODGC_LISTEN": ":1", "PODGC_TERMINATED_POD_GC_THRESHOLD": "12500"}
    data = encode_list(make_pod("p"))
    assert run_json_report(data, env=env)["pods"] == run_json_report(data)["pods"]


@pytest.fixture
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in "abc":
        (tmp_path / name).write_bytes(encode_list(make_pod(name)))


@pytest.mark.parametrize(
    "arguments", ["-f a b c", "--filename=a b -A -f c", "-fa b c", "-Af a b c", "-f a - b"]
)
def test_filename_flag_accepts_several_files(files, arguments):
    result = run_cli("report", *arguments.split(), "-o", "json", stdin=encode_list(make_pod("c")))
    assert {entry["name"] for entry in json.loads(result.stdout)["pods"]} == set("abc")


@pytest.mark.parametrize(
    "arguments",
    [
        "default/b -f a b",
        "-f a b default/b",
        "-f b default/b",
        "-f a default/b -f b",
        "-f a b -n default b",
        "-n default -f b b",
    ],
)
def test_explain_distinguishes_pod_argument_from_files(files, arguments):
    assert json.loads(run_cli("explain", *arguments.split(), "-o", "json").stdout)["name"] == "b"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("report a", "extra argument"),
        ("report -f a -n default b", "extra argument"),
        ("explain -f a", "Missing argument"),
        ("sweep -f a b", "No such option"),
    ],
)
def test_extra_argument_is_not_parsed_as_file(files, arguments, message):
    result = run_cli(*arguments.split())
    assert result.exit_code == 2
    assert message in result.stderr


@pytest.mark.parametrize(
    ("arguments", "exit_code", "message"),
    [
        ("run --leader-elect --lease-name My_GC", 2, "--lease-name"),
        ("history --archive ~no-such-user/archive", 1, "no such home directory"),
    ],
)
def test_invalid_lease_name_or_archive_path_is_rejected(arguments, exit_code, message):
    result = run_cli(*arguments.split())
    assert (result.exit_code, message in result.stderr) == (exit_code, True)


def test_demo_reports_unwritable_cache_directory(tmp_path, monkeypatch):
    monkeypatch.setattr("signal.signal", lambda *_: None)
    (tmp_path / "file").touch()
    result = run_cli("demo", env={"XDG_CACHE_HOME": str(tmp_path / "file")})
    assert (result.exit_code, "cannot write" in result.stderr) == (1, True)


def test_every_option_has_help_text():
    options = [p for c in main.commands.values() for p in c.params if isinstance(p, click.Option)]
    assert [option.opts for option in options if not option.help] == []
