"""The brake, and the `approve`, `stop`, `resume` and `status` commands, with real replicas."""

import json
import re
import shlex

import pytest
import yaml

from podgc.demo.objects import make_pod
from podgc.demo.processes import wait_until
from podgc.installation.lease_annotations import APPROVED, BRAKED, LAST_LIVE, STATUS, STOPPED
from tests.support.installation import (
    LEASE_PATH,
    LEASES_PATH,
    create_lease,
    get_approval_hash,
    get_install_statuses,
    get_lease_annotations,
    run_cli_on_cluster,
    stop_controllers,
    wait_for_state,
)
from tests.support.leadership import (
    FIRST_USER,
    SECOND_USER,
    filter_successful,
    get_request_times,
    get_write_events,
    wait_for_leadership,
)
from tests.support.planning import run_cli
from tests.support.proxy import Proxy, shift_date

RBAC_PATH = "/apis/rbac.authorization.k8s.io/v1/namespaces/podgc"
RECENT_FAILED_PODS = {f"recent-{number}" for number in range(4)}


@pytest.fixture(autouse=True)
def lease_namespace(cluster):
    cluster.admin.ensure_namespaces(["podgc"])


def start_replicas(cluster, ttl, *args, users=(FIRST_USER, SECOND_USER)):
    """Start one replica per user with `ttl.failed` set to `ttl`. Return them, leader first."""
    policy = cluster.directory / f"{ttl}.yaml"
    policy.write_text(f"{{brake: 3, nodeQuarantine: 0s, ttl: {{failed: {ttl}}}}}")
    flags = "--leader-elect", "--lease-namespace", "podgc", "--policy", policy, *args
    started = [
        cluster.start_controller(*flags, kubeconfig=cluster.plane.write_kubeconfig(user))
        for user in users
    ]
    wait_until(
        lambda: all(replica.is_ready() and replica.get_logs("standing by") for replica in started)
    )
    wait_until(lambda: any(replica.get_logs("leading") for replica in started))
    return sorted(started, key=lambda replica: not replica.get_logs("leading"))


def get_command_error(cluster, *args, **options):
    result = run_cli_on_cluster(cluster, *args, **options)
    assert (result.exit_code, result.stdout) == (1, ""), result.stderr
    return result.stderr


def assert_only_node_rules_delete(cluster, leader):
    cluster.seed_objects(make_pod("orphan", "Running", node="gone"))
    cluster.wait_for_pods(RECENT_FAILED_PODS)
    wait_for_state(cluster, leader, "braked")
    assert cluster.list_pod_names() == RECENT_FAILED_PODS
    assert leader.get_metric("podgc_braked") == 1


def make_status_annotation(leader, state="live", version="0.0.9"):
    fields = {"scope": "all namespaces", "hash": "0123abcd", "backlog": 7}
    return json.dumps({"leader": leader, "version": version, "state": state, **fields})


def test_stricter_policy_stays_braked_across_restarts_and_failovers_until_approved(cluster):
    cluster.seed_objects(*(make_pod(name, "Failed") for name in RECENT_FAILED_PODS))
    cluster.seed_objects(
        *(make_pod(f"ancient-{number}", "Failed", age=9 * 86400) for number in range(4))
    )
    (first_install,) = start_replicas(cluster, "7d", users=[FIRST_USER])
    cluster.wait_for_pods(RECENT_FAILED_PODS)
    stop_controllers(first_install)

    leader, standby = start_replicas(cluster, "7m")
    assert_only_node_rules_delete(cluster, leader)
    stop_controllers(leader)
    assert_only_node_rules_delete(cluster, standby)
    stop_controllers(standby)
    assert [(row["state"], row["leader"]) for row in get_install_statuses(cluster)] == [
        ("braked", None)
    ]

    (rolled_back,) = start_replicas(cluster, "7d", users=[FIRST_USER])
    cluster.seed_objects(make_pod("ancient", "Failed", age=9 * 86400))
    cluster.wait_for_pods(RECENT_FAILED_PODS)
    assert "is off (it is live" in get_command_error(cluster, "approve", get_approval_hash(leader))
    stop_controllers(rolled_back)

    (braked,) = start_replicas(cluster, "8m", users=[FIRST_USER])
    wait_for_state(cluster, braked, "braked")
    stop_controllers(braked)
    (restarted,) = start_replicas(cluster, "8m", users=[FIRST_USER])
    pending_hash = get_approval_hash(restarted)
    for wrong_hash in ("00000000", get_approval_hash(leader)):
        assert f"holds {pending_hash}, not {wrong_hash}" in get_command_error(
            cluster, "approve", wrong_hash
        )
    assert APPROVED not in get_lease_annotations(cluster)
    assert_only_node_rules_delete(cluster, restarted)
    (row,) = get_install_statuses(cluster)
    expected_fields = {
        "namespace": "podgc",
        "name": "podgc",
        "state": "braked",
        "hash": pending_hash,
        "backlog": 4,
    }
    assert expected_fields.items() <= row.items()
    assert row["leader"] == wait_for_leadership(restarted)

    (suggested,) = re.findall(r"podgc (approve .*)", run_cli_on_cluster(cluster, "status").stdout)
    assert run_cli(*shlex.split(suggested)).exit_code == 0
    cluster.wait_for_pods(set())
    wait_for_state(cluster, restarted, "live")
    assert get_lease_annotations(cluster)[LAST_LIVE] == pending_hash
    assert not get_lease_annotations(cluster).keys() & {APPROVED, BRAKED}


def test_equivalent_policy_is_not_braked(cluster):
    equivalent_policy = cluster.directory / "same.yaml"
    equivalent_policy.write_text("{ttl: {failed: 420s}, nodeQuarantine: 0, brake: 3, minAge: 1m}")
    summary = json.loads(
        run_cli_on_cluster(cluster, "report", "-o", "json", "--policy", equivalent_policy).stdout
    )["summary"]
    create_lease(cluster, "", {LAST_LIVE: summary["policy"]["approvalHash"]})
    cluster.seed_objects(*(make_pod(name, "Failed") for name in RECENT_FAILED_PODS))

    (leader,) = start_replicas(cluster, "7m", users=[FIRST_USER])

    cluster.wait_for_pods(set())
    assert not [record for record in leader.get_logs() if "brake" in record["event"]]


def test_stop_applies_from_next_renewal_until_resume(cluster):
    leader, standby = start_replicas(cluster, "7m", "--qps", "10")
    cluster.seed_objects(*(make_pod(f"old-{number}", "Failed") for number in range(300)))
    wait_until(lambda: leader.get_logs("pod deleted"))

    result = run_cli_on_cluster(cluster, "stop", kubeconfig=cluster.plane.write_kubeconfig("admin"))
    assert (result.exit_code, wait_for_leadership(leader) in result.stdout) == (0, True)
    (stop_time,) = get_request_times(get_write_events(cluster, "admin", "leases"))
    renewals = filter_successful(
        [
            event
            for user in (FIRST_USER, SECOND_USER)
            for event in get_write_events(cluster, user, "leases")
        ]
    )
    next_renewal = min(
        (event for event in renewals if get_request_times([event])[0] > stop_time),
        key=lambda event: get_request_times([event]),
    )
    assert '"stopped"' in next_renewal["requestObject"]["metadata"]["annotations"][STATUS]
    cluster.seed_objects(make_pod("orphan", "Running", node="gone"))

    cluster.admin.request("DELETE", LEASE_PATH)
    wait_until(lambda: cluster.admin.request("GET", LEASES_PATH)["items"])
    assert STOPPED in get_lease_annotations(cluster)
    remaining_pods = cluster.list_pod_names()
    deletions = get_request_times(cluster.get_audit_events(None, verbs=["delete"], resource="pods"))
    # Only deletes that were already in flight may arrive after the renewal.
    assert (
        sum(request_time > get_request_times([next_renewal])[0] for request_time in deletions) <= 2
    )
    stop_controllers(leader)
    wait_for_state(cluster, standby, "stopped")
    stop_controllers(standby)
    assert "The next leader will start stopped" in run_cli_on_cluster(cluster, "stop").stdout
    (restarted,) = start_replicas(cluster, "7m", "--qps", "0", users=[FIRST_USER])
    wait_for_state(cluster, restarted, "stopped")
    assert [(row["state"], row["backlog"]) for row in get_install_statuses(cluster)] == [
        ("stopped", len(remaining_pods))
    ]
    assert "orphan" in remaining_pods
    assert cluster.list_pod_names() == remaining_pods
    assert len(remaining_pods) > 100

    assert run_cli_on_cluster(cluster, "resume").exit_code == 0
    cluster.wait_for_pods(set())


def test_leader_with_slow_clock_is_not_reported_dead(cluster):
    with Proxy(cluster.plane) as proxy:
        proxy.inject(shift_date(3600))
        flags = "--leader-elect", "--lease-namespace", "podgc"
        leader = cluster.start_controller(
            *flags, kubeconfig=proxy.write_kubeconfig()
        ).wait_until_ready()
        wait_until(lambda: leader.get_logs("leading"))

        result = run_cli_on_cluster(cluster, "stop", kubeconfig=proxy.write_kubeconfig("admin"))
        stop_controllers(leader)

    assert f"its leader, {wait_for_leadership(leader)}, deletes no pods" in result.stdout


def test_status_distinguishes_live_leader_from_stale_leases(cluster, monkeypatch):
    for command in (["status"], ["stop"], ["approve", "0123abcd"]):
        assert re.search("no Lease.* podgc/podgc", get_command_error(cluster, *command))
    label = {"app.kubernetes.io/name": "podgc"}
    create_lease(cluster, "released_1", {STATUS: make_status_annotation("earlier", "stopped")})
    create_lease(
        cluster, "a_1", {STATUS: make_status_annotation("a_1")}, name="alive", labels=label
    )
    create_lease(
        cluster, "b_1", {STATUS: make_status_annotation("b_1")}, name="dead", labels=label, age=700
    )
    create_lease(cluster, "c_1", {}, name="not-ours")

    old, alive, dead = get_install_statuses(cluster)

    assert (old["name"], old["state"], old["hash"]) == ("podgc", "live", None)
    assert "has not written its status" in old["notes"][0]
    assert (alive["leader"], alive["backlog"], alive["hash"]) == ("a_1", 7, "0123abcd")
    assert (dead["leader"], dead["state"], dead["backlog"]) == (None, "no-leader", None)
    filtered = run_cli_on_cluster(cluster, "status", "--lease-name", "dead", "-o", "yaml")
    assert yaml.safe_load(filtered.stdout) == {"installs": [dead]}
    monkeypatch.setattr("podgc.cli.commands.operate.ACKNOWLEDGE_TIMEOUT_SECONDS", 0.3)
    assert re.search("has not confirmed.*--replicas=0", get_command_error(cluster, "stop"))

    fallback_hint = "has not confirmed.*kubectl scale deployment/alive --replicas=0 -n podgc"
    assert re.search(fallback_hint, get_command_error(cluster, "stop", "--lease-name", "alive"))
    (unresponsive,) = get_install_statuses(cluster, "--lease-name", "alive")
    assert (unresponsive["state"], "has not acknowledged" in unresponsive["notes"][1]) == (
        "live",
        True,
    )


def test_each_command_names_missing_permission_and_needs_no_other(cluster):
    create_lease(cluster, "", {BRAKED: "0123abcd"})
    guest = {"kubeconfig": cluster.plane.write_kubeconfig("guest")}
    lease = "leases.coordination.k8s.io named podgc in podgc"

    def grant_lease_verb(verb):
        name, group = {"name": f"may-{verb}"}, "coordination.k8s.io"
        rule = {"apiGroups": [group], "resources": ["leases"], "resourceNames": ["podgc"]}
        subjects = [{"kind": "User", "name": "guest"}]
        for kind, body in (
            ("roles", {"rules": [rule | {"verbs": [verb]}]}),
            ("rolebindings", {"roleRef": {"kind": "Role", **name}, "subjects": subjects}),
        ):
            cluster.admin.request("POST", f"{RBAC_PATH}/{kind}", {"metadata": name, **body})
            cluster.cleanup.callback(
                cluster.admin.request, "DELETE", f"{RBAC_PATH}/{kind}/may-{verb}"
            )

    assert f"cannot get {lease}" in get_command_error(cluster, "status", **guest)
    grant_lease_verb("get")
    result = run_cli_on_cluster(cluster, "status", **guest)
    assert (result.exit_code, "braked" in result.stdout) == (0, True)
    assert "cannot list leases.coordination.k8s.io in all namespaces" in result.stderr
    commands = ["stop"], ["approve", "0123abcd"], ["resume"]
    for command in commands:
        assert f"cannot patch {lease}" in get_command_error(cluster, *command, **guest)
    grant_lease_verb("patch")
    for command in commands:
        assert run_cli_on_cluster(cluster, *command, **guest).exit_code == 0
    assert get_lease_annotations(cluster) == {BRAKED: "0123abcd", APPROVED: "0123abcd"}
