"""Two real replicas and one Lease. The audit log tells them apart by their users."""

import re
import signal
from datetime import datetime

from podgc.demo.objects import make_pod
from podgc.demo.processes import kill_process, wait_until
from tests.support.leadership import (
    FIRST_USER,
    SECOND_USER,
    filter_successful,
    get_request_times,
    get_write_events,
    wait_for_leadership,
)
from tests.support.proxy import Proxy, drop_request, drop_response, hold_request, hold_response
from tests.support.runner import WRITE_VERBS

LEASE_PATH = "/apis/coordination.k8s.io/v1/namespaces/default/leases/podgc"
LEADER_ELECT_FLAGS = ("--leader-elect", "--ttl-succeeded", "1m", "--node-quarantine", "1s")
RETAINED_PODS = {"running", "failed", "pinned"}
# At five writes a second, more than a leader can delete before any test stops it.
BACKLOG = {f"old-{number:03}" for number in range(200)}


def start_replica(cluster, user, *args, kubeconfig=None):
    kubeconfig = kubeconfig or cluster.plane.write_kubeconfig(user)
    controller = cluster.start_controller(*LEADER_ELECT_FLAGS, *args, kubeconfig=kubeconfig)
    wait_until(lambda: controller.is_ready() and controller.get_logs("standing by"))
    return controller


def start_leader_and_standby(cluster, kubeconfig=None):
    """Start a leader that is limited to 5 QPS, and a standby with the default limit."""
    leader = start_replica(cluster, FIRST_USER, "--qps", "5", kubeconfig=kubeconfig)
    wait_for_leadership(leader)
    return leader, start_replica(cluster, SECOND_USER)


def start_backlog(cluster, leader):
    kept = [
        make_pod("running", "Running"),
        make_pod("failed", "Failed"),
        make_pod("pinned", annotations={"podgc/keep": "true"}),
    ]
    # Pods seeded in one call share a resourceVersion, so a resumed watch could miss some.
    for pod in (*kept, *map(make_pod, sorted(BACKLOG))):
        cluster.seed_objects(pod)
    wait_until(lambda: len(leader.get_logs("pod deleted")) >= 3)


def get_lease_spec(cluster):
    return cluster.admin.request("GET", LEASE_PATH)["spec"]


def assert_clean_failover(cluster):
    """Assert that each backlog pod was deleted once, and the replicas' writes did not overlap."""
    cluster.wait_for_pods(RETAINED_PODS, 120)
    first, second = (
        get_write_events(cluster, user, "pods", "events") for user in (FIRST_USER, SECOND_USER)
    )
    takeover = min(
        get_request_times(filter_successful(get_write_events(cluster, SECOND_USER, "leases")))
    )
    assert max(get_request_times(first)) < takeover < min(get_request_times(second))

    def get_deleted_names():
        events = filter_successful(
            cluster.get_audit_events(None, verbs=["delete"], resource="pods")
        )
        return sorted(event["objectRef"]["name"] for event in events)

    wait_until(lambda: set(get_deleted_names()) == BACKLOG)
    assert get_deleted_names() == sorted(BACKLOG)


def assert_failover_waited_for_expiry(cluster):
    renewal = max(
        get_request_times(filter_successful(get_write_events(cluster, FIRST_USER, "leases")))
    )
    assert min(get_request_times(get_write_events(cluster, SECOND_USER, "leases"))) >= renewal + 15


def assert_exits_after_losing_lease(controller):
    assert controller.process.wait(60) == 1
    *logs, message = controller.log_file.read_text().splitlines()
    assert "podgc: lost the Lease podgc" in message
    assert [line for line in logs if not line.startswith("{")] == []


def test_only_leader_writes_while_standby_is_ready_and_synced(cluster):
    leader, standby = start_leader_and_standby(cluster)

    cluster.seed_objects(
        make_pod("old"), make_pod("orphan", "Running", node="gone"), make_pod("failed", "Failed")
    )
    cluster.wait_for_pods({"failed"})
    wait_until(lambda: get_write_events(cluster, FIRST_USER, "events"))
    wait_until(lambda: standby.get_metric("podgc_finished_pods", outcome="failed") == 1)

    assert get_write_events(cluster, SECOND_USER, "pods", "events", "leases") == []
    assert standby.is_ready()
    assert standby.get("/healthz").status == 200
    assert (leader.get_metric("podgc_leader"), standby.get_metric("podgc_leader")) == (1, 0)

    assert standby.stop() == 0
    assert get_write_events(cluster, SECOND_USER, "leases") == []
    assert get_lease_spec(cluster)["holderIdentity"] == wait_for_leadership(leader)


def test_sigterm_releases_lease_and_standby_finishes_backlog(cluster):
    leader, standby = start_leader_and_standby(cluster)
    start_backlog(cluster, leader)

    assert leader.stop() == 0

    assert_clean_failover(cluster)
    release = filter_successful(get_write_events(cluster, FIRST_USER, "leases"))[-1]
    released = release["requestObject"]["spec"]
    assert (released["holderIdentity"], released["leaseDurationSeconds"]) == ("", 1)
    assert max(get_request_times(get_write_events(cluster, FIRST_USER, "pods"))) < min(
        get_request_times([release])
    )
    assert get_lease_spec(cluster)["holderIdentity"] == wait_for_leadership(standby)
    assert get_lease_spec(cluster)["leaseTransitions"] == 1
    assert standby.get_metric("podgc_leader") == 1


def test_standby_waits_for_lease_expiry_after_sigkill(cluster):
    leader, _ = start_leader_and_standby(cluster)
    start_backlog(cluster, leader)

    kill_process(leader.process)

    assert_clean_failover(cluster)
    assert_failover_waited_for_expiry(cluster)


def test_leader_suspended_past_lease_expiry_writes_nothing_on_resume(cluster):
    leader, standby = start_leader_and_standby(cluster)
    start_backlog(cluster, leader)

    leader.process.send_signal(signal.SIGSTOP)
    successor = wait_for_leadership(standby)
    leader.process.send_signal(signal.SIGCONT)

    assert_exits_after_losing_lease(leader)
    assert_clean_failover(cluster)
    assert_failover_waited_for_expiry(cluster)
    assert get_lease_spec(cluster)["holderIdentity"] == successor


def test_leader_unable_to_renew_stops_writing_before_failover(cluster):
    """The worst case: the leader's Lease requests hang while its pod deletes would succeed."""
    with Proxy(cluster.plane) as proxy:
        leader, _ = start_leader_and_standby(cluster, proxy.write_kubeconfig(FIRST_USER))
        start_backlog(cluster, leader)

        proxy.inject(hold_request(), resource="leases")

        assert_exits_after_losing_lease(leader)
        assert_clean_failover(cluster)
    assert_failover_waited_for_expiry(cluster)
    assert leader.get_logs("lease request failed")


def test_leader_keeps_lease_after_dropped_response_and_request(cluster):
    with Proxy(cluster.plane) as proxy:
        leader = start_replica(cluster, FIRST_USER, kubeconfig=proxy.write_kubeconfig(FIRST_USER))
        identity, acquired = wait_for_leadership(leader), get_lease_spec(cluster)["acquireTime"]

        for effect in (drop_response(), drop_request()):
            fault = proxy.inject(effect, verb="update", resource="leases", times=1)
            lost = wait_until(lambda fault=fault: fault.hits)[0]
            wait_until(
                lambda lost=lost: proxy.get_requests(
                    since=lost.received_at + 0.01, verb="update", status=200
                )
            )

        cluster.seed_objects(make_pod("old"))
        cluster.wait_for_pods(set())
        spec = get_lease_spec(cluster)
    assert (spec["holderIdentity"], spec["acquireTime"]) == (identity, acquired)
    assert spec["leaseTransitions"] == 0


def test_lease_acquired_without_response_is_released_on_sigterm(cluster):
    with Proxy(cluster.plane) as proxy:
        claim = proxy.inject(hold_response(), verb="create", resource="leases")
        controller = start_replica(
            cluster, FIRST_USER, kubeconfig=proxy.write_kubeconfig(FIRST_USER)
        )
        wait_until(lambda: claim.hits)

        assert controller.stop() == 0

    assert get_lease_spec(cluster)["holderIdentity"] == ""


def test_deleted_lease_is_recreated_by_same_leader(cluster):
    leader, standby = start_leader_and_standby(cluster)
    wait_until(lambda: filter_successful(cluster.get_audit_events(SECOND_USER, resource="leases")))

    cluster.admin.request("DELETE", LEASE_PATH)

    wait_until(
        lambda: (
            len(
                filter_successful(
                    cluster.get_audit_events(FIRST_USER, verbs=["create"], resource="leases")
                )
            )
            == 2
        )
    )
    assert get_lease_spec(cluster)["holderIdentity"] == wait_for_leadership(leader)
    assert standby.get_logs("leading") == []


def test_leader_exits_without_writing_when_holder_changes(cluster):
    leader = start_replica(cluster, FIRST_USER)
    wait_for_leadership(leader)

    cluster.admin.request("PATCH", LEASE_PATH, {"spec": {"holderIdentity": "another"}})

    assert_exits_after_losing_lease(leader)
    assert get_lease_spec(cluster)["holderIdentity"] == "another"


def test_lease_is_compatible_with_client_go(cluster):
    """kube-controller-manager represents client-go's leader election."""
    leader = cluster.start_controller(*LEADER_ELECT_FLAGS, env={"TZ": "JST-9"})
    wait_for_leadership(leader)
    controller_manager = cluster.plane.start_controller_manager(
        "ttl-after-finished-controller",
        "--leader-elect=true",
        "--leader-elect-resource-namespace=default",
        "--leader-elect-resource-name=podgc",
    )
    cluster.cleanup.callback(kill_process, controller_manager)
    wait_until(
        lambda: filter_successful(cluster.get_audit_events("kcm", verbs=["get"], resource="leases"))
    )
    podgc_spec = get_normalized_lease_spec(cluster, FIRST_USER)
    assert get_write_events(cluster, "kcm", "leases") == []

    assert leader.stop() == 0

    assert podgc_spec["leaseTransitions"] == 0
    assert get_normalized_lease_spec(cluster, "kcm") == podgc_spec | {"leaseTransitions": 1}


def get_normalized_lease_spec(cluster, user):
    """Check the first two Lease writes of `user`, and return the first with values masked."""
    wait_until(lambda: len(filter_successful(get_write_events(cluster, user, "leases"))) >= 2)
    events = filter_successful(get_write_events(cluster, user, "leases"))[:2]
    claim, renewal = (event["requestObject"]["spec"] for event in events)
    assert claim["acquireTime"] == claim["renewTime"] < renewal["renewTime"]
    assert renewal == claim | {"renewTime": renewal["renewTime"]}
    assert (
        abs(datetime.fromisoformat(claim["renewTime"]).timestamp() - get_request_times(events)[0])
        < 60
    )
    time_formats = {key: re.sub(r"\d", "0", claim[key]) for key in ("acquireTime", "renewTime")}
    return (
        claim
        | time_formats
        | {"holderIdentity": claim["holderIdentity"].rpartition("_")[0].lower()}
    )


def test_dry_run_does_not_acquire_lease(cluster):
    cluster.seed_objects(make_pod("old"))
    dry_run = cluster.start_controller(*LEADER_ELECT_FLAGS, "--dry-run").wait_until_ready()
    wait_until(lambda: dry_run.get_logs("pod would be deleted"))
    assert cluster.list_pod_names() == {"old"}

    start_replica(cluster, SECOND_USER)

    cluster.wait_for_pods(set())
    assert dry_run.get_metric("podgc_leader") == 0
    assert dry_run.stop() == 0
    assert cluster.get_audit_events(FIRST_USER, resource="leases") == []
    assert cluster.get_audit_events(FIRST_USER, verbs=WRITE_VERBS) == []
