"""--only, --fail-on, the output formats, and fitting the terminal width."""

import csv
import json
import sys

import pytest
import yaml

from podgc.demo.objects import make_node
from tests.support.generated import ROOT
from tests.support.objects import add_owner, make_namespace
from tests.support.planning import DAY, NOW, NOW_TEXT, build_report, encode_list, make_pod, run_cli
from tests.support.stuck_pods import StuckPodFactory, make_pvc_spec

NAMESPACE_NAME = "data-platform-production"
OLD, NEW, FINALIZING, PULLING = NAMES = (
    "nightly-orders-export-29350080-x7k2p",
    "spark-sessionize-4f1c9a8e2b7d-exec-112",
    "backup-postgres-29350020-m4tq9",
    "feature-store-materialize-daily-0-tjdk7",
)
CLAIM = "scratch-feature-store-materialize-daily-0"
OWNER = "Job/nightly-orders-export-to-the-warehouse-29350080"
OBJECTS = encode_list(
    make_node(),
    make_namespace(NAMESPACE_NAME),
    make_namespace("idle"),
    make_pod(OLD, namespace=NAMESPACE_NAME, age=9 * DAY, owner=OWNER),
    make_pod(
        NEW,
        "Failed",
        namespace=NAMESPACE_NAME,
        reason="UnexpectedAdmissionError",
        status={"containerStatuses": None},
    ),
    make_pod(
        FINALIZING,
        namespace=NAMESPACE_NAME,
        age=2 * DAY,
        grace=0,
        finalizers=["example.com/snapshot"],
    ),
    StuckPodFactory(NOW).make_cannot_start(
        DAY,
        name=PULLING,
        namespace=NAMESPACE_NAME,
        requests={"cpu": "8", "memory": "32Gi", "nvidia.com/gpu": "1"},
        spec=make_pvc_spec(CLAIM),
    ),
)
POLICY = """
ttl: {succeeded: 7d, disrupted: 1d}
remedies: [{cause: finalizer, after: 1d, finalizers: [example.com/snapshot]}]
"""
ARCHIVE = "--archive", ROOT / "tests/data/archive-v1"


@pytest.fixture
def run_with_policy(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "policy").write_text(POLICY)

    def run_with_policy(*args, data=OBJECTS, columns=80):
        flags = "-f", "-", "--now", NOW_TEXT, "--policy", "policy"
        return run_cli(*args, *flags, stdin=data, env={"COLUMNS": str(columns)})

    return run_with_policy


@pytest.mark.parametrize(
    ("only", "names"),
    [("delete", {OLD, FINALIZING}), ("keep", {NEW, PULLING}), ("stuck", {FINALIZING, PULLING})],
)
def test_only_lists_the_same_pods_in_every_format(run_with_policy, only, names):
    def render(output_format):
        return run_with_policy("report", "--only", only, "-o", output_format).stdout

    data = json.loads(render("json"))
    assert ({row["name"] for row in data["pods"]}, data["summary"]["pods"]) == (names, 4)
    assert yaml.safe_load(render("yaml")) == data
    assert {row["name"] for row in csv.DictReader(render("csv").splitlines())} == names
    assert sorted(render("name").splitlines()) == sorted(
        f"{NAMESPACE_NAME}/{name}" for name in names
    )
    for table in (render("table"), render("wide")):
        assert {name for name in NAMES if f"{NAMESPACE_NAME}/{name}" in table} == names


def test_fail_on_exits_3_after_complete_output_regardless_of_only(run_with_policy):
    failed = run_with_policy("report", "--fail-on=delete", "--fail-on=stuck", "--only=keep")
    assert (failed.exit_code, failed.stdout) == (3, run_with_policy("report", "--only=keep").stdout)
    assert failed.stderr == "podgc: 2 pods due (--fail-on delete), 2 pods stuck (--fail-on stuck)\n"
    due = encode_list(make_pod("old", age=9 * DAY))
    codes = [
        run_with_policy("report", "--fail-on", what, data=due).exit_code
        for what in ("delete", "stuck")
    ]
    assert codes == [3, 0]


def test_name_output_is_valid_for_explain_and_never_a_kubectl_reference(run_with_policy):
    data = encode_list(*(make_pod("p", namespace=name) for name in ("default", "pod", "services")))
    names = run_with_policy("report", "-o", "name", data=data).stdout.split()
    assert names == ["default/p", "pod/pod/p", "services/pod/p"]
    explained = [
        json.loads(run_with_policy("explain", name, "-ojson", data=data).stdout) for name in names
    ]
    assert [entry["namespace"] for entry in explained] == ["default", "pod", "services"]


def test_suggested_command_uses_program_name_and_omits_output_flags(monkeypatch):
    monkeypatch.setattr(sys, "argv", ["/usr/local/bin/kubectl-podgc"])
    for output_format in ("table", "name"):
        flags = "-f", "-", "--only=keep", "--fail-on=stuck", "-o", output_format
        text = run_cli("report", *flags, stdin=OBJECTS).output
        assert " kubectl podgc report -f - --ttl-succeeded=24h " in text


def test_release_is_not_counted_as_deletion(run_with_policy):
    text = " ".join(run_with_policy("report").stdout.split())
    assert "4 pods: 3 finished, 1 to delete, 1 to release, 2 stuck" in text
    assert f"FINISHED DELETE NAMESPACE 3 1 {NAMESPACE_NAME}" in text
    assert "matched by a remedy" not in text
    assert "stuck: release" in text


@pytest.mark.parametrize("columns", [80, 60])
def test_output_fits_terminal_width_without_breaking_names(run_with_policy, columns):
    env, paths = {"COLUMNS": str(columns)}, [f"{NAMESPACE_NAME}/{name}" for name in NAMES]
    pages = [
        (run_with_policy("report", columns=columns), [paths[0], paths[2], paths[3], OWNER, CLAIM]),
        (run_with_policy("report", "--only=keep", columns=columns), [paths[1]]),
        (run_with_policy("explain", paths[0], columns=columns), [paths[0], OWNER]),
        (run_with_policy("explain", paths[3], columns=columns), [paths[3], CLAIM]),
        (run_cli("history", "--since=9999w", *ARCHIVE, env=env), ["batch/nightly-x7k2p"]),
    ]
    for page, names in pages:
        assert set(names) <= {word.rstrip(";") for word in page.stdout.split()}
        too_long = [line for line in page.stdout.splitlines() if len(line) > columns]
        assert set(too_long) <= set(paths)


def test_namespace_missing_from_input_is_error_or_note(run_with_policy):
    misspelled = NAMESPACE_NAME.replace("form", "from")
    for command in (["report", "-n", misspelled], ["explain", f"{misspelled}/p", *ARCHIVE]):
        result = run_with_policy(*command)
        assert (result.exit_code, result.stdout) == (1, "")
        assert f"no namespace {misspelled}; did you mean {NAMESPACE_NAME}?" in result.stderr
    assert (
        "batch/report is gone"
        in run_with_policy("explain", "report", "-n", "batch", *ARCHIVE).stdout
    )

    def has_note(name, *objects):
        notes = json.loads(
            run_with_policy("report", "-n", name, "-ojson", data=encode_list(*objects)).stdout
        )
        return f"The input has no pod in the namespace {name}." in notes["notes"]

    assert has_note("idle", make_namespace("idle"), make_pod("p"))
    assert has_note("idle", make_pod("p"))
    assert not has_note("default", make_namespace("idle"), make_pod("p"))


def test_explain_shows_dependent_that_blocks_remedy_and_small_memory_request(tmp_path):
    (tmp_path / "policy").write_text("remedies: [{cause: crash-loop, after: 1h}]")
    driver = StuckPodFactory(NOW).make_crash_loop(DAY, 300, requests={"memory": "32Mi"})
    data = encode_list(make_node(), driver, add_owner(driver, make_pod("executor", "Running")))
    flags = "-f", "-", "--now", NOW_TEXT, "--policy", tmp_path / "policy"

    text = " ".join(run_cli("explain", "default/p", *flags, stdin=data).stdout.split())

    assert "would also delete executor, which must be kept" in text
    assert "32 MiB" in text


def test_ttl_suggestion_excludes_pods_blocked_by_running_pods():
    group, driver = "PyTorchJob.kubeflow.org/train", make_pod("driver", age=9 * DAY)
    blocked = [make_pod("done", owner=group, age=9 * DAY), make_pod("busy", "Running", owner=group)]
    blocked += [driver, add_owner(driver, make_pod("executor", "Running"))]
    free = [
        make_pod("free", owner="Job/a", age=9 * DAY),
        make_pod("other", "Running", owner="Job/a"),
    ]

    assert "would delete 1 of these pods" in build_report("{}", *blocked, *free).notes[-1].text
