"""Store, kubelet and leader faults. Each is a generator that yields the seconds to wait."""

import time

from podgc.demo.objects import make_pod
from tests.chaos.kubelet import block_until_removed
from tests.chaos.policy import MAX_WAIT_SECONDS
from tests.chaos.workload import NEVER_EXPIRES

# podgc declares an outage at its first retry after 10 s of failures.
_OUTAGE_SECONDS = 20


def drop_store_connections(run):
    """During the outage, more pods finish than the threshold allows. No other cap applies."""

    def abort_connection(_):
        raise ConnectionAbortedError

    batch_id = run.rng.randrange(10**9)
    pods = [
        make_pod(
            f"burst-{batch_id}-{n}", namespace=f"team-{n % 4}", age=0, annotations=NEVER_EXPIRES
        )
        for n in range(run.caps.threshold + 2)
    ]
    with run.store.inject(abort_connection):
        run.workload.seed_objects(*pods)
        yield _OUTAGE_SECONDS
        run.store.recovery_times.append(time.time())
    for pod in pods:
        run.workload.remove_pod("{namespace}/{name}".format_map(pod["metadata"]))


def fill_store(run):
    """Fail 80% of the writes with 507 and serve all reads, like a nearly full S3 server."""

    def reject_writes(method):
        is_full = method == "PUT" and time.monotonic() % 0.1 > 0.02
        return (507, "InsufficientStorage") if is_full else None

    yield from _inject_temporarily(run, run.store, reject_writes)


def delay_store_requests(run):
    yield from _inject_temporarily(run, run.store, lambda _: time.sleep(1))


def reject_store_requests(run):
    yield from _inject_temporarily(run, run.store, lambda _: (403, "AccessDenied"))


def block_log_requests(run):
    """Replace a pod while its log request hangs, so the kubelet returns the new pod's log."""
    with run.kubelet.inject(block_until_removed):
        run.workload.replace_pod("default/recreated")
        run.workload.finish_pod("default/recreated")
        yield run.rng.uniform(1, 2 * MAX_WAIT_SECONDS)
        run.workload.replace_pod("default/recreated")


def fail_log_requests(run):
    yield from _inject_temporarily(run, run.kubelet, lambda _: (500, "the runtime is busy"))


def replace_leader(run):
    """Start a standby, let it sync, and then stop or kill the leader."""
    standby = run.start_podgc()
    try:
        yield 3
    finally:
        run.replace_podgc(standby, gracefully=run.rng.random() < 0.7)
    # Exceeds the Lease duration, so that the standby takes over from a killed leader.
    yield 20


def _inject_temporarily(run, server, fault):
    with server.inject(fault):
        yield run.rng.uniform(1, MAX_WAIT_SECONDS + 2)


STORE_FAULTS = (drop_store_connections, fill_store, delay_store_requests, reject_store_requests)
KUBELET_FAULTS = (block_log_requests, fail_log_requests)
