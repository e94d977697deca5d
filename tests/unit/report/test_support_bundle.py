"""Directories with unreadable files, laid out like a troubleshoot.sh support bundle."""

import json

import pytest
import yaml

from podgc.demo.objects import make_node
from tests.support.objects import make_namespace
from tests.support.planning import (
    NOW_TEXT,
    encode_list,
    get_deletions,
    make_pod,
    run_cli,
    run_json_report,
)


def make_list(kind, *items):
    return json.dumps({"kind": f"{kind}List", "apiVersion": "v1", "items": items}, indent=2)


def make_namespace_without_kind(name, annotations):
    metadata = make_namespace(name, annotations)["metadata"]
    return {"metadata": metadata, "spec": {"finalizers": ["kubernetes"]}}


POD_RESOURCE = {"name": "pods", "namespaced": True, "kind": "Pod", "verbs": ["get"]}
API_RESOURCES = {"kind": "APIResourceList", "groupVersion": "v1", "resources": [POD_RESOURCE]}
EVENT = {"metadata": {"name": "e"}, "involvedObject": {"kind": "Pod", "name": "old"}, "count": 7}
NAMESPACES = [
    make_namespace_without_kind("default", {}),
    make_namespace_without_kind("kept", {"podgc/keep": "true"}),
]
BUNDLE_FILES = {
    "version.yaml": "apiVersion: troubleshoot.sh/v1beta2\nkind: SupportBundle\nspec: {}\n",
    "cluster-info/cluster_version.json": '{"info": {"major": "1"}, "string": "v1.34.3"}',
    "cluster-resources/groups.json": '[{"name": "apps", "versions": [{"version": "v1"}]}]',
    "cluster-resources/resources.json": json.dumps([API_RESOURCES], indent=2),
    "cluster-resources/namespaces.json": json.dumps(NAMESPACES, indent=2),
    "cluster-resources/nodes.json": make_list("Node", make_node("node-1")),
    "cluster-resources/pods/default.json": make_list("Pod", make_pod("old")),
    "cluster-resources/pods/kept.json": make_list("Pod", make_pod("protected", namespace="kept")),
    "cluster-resources/pods-errors.json": '{"secret": "pods is forbidden"}',
    "cluster-resources/events/default.json": make_list("Event", EVENT),
}
EXPECTED_ACTIONS = {"old": "delete", "protected": "keep"}
UNRELATED_FILES = {
    "cluster-resources/storage-classes.json": "",
    "cluster-resources/nodes-errors.json": "",
    "cluster-resources/events/kept.json": make_list("Event", EVENT).replace("7", "***HIDDEN***"),
    "custom-resources/a.yaml": "- kind: Database\n  spec:\n    password: ***HIDDEN***\n",
    "config.yaml": "items:\n- kind: ConfigMap\n  data:\n    a: ***HIDDEN***\nkind: List\n",
    "app.yaml": "kind: Deployment\nspec:\n  containers:\n  - image: ***HIDDEN***\n",
    "response.json": "Not Found",
    "custom-resources/nodes.longhorn.io/a.yaml": "kind: Node\nspec:\n  a: ***HIDDEN***\n",
    "custom-resources/nodes.metrics.k8s.io.json": "",
}
REDACTED_YAML = "status:\n  a: ***HIDDEN***\n"
REQUIRED_FILES = {
    "cluster-resources/nodes.json": "",
    "cluster-resources/namespaces.json": "",
    "cluster-resources/pods/other.json": "",
    "ns.json": "",
    "more-nodes.json": "Forbidden",
    "node-list.json": make_list("Node", make_node("node-2"))[:40],
    "truncated-before-any-kind.json": encode_list(make_node("node-2"))[:34].decode(),
    "truncated-after-services.yaml": "apiVersion: v1\nitems:\n- kind: Service\n",
    "team.yaml": REDACTED_YAML + yaml.safe_dump(make_namespace("team", {"podgc/keep": "true"})),
    "team-without-kind.yaml": REDACTED_YAML + yaml.safe_dump(NAMESPACES[1]),
    "worker.yaml": REDACTED_YAML + "spec:\n  containers: []\n",
    "appended.yaml": f"kind: EventList\n{REDACTED_YAML}---\nkind: Node\n",
    "powershell.yaml": (REDACTED_YAML + "kind: Node\n").encode("utf-16"),
    "late.yaml": REDACTED_YAML + "# padding\n" * 200_000 + "kind: Node\n",
    "table.json": "NAME   READY   STATUS\n",
}


def write_files(directory, files):
    for name, content in files.items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_bytes(content if isinstance(content, bytes) else content.encode())


def run_report(path, output_format="json"):
    return run_cli(
        "report", "-f", path, "--now", NOW_TEXT, "--ttl-succeeded=1m", "-o", output_format
    )


def read_actions_and_notes(path):
    result = run_report(path)
    assert result.exit_code == 0, result.stderr
    report = json.loads(result.stdout)
    return {row["name"]: row["action"] for row in report["pods"]}, report["notes"]


@pytest.fixture
def bundle(tmp_path):
    write_files(tmp_path / "bundle", BUNDLE_FILES)
    return tmp_path / "bundle"


def test_bundle_with_discovery_documents_is_read_without_notes(bundle):
    assert read_actions_and_notes(bundle) == (EXPECTED_ACTIONS, [])


@pytest.mark.parametrize("name", UNRELATED_FILES)
def test_unrelated_file_is_skipped_in_a_directory_but_rejected_by_name(bundle, name):
    write_files(bundle, {name: UNRELATED_FILES[name]})
    actions, [note] = read_actions_and_notes(bundle)
    assert actions == EXPECTED_ACTIONS
    assert note.startswith("Skipped 1 unreadable file with no sign of pods, nodes or Namespaces")
    assert f"{bundle / name}: " in note
    result = run_cli("report", "-f", bundle, "-f", bundle / name)
    assert result.exit_code == 2
    assert f"{bundle / name}: " in result.stderr


@pytest.mark.parametrize("name", REQUIRED_FILES)
def test_unreadable_file_that_may_hold_pods_nodes_or_namespaces_is_an_error(bundle, name):
    write_files(bundle, {name: REQUIRED_FILES[name]})
    result = run_report(bundle)
    assert (result.exit_code, result.stdout) == (2, "")
    assert f"{bundle / name}: " in result.stderr


def test_dangling_symlink_is_skipped_unless_its_name_suggests_pods(bundle):
    (bundle / "a.yaml").symlink_to("missing.json")
    assert "a.yaml: No such file" in read_actions_and_notes(bundle)[1][0]
    (bundle / "pods.yaml").symlink_to("missing.json")
    assert run_report(bundle).exit_code == 2


@pytest.mark.parametrize("output_format", ["table", "wide", "json", "csv"])
def test_every_output_format_has_the_note_without_control_characters(bundle, output_format):
    write_files(bundle, {"\x1b[2J.json": "", **UNRELATED_FILES})
    result = run_report(bundle, output_format)
    assert result.exit_code == 0
    assert "Skipped 10 unreadable files" in result.stdout + result.stderr
    assert "\x1b" not in result.stdout + result.stderr


def test_explain_has_the_note(bundle):
    write_files(bundle, {"a.json": ""})
    assert "Skipped 1 unreadable file" in run_cli("explain", "default/old", "-f", bundle).output


def test_finished_pod_without_timestamps_is_kept_as_in_a_live_cluster():
    untimed = {"kind": "Pod", "metadata": {"name": "untimed"}, "status": {"phase": "Succeeded"}}
    data = encode_list(untimed, make_pod("old"))
    rows = run_json_report(data, "--ttl-succeeded=1m")["pods"]
    assert {row["name"]: row["action"] for row in rows} == {"old": "delete", "untimed": "keep"}
    assert list(get_deletions("ttl: {succeeded: 1m}", untimed, make_pod("old"))) == ["old"]
    for output_format in ("table", "wide", "csv"):
        result = run_cli("report", "-f", "-", "--ttl-succeeded=1m", "-o", output_format, stdin=data)
        assert result.exit_code == 0
