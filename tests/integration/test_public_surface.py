"""Golden tests of the names that users' programs depend on.

Many are derived from Python attribute names, so a rename in the source can change them. After an
intended addition, run these tests with UPDATE_GOLDEN=1 and review the diff.
"""

import ast
import json
import os
import re
from pathlib import Path

import click
import pytest
from prometheus_client.parser import text_string_to_metric_families

from podgc.cli.main import main
from podgc.demo.objects import make_container, make_container_status, make_pod
from podgc.demo.processes import wait_until
from tests.support.archive import Archive
from tests.support.planning import NOW_TEXT, REAL_PODS_PATH, encode_list, run_cli, run_json_report

ROOT = Path(__file__).parents[2]
GOLDEN_DIRECTORY = ROOT / "tests/data/golden"


def assert_matches_golden(name, actual):
    path = GOLDEN_DIRECTORY / f"{name}.json"
    if os.environ.get("UPDATE_GOLDEN"):
        path.write_text(json.dumps(actual, indent=1, sort_keys=True) + "\n")
    assert actual == json.loads(path.read_text())


def list_key_paths(value, prefix=""):
    """Return the sorted dotted paths of all keys in a JSON value. List indexes are omitted."""
    if isinstance(value, list):
        return sorted({path for item in value for path in list_key_paths(item, prefix)})
    if not isinstance(value, dict):
        return []
    nested = (list_key_paths(child, f"{prefix}{key}.") for key, child in value.items())
    return sorted({prefix + key for key in value}.union(*nested))


def test_commands_flags_and_environment_variables():
    def describe_parameter(parameter):
        if isinstance(parameter, click.Argument):
            return "ARGUMENT"
        default = parameter.to_info_dict()["default"]
        parts = [
            *parameter.opts,
            *parameter.secondary_opts,
            *(f"${name}" for name in parameter.envvar or ()),
            "|".join(getattr(parameter.type, "choices", ())),
            f"default={default}" if default else "",
            "switch" if parameter.is_flag else "",
        ]
        return " ".join(filter(None, parts))

    context = click.Context(main)
    commands = {name: main.get_command(context, name) for name in main.list_commands(context)}
    assert_matches_golden(
        "commands",
        {name: sorted(map(describe_parameter, each.params)) for name, each in commands.items()},
    )


def test_report_and_explain_json_keys_and_csv_columns():
    flags = "-f", REAL_PODS_PATH, "--now", NOW_TEXT, "--ttl-succeeded=0", "--min-age=0"
    report = json.loads(run_cli("report", "-ojson", *flags).stdout)
    first = report["pods"][0]
    explained = run_cli("explain", f"{first['namespace']}/{first['name']}", "-ojson", *flags)
    assert_matches_golden(
        "report",
        {
            "report": list_key_paths(report),
            "explain": list_key_paths(json.loads(explained.stdout)),
            "csv": run_cli("report", "-ocsv", *flags).stdout.splitlines()[0],
        },
    )


@pytest.mark.parametrize("scope", [[], ["-n", "default", "-l", "app in (a,b),!canary"]])
def test_policy_and_approval_hashes(scope):
    """A changed approval hash would engage the brake of every install at its upgrade."""
    hashes = {}
    for path in sorted((GOLDEN_DIRECTORY / "policies").glob("*.yaml")):
        summary = run_json_report(encode_list(make_pod("p")), "--policy", path, *scope)["summary"]
        hashes[path.name] = [summary["policy"][key] for key in ("hash", "approvalHash")]
    assert_matches_golden("hashes-scoped" if scope else "hashes", hashes)


def test_log_events_and_their_keyword_fields():
    """Reads the source, because no single run logs every event."""
    calls = (
        node
        for path in (ROOT / "podgc").rglob("*.py")
        for node in ast.walk(ast.parse(path.read_text()))
        if isinstance(node, ast.Call) and ast.unparse(node.func) in ("log.info", "log.warning")
    )
    events = {}
    for call in calls:
        if isinstance(event := call.args[0], ast.Constant):
            fields = {keyword.arg for keyword in call.keywords if keyword.arg}
            events[event.value] = sorted(fields.union(events.get(event.value, ())))
    assert_matches_golden("log-events", events)


def test_metrics_log_fields_archive_keys_and_lease_annotations(cluster, kubelet, tmp_path):
    archive, policy_file = Archive(str(tmp_path / "archive")), tmp_path / "policy.yaml"
    policy_file.write_text(
        "{ttl: {failed: 1m}, nodeQuarantine: 0, remedies: [{cause: unschedulable, after: 1h}]}"
    )
    status = make_container_status("main", None, 1) | {
        "state": {"waiting": {"reason": "ErrImagePull"}}
    }
    stuck_fields = {
        "spec": {"containers": [make_container("main", {"cpu": "1"})]},
        "status": {"containerStatuses": [status]},
    }
    cluster.admin.ensure_namespaces(["podgc"])
    cluster.seed_objects(
        failed := make_pod("failed", "Failed", owner="Job/nightly"),
        make_pod("retained"),
        make_pod("orphan", "Running", node="absent"),
        make_pod("unschedulable", "Pending", node=None, age=9000),
        make_pod("stuck", "Pending", age=9000, **stuck_fields),
    )
    involved = {key: failed["metadata"][key] for key in ("namespace", "name", "uid")}
    event = {"involvedObject": {"kind": "Pod", **involved}, "metadata": {"name": "event"}}
    cluster.admin.request("POST", "/api/v1/namespaces/default/events", event)

    lease_flags = "--leader-elect", "--lease-namespace=podgc"
    controller = cluster.start_controller(
        "--policy", policy_file, *archive.flags, *lease_flags
    ).wait_until_ready()
    wait_until(lambda: len(controller.get_logs("pod deleted")) == 3)
    archive.wait_for("failed", "deleted.json")
    wait_until(lambda: controller.get_metric("podgc_stuck_reserved"))
    lease_path = "/apis/coordination.k8s.io/v1/namespaces/podgc/leases/podgc"

    def get_lease_annotations():
        return cluster.admin.request("GET", lease_path)["metadata"]["annotations"]

    wait_until(lambda: "podgc/last-live" in get_lease_annotations())

    families = text_string_to_metric_families(controller.get("/metrics").data.decode())
    files = {
        re.sub(r"\d{8}(T\d{6}Z)?", "TIME", key.replace(involved["uid"], "UID")): data
        for key, data in archive.list_files().items()
        if involved["uid"] in key
    }
    documents = {key: json.loads(data) for key, data in files.items() if data.startswith(b"{")}
    explained = cluster.run_podgc("explain", "default/failed", "-ojson", *archive.flags)
    assert_matches_golden(
        "controller",
        {
            "metrics": {
                family.name: [family.type, *sorted({k for s in family.samples for k in s.labels})]
                for family in families
                if family.name.startswith("podgc_")
            },
            "log": {
                line["rule"]: list_key_paths(line) for line in controller.get_logs("pod deleted")
            },
            "archiveKeys": sorted(files),
            "archiveFields": {
                key: [path for path in list_key_paths(document) if not path.startswith("pod.")]
                for key, document in documents.items()
            },
            "history": list_key_paths(archive.get_history("--owner=Job/nightly")),
            "explainDeleted": list_key_paths(json.loads(explained.stdout)),
            "status": list_key_paths(json.loads(cluster.run_podgc("status", "-ojson").stdout)),
            "leaseAnnotations": sorted(get_lease_annotations()),
            "leaseStatus": list_key_paths(json.loads(get_lease_annotations()["podgc/status"])),
        },
    )
