"""Formats decisions, protections and waits as English clauses and sentences."""

import math
from typing import assert_never, cast

from podgc.model import JOB_TRACKING_FINALIZER, Pod, RemedySkip, Requests, Rule, SkipCode
from podgc.planning.decisions import Action, Decision, Limit
from podgc.planning.guards import Guards
from podgc.planning.index import ClusterIndex
from podgc.planning.resolved_policy import POD_SOURCE, InvalidTtl, Protection, WaitReason
from podgc.planning.stuck import RemedyEvaluation
from podgc.pods.metadata import find_nearest_key
from podgc.util.text import pluralize, quote_value
from podgc.util.time import NEVER, format_age, format_time

# Keyed by str, because an archive record may name a rule from a newer podgc.
RULE_DESCRIPTIONS: dict[str, str] = {
    Rule.OUT_OF_SERVICE: "terminating on an out-of-service node",
    Rule.ORPHANED: "on a node that no longer exists",
    Rule.UNSCHEDULED: "terminating, with no node",
    Rule.TTL: "TTL expired",
    Rule.OWNER_CAP: "over maxPerOwner",
    Rule.NAMESPACE_CAP: "over maxPerNamespace",
    Rule.TERMINATED: "over the threshold",
    Rule.STUCK: "stuck, and matched by a remedy",
}


def format_limit(limit: Limit | None) -> str:
    return f"{limit} ({limit.source})" if limit else "no limit"


def describe_protection(protection: Protection, pod: Pod, index: ClusterIndex) -> str:
    if protection is Protection.INVALID_TTL:
        settings = index.namespaces.get_settings(pod.namespace)
        ttl = cast("InvalidTtl", index.resolved_policy.get_requested_ttl(pod, settings))
        holder = "its" if ttl.source == POD_SOURCE else "its Namespace's"
        if ttl.text is None:
            return f"{holder} key {describe_unknown_key(ttl.key)}"
        value = quote_value(ttl.text)
        return f"{holder} {ttl.key} annotation {value} is not a duration like 90m or 7d"
    return {
        Protection.UNKNOWN_NAMESPACE: "its Namespace is not cached yet, and may have podgc/keep",
        Protection.NAMESPACE_KEEP: "its Namespace has podgc/keep",
        Protection.KEEP: "it has the podgc/keep annotation or label",
        Protection.EXCLUDED_NAMESPACE: "its namespace matches exclude.namespaces (top level)",
        Protection.EXCLUDED_LABELS: "its labels match exclude.selector (top level)",
        Protection.EXCLUDED_ANNOTATIONS: "its annotations match exclude.annotations (top level)",
        Protection.EXCLUDED_BY_INSTALL: "it matches the install's exclude",
        Protection.MIRROR: "it is the mirror pod of a static pod, which the kubelet would recreate",
        Protection.RERUN_BY_OWNER: f"{pod.owner} would create and run it again",
        Protection.TRACKED: f"{pod.metadata.tracked_by} tracks it, and would recreate and rerun it",
    }[protection]


def describe_unknown_key(key: str) -> str:
    nearest = find_nearest_key(key)
    return f"{quote_value(key)} is unknown to podgc (the nearest valid key is {nearest})"


def describe_untrusted_owner(pod: Pod) -> str:
    return (
        f"{pod.owner} may rerun the pod if it is deleted: {pod.owner and pod.owner.full_kind} is "
        "not in trustedOwnerKinds, so the rules ttl, owner-cap and namespace-cap skip the pod"
    )


def describe_decision(decision: Decision, now: float) -> str:
    """Return a clause that says why the decision's rule matches its pod."""
    pod, limit = decision.pod, format_limit(decision.limit)
    match decision.rule:
        case Rule.OUT_OF_SERVICE:
            return f"the pod is terminating on {pod.node}, which is not Ready and out-of-service"
        case Rule.ORPHANED:
            return f"the node {pod.node} no longer exists; the pod is deleted after {limit}"
        case Rule.UNSCHEDULED:
            return "the pod is terminating and has no node"
        case Rule.TTL:
            return f"the pod finished {format_age(now - pod.finished_at)} ago, past {limit}"
        case Rule.OWNER_CAP:
            return f"{pod.owner} already keeps {limit} pods that rank higher"
        case Rule.NAMESPACE_CAP:
            return f"the namespace already keeps {limit} pods that rank higher"
        case Rule.TERMINATED if decision.limit and decision.limit.key == "clusterThreshold":
            return (
                f"the pod is deleted for headroom below {limit}, above which PodGC in "
                "kube-controller-manager would delete protected pods"
            )
        case Rule.TERMINATED:
            return f"the scope already keeps {limit} pods that rank higher"
        case Rule.STUCK:
            finding = decision.remedy_target and decision.remedy_target.finding
            detail = finding and f" ({finding.cause.name}) for {format_age(now - finding.since)}"
            return f"the pod has been stuck{detail}, past {limit}; {_describe_effect(decision)}"
    assert_never(decision.rule)


def describe_remedy(evaluation: RemedyEvaluation, pod: Pod, index: ClusterIndex) -> str:
    """Return a clause that says when a remedy applies to the stuck `pod`, or why it does not."""
    limit, result = evaluation.limit, evaluation.result
    if isinstance(result, Decision):
        due_at = format_time(evaluation.due_at)
        return f"{limit.source} ({limit}) applies at {due_at}: {_describe_effect(result)}"
    if isinstance(result, Protection):
        return f"{limit.source} skips the pod, since {describe_protection(result, pod, index)}"
    return f"{limit.source} does not apply, since {describe_remedy_skip(result, pod, limit)}"


def describe_remedy_skip(skip: RemedySkip, pod: Pod, after: Limit) -> str:
    """Return a clause that says why a remedy with the delay `after` is not applied to `pod`."""
    name = skip.subject_name
    return {
        SkipCode.CAUSE_IS_GUESS: "the cause is a guess, and the pod may be healthy",
        SkipCode.NO_DIAGNOSTICS: "the pod's status does not show why the pod is stuck",
        SkipCode.NOT_FINISHED: "the pod has not finished",
        SkipCode.NOT_TERMINATING: "the pod is not terminating",
        SkipCode.KUEUE_GROUP_ACTIVE: "Kueue needs the pod until its pod group finishes",
        SkipCode.STATEFUL: "the pod may still be running, and a second copy could corrupt its data",
        SkipCode.RESTARTS_ALWAYS: "with restartPolicy Always, a replacement would fail too",
        SkipCode.NODE_NOMINATED: f"the scheduler has nominated the node {name} for the pod",
        SkipCode.EPHEMERAL_CONTAINER_RUNNING: f"the ephemeral container {name} is running",
        SkipCode.MAIN_RUNNING: "the main container is still running",
        SkipCode.WORKLOAD_RUNNING: f"container {name} is still running, and not in `sidecars`",
        SkipCode.WORKLOAD_SUCCEEDED: f"the container {name} has succeeded, and could run again",
        SkipCode.SIDECAR_UNCONFIRMED: f"{name} may be the workload, and is not in `sidecars`",
        SkipCode.INIT_FAILURES_RECENT: "the init container may have begun to fail only recently",
        SkipCode.FAILURE_STREAK_TOO_SHORT: (
            f"the consecutive failures may have lasted less than {after.value}"
        ),
        SkipCode.ACK_PENDING: "the tool that created the pod has not recorded the result",
        SkipCode.OWNER_NOT_JOB: f"{pod.owner} could count the deletion as a failure",
        SkipCode.UNTRACKED_BY_JOB: (
            f"{pod.owner} no longer tracks the pod, and could not record its success"
        ),
    }[skip.code]


def _describe_effect(decision: Decision) -> str:
    """Return a clause that says what happens when the remedy in `decision` is applied."""
    pod, owner = decision.pod, decision.pod.owner
    match decision.action:
        case Action.RELEASE:
            names = decision.remedy_target.finalizers if decision.remedy_target else ()
            clause = f"podgc removes the finalizer {', '.join(names)}"
            if JOB_TRACKING_FINALIZER in names:
                clause += f", {JOB_TRACKING_FINALIZER} only if the Job no longer exists"
            return clause
        case Action.SUCCEED_AND_DELETE:
            return f"{owner} first records the success, so nothing runs again"
        case Action.DELETE | Action.FAIL_AND_DELETE:
            return "podgc force-deletes the pod, if its node is still not Ready"
        case Action.DELETE_GRACEFULLY if not owner:
            return "the pod has no owner that would recreate it"
        case Action.DELETE_GRACEFULLY if owner and owner.is_job:
            if JOB_TRACKING_FINALIZER not in pod.metadata.finalizers:
                return f"{owner} no longer counts the pod"
            return f"{owner} counts a failure, and retries unless its backoffLimit is reached"
        case Action.DELETE_GRACEFULLY:
            restarts_always = pod.diagnostics and pod.diagnostics.restarts_always
            return f"{owner} {'creates a replacement' if restarts_always else 'may rerun the pod'}"
    assert_never(decision.action)


def describe_wait(wait: WaitReason, until: float, pod: Pod, min_age: Limit, guards: Guards) -> str:
    """Return a clause that says why the deletion of `pod` is delayed until the time `until`."""
    recently = f"less than {format_limit(min_age)} ago"
    match wait:
        case WaitReason.MIN_AGE:
            verb = "finished" if pod.finished_at >= pod.reported_at else "was reported finished"
            return f"it {verb} {recently}"
        case WaitReason.BACK_OFF:
            duration = format_age(until - pod.result_visible_at)
            return f"{pod.owner} needs the pod for {duration} to compute its restart back-off"
        case WaitReason.OWNER:
            ack = pod.termination and pod.termination.pending_ack
            timeout = "" if until == NEVER else "; this wait times out after 1h"
            return f"its owner has not recorded the result ({ack and ack.evidence}){timeout}"
        case WaitReason.SIBLINGS:
            risk = f"{pod.owner} may rerun the pod"
            sibling = guards.get_last_sibling(pod.owner) if pod.owner else pod
            if until == NEVER:
                return f"its sibling {sibling.name} has not finished, and {risk}"
            if sibling.result_visible_at + min_age.value < until:
                return f"another pod of its owner was deleted {recently}, and {risk}"
            return f"its sibling {sibling.name} finished {recently}, and {risk}"
    assert_never(wait)


def describe_dependents(dependents: list[Pod]) -> str:
    others = f" and {len(dependents) - 1:,} more" if len(dependents) > 1 else ""
    first = min(pod.name for pod in dependents)
    return f"deleting the pod would also delete {first}{others}, which must be kept"


def describe_unmatched_pod(index: ClusterIndex, pod: Pod) -> str:
    """Return a clause for a pod that no rule matches and that retention does not evaluate."""
    if pod.is_blocked_by_finalizer:
        finalizers = ", ".join(pod.metadata.finalizers)
        return f"the pod is already deleted, and blocked by the finalizer {finalizers}"
    is_retainable = pod.termination and not pod.deletion
    get_protection = index.get_retention_protection if is_retainable else index.get_protection
    if protection := get_protection(pod):
        return f"the pod is protected: {describe_protection(protection, pod, index)}"
    if pod.is_delete_incomplete:
        return "the pod is already terminating, and no rule of this policy completes its deletion"
    if pod.deletion:
        state = "is neither missing nor out of service" if index.has_node_list else "is not known"
        return f"the pod is already terminating, and its node {state}"
    return f"the pod has not finished ({f'its phase is {pod.phase}' if pod.phase else 'no phase'})"


def format_requests(requests: Requests) -> str:
    """Return the non-zero `requests` as text, such as "2 CPU, 512 MiB"."""
    mebibytes = math.ceil(requests.memory_bytes / 2**20)
    memory = f"{mebibytes} MiB" if mebibytes < 1024 else f"{mebibytes / 1024:,.1f} GiB"
    parts = {
        f"{requests.cores:,g} CPU": requests.cores,
        memory: requests.memory_bytes,
        pluralize(int(requests.gpus), "GPU"): requests.gpus,
    }
    return ", ".join(text for text, amount in parts.items() if amount)


def format_sentence(clause: str) -> str:
    """Return `clause` with a full stop. A leading article is capitalized, but a name is not."""
    return (
        f"{clause[0].upper()}{clause[1:]}." if clause.startswith(("the ", "no ")) else f"{clause}."
    )
