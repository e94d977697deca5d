"""Remedies against a real API server."""

import json

from podgc.demo.objects import make_container_status, make_node, make_pod
from podgc.demo.processes import kill_process, wait_until
from podgc.model import JOB_TRACKING_FINALIZER
from tests.support import proxy as faults
from tests.support.archive import Archive, Kubelet, make_default_log
from tests.support.remedies import JOBS_PATH, create_job, write_remedy_policy
from tests.support.stuck_pods import StuckPodFactory, make_job_options, make_pvc_spec

DAY = 86400


def get_pod(cluster, name):
    return cluster.admin.get(make_pod(name))


def test_remedies_delete_only_eligible_pods_and_emit_log_event_and_record(cluster, tmp_path):
    stuck, gpu, archive = (
        StuckPodFactory(),
        {"nvidia.com/gpu": "2"},
        Archive(str(tmp_path / "archive")),
    )
    cluster.cleanup.enter_context(Kubelet(cluster))
    skipped_pods = [
        stuck.make_terminating(DAY, name="stateful", node="down", owner="StatefulSet/db"),
        stuck.make_terminating(DAY, name="claimed", node="down", spec=make_pvc_spec("data")),
        stuck.make_terminating(DAY, name="ready-node"),
        stuck.make_failing_init(
            DAY, make_container_status("setup", None, stuck.now - DAY), name="guess"
        ),
        stuck.make_crash_loop(DAY, 300, name="kept", annotations={"podgc/keep": "true"}),
        make_pod("trainer", "Running", node="down", requests=gpu),
    ]
    service_spec = {"restartPolicy": "Always"}
    cluster.seed_objects(
        *(make_node("down", ready=False, since=stuck.now - DAY), *skipped_pods),
        stuck.make_terminating(DAY, name="forced", node="down", spec=service_spec),
        stuck.make_crash_loop(DAY, 300, name="looping", spec={"terminationGracePeriodSeconds": 45}),
        stuck.make_unschedulable(3600 - 4, name="soon"),
    )
    causes = "node-unreachable", "init", "crash-loop", "unschedulable"
    controller = cluster.start_controller(
        *write_remedy_policy(tmp_path, *causes), *archive.flags
    ).wait_until_ready()

    wait_until(lambda: len(controller.get_logs("pod deleted")) == 3)

    assert cluster.list_pod_names() == {item["metadata"]["name"] for item in skipped_pods} | {
        "looping"
    }
    assert get_pod(cluster, "looping")["metadata"]["deletionGracePeriodSeconds"] == 45
    writes = [("delete", "forced"), ("delete", "looping"), ("delete", "soon"), ("patch", "forced")]
    assert sorted(cluster.get_pod_writes()) == writes
    assert {line["stuck"] for line in controller.get_logs("pod deleted")} == set(causes) - {"init"}
    assert controller.get_metric("podgc_remedies_total", result="done") == 3
    wait_until(
        lambda: (
            controller.get_metric("podgc_stuck_reserved", cause="node-unreachable", resource="gpu")
            == 2
        )
    )
    wait_until(lambda: cluster.run_kubectl("get", "events").count("(rule stuck)") == 3)
    assert archive.wait_for("looping", "deleted.json")["stuck"] == "crash-loop"
    assert archive.run_cli("logs", "default/looping").stdout_bytes == make_default_log("looping")
    rows = json.loads(cluster.run_podgc("report", "-o", "json").stdout)["pods"]
    assert [row["gpus"] for row in rows if row["name"] == "trainer"] == [2]


def test_remedy_is_skipped_if_pod_or_node_recovers_before_write(cluster, tmp_path):
    stuck, down = StuckPodFactory(), make_node("down", ready=False)
    pulling = stuck.make_cannot_start(DAY, name="pulling")
    cluster.seed_objects(
        down, pulling, stuck.make_terminating(DAY, name="unreachable", node="down")
    )
    with faults.Proxy(cluster.plane) as proxy:
        delete = proxy.inject(faults.hold_request(), verb="delete")
        node_read = proxy.inject(faults.hold_request(), verb="get", resource="nodes")
        flags = write_remedy_policy(tmp_path, "cannot-start", "node-unreachable")
        controller = cluster.start_controller(*flags, kubeconfig=proxy.write_kubeconfig())
        wait_until(
            lambda: (
                proxy.get_requests(verb="delete")
                and proxy.get_requests(verb="get", resource="nodes")
            )
        )
        cluster.admin.set_status(pulling, make_pod("pulling", "Running")["status"])
        cluster.admin.set_status(down, make_node()["status"])
        delete.remove()
        node_read.remove()

        wait_until(lambda: controller.get_metric("podgc_remedies_total", result="spared") == 2)
        kill_process(controller.process)

    assert "deletionTimestamp" not in get_pod(cluster, "pulling")["metadata"]
    assert get_pod(cluster, "unreachable")["status"]["phase"] == "Running"


def test_force_delete_is_skipped_after_unobserved_node_recovery(cluster, tmp_path):
    stuck = StuckPodFactory()
    down = make_node("down", ready=False, since=stuck.now - DAY)
    cluster.seed_objects(down, stuck.make_terminating(DAY, name="unreachable", node="down"))
    with faults.Proxy(cluster.plane) as proxy:
        node_read = proxy.inject(faults.hold_request(), verb="get", resource="nodes")
        flags = write_remedy_policy(tmp_path, "node-unreachable")
        controller = cluster.start_controller(*flags, kubeconfig=proxy.write_kubeconfig())
        wait_until(lambda: proxy.get_requests(verb="get", resource="nodes"))
        proxy.inject(faults.hold_data(), verb="watch", resource="nodes")
        cluster.admin.set_status(down, make_node(ready=False, since=stuck.now)["status"])
        node_read.remove()

        wait_until(
            lambda: (
                controller.get_logs("pod deleted") or controller.get_metric("podgc_remedies_total")
            )
        )
        kill_process(controller.process)

    assert (cluster.list_pod_names(), cluster.get_pod_writes()) == ({"unreachable"}, [])


def test_release_removes_listed_finalizers_and_job_tracking_only_without_job(cluster, tmp_path):
    def make_blocked_pod(name, *finalizers, **options):
        return StuckPodFactory().make_terminating(
            DAY, "Succeeded", name, 0, finalizers=finalizers, **options
        )

    alive = make_blocked_pod("alive", JOB_TRACKING_FINALIZER, "a.b/listed", owner="Job/alive")
    alive["metadata"]["ownerReferences"][0]["uid"] = create_job(cluster, "alive")["metadata"]["uid"]
    cluster.seed_objects(
        alive,
        make_blocked_pod("jobless", JOB_TRACKING_FINALIZER, owner="Job/gone"),
        make_blocked_pod("namesake", JOB_TRACKING_FINALIZER, owner="Job/alive"),
        make_blocked_pod("disowned", JOB_TRACKING_FINALIZER, labels={"job-name": "gone"}),
        make_blocked_pod("disowned-early", JOB_TRACKING_FINALIZER, labels={"job-name": "alive"}),
        make_blocked_pod("unknown", JOB_TRACKING_FINALIZER),
        make_blocked_pod("shared", "a.b/other", "a.b/listed"),
    )
    flags = write_remedy_policy(
        tmp_path, "finalizer", finalizers=[JOB_TRACKING_FINALIZER, "a.b/listed"]
    )
    dry_run = cluster.start_controller(*flags, "--dry-run")
    wait_until(lambda: len(dry_run.get_logs("pod would be released")) == 5)
    assert cluster.get_pod_writes() == []

    result = cluster.run_podgc("sweep", "-A", "--yes", *flags)

    assert result.returncode == 0
    assert {
        name: get_pod(cluster, name)["metadata"]["finalizers"] for name in cluster.list_pod_names()
    } == {
        "alive": [JOB_TRACKING_FINALIZER],
        "disowned-early": [JOB_TRACKING_FINALIZER],
        "unknown": [JOB_TRACKING_FINALIZER],
        "shared": ["a.b/other"],
    }
    writes = cluster.get_audit_events(verbs=["patch", "delete"], resource="pods")
    assert {write["objectRef"].get("subresource") for write in writes} == {"status"}


def test_job_controller_records_success_before_pod_is_deleted(cluster, tmp_path):
    cluster.cleanup.callback(kill_process, cluster.plane.start_controller_manager("job-controller"))
    create_job(cluster, "meshed")
    (created,) = wait_until(lambda: cluster.admin.request("GET", "/api/v1/pods")["items"])
    name = created["metadata"]["name"]
    sidecar_pod = StuckPodFactory().make_sidecar(
        DAY, "istio-proxy", name=name, **make_job_options()
    )
    identity = {key: created["metadata"][key] for key in ("uid", "labels", "ownerReferences")}
    cluster.seed_objects(sidecar_pod | {"metadata": sidecar_pod["metadata"] | identity})

    controller = cluster.start_controller(*write_remedy_policy(tmp_path, "sidecar"))

    cluster.wait_for_pods(set())
    status = wait_until(
        lambda: (
            (job_status := cluster.admin.request("GET", f"{JOBS_PATH}/meshed")["status"]).get(
                "completionTime"
            )
            and job_status
        )
    )
    assert (status["succeeded"], status.get("failed"), cluster.list_pod_names()) == (1, None, set())
    assert cluster.get_pod_writes() == [("patch", name), ("delete", name)]
    wait_until(lambda: controller.get_logs("pod deleted"))
