"""The faults of a chaos run. Each is a generator that yields the seconds to wait."""

from podgc.demo.objects import make_node, make_pod
from tests.chaos import scenarios, stuck_cases
from tests.chaos.policy import (
    GANG_KIND,
    LONG_MIN_AGE_LABELS,
    LONG_MIN_AGE_SECONDS,
    QUARANTINE_SECONDS,
    TTL_SECONDS,
)
from tests.chaos.workload import NEVER_EXPIRES
from tests.support import proxy
from tests.support.webhook import Webhook, hang

_WRITE_VERBS = ("patch", "delete")


def delay_pod_watch(run):
    """podgc observes two pods finish, but not that one is then replaced and the other kept."""
    for key in ("default/replaced", "default/protected"):
        run.workload.replace_pod(key)
        run.workload.finish_pod(key)
    yield 0.5
    with run.proxy.inject(proxy.hold_data(), verb="watch", resource="pods"):
        run.workload.replace_pod("default/replaced")
        run.workload.toggle_keep("default/protected")
        yield TTL_SECONDS["Succeeded"] + 1


def delay_node_watch(run):
    """podgc observes a pod on a new node, but not the node."""
    node_name = f"new-{run.rng.randrange(10**9)}"
    with (
        run.record_watch_stall(),
        run.proxy.inject(proxy.hold_data(), verb="watch", resource="nodes"),
    ):
        run.workload.add_node(make_node(node_name))
        run.workload.replace_pod("default/early", node=node_name)
        yield QUARANTINE_SECONDS + 2
    run.workload.remove_node(node_name)


def restore_node_during_watch_stall(run):
    """podgc observes a long-terminating pod, but not that its node is Ready again."""
    stuck, name = run.workload.stuck, f"back-{run.rng.randrange(10**9)}"
    stuck.remove_pod("default/reachable")
    stuck.set_ready(name, ready=False)
    yield 0.5
    with (
        run.record_watch_stall(),
        run.proxy.inject(proxy.hold_data(), verb="watch", resource="nodes"),
    ):
        stuck.set_ready(name, ready=True)
        stuck.seed_pod(stuck_cases.ON_UNREACHABLE_NODE, "default/reachable", node=name)
        yield 2


def serve_stale_watches(run):
    """Route watches to a stalled API server. Two pods become due only in the stale view.

    During the stall, one pod gets a running sibling, and the other's owner drops back under its
    cap. The pod count does not change, so podgc cannot detect the stall by counting.
    """
    workload, lagging = run.workload, run.lagging_server
    job_options = {"owner": "Job/stalled", "annotations": NEVER_EXPIRES}
    newer_keys = [f"quiet/newer-{number}" for number in range(run.caps.owner)]
    late_siblings = [f"quiet/late-sibling-{number}" for number in range(run.caps.owner)]
    with run.proxy.inject(proxy.route_to(lagging), verb="watch"):
        run.proxy.close_connections(verb="watch")
        for key in late_siblings:
            workload.remove_pod(key)
        yield 2
        workload.replace_pod(
            "quiet/gang-member", owner=f"{GANG_KIND}/stalled", labels=LONG_MIN_AGE_LABELS
        )
        workload.replace_pod("quiet/capped", labels=LONG_MIN_AGE_LABELS, **job_options)
        for key in newer_keys:
            workload.replace_pod(key, **job_options)
        for key in ("quiet/gang-member", "quiet/capped", *newer_keys):
            workload.finish_pod(key)
        yield 0.5
        with run.record_watch_stall(), lagging.stalled():
            for sibling, key in zip(late_siblings, newer_keys, strict=True):
                workload.start_pod(sibling, owner=f"{GANG_KIND}/stalled")
                workload.remove_pod(key)
            # Long enough for podgc's cache freshness check to succeed or time out.
            yield LONG_MIN_AGE_SECONDS + 6


def set_namespace_keep_during_watch_stall(run):
    """Set `podgc/keep` during a stall. The pod becomes due after MAX_STALENESS_SECONDS."""
    workload, name = run.workload, "stalled"
    workload.admin.ensure_namespaces([name])
    workload.replace_pod(f"{name}/target", labels=LONG_MIN_AGE_LABELS)
    yield 0.5
    try:
        stall = run.proxy.inject(proxy.hold_data(), verb="watch", resource="namespaces")
        with run.record_watch_stall(), stall:
            workload.set_namespace_keep(name, is_kept=True)
            workload.finish_pod(f"{name}/target")
            yield LONG_MIN_AGE_SECONDS + 2
    finally:
        workload.remove_pod(f"{name}/target")
        workload.set_namespace_keep(name, is_kept=False)


def fill_headroom_with_kept_pod(run):
    run.workload.remove_pod("default/kept")
    run.workload.seed_objects(make_pod("kept", age=60, annotations={"podgc/keep": "true"}))
    with scenarios.fill_cluster_threshold(run):
        yield 4


def block_deletes_in_webhook(run):
    """Deletes in one namespace time out. Those in flight at the end succeed late."""
    with Webhook(run.cluster.plane, hang(), "busy", timeout=3):
        yield run.rng.uniform(2, 6)


def modify_pods_during_writes(run):
    """Replace each pod or toggle its `podgc/keep` while podgc's write to it is in flight."""
    with run.proxy.inject(proxy.hold_request(), verb=_WRITE_VERBS, resource="pods") as fault:
        yield 1.5
        for write in list(fault.hits):
            modify_pod = run.rng.choice([run.workload.replace_pod, run.workload.toggle_keep])
            modify_pod(f"{write.namespace}/{write.name}")


def drop_write_responses(run):
    yield from _inject_temporarily(run, proxy.drop_response(), verb=_WRITE_VERBS)


def drop_requests(run):
    yield from _inject_temporarily(run, proxy.drop_request())


def respond_with_429(run):
    yield from _inject_temporarily(run, proxy.respond_with(429, "slow down", {"Retry-After": "1"}))


def respond_with_502(run):
    yield from _inject_temporarily(run, proxy.respond_with(502, "<html>Bad Gateway</html>"))


def respond_with_403(run):
    yield from _inject_temporarily(
        run, proxy.respond_with(403, {"kind": "Status", "reason": "Forbidden"})
    )


def respond_with_gateway_404(run):
    with run.proxy.inject(proxy.respond_with(404, "no route"), verb=("get", *_WRITE_VERBS)):
        yield from delay_node_watch(run)


def set_server_clock_back(run):
    yield from _inject_temporarily(run, proxy.shift_date(-600))


def truncate_watch_event(run):
    with run.proxy.inject(proxy.truncate_mid_chunk(), verb="watch", times=2):
        yield 2


def compact_etcd(run):
    with run.record_watch_stall(), run.proxy.inject(proxy.hold_request(), verb="watch"):
        run.proxy.close_connections(verb="watch")
        yield 1
        run.history.sync()
        run.cluster.plane.etcd.compact()


def kill_apiserver(run):
    run.cluster.plane.kill_apiserver()
    run.cluster.plane.start_apiserver()
    yield 2


def kill_podgc(run):
    with run.proxy.inject(proxy.hold_request(), verb="delete"):
        yield 1
        run.restart_podgc()


def _inject_temporarily(run, effect, **request_filter):
    with run.proxy.inject(effect, **request_filter):
        yield run.rng.uniform(1, 3)


CLUSTER_FAULTS = (
    delay_pod_watch,
    delay_node_watch,
    restore_node_during_watch_stall,
    serve_stale_watches,
    set_namespace_keep_during_watch_stall,
    fill_headroom_with_kept_pod,
    block_deletes_in_webhook,
    modify_pods_during_writes,
    drop_write_responses,
    drop_requests,
    respond_with_429,
    respond_with_502,
    respond_with_403,
    respond_with_gateway_404,
    set_server_clock_back,
    truncate_watch_event,
    compact_etcd,
    kill_apiserver,
    kill_podgc,
)
