"""Runs podgc's remedies in one namespace, with a clock that is set ahead to skip the waits."""

import json
import sys
from contextlib import contextmanager

from manifests.tools.render import CHART
from podgc.demo.processes import wait_until

TIMEOUT_SECONDS = 120


@contextmanager
def run_remedies(node, namespace, now, remedies, archive=None):
    """Run podgc with its clock at `now`. Yield a function that returns an event's log lines."""
    policy = node.directory / f"{namespace}.json"
    policy.write_text(json.dumps({"remedies": remedies}))
    command = sys.executable, "-m", "tests.node.frozen_clock", str(now), "run", f"--policy={policy}"
    flags = ["-n", namespace, "--listen=127.0.0.1:0"]
    values = {
        "policy": {"remedies": remedies},
        "scope": {"namespace": namespace, "readNodes": True},
    }
    if archive:
        flags.append(f"--archive={archive}")
        values["archive"] = {"existingClaim": "records"}
    with node.start_process(
        *command, *flags, kubeconfig=_install_chart_rbac(node, namespace, values)
    ) as podgc:

        def get_log_lines(event):
            text = podgc.log.read_text()
            assert podgc.poll() is None, text
            lines = map(json.loads, text.split("\n")[:-1])
            return [line for line in lines if line["event"] == event]

        try:
            yield get_log_lines
        finally:
            sys.stdout.write(podgc.log.read_text())


def _install_chart_rbac(node, namespace, values):
    """Apply only the chart's RBAC objects. Return a kubeconfig for its ServiceAccount."""
    flags = "--namespace", namespace, "--values=-", "--show-only=templates/rbac.yaml"
    rendered = node.run_helm("template", "podgc", CHART, *flags, stdin=json.dumps(values))
    node.run_kubectl("apply", "-f", "-", stdin=rendered.stdout)
    return node.create_kubeconfig(namespace, "podgc")


def wait_for_pods(node, namespace, predicate):
    """Wait until `predicate(pods by name)` is true, and return those pods."""

    def poll_pods():
        pods = node.list_pods(namespace)
        return predicate(pods) and [pods]

    return wait_until(poll_pods, TIMEOUT_SECONDS, poll_interval=0.5)[0]


def get_container_status(pod, container="main"):
    status = pod["status"]
    statuses = (*status.get("initContainerStatuses", ()), *status.get("containerStatuses", ()))
    return next((s for s in statuses if s["name"] == container), {"state": {}, "restartCount": 0})


def is_container_in_state(state, pod, container="main"):
    return state in get_container_status(pod, container)["state"]
