"""Helpers that inspect an installed podgc through its Lease and the CLI."""

import json
import time

from podgc.demo.processes import wait_until
from podgc.installation.lease_annotations import STATUS
from podgc.util.time import format_time
from tests.support.leadership import wait_for_leadership
from tests.support.planning import run_cli

RBAC_API_PATH = "/apis/rbac.authorization.k8s.io/v1"
LEASES_PATH = "/apis/coordination.k8s.io/v1/namespaces/podgc/leases"
LEASE_PATH = f"{LEASES_PATH}/podgc"


def stop_controllers(*controllers):
    for controller in reversed(controllers):
        assert controller.stop() == 0


def get_approval_hash(controller):
    return controller.get_logs("started")[0]["approvalHash"]


def get_lease_annotations(cluster):
    return cluster.admin.request("GET", LEASE_PATH)["metadata"].get("annotations", {})


def wait_for_state(cluster, leader, state):
    expected = {"leader": wait_for_leadership(leader), "state": state}.items()

    def has_reached_state():
        status = json.loads(get_lease_annotations(cluster)[STATUS])
        return expected <= status.items() and status["backlog"] is not None

    wait_until(has_reached_state)


def run_cli_on_cluster(cluster, *args, kubeconfig=None, env=None):
    """Run a podgc command in the test process, which saves half a second of imports."""
    return run_cli(*args, "--kubeconfig", kubeconfig or cluster.kubeconfig, env=env)


def get_install_statuses(cluster, *args):
    result = run_cli_on_cluster(cluster, "status", "-o", "json", *args)
    assert result.exit_code == 0, result.stderr
    return json.loads(result.stdout)["installs"]


def create_lease(cluster, holder, annotations, *, age=0, name="podgc", labels=None):
    renew_time = format_time(time.time() - age, "microseconds")
    spec = {"holderIdentity": holder, "leaseDurationSeconds": 600, "renewTime": renew_time}
    metadata = {"name": name, "annotations": annotations, "labels": labels}
    cluster.admin.request("POST", LEASES_PATH, {"metadata": metadata, "spec": spec})


def run_json_command(cluster, *args, **options):
    result = run_cli_on_cluster(cluster, *args, "-o", "json", **options)
    assert result.exit_code == 0, result.stderr
    return json.loads(result.stdout)


def get_rules_by_pod(report):
    return {row["name"]: row["rule"] for row in report["pods"]}


def join_notes(report):
    return " ".join(report["notes"])


def bind_ci_viewer(cluster):
    """Give the group `guests` read access to the namespace `ci`, and return its CLI options.

    The sandbox runs no aggregation controller, so this binds the role that `view` aggregates.
    """
    bindings = f"{RBAC_API_PATH}/namespaces/ci/rolebindings"
    binding = {
        "metadata": {"name": "view"},
        "roleRef": {"kind": "ClusterRole", "name": "system:aggregate-to-view"},
        "subjects": [{"kind": "Group", "name": "guests"}],
    }
    cluster.admin.request("POST", bindings, binding)
    cluster.cleanup.callback(cluster.admin.request, "DELETE", f"{bindings}/view")
    return {"kubeconfig": cluster.plane.write_kubeconfig("guest")}
