import io
import json

import pytest

from podgc.demo.objects import make_pod
from podgc.model import SelectorKeys
from podgc.report.input.snapshot import Snapshot
from tests.support.runner import run_podgc


@pytest.mark.parametrize("output_format", ["json", "yaml"])
def test_cluster_info_dump_yields_pods_and_nodes(cluster, tmp_path, output_format):
    # The pods have no node, so the API server contacts no kubelet for their logs.
    cluster.seed_objects(
        make_pod("a", node=None), make_pod("b", "Failed", namespace="other", node=None)
    )
    command = "cluster-info", "dump", "--namespaces=default,other", "-o", output_format
    text = cluster.run_kubectl(*command)
    assert "==== START logs" in text
    cluster.run_kubectl(*command, "--output-directory", tmp_path / "dump")
    for source in ("-", tmp_path / "dump"):
        report = json.loads(run_podgc("report", "-f", source, "-o", "json", stdin=text).stdout)
        assert {entry["name"] for entry in report["pods"]} == {"a", "b"}
        assert report["summary"]["nodes"] == 1


@pytest.mark.parametrize("output_format", ["yaml", "kyaml"])
def test_kubectl_yaml_has_the_same_values_as_kubectl_json(cluster, monkeypatch, output_format):
    monkeypatch.setenv("KUBECTL_KYAML", "true")
    values = ["=", "<<", "on", "no", "1e3", "0123", "1:30", "1_0", "1234-56-78", "0x" + "ab" * 20]
    values += ["2027-01-02T03:04:05", "2027-01-02 03:04:05 +01:00", "a: =\na: =\n", "~", ""]
    annotations = {f"key-{index}": value for index, value in enumerate(values)}
    cluster.seed_objects(*(make_pod(name, node=None, annotations=annotations) for name in "abc"))
    keys = SelectorKeys(annotations=frozenset(annotations))
    snapshot = Snapshot(None, keys)
    text = cluster.run_kubectl("get", "pods", "--show-managed-fields", "-o", output_format)
    snapshot.read_file(io.BytesIO(text.encode()), "kubectl")
    assert [item.metadata.annotations for item in snapshot.pods] == [annotations] * 3
