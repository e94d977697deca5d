"""When the controller sends deletes: TTL timers, the rate limit, priorities and fairness."""

from podgc.demo.objects import make_node, make_pod
from podgc.demo.processes import wait_until
from podgc.util.time import parse_time
from tests.support.fault_harness import POLICY, get_pod_names, make_pods
from tests.support.webhook import Webhook, hang


def test_ttl_fires_without_watch_event_and_never_early(cluster):
    controller = cluster.start_controller("--min-age=0", "--ttl-succeeded=1h").wait_until_ready()
    expiring_pod = make_pod("soon", age=3600 - 4)
    due_at = parse_time(expiring_pod["status"]["conditions"][0]["lastTransitionTime"]) + 3600
    cluster.seed_objects(expiring_pod, make_pod("later", age=100))
    # The timeout is well below the one-minute interval of the periodic reconcile.
    cluster.wait_for_pods({"later"}, 30)
    (delete,) = cluster.get_audit_events(verbs=["delete"])
    assert parse_time(delete["requestReceivedTimestamp"]) >= due_at
    wait_until(lambda: controller.get_metric("podgc_delete_lag_seconds_count") == 1)


def test_qps_limits_write_rate(cluster):
    cluster.seed_objects(*(make_pod(f"orphan-{i}", "Running", node="gone") for i in range(10)))
    cluster.start_controller("--node-quarantine=0", "--qps=5")
    cluster.wait_for_pods(set())
    writes = cluster.get_audit_events(verbs=["patch", "delete"], resource="pods")
    times = [parse_time(write["requestReceivedTimestamp"]) for write in writes]
    assert len(times) == 20
    # 20 writes at 5 per second span 19 / 5 s. The bound is lower because the first write can be
    # delayed by connection setup. One token per pod instead of per write would give 9 / 5 s.
    assert max(times) - min(times) > 15 / 5


def test_hung_webhook_in_one_namespace_does_not_block_others(cluster):
    hung = [
        *make_pods(100, "hung", namespace="hung", age=7200),
        *make_pods(60, "hung-orphan", "Running", namespace="hung", node="gone"),
    ]
    cluster.seed_objects(*hung)

    with Webhook(cluster.plane, hang(), "hung") as webhook:
        podgc = cluster.start_controller(*POLICY, "--qps=0").wait_until_ready()
        wait_until(lambda: sum("orphan" in call.name for call in webhook.calls) >= 4)
        cluster.seed_objects(*make_pods(20), make_pod("orphan", "Running", node="gone"))

        wait_until(
            lambda: (
                cluster.list_pod_names() == get_pod_names(hung)
                or podgc.get_metric("podgc_api_requests_total", code="error")
            ),
            90,
        )

        # The other namespace was drained before any hung delete timed out on either side.
        assert cluster.list_pod_names() == get_pod_names(hung)
        assert podgc.get_metric("podgc_api_requests_total", code="error") == 0
        assert all(call.is_open for call in webhook.calls)
        # Release before the webhook is unregistered. A delete calls the webhook twice, and a
        # failure of the second call leaves the pod terminating, with no kubelet to finish the
        # deletion.
        webhook.release()
        cluster.wait_for_pods(set())


def test_node_rule_has_priority_over_backlog(cluster):
    cluster.seed_objects(
        make_pod("db", "Running", node="off", grace=30), make_node("off", ready=False)
    )
    cluster.seed_objects(*(make_pod(f"backlog-{i}") for i in range(1000)))
    controller = cluster.start_controller("--ttl-succeeded=1m", "--qps=5").wait_until_ready()
    wait_until(lambda: controller.get_logs("pod deleted"))
    cluster.seed_objects(make_node("off", ready=False, out_of_service=True))
    wait_until(lambda: "db" not in cluster.list_pod_names())
    assert "backlog-999" in cluster.list_pod_names()
