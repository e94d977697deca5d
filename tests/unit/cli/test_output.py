"""Escaping, content and size of reports, explanations and log lines."""

import csv
import io
import json
import shlex

import pytest

from podgc.controller.telemetry.observers import DeletionLogger
from podgc.demo.objects import make_node
from podgc.util.logging import RECORD_LOST_EVENT, configure_logs, log
from tests.support.planning import (
    DAY,
    NOW_TEXT,
    REAL_PODS_PATH,
    build_report,
    encode_list,
    make_pod,
    run_cli,
    run_json_report,
)

UNSAFE_TEXT = "=cmd|\x1b[31m[bold]x[/oops]\r\nforged\x9b\u202e\x7f:smile:"
UNSAFE_PODS = (
    make_pod(
        "p",
        "Failed",
        reason=UNSAFE_TEXT,
        status={"message": UNSAFE_TEXT, "containerStatuses": None},
    ),
    make_pod("q", annotations={"podgc/ttl": UNSAFE_TEXT}),
    make_pod("r", grace=0, finalizers=[UNSAFE_TEXT], owner="=Job/\x1b]0;title\x07"),
)


def get_output(*args, data, columns=80):
    result = run_cli(*args, "-f", "-", "--now", NOW_TEXT, stdin=data, env={"COLUMNS": str(columns)})
    assert result.exit_code == 0, result.stderr
    return result.stdout


def is_escaped(text):
    return text.replace("\n", "").isprintable() and "\nforged" not in text


@pytest.mark.parametrize(
    "command",
    [
        *(["report", "-o", output_format] for output_format in ("table", "wide", "csv", "json")),
        *(["explain", f"default/{name}"] for name in "pqr"),
    ],
)
def test_control_characters_and_markup_from_cluster_are_not_interpreted(command):
    text = get_output(
        *command, "--ttl-failed=1m", data=encode_list(make_node(), *UNSAFE_PODS), columns=200
    )
    assert is_escaped(text)
    assert "[bold]x[/oops]" in text
    assert ":smile:" in text


def test_csv_escapes_formulas_and_json_preserves_text():
    data = encode_list(*UNSAFE_PODS)
    rows = list(csv.DictReader(io.StringIO(get_output("report", "-o", "csv", data=data))))
    assert [row["name"] for row in rows] == ["p", "q", "r"]
    assert rows[0]["status"].startswith("'=cmd")
    assert not any(cell.startswith("=") for row in rows for cell in row.values())
    assert run_json_report(data)["pods"][0]["status"] == UNSAFE_TEXT


@pytest.fixture
def capture_logs():
    def configure(log_format):
        stream = io.StringIO()
        configure_logs(log_format, stream.write)
        return stream

    return configure


@pytest.mark.parametrize("log_format", ["json", "text"])
def test_log_record_is_one_line_without_control_characters(capture_logs, log_format):
    stream = capture_logs(log_format)
    DeletionLogger(dry_run=False).on_deleted(
        build_report("ttl: {failed: 0}", *UNSAFE_PODS).plan.deletions[0], 0, True
    )
    assert stream.getvalue().count("\n") == 1
    assert is_escaped(stream.getvalue())
    assert "[bold]x[/oops]" in stream.getvalue()


def test_repeated_warning_is_suppressed_unless_fields_differ(capture_logs):
    stream = capture_logs("json")
    for code in (403, 403, 500, 403):
        log.warning("delete failed", code=code)
    assert [json.loads(line)["code"] for line in stream.getvalue().splitlines()] == [403, 500]


def test_report_entry_has_documented_keys_and_matches_explain():
    data = REAL_PODS_PATH.read_bytes()
    entries = {e["name"]: e for e in run_json_report(data, "--ttl-failed=1h")["pods"]}
    entry = entries["job-failed-2ggdb"]
    assert entry | {"uid": "", "finishedAt": "", "dueAt": ""} == {
        "namespace": "default",
        "name": "job-failed-2ggdb",
        "uid": "",
        "node": "127.0.0.1",
        "owner": "Job/job-failed",
        "phase": "Failed",
        "status": "Error",
        "action": "keep",
        "rule": None,
        "reason": "The pod is within ttl.failed=1h (top level) and every cap. "
        "The Job's TTL, or a CronJob's history limit, may delete the pod earlier.",
        "outcome": "failed",
        "finishedAt": "",
        "dueAt": "",
        "stuck": None,
        "remedy": None,
        "stuckSince": None,
        "cpu": 0,
        "memoryBytes": 0,
        "gpus": 0,
        "claims": [],
    }
    assert entry["dueAt"] == entry["finishedAt"].replace("T14", "T15")
    explain = ["explain", "default/job-failed-2ggdb", "--ttl-failed=1h"]
    assert json.loads(get_output(*explain, "-o", "json", data=data)) == entry
    assert f"is kept until {entry['dueAt']}" in get_output(*explain, data=data)
    assert "running" not in entries
    assert "The pod has not finished" in get_output(
        "explain", "running", "-n", "default", data=data
    )


def test_explain_lists_possible_causes_for_missing_pod():
    result = run_cli("explain", "default/absent", "-f", REAL_PODS_PATH)
    assert result.exit_code == 1
    assert "its log" in result.stderr
    assert "ttlSecondsAfterFinished" in result.stderr


def test_table_is_bounded_and_wide_output_lists_all_pods():
    names = [f"{'long-name-' * 8}{i:03}" for i in range(200)]
    data = encode_list(
        make_node(), *(make_pod(n, namespace=f"team-{n[-2:]}", owner=f"Job/{n}") for n in names)
    )
    lines = get_output("report", "--threshold=1", data=data).splitlines()
    assert all(len(line) <= 80 or " " not in line for line in lines)
    assert f"team-00/{names[0]}" in lines or f"Job/{names[0]}" in lines
    assert len(lines) < 70
    wide = get_output("report", "--threshold=1", "-o", "wide", data=data)
    assert all(f"/{name} " in wide for name in names[:-1])


def test_suggested_ttl_command_deletes_the_predicted_pods(tmp_path):
    file = tmp_path / "my pods.json"
    file.write_bytes(
        encode_list(
            make_node(),
            make_pod("old", age=2 * DAY),
            make_pod("new"),
            make_pod("x", namespace="x", age=2 * DAY),
        )
    )
    first = json.loads(
        run_cli("report", "-f", file, "-n", "default", "--now", NOW_TEXT, "-o", "json").stdout
    )
    text, command = first["notes"][-1].split(": podgc ")
    assert "would delete 1 " in text
    second = json.loads(run_cli(*shlex.split(command), "-o", "json").stdout)
    assert [e["name"] for e in second["pods"] if e["action"] == "delete"] == ["old"]
    assert second["notes"] == first["notes"][:-1]


@pytest.mark.parametrize(("count", "warns"), [(7, False), (8, True)])
def test_cluster_threshold_warning_counts_protected_pods(count, warns):
    pods = [make_pod(str(i), annotations={"podgc/keep": "1"}) for i in range(count)]
    assert (
        any("clusterThreshold" in n.text for n in build_report("clusterThreshold: 10", *pods).notes)
        is warns
    )


@pytest.mark.parametrize("command", [["report"], ["explain", "default/evicted"]])
def test_invalid_or_extreme_columns_value_loses_no_text(command):
    def render(columns):
        return get_output(*command, data=REAL_PODS_PATH.read_bytes(), columns=columns)

    assert render(0) == render(-5) == render("wide") == render("²") == render("")
    assert render(1).split()[-20:] == render(10**30).split()[-20:]


def test_record_lost_warning_is_never_suppressed():
    lines = []
    configure_logs("json", lines.append)
    for name in "abc":
        log.warning(RECORD_LOST_EVENT, pod=name)
    assert [json.loads(line)["pod"] for line in lines] == list("abc")
