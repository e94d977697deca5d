"""Stuck pod detection: causes, timeouts, advice and reserved resources."""

import csv
import io

import pytest

from podgc.demo.objects import make_container, make_container_status, make_node
from podgc.planning.stuck import find_stuck_pods
from podgc.util.time import format_time
from tests.support.planning import (
    DAY,
    HOUR,
    NOW,
    NOW_TEXT,
    build_report,
    encode_list,
    get_entries,
    load_real_objects,
    make_pod,
    run_cli,
    run_json_report,
    set_status_write_time,
)
from tests.support.stuck_pods import (
    StuckPodFactory,
    make_backoff_status,
    make_job_options,
    make_pvc_spec,
    make_waiting_status,
)

STUCK, MINUTE = StuckPodFactory(NOW), 60
NOT_READY_NODE = make_node("down", ready=False, since=NOW - DAY)
RUNNING_INIT = make_container_status("setup", None, NOW - DAY)
RESTART_ON_42 = {
    "restartPolicy": "Never",
    "restartPolicyRules": [{"action": "Restart", "exitCodes": {"operator": "In", "values": [42]}}],
}


def get_cause(item, *others, policy="{}"):
    result = get_entries(policy, item, NOT_READY_NODE, *others).get("p")
    return result and result.stuck


def make_pod_with_crash_looping_proxy(age, main):
    proxy = make_backoff_status("cloud-sql-proxy", 17, NOW - 10)
    return STUCK.make_pod("p", "Running", age, [main, proxy], restart="OnFailure")


# Each case has the cause, its timeout, and a function that builds the pod with a given age.
TIMEOUT_CASES = {
    "Terminating, unconfirmed by kubelet": ("kubelet", 5 * MINUTE, STUCK.make_terminating),
    "Terminating with finalizer, unconfirmed by kubelet": (
        "kubelet",
        5 * MINUTE,
        lambda age: STUCK.make_terminating(age, finalizers=["a/b"]),
    ),
    "Terminating in phase Succeeded": (
        "kubelet",
        5 * MINUTE,
        lambda age: STUCK.make_terminating(age, "Succeeded"),
    ),
    "Terminating, blocked by finalizer": (
        "finalizer",
        5 * MINUTE,
        lambda age: STUCK.make_terminating(age, "Failed", grace=0, finalizers=["a/b"]),
    ),
    "Terminating on NotReady node": (
        "node-unreachable",
        5 * MINUTE,
        lambda age: STUCK.make_terminating(age, node="down"),
    ),
    "ImagePullBackOff": ("cannot-start", 15 * MINUTE, STUCK.make_cannot_start),
    "InvalidImageName": (
        "cannot-start",
        15 * MINUTE,
        lambda age: STUCK.make_cannot_start(age, "InvalidImageName"),
    ),
    "CreateContainerConfigError": (
        "cannot-start",
        15 * MINUTE,
        lambda age: STUCK.make_cannot_start(age, "CreateContainerConfigError"),
    ),
    "ErrImagePull in init container": (
        "cannot-start",
        15 * MINUTE,
        lambda age: STUCK.make_failing_init(age, make_waiting_status("setup", "ErrImagePull")),
    ),
    "ContainerCreating": (
        "cannot-start",
        HOUR,
        lambda age: STUCK.make_cannot_start(age, "ContainerCreating"),
    ),
    "unschedulable": ("unschedulable", HOUR, STUCK.make_unschedulable),
    "exited container not restarted": ("dead", 15 * MINUTE, STUCK.make_dead),
    "phase Running after all containers exited": ("dead", 15 * MINUTE, STUCK.make_sidecar),
    "app and proxy in CrashLoopBackOff": (
        "crash-loop",
        HOUR,
        lambda age: make_pod_with_crash_looping_proxy(
            age, make_backoff_status("main", 17, NOW - 30)
        ),
    ),
    "second app container in CrashLoopBackOff": (
        "crash-loop",
        HOUR,
        lambda age: STUCK.make_pod(
            "p",
            "Running",
            age,
            [
                make_container_status("main", 0, NOW - age),
                make_backoff_status("upload", 17, NOW - 30),
            ],
            restart="OnFailure",
        ),
    ),
    "ImagePullBackOff with proxy in CrashLoopBackOff": (
        "cannot-start",
        15 * MINUTE,
        lambda age: make_pod_with_crash_looping_proxy(
            age, make_waiting_status("main", "ImagePullBackOff")
        ),
    ),
    "phase Unknown": ("dead", 15 * MINUTE, lambda age: make_pod("p", "Unknown", age=age - 60)),
    "CrashLoopBackOff": ("crash-loop", HOUR, STUCK.make_crash_loop),
    "long-running init container": (
        "init",
        6 * HOUR,
        lambda age: STUCK.make_failing_init(age, make_container_status("setup", None, NOW - age)),
    ),
    "finished StatefulSet pod not replaced": (
        "owner",
        HOUR,
        lambda age: make_pod("p", age=age, owner="StatefulSet/queue"),
    ),
    "istio-proxy and fluent-bit sidecars": (
        "sidecar",
        5 * MINUTE,
        lambda age: STUCK.make_sidecar(age, "istio-proxy", "fluent-bit"),
    ),
    "Azure Workload Identity sidecar": (
        "sidecar",
        5 * MINUTE,
        lambda age: STUCK.make_sidecar(age, "azwi-proxy"),
    ),
    "docker sidecar of CI runner": (
        "sidecar",
        5 * MINUTE,
        lambda age: STUCK.make_sidecar(age, "docker", main="runner"),
    ),
    "Argo Workflows wait sidecar": (
        "sidecar",
        5 * MINUTE,
        lambda age: STUCK.make_sidecar(age, "wait", code=128),
    ),
    "Airflow XCom sidecar": (
        "sidecar",
        5 * MINUTE,
        lambda age: STUCK.make_sidecar(age, "airflow-xcom-sidecar", main="base"),
    ),
    "unrecognized sidecar": (
        "sidecar",
        HOUR,
        lambda age: STUCK.make_sidecar(age, "hook-sidecar-0", main="compute"),
    ),
}


@pytest.mark.parametrize(
    ("cause", "timeout", "make_item"), TIMEOUT_CASES.values(), ids=TIMEOUT_CASES
)
def test_cause_begins_at_its_timeout_and_sets_requeue_time(cause, timeout, make_item):
    early = build_report("{}", make_item(timeout - 1), NOT_READY_NODE)
    assert (early.stuck, find_stuck_pods(early.cluster_index, NOW, ()).requeue_at) == ({}, NOW + 1)
    entry = get_entries("{}", make_item(timeout), NOT_READY_NODE)["p"]
    assert (entry.stuck, entry.stuck_since, entry.action) == (
        cause,
        format_time(NOW - timeout),
        "keep",
    )


HEALTHY_PODS = {
    "CrashLoopBackOff with restartPolicy Always": STUCK.make_crash_loop(DAY, 300, restart="Always"),
    "recent exit with restartPolicy Always": STUCK.make_dead(20),
    "recent exit after 300 restarts with restartPolicy Always": STUCK.make_pod(
        "p",
        "Running",
        DAY,
        [make_container_status("main", 1, NOW - 5) | {"restartCount": 300}],
        restart="Always",
    ),
    "only 2 restarts in one day": STUCK.make_crash_loop(DAY, 2),
    "container failed after running for one hour": STUCK.make_crash_loop(DAY, 30, ran_for=HOUR),
    "app exited, native sidecar still running": STUCK.make_pod(
        "p",
        "Running",
        DAY,
        [make_container_status("main", 0, NOW - DAY)],
        [RUNNING_INIT],
        sidecars=["setup"],
    ),
    "Terminating within long grace period": make_pod("p", "Running", age=HOUR, grace=2 * HOUR),
    "scheduling gate": STUCK.make_unschedulable(DAY, spec={"schedulingGates": [{"name": "queue"}]}),
    "Tekton step running after previous step exited": STUCK.make_sidecar(
        DAY, "step-build", main="step-clone"
    ),
    "main container running, secondary container exited": STUCK.make_pod(
        "p",
        "Running",
        DAY,
        [make_container_status("main", None, NOW - DAY), make_container_status("b", 0, NOW - DAY)],
    ),
    "proxy is the default container": STUCK.make_pod(
        "p",
        "Running",
        DAY,
        [
            make_container_status("config", 0, NOW - DAY),
            make_container_status("envoy", None, NOW - DAY),
        ],
        annotations={"kubectl.kubernetes.io/default-container": "envoy"},
    ),
    "native sidecar failing, app running": STUCK.make_pod(
        "p",
        "Running",
        DAY,
        [make_container_status("main", None, NOW - DAY)],
        [make_backoff_status("side", 9, NOW)],
        sidecars=["side"],
    ),
    "init container rerun after node reboot": STUCK.make_pod(
        "p",
        "Running",
        DAY,
        [make_container_status("main", 255, NOW - HOUR, "Unknown")],
        [make_container_status("setup", None, NOW - HOUR)],
        restart="Always",
    ),
    "native sidecar failing, later init container running": STUCK.make_pod(
        "p",
        "Pending",
        HOUR,
        [make_waiting_status("main", "PodInitializing")],
        [make_backoff_status("side", 9, NOW), make_container_status("setup", None, NOW - HOUR)],
        sidecars=["side"],
    ),
    "secondary container exit matches no restart rule": STUCK.make_pod(
        "p",
        "Running",
        DAY,
        [make_container_status("main", None, NOW - DAY), make_container_status("b", 1, NOW - DAY)],
        spec={"containers": [make_container("main"), make_container("b", **RESTART_ON_42)]},
    ),
    "DaemonSet pod on NotReady node": make_pod(
        "p", "Running", node="down", owner="DaemonSet/agent"
    ),
    "mirror pod on NotReady node": make_pod(
        "p", "Running", node="down", annotations={"kubernetes.io/config.mirror": "1"}
    ),
    "finished ReplicaSet pod": make_pod("p", age=DAY, owner="ReplicaSet/web"),
}


@pytest.mark.parametrize("item", HEALTHY_PODS.values(), ids=HEALTHY_PODS)
def test_similar_healthy_pod_is_not_stuck(item):
    assert get_cause(item) is None


def test_removing_scheduling_gate_restarts_unschedulable_timeout():
    item = set_status_write_time(STUCK.make_unschedulable(DAY), NOW - MINUTE)
    assert get_cause(item) == "unschedulable"
    item["metadata"]["generation"] = 2
    assert get_cause(item) is None


def test_failing_native_sidecar_that_blocks_app_has_cause_init():
    assert (
        get_cause(
            STUCK.make_failing_init(MINUTE, make_backoff_status("side", 3, NOW), sidecars=["side"])
        )
        == "init"
    )


def test_sidecar_named_in_policy_uses_confirmed_sidecar_timeout():
    item = STUCK.make_sidecar(10 * MINUTE, "ship-logs")
    assert (get_cause(item), get_cause(item, policy="sidecars: [ship-*]")) == (None, "sidecar")


@pytest.mark.parametrize(
    "item",
    [
        STUCK.make_failing_init(DAY, RUNNING_INIT),
        STUCK.make_sidecar(DAY, "helper"),
        STUCK.make_crash_loop(DAY, 4),
        STUCK.make_failing_init(
            DAY, make_backoff_status("a", 3, NOW) | {"state": RUNNING_INIT["state"]}
        ),
    ],
)
def test_guess_is_labeled_in_description_and_advice(item):
    (finding,) = build_report("{}", item).stuck.values()
    assert "a guess" in finding.cause.description
    assert "a guess" in get_entries("{}", item)["p"].remedy


def test_running_pod_is_stuck_after_node_is_not_ready_for_one_hour():
    trainer = make_pod(
        "p", "Running", node="b", age=DAY, requests={"cpu": "2", "nvidia.com/gpu": "1"}
    )
    assert get_cause(trainer, make_node("b", ready=False, since=NOW - HOUR + 1)) is None
    entry = get_entries("{}", trainer, make_node("b", ready=False, since=NOW - HOUR))["p"]
    assert (entry.stuck, entry.action, entry.cpu, entry.gpus) == ("node-unreachable", "keep", 2, 1)
    assert entry.stuck_since == format_time(NOW - DAY)
    assert (
        get_cause(
            STUCK.make_cannot_start(DAY, node="b"), make_node("b", ready=False, since=NOW - 1)
        )
        is None
    )


def test_phase_unknown_has_cause_dead_on_not_ready_node():
    assert get_cause(make_pod("p", "Unknown", age=DAY, node="down")) == "dead"


def test_ready_node_with_out_of_service_taint_is_not_unreachable():
    assert (
        get_cause(STUCK.make_terminating(HOUR, node="b"), make_node("b", out_of_service=True))
        == "kubelet"
    )


def test_advice_for_terminating_node_omits_node_deletion():
    terminating_node = make_node("b", ready=False, since=NOW - DAY)
    terminating_node["metadata"] |= {
        "deletionTimestamp": NOW_TEXT,
        "finalizers": ["example.com/drain"],
    }
    advice = get_entries("{}", STUCK.make_terminating(HOUR, node="b"), terminating_node)["p"].remedy
    assert ("example.com/drain" in advice, "taint" in advice, "delete it" in advice) == (
        True,
        True,
        False,
    )


def test_rows_list_pvcs_and_note_names_blocked_pvc():
    spec = make_pvc_spec("iso")
    spec["volumes"].append({"name": "tmp", "ephemeral": {}})
    deleted_metadata = {"name": "scratch", "namespace": "default", "deletionTimestamp": NOW_TEXT}
    claim = {"apiVersion": "v1", "kind": "PersistentVolumeClaim", "metadata": deleted_metadata}
    data = encode_list(
        make_node(),
        STUCK.make_crash_loop(DAY, 300, spec=spec),
        make_pod("task", spec=make_pvc_spec("scratch")),
        claim,
    )

    result = run_json_report(data)
    rows = csv.DictReader(
        io.StringIO(run_cli("report", "-f-", "-ocsv", "--now", NOW_TEXT, stdin=data).stdout)
    )

    assert [entry["claims"] for entry in result["pods"]] == [["iso", "p-tmp"], ["scratch"]]
    assert [row["claims"] for row in rows] == ["iso p-tmp", "scratch"]
    assert sum("PVC default/scratch" in note and "task" in note for note in result["notes"]) == 1


def test_table_sorts_by_requests_and_shows_remedy(tmp_path):
    (tmp_path / "policy").write_text("remedies: [{name: pulls, cause: cannot-start, after: 5h}]")
    pods = (
        STUCK.make_dead(DAY, "small", requests={"cpu": "64"}),
        STUCK.make_cannot_start(DAY, name="cheap", requests={"cpu": "1"}, **make_job_options()),
        STUCK.make_cannot_start(2 * HOUR, name="gpus", requests={"nvidia.com/gpu": "2"}),
    )
    flags = "-f-", "--now", NOW_TEXT, "--policy", tmp_path / "policy"
    table = run_cli("report", *flags, stdin=encode_list(make_node(), *pods)).stdout
    explanation = run_cli(
        "explain", "default/gpus", *flags, stdin=encode_list(make_node(), *pods)
    ).stdout

    parts = (
        "gpus   2h   2 GPUs",
        "pulls ends it in 3h",
        "cheap",
        "pulls ends it now",
        "small",
        "no remedy",
    )
    assert sorted(parts, key=table.index) == list(parts)
    assert f"is kept until {format_time(NOW + 3 * HOUR)}" in explanation


def test_advice_for_protected_pod_on_deleted_node_names_protection():
    kept = STUCK.make_terminating(DAY, node="gone", annotations={"podgc/keep": "true"})
    entry = get_entries("{}", kept)["p"]
    assert (entry.stuck, "unless it is protected" in entry.remedy) == ("node-unreachable", True)


def test_real_pods_are_stuck_only_after_timeout():
    pods = [item for item in load_real_objects().values() if item["kind"] == "Pod"]

    def get_causes(after):
        return {
            e.name: e.stuck for e in get_entries("{}", *pods, now=NOW + after).values() if e.stuck
        }

    assert get_causes(0) == {"init-crashloop": "init"}
    assert get_causes(HOUR) == {
        "init-crashloop": "init",
        "deleted-finalizer": "finalizer",
        "job-istio-main-failed-qd6mq": "sidecar",
        "job-istio-w68mx": "sidecar",
        "terminating": "kubelet",
        "config-error": "cannot-start",
        "never-pull": "cannot-start",
        "unschedulable": "unschedulable",
    }


@pytest.mark.parametrize(
    ("restart", "code", "other", "stuck"),
    [
        ("Never", 1, "istio-proxy", True),
        ("OnFailure", 0, "linkerd-proxy", True),
        ("OnFailure", 1, "istio-proxy", False),
        ("Always", 0, "istio-proxy", False),
        ("Never", 0, "worker", False),
    ],
)
def test_sidecar_is_stuck_only_if_app_will_not_restart(restart, code, other, stuck):
    statuses = [
        make_container_status("main", code, NOW - HOUR),
        make_container_status(other, None, NOW),
    ]
    item = make_pod(
        "p", "Running", spec={"restartPolicy": restart}, status={"containerStatuses": statuses}
    )
    assert bool(build_report("{}", item).stuck) is stuck


def test_pending_owner_ack_is_stuck_after_one_hour():
    pending_ack = {"labels": {"workflows.argoproj.io/completed": "false"}}
    entries = get_entries(
        "{}", make_pod("old", age=HOUR, **pending_ack), make_pod("new", age=HOUR - 1, **pending_ack)
    )
    assert (entries["old"].stuck, entries["new"].stuck) == ("owner", None)


@pytest.mark.parametrize(
    ("last_reason", "is_restarting", "stuck"),
    [("Error", False, True), ("Error", True, False), ("RestartingAllContainers", False, False)],
)
def test_pod_restarting_all_containers_is_not_stuck(last_reason, is_restarting, stuck):
    setup = make_container_status("setup", None, NOW) | {"restartCount": 4}
    setup["lastState"] = {"terminated": {"exitCode": 137, "reason": last_reason}}
    restarting = [{"type": "AllContainersRestarting", "status": str(is_restarting)}]
    status = {"initContainerStatuses": [setup], "conditions": restarting}
    assert bool(build_report("{}", make_pod("p", "Pending", status=status)).stuck) is stuck
