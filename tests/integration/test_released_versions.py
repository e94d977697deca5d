"""The policies, chart values and Lease annotations of released versions still work."""

import json

import pytest

from podgc.demo.objects import make_pod
from podgc.demo.processes import wait_until
from tests.support.chart import LEASE_PATH, PROJECT_ROOT, get_object_by_kind, render_chart
from tests.support.installation import get_install_statuses, stop_controllers, wait_for_state
from tests.support.planning import run_cli

RELEASED = PROJECT_ROOT / "tests/data/released"
# The settings with which podgc 0.2.0 wrote lease-annotations.json.
POLICY = {"ttl": {"failed": "7m"}}
BACKLOG_ABOVE_BRAKE = 101


def get_fixture_id(path):
    return str(path.relative_to(RELEASED))


@pytest.mark.parametrize("path", sorted(RELEASED.glob("*/policies/*.yaml")), ids=get_fixture_id)
def test_released_policy_loads(path):
    result = run_cli("report", "-f", PROJECT_ROOT / "examples/cluster.json", "--policy", path)
    assert (result.exit_code, "to delete" in result.stdout) == (0, True)


@pytest.mark.parametrize("path", sorted(RELEASED.glob("*/values-*.yaml")), ids=get_fixture_id)
def test_released_chart_values_render(path):
    deployment = get_object_by_kind("Deployment", render_chart(path.read_text()))
    assert deployment["metadata"]["name"] == "podgc"


@pytest.mark.parametrize("version", ["0.1.0", "0.2.0"])
def test_brake_holds_new_settings_but_not_a_new_version(install, cluster, version):
    def seed_backlog():
        names = (f"failed-{index}" for index in range(BACKLOG_ABOVE_BRAKE))
        cluster.seed_objects(*(make_pod(name, "Failed") for name in names))

    # podgc 0.1.0 wrote no annotations.
    stored = RELEASED / "0.2.0/lease-annotations.json"
    annotations = json.loads(stored.read_text()) if version == "0.2.0" else {}
    lease = {"metadata": {"name": "podgc", "annotations": annotations}}
    cluster.admin.request("POST", LEASE_PATH.removesuffix("/podgc"), lease)
    seed_backlog()

    controller = install.apply_chart(policy=POLICY).start_controller().wait_until_ready()
    cluster.wait_for_pods(set())
    stop_controllers(controller)

    seed_backlog()
    controller = install.apply_chart(policy={"ttl": {"failed": "6m"}}).start_controller()
    wait_until(lambda: controller.get_logs("leading"))
    wait_for_state(cluster, controller, "braked")
    assert len(cluster.list_pod_names()) == BACKLOG_ABOVE_BRAKE


def test_install_without_leader_election_has_state_live(install, cluster):
    install.apply_chart()
    cluster.run_kubectl("set", "env", "deployment/podgc", "-n", "podgc", "PODGC_LEADER_ELECT-")

    (row,) = get_install_statuses(cluster)

    assert (row["state"], "without --leader-elect" in row["notes"][0]) == ("live", True)
