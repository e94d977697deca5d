"""Computes which rule allows deleting a pod at a given time. Independent of podgc's code."""

import math

from tests.chaos.headroom import HeadroomOracle
from tests.chaos.history import JOB, NODE, POD
from tests.chaos.pod_index import PodIndex
from tests.chaos.policy import JOB_TRACKING_FINALIZER, MAX_LEAD_SECONDS
from tests.chaos.remedy_checker import RemedyContext, get_due_remedy

_FAR_FUTURE = 10**12
# A delete that is incomplete for this long was interrupted.
_INTERRUPTED_AFTER_SECONDS = 1


def find_overdue_pods(changes, caps, now):
    """Return the keys of the pods that podgc must still delete or remedy if nothing changes."""
    nodes, pods, jobs = (
        {change.key: change.state for change in changes if change.kind == kind}
        for kind in (NODE, POD, JOB)
    )
    pod_index = PodIndex(caps, counts_towards_caps=lambda pod: not pod.node or nodes.get(pod.node))
    for key, pod in pods.items():
        pod_index.put(key, pod)

    def match_node_rule(pod):
        return get_node_rule(pod, nodes.get(pod.node))

    # podgc may count terminating pods and orphans as gone, so only the others must cause headroom.
    remaining = PodIndex(caps)
    for pod in pod_index.pods.values():
        if pod.grace is None and not match_node_rule(pod):
            remaining.put(pod.key, pod)
    # `podgc/keep` always justifies headroom. For a TTL of `never` that depends on the full plan.
    has_kept_pod = any(p.outcome and p.keep and not p.is_mirror for p in remaining.pods.values())
    headroom = HeadroomOracle(_FAR_FUTURE, _FAR_FUTURE, lambda _: {False})

    def is_due_for_headroom(pod, _):
        return has_kept_pod and headroom.allows_delete(pod, remaining)

    def is_overdue(pod):
        context = RemedyContext([nodes.get(pod.node)], jobs.values(), now + MAX_LEAD_SECONDS)
        if get_due_remedy(pod, context)[1]:
            return True
        if pod.outcome and pod.grace == 0 and pod.finalizers:
            return False
        # The Job controller is about to count the pod and remove its finalizer.
        if pod.is_marked_succeeded and pod.is_retained:
            return True
        return find_deletion_rule(
            pod, pod_index, match_node_rule, is_due_for_headroom, _FAR_FUTURE, _FAR_FUTURE
        )

    return {pod.key for pod in pod_index.pods.values() if is_overdue(pod)}


def find_deletion_rule(pod, pod_index, match_node_rule, is_due_for_headroom, earliest, latest):
    """Return the rule that allows deleting `pod`, or None.

    podgc's clock may show any time from `earliest` to `latest`. A pod may be deleted only if all
    its dependents may be deleted too.
    """
    if pod.keep:
        return None
    rule = match_node_rule(pod)
    is_interrupted = (
        pod.is_delete_incomplete and latest >= pod.deadline + _INTERRUPTED_AFTER_SECONDS
    )
    is_candidate = pod.is_retained or (is_interrupted and not (rule or pod.is_mirror))
    may_wait = is_candidate and not (rule and pod.is_marked)
    if may_wait and latest < _get_last_activity_time(pod, pod_index) + pod.min_age:
        return None
    if not rule and is_candidate and JOB_TRACKING_FINALIZER not in pod.finalizers:
        is_expired = latest >= pod.finished_at + pod.ttl and not pod.is_exempt
        rule = "ttl" if is_expired else pod_index.find_exceeded_cap(pod, earliest)
        if not rule and is_due_for_headroom(pod, pod_index):
            # podgc reports it as `terminated`.
            rule = "headroom"
    dependents = pod_index.get_dependents(pod)
    are_dependents_deletable = all(
        find_deletion_rule(d, pod_index, match_node_rule, is_due_for_headroom, earliest, latest)
        for d in dependents
    )
    return rule if are_dependents_deletable else None


def _get_last_activity_time(pod, pod_index):
    """Return the time from which `minAge` counts, or infinity while a gang member runs."""
    gang = pod_index.get_siblings(pod) if pod.is_in_gang else [pod]
    if not all(member.outcome for member in gang):
        return math.inf
    return max(member.result_visible_at for member in gang)


def get_node_rule(pod, node):
    if pod.node is None:
        return "unscheduled" if pod.grace is not None else None
    if node is None:
        return "orphaned"
    return "out-of-service" if pod.grace is not None and node.out_of_service else None
