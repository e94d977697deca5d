"""Builds plans and reports from Kubernetes objects, without a cluster."""

import json
from functools import partial
from pathlib import Path

import msgspec
from click.testing import CliRunner

from podgc.cli.main import main
from podgc.demo import objects
from podgc.kube import types
from podgc.model import SelectorKeys
from podgc.planning.index import ClusterIndex
from podgc.pods.convert import convert_namespace, convert_node, convert_pod
from podgc.policy.loader import parse_policy
from podgc.policy.scope import Scope
from podgc.report.report import Report
from podgc.report.snapshot import ClusterSnapshot, ReportRequest
from podgc.util.time import format_time, parse_time

REAL_PODS_PATH = Path(__file__).parent.parent / "data/pods-nodes.json"
# When a 1.34.3 kubelet's pods were saved in REAL_PODS.
NOW_TEXT = "2027-01-02T14:48:09Z"
NOW = parse_time(NOW_TEXT)
HOUR, DAY = 3600, 86400
ZERO_TTL_POLICY = "ttl: {succeeded: 0, failed: 0}\n"

make_pod = partial(objects.make_pod, now=NOW)


def load_real_objects():
    return {
        item["metadata"]["name"]: item for item in json.loads(REAL_PODS_PATH.read_text())["items"]
    }


def load_policy(text):
    return parse_policy(text.encode(), "test")


def convert_object(item, keys=SelectorKeys()):  # noqa: B008
    if item["kind"] == "Node":
        return convert_node(msgspec.convert(item, types.Node))
    if item["kind"] == "Namespace":
        return convert_namespace(msgspec.convert(item, types.Namespace))
    return convert_pod(
        msgspec.json.decode(json.dumps(item), type=types.Pod), keys, with_diagnostics=True
    )


def build_report(policy_text, *items, now=NOW, scope=Scope()):  # noqa: B008
    """Return the Report for `items`. The nodes `node-1` and `127.0.0.1` exist by default."""
    parsed = load_policy(policy_text)
    items = (objects.make_node("node-1"), objects.make_node("127.0.0.1"), *items)
    pods = [
        convert_object(item, parsed.get_selector_keys(scope))
        for item in items
        if item["kind"] == "Pod"
    ]
    nodes = [convert_object(item) for item in items if item["kind"] == "Node"]
    namespaces = {
        i["metadata"]["name"]: convert_object(i) for i in items if i["kind"] == "Namespace"
    }
    request = ReportRequest(parsed, "test", scope)
    return Report(
        ClusterSnapshot(
            request, ClusterIndex.from_objects(parsed, pods, nodes, scope, namespaces), now, "test"
        )
    )


def get_deletions(policy_text, *items, **options):
    """Return the matching rule by pod name, in deletion order."""
    return {d.pod.name: d.rule for d in build_report(policy_text, *items, **options).plan.deletions}


def get_entries(policy_text, *items, **options):
    return {
        entry.name: entry for entry in build_report(policy_text, *items, **options).iter_entries()
    }


def encode_list(*items):
    return json.dumps({"apiVersion": "v1", "items": items, "kind": "List"}).encode()


def run_cli(*args, stdin=None, env=None):
    return CliRunner().invoke(main, list(map(str, args)), stdin, env, catch_exceptions=False)


def run_json_report(data, *args, env=None):
    result = run_cli(
        "report", "-f", "-", "--now", NOW_TEXT, "-o", "json", *args, stdin=data, env=env
    )
    assert result.exit_code == 0, result.stderr
    return json.loads(result.stdout)


def set_status_write_time(item, at, field="phase"):
    """Add a managedFields entry that says the kubelet wrote `status.<field>` at time `at`."""
    write = {"manager": "kubelet", "operation": "Update", "subresource": "status"}
    fields = {"fieldsType": "FieldsV1", "fieldsV1": {"f:status": {f"f:{field}": {}}}}
    item["metadata"]["managedFields"] = [write | fields | {"time": format_time(at)}]
    return item
