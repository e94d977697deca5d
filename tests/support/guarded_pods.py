"""Stuck pods that one guard protects from a remedy, and similar pods that no guard protects."""

from podgc.demo.objects import make_container, make_container_status, make_node
from podgc.util.time import format_time
from tests.support.stuck_pods import (
    StuckPodFactory,
    make_backoff_status,
    make_pvc_spec,
    make_waiting_status,
)

HOUR, DAY = 3600, 86400
CAUSES = "cannot-start", "unschedulable", "init", "crash-loop", "dead", "sidecar"
POLICY = "sidecars: [shipper]\nremedies:\n" + "".join(
    f"- {{cause: {cause}, after: 2h}}\n" for cause in (*CAUSES, "node-unreachable")
)


def make_restart_rule(*exit_codes, operator="In", action="Restart"):
    return {"action": action, "exitCodes": {"operator": operator, "values": list(exit_codes)}}


def set_restart_policy(item, policy, *rules, index=0):
    item["spec"]["containers"][index] |= {"restartPolicy": policy, "restartPolicyRules": [*rules]}
    return item


def set_status(item, **fields):
    item["status"] |= fields
    return item


def set_backoff(item, backoff):
    statuses = item["status"]["initContainerStatuses"] or item["status"]["containerStatuses"]
    statuses[0]["state"]["waiting"]["message"] = f"back-off {backoff} restarting failed container"
    return item


def make_down_node(now):
    return make_node("down", ready=False, since=now - DAY)


def make_guard_cases(now):
    """Return, by name: the pod, its cause, and a part of the skip reason, or None if deleted."""
    stuck, start = StuckPodFactory(now), now - DAY
    unpullable = make_waiting_status("exporter", "ImagePullBackOff")
    first_is_default = {"annotations": {"kubectl.kubernetes.io/default-container": "exporter"}}
    tekton = {"labels": {"tekton.dev/taskRun": "build"}}

    def make_running(name):
        return make_container_status(name, None, start)

    def make_pending(*statuses, **options):
        return stuck.make_pod("p", "Pending", DAY, statuses, **options)

    def add_debugger(item, exit_code=None):
        statuses = [make_container_status("debugger", exit_code, start)]
        return set_status(item, ephemeralContainerStatuses=statuses)

    def add_condition(item, kind, status, at):
        condition = {"type": kind, "status": status, "lastTransitionTime": format_time(at)}
        return set_status(item, conditions=[condition])

    def make_creating(fs_group, **spec):
        context = {} if fs_group is None else {"fsGroup": fs_group}
        spec |= {"securityContext": context | {"runAsUser": 1}}
        return stuck.make_cannot_start(DAY, "ContainerCreating", spec=spec)

    def make_loop(age, restart_count, backoff):
        return set_backoff(stuck.make_crash_loop(age, restart_count), backoff)

    def make_unreachable(**options):
        return stuck.make_terminating(DAY, node="down", **options)

    cases = {
        "trainer-running": (
            make_pending(unpullable, make_running("trainer"), **first_is_default),
            "cannot-start",
            "trainer is still running",
        ),
        "helper-beside-main": (
            make_pending(make_waiting_status("main", "ErrImagePull"), make_running("helper")),
            "cannot-start",
            "helper is still running",
        ),
        "docker-running": (
            make_pending(unpullable, make_running("docker")),
            "cannot-start",
            "docker is still running",
        ),
        "only-sidecars-running": (
            make_pending(unpullable, make_running("istio-proxy"), make_running("shipper")),
            "cannot-start",
            None,
        ),
        "init-running": (
            make_pending(
                make_waiting_status("main", "PodInitializing"),
                inits=[make_waiting_status("proxy", "ErrImagePull"), make_running("download")],
                sidecars=["proxy"],
            ),
            "cannot-start",
            "download is still running",
        ),
        "earlier-step-running": (
            make_pending(
                make_running("step-a"), make_waiting_status("step-b", "ErrImagePull"), **tekton
            ),
            "cannot-start",
            "is still running",
        ),
        "later-step-blocked": (
            make_pending(
                make_waiting_status("step-a", "ErrImagePull"), make_running("step-b"), **tekton
            ),
            "cannot-start",
            None,
        ),
        "steps-without-tekton": (
            make_pending(make_waiting_status("step-a", "ErrImagePull"), make_running("step-b")),
            "cannot-start",
            "step-b is still running",
        ),
        "unknown-and-running": (
            stuck.make_pod("p", "Unknown", DAY, [make_running("main")]),
            "dead",
            "is still running",
        ),
        "main-succeeded": (
            make_pending(make_container_status("main", 0, start), unpullable),
            "cannot-start",
            "main has succeeded",
        ),
        "trainer-succeeded": (
            make_pending(
                unpullable, make_container_status("trainer", 0, start), **first_is_default
            ),
            "cannot-start",
            "trainer has succeeded",
        ),
        "main-failed": (
            make_pending(make_container_status("main", 1, start), unpullable),
            "cannot-start",
            None,
        ),
        "service-exited-0": (stuck.make_sidecar(DAY, restart="Always"), "dead", None),
        "unreachable-succeeded": (
            set_status(
                make_unreachable(), containerStatuses=[make_container_status("main", 0, start)]
            ),
            "node-unreachable",
            "main has succeeded",
        ),
        "unreachable-debugged": (add_debugger(make_unreachable()), "node-unreachable", "debugger"),
        "unreachable": (make_unreachable(), "node-unreachable", None),
        "sidecar-debugged": (
            add_debugger(stuck.make_sidecar(DAY, "shipper")),
            "sidecar",
            "debugger",
        ),
        "loop-debugged": (add_debugger(stuck.make_crash_loop(DAY, 300)), "crash-loop", "debugger"),
        "dead-debugged": (add_debugger(stuck.make_dead(DAY)), "dead", "debugger"),
        "debugger-exited": (add_debugger(stuck.make_sidecar(DAY, "shipper"), 0), "sidecar", None),
        "nominated": (
            set_status(stuck.make_unschedulable(DAY), nominatedNodeName="node-1"),
            "unschedulable",
            "nominated the node node-1",
        ),
        "not-nominated": (stuck.make_unschedulable(DAY), "unschedulable", None),
        "backoff-reset": (make_loop(DAY, 300, "20s"), "crash-loop", "less than 2h"),
        "backoff-last-step": (make_loop(DAY, 300, "2m40s"), "crash-loop", "less than 2h"),
        "backoff-maximum": (make_loop(DAY, 280, "5m0s"), "crash-loop", None),
        "daily-restarts": (make_loop(30 * DAY, 36, "5m0s"), "crash-loop", "less than 2h"),
        "short-maximum-new": (make_loop(3 * DAY, 10, "1m0s"), "crash-loop", "a guess"),
        "short-maximum-old": (make_loop(DAY, 1250, "1m0s"), "crash-loop", None),
        "maximum-is-a-step": (make_loop(DAY, 5000, "10s"), "crash-loop", None),
        "recently-ready": (
            add_condition(make_loop(DAY, 280, "5m0s"), "Ready", "False", now - 1200),
            "crash-loop",
            "less than 2h",
        ),
        "init-backoff-reset": (
            set_backoff(
                stuck.make_failing_init(DAY, make_backoff_status("setup", 300, now)), "20s"
            ),
            "init",
            "less than 2h",
        ),
        "fs-group": (make_creating(1000, **make_pvc_spec("data")), "cannot-start", "a guess"),
        "fs-group-0": (make_creating(0, **make_pvc_spec("data")), "cannot-start", "a guess"),
        "fs-group-without-claim": (make_creating(1000), "cannot-start", None),
        "claim-without-fs-group": (
            make_creating(None, **make_pvc_spec("data")),
            "cannot-start",
            None,
        ),
        "slow-pull": (
            add_condition(make_creating(None), "PodReadyToStartContainers", "True", start),
            "cannot-start",
            "a guess",
        ),
        "own-policy-loop": (
            set_restart_policy(stuck.make_crash_loop(DAY, 300, restart="Never"), "OnFailure"),
            "crash-loop",
            None,
        ),
    }
    for name, (item, _, _) in cases.items():
        item["metadata"]["name"] = name
    return cases


def make_start_error_pod(item, message, reason="StartError"):
    """Give the failed pod `item` a command with a password, and a runtime's `message`."""
    status = item["status"]["containerStatuses"][0]
    status["state"]["terminated"] |= {"exitCode": 128, "reason": reason, "message": message}
    item["spec"]["containers"] = [
        make_container("main", command=["backup --password=hunter2secret"])
    ]
    return item
