"""The records and logs that `run` and `sweep` archive."""

import base64
import gzip
import json
import random
import stat
import threading
import time
from pathlib import Path

import yaml

from podgc.demo.objects import make_container, make_container_status, make_pod
from podgc.demo.processes import wait_until
from tests.support.archive import make_default_log, write_policy
from tests.support.remedies import create_job

DUE_FLAGS = ("--ttl-succeeded=0", "--ttl-failed=0", "--min-age=0")
RESTART_ALWAYS = {"restartPolicy": "Always"}
EVICTED_CONDITION = {
    "type": "DisruptionTarget",
    "status": "True",
    "reason": "EvictionByEvictionAPI",
}


def create_event(cluster, pod, message, kind="Warning"):
    involved = {"kind": "Pod"} | {k: pod["metadata"][k] for k in ("namespace", "name", "uid")}
    event = {"involvedObject": involved, "type": kind, "reason": "Unhealthy", "message": message}
    path = f"/api/v1/namespaces/{involved['namespace']}/events"
    cluster.admin.request("POST", path, event | {"metadata": {"generateName": "e-"}})


def test_deleted_pod_is_readable_from_s3_with_logs_and_deletion_record(cluster, kubelet, bucket):
    ended = make_container_status("main", 3, time.time() - 60) | {"restartCount": 1}
    ended["state"]["terminated"]["message"] = "disk full"
    status = {
        "containerStatuses": [ended],
        "initContainerStatuses": [make_container_status("setup", 0, time.time() - 90)],
    }
    spec = {"initContainers": [make_container("setup")]}
    failed = make_pod("crash", "Failed", age=60, owner="Job/nightly", spec=spec, status=status)
    binary = random.Random(1).randbytes(6_000_000)
    kubelet.logs["crash"] = lambda request: (
        b"setting up\n"
        if request.container == "setup"
        else b"first\nrun"
        if request.previous
        else binary
    )
    cluster.seed_objects(failed, make_pod("running", "Running"))
    create_event(cluster, failed, "probe failed")

    controller = cluster.start_controller(
        *bucket.flags, *DUE_FLAGS, env=bucket.environment
    ).wait_until_ready()
    cluster.wait_for_pods({"running"})
    bucket.wait_for("crash", "deleted.json")

    assert bucket.run_cli("logs", "default/crash").stdout_bytes == binary
    assert bucket.run_cli("logs", "crash", "-n", "default", "--previous").stdout == "first\nrun"
    assert (
        bucket.run_cli("logs", "job/nightly", "-n", "default", "-c", "setup").stdout
        == "setting up\n"
    )
    (entry,) = bucket.get_history()
    assert (entry["rule"], entry["terminationMessage"]) == ("ttl", "disk full")
    assert controller.get_logs("pod deleted")[0]["terminationMessage"] == "disk full"
    assert controller.get_metric("podgc_archive_records_total", result="stored") == 1
    assert controller.get_metric("podgc_archive_pending") == 0
    explain = "explain", "default/crash", "--kubeconfig", cluster.kubeconfig
    explanation = bucket.run_cli(*explain)
    assert explanation.exit_code == 0
    for expected in ("is gone", "rule ttl", "ttl.failed=0", "main exited with 3", "probe failed"):
        assert expected in explanation.stdout
    archived_pod = yaml.safe_load(bucket.run_cli(*explain, "-o", "yaml").stdout)["pod"]
    assert archived_pod["metadata"]["uid"] == failed["metadata"]["uid"]


def test_pods_are_archived_on_termination_except_opt_outs_and_rollouts(
    cluster, kubelet, local_archive, tmp_path
):
    text = "archive: {outcomes: [failed, disrupted], logBytes: 6}\nexclude: {selector: audit}"
    late, server = make_pod("late", "Running"), make_pod("server", "Running", spec=RESTART_ALWAYS)
    evicted = make_pod(
        "evicted", "Running", spec=RESTART_ALWAYS, status={"conditions": [EVICTED_CONDITION]}
    )
    cluster.seed_objects(
        *(late, server, evicted, make_pod("succeeded"), make_pod("early", "Failed")),
        make_pod("opted-out", "Failed", annotations={"podgc/archive": "False"}),
        make_pod("excluded", "Failed", labels={"audit": "yes"}),
    )
    controller = cluster.start_controller(
        *local_archive.flags, *write_policy(tmp_path, text)
    ).wait_until_ready()
    local_archive.wait_for("early")
    for terminating in (server, evicted):
        cluster.admin.delete(terminating, 30)
        ended = {
            "phase": "Succeeded",
            "containerStatuses": [make_container_status("main", 0, time.time())],
        }
        cluster.admin.set_status(terminating, ended)
        cluster.admin.delete(terminating)
    cluster.admin.set_status(late, make_pod("late", "Failed", age=0)["status"])
    local_archive.wait_for("late")
    cluster.admin.delete(late)

    assert local_archive.wait_for("late", "deleted.json")["by"] == "other"
    local_archive.wait_for("evicted", "deleted.json")
    assert controller.stop() == 0
    history = {entry["name"]: entry for entry in local_archive.get_history()}
    assert history.keys() == {"early", "late", "evicted"}
    assert "eviction" in history["evicted"]["reason"]
    assert (history["early"]["deletedAt"], history["late"]["rule"]) == (None, None)
    truncated = local_archive.run_cli("logs", "default/late")
    assert (truncated.stdout, "first 15 bytes were dropped" in truncated.stderr) == (
        "hello\n",
        True,
    )
    root = Path(local_archive.address)
    modes = {(p.is_dir(), stat.S_IMODE(p.stat().st_mode)) for p in (root, *root.rglob("*"))}
    assert modes == {(True, 0o700), (False, 0o600)}


def test_log_of_pod_deleted_while_running_is_followed_to_its_end(cluster, kubelet, local_archive):
    running, has_stopped = make_pod("worker", "Running"), threading.Event()

    def stream_until_stopped(request):
        yield b"working\n"
        has_stopped.wait(60)
        yield b"caught SIGTERM\n" if request.follow else b""

    kubelet.logs["worker"] = stream_until_stopped
    cluster.seed_objects(running)
    cluster.start_controller(*local_archive.flags).wait_until_ready()
    cluster.admin.delete(running, 30)
    wait_until(lambda: len(cluster.get_audit_events(verbs=["get"], resource="pods")) >= 3)
    # Like a real kubelet, remove the log before reporting the final pod status.
    kubelet.logs["worker"] = b"unable to retrieve container logs for containerd://1f"
    cluster.admin.set_status(running, make_pod("worker", "Failed", age=0, exit_code=143)["status"])
    cluster.admin.delete(running)
    has_stopped.set()

    assert local_archive.wait_for("worker")["exits"][0]["code"] == 143
    assert local_archive.run_cli("logs", "default/worker").stdout == "working\ncaught SIGTERM\n"
    assert len(local_archive.get_history()) == 1


def test_stored_files_contain_no_secret_from_pod_spec(cluster, kubelet, local_archive, tmp_path):
    def make_handler(name):
        get = {"port": 80, "path": f"/?key=hush{name}path"}
        return {"httpGet": get | {"httpHeaders": [{"name": "Auth", "value": f"hush{name}header"}]}}

    secret_fields = {
        "command": ["hushcommand"],
        "args": ["--password", "line\nhushargument"],
        "env": [{"name": "TOKEN", "value": "hushenv"}],
        "livenessProbe": {"exec": {"command": ["check", "hushprobe"]}},
        "readinessProbe": make_handler("ready"),
        "lifecycle": {
            "preStop": make_handler("stop"),
            "postStart": {"exec": {"command": ["hushhook"]}},
        },
    }
    claim = {"metadata": {"annotations": {"a": "hushclaim"}}, "spec": {}}
    spec = {
        key: [make_container(name, **secret_fields)]
        for key, name in (
            ("containers", "main"),
            ("initContainers", "a"),
            ("ephemeralContainers", "b"),
        )
    } | {
        "volumes": [
            {"name": "c", "csi": {"driver": "d", "volumeAttributes": {"key": "hushvolume"}}},
            {"name": "e", "ephemeral": {"volumeClaimTemplate": claim}},
        ]
    }
    never_ran = make_container_status("main", 128, time.time(), "StartError")
    never_ran["state"]["terminated"]["message"] = 'exec: "hushcommand": not found'
    annotations = {
        "kubectl.kubernetes.io/last-applied-configuration": json.dumps(spec),
        "note": "hushnote",
        "team.example.com/ticket": "OPS-17",
    }
    status, labels = {"containerStatuses": [never_ran]}, {"command": "backup"}
    item = make_pod("a", "Failed", spec=spec, status=status, annotations=annotations, labels=labels)
    cluster.seed_objects(item)
    create_event(
        cluster, item, r'Probe errored: "check hushprobe" and "line\nhushargument" timed out'
    )
    create_event(cluster, item, 'Get "http://10.0.0.1:80/?key=hushreadypath": connection refused')
    policy = write_policy(tmp_path, 'archive: {annotations: ["team.example.com/*"]}')

    assert (
        cluster.run_podgc(
            "sweep", "-A", "--yes", *DUE_FLAGS, *local_archive.flags, *policy
        ).returncode
        == 0
    )

    files = local_archive.list_files()
    stored = b"".join(gzip.decompress(v) if k.endswith(".gz") else v for k, v in files.items())
    assert b"hush" not in stored
    assert base64.b64encode(b"hush")[:5] not in stored
    for expected in (
        b"OPS-17",
        b"TOKEN",
        b"connection refused",
        b"not found",
        b'"command":"backup"',
    ):
        assert expected in stored
    assert (cluster.list_pod_names(), local_archive.get_history()[0]["rule"]) == (set(), "ttl")


def test_restart_does_not_reread_logs_or_rewrite_records(cluster, kubelet, local_archive):
    cluster.seed_objects(make_pod("old"))
    first = cluster.start_controller(*local_archive.flags)
    local_archive.wait_for("old")
    first.stop()
    written = {path: path.stat().st_mtime_ns for path in Path(local_archive.address).rglob("*.*")}

    cluster.start_controller(*local_archive.flags, *DUE_FLAGS)

    cluster.wait_for_pods(set())
    assert kubelet.get_requests() == ["old"]
    assert {path: path.stat().st_mtime_ns for path in written} == written


def test_log_of_recreated_pod_is_not_stored_for_its_predecessor(cluster, kubelet, local_archive):
    first, second = make_pod("db-0", age=7200), make_pod("db-0", "Running", age=0)

    def replace_pod_then_respond(_):
        kubelet.logs["db-0"] = b"the second\n"
        cluster.admin.delete(first)
        cluster.admin.create(second)
        return b"the second\n"

    kubelet.logs["db-0"] = replace_pod_then_respond
    cluster.seed_objects(first)
    cluster.start_controller(*local_archive.flags)
    local_archive.wait_for("db-0")
    assert local_archive.find_files("main.log.gz") == {}
    cluster.admin.set_status(second, make_pod("db-0", age=0)["status"])
    wait_until(lambda: len(local_archive.get_history()) == 2)

    assert local_archive.run_cli("logs", "default/db-0").stdout == "the second\n"
    older = local_archive.run_cli("logs", "default/db-0", "--uid", first["metadata"]["uid"])
    assert (older.exit_code, older.stdout) == (1, "")
    assert "deleted before its log could be read" in older.stderr


def test_unreadable_log_delays_only_its_pod_and_only_for_max_wait(
    cluster, kubelet, local_archive, tmp_path
):
    unreadable = {f"hung-{i}": kubelet.block_until_stopped for i in range(30)} | {
        "endless": kubelet.stream_slowly
    }
    unreadable["failing"] = 500, "the runtime is busy"
    kubelet.logs = unreadable | {
        "never-ran": (400, 'container "main" in pod "never-ran" is terminated'),
        "evicted": b"unable to retrieve container logs for containerd://1f",
    }
    other_kubelet = cluster.cleanup.enter_context(type(kubelet)(cluster))
    cluster.seed_objects(other_kubelet.make_node("node-2"), kubelet.make_node())
    for name in [name for name in unreadable if name.startswith("hung")]:
        other_kubelet.logs[name] = other_kubelet.block_until_stopped
    pods = [
        make_pod(name, node="node-2" if name in other_kubelet.logs else "node-1")
        for name in kubelet.logs
    ]
    cluster.seed_objects(*pods, make_pod("usual"), make_pod("orphan", "Running", node="gone"))
    policy = write_policy(tmp_path, "archive: {maxWait: 6s}\nnodeQuarantine: 0")
    controller = cluster.start_controller(*local_archive.flags, *policy, *DUE_FLAGS)

    cluster.wait_for_pods(set())

    deleted = [name for verb, name in cluster.get_pod_writes() if verb == "delete"]
    assert set(deleted[:4]) == {"never-ran", "evicted", "usual", "orphan"}
    assert set(deleted[4:]) == unreadable.keys()
    wait_until(lambda: len(local_archive.find_files("deleted.json")) == len(pods) + 2)
    logs = {name: record["logs"][0] for name, record in local_archive.find_files().items()}
    assert {name for name, log in logs.items() if log["file"]} == {"usual", "endless"}
    assert "does not answer" in logs["hung-0"]["problem"]
    assert "runtime is busy" in logs["failing"]["problem"]
    assert "unable to retrieve" in logs["evicted"]["problem"]
    assert "truncated" in local_archive.run_cli("logs", "default/endless").stderr
    assert local_archive.find_files("deleted.json")["orphan"]["rule"] == "orphaned"
    assert local_archive.find_files("main.log.gz")["usual"] == make_default_log("usual")
    assert controller.get_metric("podgc_archive_records_total", result="stored") == 1


def test_dry_run_stores_nothing_and_sweep_requires_log_permission(cluster, kubelet, local_archive):
    cluster.seed_objects(make_pod("done"))
    dry_run = cluster.start_controller("--dry-run", *local_archive.flags, *DUE_FLAGS)
    wait_until(lambda: dry_run.get_logs("pod would be deleted"))
    assert not Path(local_archive.address).exists()
    guest = cluster.create_user_with_rules("get,list,watch,delete", "pods,namespaces", "default")

    flags = "-n", "default", "--yes", *DUE_FLAGS, *local_archive.flags
    result = cluster.run_podgc("sweep", *flags, kubeconfig=guest)

    assert (result.returncode, cluster.list_pod_names()) == (1, {"done"})
    assert "get pods/log in default" in result.stderr


def test_default_container_follows_annotation_and_sidecar_policy(cluster, kubelet, local_archive):
    def make_two_container_pod(name, first, **options):
        statuses = [
            make_container_status(container_name, 0, time.time() - 60)
            for container_name in (first, "app")
        ]
        spec = {"containers": [make_container(first), make_container("app")]}
        return make_pod(name, spec=spec, status={"containerStatuses": statuses}, **options)

    default_container = {"kubectl.kubernetes.io/default-container": "app"}
    cluster.seed_objects(
        make_two_container_pod("annotated", "helper", annotations=default_container),
        make_two_container_pod("shipped", "shipper"),
    )
    cluster.start_controller(
        *local_archive.flags, *write_policy(cluster.directory, "sidecars: [shipper]")
    )

    for name in ("annotated", "shipped"):
        local_archive.wait_for(name)
        assert local_archive.run_cli("logs", f"default/{name}").stdout_bytes == make_default_log(
            name, "app"
        )


def test_record_ignores_job_with_same_name_and_different_uid(cluster, kubelet, local_archive):
    own, earlier = make_pod("own", owner="Job/nightly"), make_pod("earlier", owner="Job/nightly")
    job = create_job(cluster, "nightly")
    own["metadata"]["ownerReferences"][0]["uid"] = job["metadata"]["uid"]
    cluster.seed_objects(own, earlier)

    cluster.start_controller(*local_archive.flags)

    assert local_archive.wait_for("own")["job"] == {
        "ttlSecondsAfterFinished": None,
        "cronJob": None,
    }
    assert local_archive.wait_for("earlier")["job"] is None
