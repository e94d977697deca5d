"""The retention rules delete no pod before its record is stored, even if the store fails."""

import signal
import threading

import pytest

from podgc.demo.objects import make_pod
from podgc.demo.processes import kill_process, wait_until
from tests.support.archive import make_default_log

DUE_FLAGS = ("--ttl-succeeded=0", "--min-age=0", "--node-quarantine=0")


def get_failure_count(controller):
    return controller.get_metric("podgc_archive_records_total", result="failed")


def test_store_outage_blocks_deletes_except_node_rules_and_threshold(
    cluster, kubelet, bucket, s3_server
):
    server, archive = s3_server, bucket
    # The S3 server is shared, so restore it even if this test fails.
    cluster.cleanup.callback(lambda: server.process.poll() is None or server.start())
    cluster.cleanup.callback(server.process.send_signal, signal.SIGCONT)
    server.process.send_signal(signal.SIGSTOP)
    over, within = make_pod("over", "Failed", age=7200), make_pod("within", "Failed")
    cluster.seed_objects(
        make_pod("expired"), over, within, make_pod("orphan", "Running", node="gone")
    )
    controller = cluster.start_controller(
        *archive.flags, *DUE_FLAGS, "--threshold=1", env=archive.environment
    ).wait_until_ready()

    cluster.wait_for_pods({"expired", "over", "within"})
    assert controller.get_metric("podgc_archive_pending") == 4
    kill_process(server.process)
    cluster.wait_for_pods({"expired", "within"})
    wait_until(lambda: controller.get_metric("podgc_archive_records_total", result="lost") == 1)
    assert controller.get_logs("record lost")[0]["pod"] == "over"
    server.start()

    cluster.wait_for_pods({"within"})
    assert archive.find_files("main.log.gz")["expired"] == make_default_log("expired")
    assert archive.wait_for("orphan", "deleted.json")["rule"] == "orphaned"
    assert archive.find_files()["orphan"]["pod"]["metadata"]["name"] == "orphan"
    assert "Traceback" not in controller.log_file.read_text()


def test_store_that_rejects_writes_blocks_deletes(cluster, kubelet, bucket, s3_server):
    cluster.seed_objects(make_pod("expired"))
    controller = cluster.start_controller(
        *bucket.flags, *DUE_FLAGS, env=s3_server.get_environment("reader")
    ).wait_until_ready()

    wait_until(lambda: get_failure_count(controller) >= 2)

    assert (cluster.list_pod_names(), bucket.list_files()) == ({"expired"}, {})
    assert "403" in controller.get_logs("archive failed")[0]["error"]
    assert (
        s3_server.get_environment("reader")["AWS_SECRET_ACCESS_KEY"]
        not in controller.log_file.read_text()
    )


@pytest.mark.parametrize("failing_file", ["main.log.gz", "record.json"])
def test_partial_write_exposes_no_record_and_is_retried(
    cluster, kubelet, local_archive, tmp_path, failing_file
):
    item = make_pod("expired")
    pod_directory = tmp_path / f"archive/default/pods/expired/{item['metadata']['uid']}"
    (pod_directory / failing_file / "blocker").mkdir(parents=True)
    cluster.seed_objects(item)
    controller = cluster.start_controller(*local_archive.flags, *DUE_FLAGS).wait_until_ready()

    wait_until(lambda: get_failure_count(controller))
    kill_process(controller.process)
    (pod_directory / failing_file / "blocker").rmdir()
    (pod_directory / failing_file).rmdir()
    assert (cluster.list_pod_names(), local_archive.get_history()) == ({"expired"}, [])
    # Simulate a power loss before fsync, which leaves an empty file.
    (pod_directory / "record.json").touch()
    cluster.start_controller(*local_archive.flags, *DUE_FLAGS)

    cluster.wait_for_pods(set())
    assert local_archive.run_cli("logs", "default/expired").stdout_bytes == make_default_log(
        "expired"
    )
    assert len(local_archive.get_history()) == 1


def test_sweep_skips_pod_that_cannot_be_archived(cluster, kubelet, local_archive, monkeypatch):
    monkeypatch.setattr("podgc.controller.sweep._ARCHIVE_FAILURE_TIMEOUT_SECONDS", 1)
    monkeypatch.setattr("signal.signal", lambda *_: None)
    kubelet.logs["unread"] = 500, "the runtime is busy"
    cluster.seed_objects(make_pod("unread"), make_pod("usual"))

    result = local_archive.run_cli(
        "sweep", "-A", "--yes", *DUE_FLAGS, "--kubeconfig", cluster.kubeconfig
    )

    assert (result.exit_code, cluster.list_pod_names()) == (1, {"unread"})
    assert "not archived" in result.stdout
    assert "runtime is busy" in result.stdout


def test_successful_reads_do_not_mark_full_store_healthy(cluster, kubelet, local_archive, tmp_path):
    pod_names, reply_lock = [f"silent-{number}" for number in range(10)], threading.Lock()

    def fail_and_delay_retries(request):
        if kubelet.get_requests().count(request.pod) > 1:
            with reply_lock:
                kubelet.stopped.wait(3)
        return 500, "the runtime is busy"

    kubelet.logs = dict.fromkeys(pod_names, fail_and_delay_retries)
    cluster.seed_objects(*(make_pod(name, age=60) for name in pod_names))
    controller = cluster.start_controller(
        *local_archive.flags, "--threshold=10", "--min-age=0"
    ).wait_until_ready()
    wait_until(lambda: len(local_archive.find_files("interim.json")) == len(pod_names))
    (tmp_path / "archive/full").touch()

    cluster.seed_objects(make_pod("over", namespace="full", age=7200))

    cluster.wait_for_pods(set(pod_names))
    assert wait_until(lambda: controller.get_logs("record lost"))[0]["pod"] == "over"
