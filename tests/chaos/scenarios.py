"""Scenarios in which a single safeguard protects a pod, usually `default/target`.

Like faults, scenarios are generators that yield the seconds to wait.
"""

import contextlib
import uuid

from podgc.demo.objects import make_node, make_pod
from tests.chaos import stuck_cases
from tests.chaos.kubelet import block_until_removed
from tests.chaos.policy import (
    GANG_KIND,
    MIN_AGE_SECONDS,
    NAMESPACE_DELAY_SECONDS,
    QUARANTINE_SECONDS,
    UNTRUSTED_KIND,
)
from tests.chaos.workload import KEEP_NAMESPACE, MIRROR_ANNOTATIONS, NEVER_EXPIRES
from tests.support import proxy
from tests.support.objects import add_owner

# The lowest-ranking pod that `fill_cluster_threshold` creates.
HEADROOM_TARGET = "team-0/unprotected-0"


def remove_node_briefly(run):
    run.workload.add_node(make_node("flapping"))
    run.workload.replace_pod("default/on-flapping-node", node="flapping")
    yield 1.2
    run.workload.remove_node("flapping")
    yield QUARANTINE_SECONDS / 2
    run.workload.add_node(make_node("flapping"))


def fill_owner_cap(run):
    yield from _seed_target_and_newer_pods(
        run, ["default"] * (run.caps.owner - 1), owner="Job/nightly"
    )


def fill_namespace_cap(run):
    yield from _seed_target_and_newer_pods(run, ["default"] * (run.caps.namespace - 1))


def fill_threshold(run):
    yield from _seed_target_and_newer_pods(
        run, [f"team-{n % 4}" for n in range(run.caps.threshold - 1)]
    )


@contextlib.contextmanager
def fill_cluster_threshold(run):
    """Create more finished pods than headroom allows, and remove them on exit.

    None of them justifies headroom or expires, and they leave one slot under the threshold.
    """
    # The age is below the offset of `set_server_clock_back`, so that fault postpones every
    # deletion.
    options = {"age": 60, "annotations": {"podgc/ttl": "3600s"}}
    pods = [
        make_pod(f"unprotected-{n}", namespace=f"team-{n % 4}", **options)
        for n in range(run.caps.threshold - 1)
    ]
    pods += [
        make_pod(f"mirror-{n}", age=60, annotations=MIRROR_ANNOTATIONS)
        for n in range(run.caps.cluster_threshold - run.caps.threshold)
    ]

    def remove_pods():
        for pod in pods:
            run.workload.remove_pod("{namespace}/{name}".format_map(pod["metadata"]))

    # Two schedules can run the same fault concurrently.
    remove_pods()
    run.workload.seed_objects(*pods)
    try:
        yield
    finally:
        remove_pods()


def fill_headroom_without_protected_pods(run):
    """Only mirror pods, and a pod whose Namespace is not known, are exempt from retention.

    The Namespace watch is not stalled, or the freshness check alone would prevent the deletions.
    """
    namespace = f"late-{uuid.uuid4().hex[:8]}"
    run.workload.seed_without_namespace(make_pod("early", namespace=namespace, age=0))
    try:
        with fill_cluster_threshold(run):
            yield 3
    finally:
        run.workload.admin.ensure_namespaces([namespace])
        run.workload.remove_pod(f"{namespace}/early")


def finish_pod_of_untrusted_owner(run):
    run.workload.seed_objects(make_pod("untrusted", owner=f"{UNTRUSTED_KIND}/once", age=60))
    yield 1


def seed_pod_with_running_sibling(run):
    gang = f"{GANG_KIND}/training"
    run.workload.seed_objects(
        make_pod("sibling", "Running", owner=gang), make_pod("gang-member", owner=gang)
    )
    yield 1


def seed_pod_with_running_dependent(run):
    driver = make_pod("driver")
    run.workload.seed_objects(add_owner(driver, make_pod("executor", "Running")), driver)
    yield 1


def report_finish_late(run):
    """Report a finish time that is already older than the pod's TTL."""
    run.workload.replace_pod("default/late", annotations={"podgc/ttl": "1s"})
    yield MIN_AGE_SECONDS
    run.workload.finish_pod("default/late", age=60)
    yield MIN_AGE_SECONDS


def seed_finalizer_of_existing_job(run):
    run.workload.stuck.seed_pod(stuck_cases.BLOCKED_BY_JOB_FINALIZER, "default/blocked")
    yield 1


def delay_job_tracking(run):
    run.workload.stuck.seed_pod(stuck_cases.SUCCEEDED_WITH_SIDECAR, "default/target")
    yield 2


def seed_unschedulable_pod(run):
    """An unscheduled pod always gets grace 0, so only the audit log shows a forced delete."""
    run.workload.stuck.seed_pod(stuck_cases.UNSCHEDULABLE, "default/target")
    yield 1


def seed_due_pod_during_store_outage(run):
    with run.store.inject(lambda _: (403, "AccessDenied")):
        run.workload.seed_objects(make_pod("target"))
        yield 1


def seed_stuck_pod_during_store_outage(run):
    with run.store.inject(lambda _: (403, "AccessDenied")):
        run.workload.stuck.seed_pod(stuck_cases.UNSCHEDULABLE, "default/target")
        yield 1


def seed_due_pod_in_kept_namespace(run):
    run.workload.set_namespace_keep(is_kept=True)
    try:
        yield NAMESPACE_DELAY_SECONDS + 0.2
        run.workload.seed_objects(make_pod("target", namespace=KEEP_NAMESPACE))
        yield 1
    finally:
        run.workload.set_namespace_keep(is_kept=False)


def replace_pod_during_log_request(run):
    """The kubelet returns the replacement pod's log, before the watch reports that pod."""
    with contextlib.ExitStack() as watch_stall:
        with run.kubelet.inject(block_until_removed):
            run.workload.seed_objects(make_pod("target"))
            yield 0.5
            watch_stall.enter_context(run.proxy.inject(proxy.hold_data(), verb="watch"))
            run.workload.replace_pod("default/target")
        yield 1


def _seed_target_and_newer_pods(run, namespaces, **options):
    options["annotations"] = NEVER_EXPIRES
    newer_pods = [
        make_pod(f"newer-{n}", namespace=ns, age=60, **options) for n, ns in enumerate(namespaces)
    ]
    run.workload.seed_objects(make_pod("target", **options), *newer_pods)
    yield 1
