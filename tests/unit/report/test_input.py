import gzip
import json

import pytest
import yaml

from podgc.demo.objects import make_node
from podgc.report.input import json_reader, stream
from tests.support.planning import (
    NOW_TEXT,
    REAL_PODS_PATH,
    encode_list,
    load_real_objects,
    make_pod,
    run_cli,
    run_json_report,
)

ITEMS = list(load_real_objects().values())
PODS = [item for item in ITEMS if item["kind"] == "Pod"]
NODES = [item for item in ITEMS if item["kind"] == "Node"]
REFERENCE_JSON = REAL_PODS_PATH.read_text()
FLAGS = ("--ttl-succeeded", "1m")


def to_yaml(*documents):
    return yaml.dump_all(documents, Dumper=yaml.CSafeDumper)


def to_json(document):
    return json.dumps(document, indent=4) + "\n"


def to_yaml_list(*items):
    return to_yaml(json.loads(encode_list(*items)))


def remove_kind(item):
    return {key: value for key, value in item.items() if key not in ("kind", "apiVersion")}


def add_node_info(item):
    return item | {"status": item["status"] | {"nodeInfo": {"kubeletVersion": "v1.34.3"}}}


def make_typed_list(kind, items):
    return {"kind": kind, "items": list(map(remove_kind, items))}


def make_cluster_dump(serialize):
    """Imitate `kubectl cluster-info dump`. The logs contain a pod that must be ignored."""
    logged = make_pod("only-in-a-log")
    logs = [
        b"",
        to_json(logged).encode() + b"---\n" + to_yaml(logged).encode(),
        b"==== END logs for container other of pod a/b ====\n" + encode_list(logged),
        b'\xff\x00\x1b[0m {"no line break": "',
    ]
    marker = b"==== %b logs for container c%d of pod a/b ====\n"
    log_sections = b"".join(
        marker % (b"START", i) + log + marker % (b"END", i) for i, log in enumerate(logs)
    )
    lists = (serialize(document).encode() + log_sections for document in TYPED_LISTS)
    return b"".join(lists) + b"Cluster info dumped to standard output\n"


OTHER_KINDS = [
    {"kind": "Deployment", "metadata": {"name": "d"}, "status": {"conditions": []}},
    {"kind": "Custom", "metadata": {"name": "c"}, "spec": {"containers": 3}, "status": "fine"},
]
OTHER_GROUP_OBJECTS = [
    make_node("not-a-node") | {"apiVersion": "storage.example/v1"},
    make_pod("not-a-pod") | {"apiVersion": "other.example/v1"},
    {"apiVersion": "other.example/v1", "kind": "Pod", "metadata": {"name": "odd"}, "spec": 3},
    {"apiVersion": "other.example/v1", "kind": "AccessList", "metadata": {"name": "no-list"}},
]
TYPED_LISTS = [
    make_typed_list(
        "NodeList", [n | {"status": {"conditions": n["status"]["conditions"]}} for n in NODES]
    ),
    make_typed_list("EventList", [{"metadata": {"name": "e"}, "reason": "Pulled"}]),
    {"kind": "ServiceList", "items": None},
    make_typed_list("PodList", PODS[:10]),
    make_typed_list("PodList", PODS[10:]),
]
INPUT_FORMATS = {
    "yaml": lambda: to_yaml(json.loads(REFERENCE_JSON)).encode(),
    "yaml documents": lambda: to_yaml(*ITEMS, None).encode(),
    "yaml typed lists": lambda: to_yaml(
        make_typed_list("PodList", PODS), make_typed_list("NodeList", NODES)
    ).encode(),
    "yaml from PowerShell": lambda: (
        to_yaml(json.loads(REFERENCE_JSON)).replace("\n", "\r\n").encode("utf-16")
    ),
    "json from PowerShell": lambda: REFERENCE_JSON.replace("\n", "\r\n").encode("utf-16"),
    "json with a BOM": lambda: REFERENCE_JSON.encode("utf-8-sig"),
    "json appended": lambda: encode_list(*PODS) + b"\n" + json.dumps(NODES[0], indent=2).encode(),
    "json lines": lambda: "\n".join(map(json.dumps, ITEMS)).encode(),
    "json array": lambda: json.dumps(ITEMS).encode(),
    "nested lists": lambda: encode_list(
        make_typed_list("PodList", PODS), make_typed_list("NodeList", NODES)
    ),
    "other kinds": lambda: encode_list(*OTHER_KINDS, *ITEMS),
    "json array of lists": lambda: b"[%b, %b]" % (encode_list(*PODS), encode_list(*NODES)),
    "json list without a kind": lambda: json.dumps({"items": ITEMS}).encode(),
    "json with the kind last": lambda: "".join(
        json.dumps(document, sort_keys=True) for document in TYPED_LISTS
    ).encode(),
    "objects without a kind": lambda: "\n".join(
        json.dumps(remove_kind(item)) for item in (*PODS, *map(add_node_info, NODES))
    ).encode(),
    "yaml lists appended": lambda: to_yaml_list(*PODS).encode() + to_yaml_list(*NODES).encode(),
    "yaml objects appended": lambda: "".join(map(to_yaml, ITEMS)).encode(),
    "yaml appended to json": lambda: encode_list(*PODS) + b"\n" + to_yaml_list(*NODES).encode(),
    "json appended to yaml": lambda: to_yaml_list(*PODS).encode() + encode_list(*NODES),
    "two files with a BOM": lambda: b"".join(
        to_yaml_list(*items).encode("utf-8-sig") for items in (PODS, NODES)
    ),
    "another group's Node and Pod": lambda: encode_list(*OTHER_GROUP_OBJECTS, *ITEMS),
    "another group's NodeList": lambda: to_yaml(
        {"apiVersion": "storage.example/v1"}
        | make_typed_list("NodeList", [{"metadata": {"name": "n"}}]),
        *ITEMS,
    ).encode(),
    "json dump": lambda: make_cluster_dump(to_json),
    "json dump from PowerShell": lambda: (
        make_cluster_dump(to_json).decode(errors="replace").replace("\n", "\r\n").encode("utf-16")
    ),
    "yaml dump": lambda: make_cluster_dump(lambda document: "---\n" + to_yaml(document)),
    "yaml dump with CR": lambda: make_cluster_dump(to_yaml).replace(b"\n", b"\r"),
    "everything twice": lambda: encode_list(*ITEMS, *reversed(ITEMS)),
}


@pytest.fixture(params=["default chunks", "small chunks"])
def chunk_size(request, monkeypatch):
    """The reader has separate code paths for documents smaller and larger than one chunk."""
    if request.param == "small chunks":
        for module in (stream, json_reader):
            monkeypatch.setattr(module, "CHUNK_BYTES", 500)


@pytest.mark.parametrize("input_format", INPUT_FORMATS)
def test_every_input_format_gives_same_report(input_format, chunk_size):
    expected = run_json_report(REFERENCE_JSON, *FLAGS)
    assert (expected["summary"]["pods"], expected["summary"]["delete"]) == (30, 5)
    assert run_json_report(INPUT_FORMATS[input_format](), *FLAGS) == expected


@pytest.mark.parametrize(
    ("above", "below"),
    [
        ("$ kubectl get pods -A -o yaml\n", "$ "),
        ("[root@master ~]# kubectl get po -o json | jq '{items}'\n", "[root@master ~]# \n"),
        ("PS C:\\Users\\me> kubectl get pods\r\n", "PS C:\\Users\\me>\r\n"),
        ("me@host:~$ k get pods\nWarning: v1 is deprecated\n", "me@host:~$\n"),
        ("# kubectl get pods\n", "# \n"),
        ("Pods in prod: Monday\n\n```\n", "```\n"),
    ],
)
@pytest.mark.parametrize("serialize", [to_json, to_yaml])
def test_shell_prompts_and_titles_are_ignored(above, below, serialize):
    items = make_pod("p"), make_node("node-1")
    first, second = (serialize(json.loads(encode_list(item))) for item in items)
    pasted = f"{above}{first}$ kubectl get nodes\n{second}{below}"
    assert run_json_report(pasted) == run_json_report(encode_list(*items))


def test_directory_is_read_recursively_except_logs_and_unrelated_files(tmp_path):
    files = {
        "nodes.json": to_json(TYPED_LISTS[0]),
        "a/events.yaml": to_yaml(TYPED_LISTS[1]),
        "a/pods.YML": to_yaml(TYPED_LISTS[3]),
        "b/c/pods.json": to_json(TYPED_LISTS[4]),
        "a/p/logs.txt": to_json(make_pod("only-in-a-log")),
        ".git/old.json": to_json(make_pod("hidden")),
        "version.json": '{"major": "1"} ["a", 1]',
        "values.yaml": "replicas: 2",
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    (tmp_path / "a/loop").symlink_to(tmp_path)
    command = "report", "-f", tmp_path, "--now", NOW_TEXT, "-o", "json", *FLAGS
    report, expected = json.loads(run_cli(*command).stdout), run_json_report(REFERENCE_JSON, *FLAGS)
    assert report["pods"] == expected["pods"]
    assert (report["summary"]["pods"], report["summary"]["nodes"]) == (30, 1)

    (tmp_path / "b/c/pods.json").write_text(files["b/c/pods.json"][:-9])
    assert f"{tmp_path}/b/c/pods.json: is truncated" in run_cli(*command).stderr
    assert "holds no pods or nodes" in run_cli("report", "-f", tmp_path / "a/p").stderr


def test_newer_resource_version_wins_in_either_order(tmp_path):
    old = make_pod("p")
    new = old | {"metadata": old["metadata"] | {"annotations": {"podgc/keep": "1"}}}
    old["metadata"]["resourceVersion"], new["metadata"]["resourceVersion"] = "9", "10"
    (tmp_path / "old").write_text(json.dumps(old))
    (tmp_path / "new").write_text(json.dumps(new))
    for first, second in (("old", "new"), ("new", "old")):
        report = run_json_report((tmp_path / first).read_bytes(), "-f", tmp_path / second, *FLAGS)
        assert [entry["action"] for entry in report["pods"]] == ["keep"]


def test_input_without_nodes_disables_node_rules_with_note():
    report = run_json_report(encode_list(make_pod("p", "Running", node="gone")))
    assert report["pods"] == []
    assert "orphaned and out-of-service are off" in report["notes"][0]
    assert (
        run_json_report(encode_list(make_pod("p", "Running", node="gone"), make_node()))["pods"][0][
            "rule"
        ]
        == "orphaned"
    )


def test_missing_managed_fields_are_noted_only_if_needed():
    def get_notes(item):
        metadata = {k: v for k, v in item["metadata"].items() if k != "managedFields"}
        return " ".join(run_json_report(encode_list(item | {"metadata": metadata}))["notes"])

    assert "--show-managed-fields" in get_notes(load_real_objects()["evicted"])
    assert "--show-managed-fields" not in get_notes(load_real_objects()["completed"])


def test_caps_count_only_pods_in_scope():
    data = encode_list(
        make_pod("old", labels={"a": "1"}),
        make_pod("new", labels={"a": "1"}, age=200),
        make_pod("unlabelled", age=100),
        make_pod("elsewhere", namespace="x", labels={"a": "1"}, age=100),
    )
    report = run_json_report(data, "--threshold=1", "-n", "default", "-l", "a=1")
    assert [(e["name"], e["action"]) for e in report["pods"]] == [
        ("old", "delete"),
        ("new", "keep"),
    ]


def test_empty_list_gives_empty_report():
    assert run_json_report(encode_list())["summary"]["pods"] == 0


TABLE = REAL_PODS_PATH.with_name("pods-table.txt").read_text()
INVALID_INPUTS = {
    "is empty": [b"", b" \r\n", b"\xff\xfe"],
    "is kubectl's table": [
        TABLE.encode(),
        TABLE.encode("utf-16"),
        b"$ kubectl get pods\n" + TABLE.encode(),
        TABLE.split("\n", 1)[1].encode(),
    ],
    "truncated": [
        REFERENCE_JSON[:9000].encode(),
        to_yaml(json.loads(REFERENCE_JSON)).rpartition("\nkind:")[0].encode(),
        to_yaml_list(*PODS).partition("  status:")[0].encode(),
        (to_yaml_list(*PODS).rpartition("kind:")[0] + to_yaml_list(*NODES)).encode(),
        make_cluster_dump(to_json).partition(b"no line break")[0],
    ],
    "end of a log without its start": [make_cluster_dump(to_json).partition(b"====\n")[2]],
    "line 3: the key 'status' is repeated": [b"kind: Pod\nstatus: {}\nstatus: {}"],
    "message from kubectl": [encode_list(*PODS) + b"\nError from server (Forbidden): nodes"],
    "kubectl describe": [b"Name:         p\nNamespace:    default\n"],
    "compressed": [gzip.compress(REFERENCE_JSON.encode())],
    "not a Kubernetes object": [b'{"a": 1}', b"threshold: 5", b"kind: Pod.", b"- a\n- b"],
    "node without a name": [encode_list(make_node(""), *PODS)],
    "no pods or nodes": [encode_list(*OTHER_KINDS), encode_list(*OTHER_GROUP_OBJECTS)],
    "not RFC 3339": [encode_list(make_pod("p", status={"startTime": "01/02/2027 14:00"}))],
    "have the same uid": [
        encode_list(*(p | {"metadata": p["metadata"] | {"uid": "redacted"}} for p in PODS))
    ],
    "pod 'p'": [
        encode_list(make_pod("p", status={"phase": 3})),
        encode_list(remove_kind(make_pod("p", status={"phase": 3}))),
    ],
    "nested too deeply": [b'{"items": [' + b"[" * 10**5],
}


@pytest.mark.parametrize("cause", INVALID_INPUTS)
def test_invalid_input_error_names_cause_and_kubectl_command(cause):
    for data in INVALID_INPUTS[cause]:
        result = run_cli("report", "-f", "-", "--now", NOW_TEXT, stdin=data)
        assert (result.exit_code, result.stdout) == (2, "")
        assert cause in result.stderr
        assert "kubectl get pods,nodes,namespaces -A -o json" in result.stderr
        assert result.stderr.count("\n") == 1


@pytest.mark.parametrize("input_format", ["json lines", "yaml", "yaml documents", "json appended"])
def test_input_with_missing_start_is_rejected(input_format):
    data = INPUT_FORMATS[input_format]()
    assert run_cli("report", "-f", "-", stdin=data[1000:]).exit_code == 2
