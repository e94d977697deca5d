"""The notes below a report: incomplete input, invalid settings and suggestions."""

import json
import re
from collections import Counter, defaultdict
from collections.abc import Container, Iterable, Iterator, Mapping

from msgspec import UNSET

from podgc.model import NO_SETTINGS, Pod
from podgc.planning.decisions import Decision
from podgc.planning.index import ClusterIndex
from podgc.planning.plan import build_plan
from podgc.pods.metadata import ARCHIVE_KEY
from podgc.policy.schema import Ttl, Ttls
from podgc.report.messages import describe_unknown_key
from podgc.report.snapshot import ClusterSnapshot, Note
from podgc.util.text import pluralize, quote_value, truncate
from podgc.util.time import NEVER, format_age

_SUGGESTED_TTLS = {"succeeded": "24h", "failed": "7d", "disrupted": "1h"}
_THRESHOLD_WARNING_FRACTION = 0.8
# With more missing nodes than this, the input probably has only some of the cluster's nodes.
_MAX_PLAUSIBLE_MISSING_NODES = 4
_MAX_SILENT_SKEW_SECONDS = 5
_MAX_LISTED_ITEMS = 5
_MAX_LISTED_KINDS = 20
_KIND_PATTERN = re.compile(r"[A-Za-z][A-Za-z0-9.-]{0,252}")


def iter_report_notes(
    snapshot: ClusterSnapshot, deletions: Mapping[str, Decision], capped_before_ttl: int
) -> Iterator[Note]:
    """Yield the notes of `podgc report`. `deletions` is keyed by pod UID."""
    index, policy = snapshot.cluster_index, snapshot.request.policy
    yield from iter_input_notes(snapshot)
    count, limit = index.finished_count, policy.cluster_threshold
    if limit > 0 and count >= limit * _THRESHOLD_WARNING_FRACTION:
        yield Note(
            f"{count:,} finished pods are {'over' if count > limit else 'near'} "
            f"clusterThreshold={limit}. Above that, PodGC in kube-controller-manager deletes "
            "finished pods, including those that this policy protects."
        )
    yield from _iter_invalid_setting_notes(index)
    yield from iter_untrusted_kind_notes(index, deletions)
    yield from iter_pvc_notes(snapshot, index.pods.values(), deletions)
    if capped_before_ttl:
        pods = pluralize(capped_before_ttl, "pod")
        yield Note(f"Caps take precedence over TTLs: they delete {pods} whose TTL has not expired.")
    if index.retained and not policy.sets_retention:
        yield _suggest_ttls(snapshot, deletions)


def iter_input_notes(snapshot: ClusterSnapshot) -> Iterator[Note]:
    """Yield a note for each gap in what could be read from the cluster or the input files."""
    index, installed = snapshot.cluster_index, snapshot.request.installed
    yield from snapshot.request.install_notes
    if installed and snapshot.is_threshold_unknown:
        yield Note(
            "You may list pods only in this namespace, so the cluster-wide threshold and the "
            "PodGC headroom cannot be evaluated. They may delete a finished pod earlier than shown."
        )
    if installed and snapshot.are_nodes_unknown:
        yield Note(
            "Nodes are not known, so the rules orphaned and out-of-service cannot be evaluated. "
            f"{installed.name} applies them."
        )
    elif not index.has_node_list:
        cause = "The input has no nodes" if snapshot.files else "Listing nodes is forbidden"
        yield Note(f"{cause}, so the rules orphaned and out-of-service are off.")
    if unread := _find_unread_namespaces(index, index.namespace_pod_counts):
        cause = (
            "The input has no Namespaces" if snapshot.files else "Reading Namespaces is forbidden"
        )
        if snapshot.files and index.namespaces.settings:
            cause = f"The input lacks {pluralize(len(unread), 'Namespace')}, such as {min(unread)}"
        yield Note(f"{cause}, so their podgc/ttl and podgc/keep annotations are not applied here.")
    if snapshot.files:
        yield from map(Note, _iter_file_warnings(snapshot))
    if snapshot.clock_skew > _MAX_SILENT_SKEW_SECONDS:
        skew = format_age(snapshot.clock_skew)
        yield Note(f"The local clock is {skew} ahead, so the API server's time is used.")


def _iter_file_warnings(snapshot: ClusterSnapshot) -> Iterator[str]:
    index, namespace = snapshot.cluster_index, snapshot.request.scope.namespace
    missing_count = len(index.get_missing_nodes())
    if missing_count > min(_MAX_PLAUSIBLE_MISSING_NODES, len(index.nodes) / 2):
        yield (
            f"Pods are bound to {pluralize(missing_count, 'node')} that the input lacks (it has "
            f"{len(index.nodes):,}), and count as orphaned. If only some nodes were saved, as with "
            "`kubectl get nodes -l ...`, that is wrong: save all nodes."
        )
    if namespace and not (index.pods or index.unselected_pods):
        yield f"The input has no pod in the namespace {namespace}."
    if skipped := snapshot.skipped_files:
        errors = "; ".join(skipped[:_MAX_LISTED_ITEMS])
        yield (
            f"Skipped {pluralize(len(skipped), 'unreadable file')} with no sign of pods, nodes or "
            f"Namespaces{', such as' if len(skipped) > _MAX_LISTED_ITEMS else ':'} {errors}."
        )
    if snapshot.is_partial:
        yield "The input is one page of a longer list: pods or nodes may be missing."
    if count := sum(
        p.termination.is_finish_time_uncertain for p in index.pods.values() if p.termination
    ):
        yield (
            f"The finish time of {pluralize(count, 'pod')} may be too early, because the input "
            "has no managedFields. Save it with kubectl's --show-managed-fields."
        )


def _find_unread_namespaces(index: ClusterIndex, names: Iterable[str]) -> set[str]:
    """Return the `names` whose Namespace annotations the policy uses, but that were not read."""
    if index.namespaces.is_required or not index.resolved_policy.policy.reads_namespaces:
        return set()
    return {name for name in names if name not in index.namespaces.settings}


def describe_uncertainty(snapshot: ClusterSnapshot, pod: Pod, decision: Decision | None) -> str:
    """Return a sentence on what the install can read and the user cannot, or an empty string."""
    index, unknowns = snapshot.cluster_index, []
    if not snapshot.request.installed or pod.is_blocked_by_finalizer:
        return ""
    if _find_unread_namespaces(index, [pod.namespace]):
        unknowns.append("which podgc/ annotations the pod's Namespace has")
    if snapshot.is_threshold_unknown and not decision and pod.uid in index.retained:
        threshold = index.resolved_policy.threshold
        unknowns.append(f"whether the cluster-wide {threshold} deletes the pod earlier")
    # A node rule can match a kept pod, and a remedy skips a pod whose node is not Ready.
    depends_on_node = decision.remedy_target if decision else not index.get_protection(pod)
    if snapshot.are_nodes_unknown and pod.node and depends_on_node:
        unknowns.append("whether the pod's node is missing or not Ready")
    return f"Your permissions do not show {', nor '.join(unknowns)}." if unknowns else ""


def iter_pvc_notes(
    snapshot: ClusterSnapshot, pods: Iterable[Pod], deletions: Container[str]
) -> Iterator[Note]:
    """Yield a note for each terminating PVC whose deletion a finished pod in `pods` blocks."""
    blocked = sorted(
        (pod.namespace, claim, pod.name, pod.uid in deletions)
        for pod in (pods if snapshot.terminating_pvcs else ())
        for claim in (pod.diagnostics.pvc_names if pod.termination and pod.diagnostics else ())
        if (pod.namespace, claim) in snapshot.terminating_pvcs
    )
    for namespace, claim, name, is_due in blocked[:_MAX_LISTED_ITEMS]:
        yield Note(
            f"The PVC {namespace}/{claim} is deleted, but stays Terminating while the finished pod "
            f"{name} exists{'. The pod is due for deletion' if is_due else ''}."
        )
    if omitted := blocked[_MAX_LISTED_ITEMS:]:
        pvcs = pluralize(len(omitted), "more terminating PVC")
        yield Note(f"Finished pods block {pvcs}: see `claims` in the JSON output.")


def _iter_invalid_setting_notes(index: ClusterIndex) -> Iterator[Note]:
    """Yield a note for each unknown `podgc/` key or unparsable value, also on unfinished pods."""
    annotated = [
        (f"Namespace {name}", settings)
        for name, settings in index.namespaces.settings.items()
        if settings is not NO_SETTINGS and index.scope.namespace in (None, name)
    ] + [
        (f"pod {pod.namespaced_name}", pod.metadata.settings)
        for pod in index.pods.values()
        if pod.metadata.settings is not NO_SETTINGS and index.resolved_policy.uses_annotations(pod)
    ]
    default_effect, names_by_problem = "retention skips those pods", defaultdict(list)
    if (max_ttl := index.resolved_policy.policy.max_ttl) is not UNSET and max_ttl != NEVER:
        default_effect = f"those pods have a TTL of at least maxTtl={max_ttl}, and caps still apply"
    for name, settings in annotated:
        if key := settings.unknown_key:
            names_by_problem[f"The key {describe_unknown_key(key)}", default_effect].append(name)
        for key, text in settings.invalid_values:
            effect = f"unless a more specific TTL is set, {default_effect}"
            if key == ARCHIVE_KEY:
                effect = "it is ignored, and only false, no, off or 0 turns the archive off"
            problem = f"The value {quote_value(text)} of {key} is invalid"
            names_by_problem[problem, effect].append(name)
    for (problem, effect), names in sorted(names_by_problem.items())[:_MAX_LISTED_ITEMS]:
        objects = pluralize(len(names), "object")
        yield Note(f"{problem}. It is set on {objects}, such as the {min(names)}; {effect}.")
    if (omitted_count := len(names_by_problem) - _MAX_LISTED_ITEMS) > 0:
        yield Note(f"{pluralize(omitted_count, 'more invalid podgc/ setting')} not listed.")


def count_untrusted_pods(index: ClusterIndex, deletions: Container[str]) -> dict[str, int]:
    """Count by owner kind the kept pods that are exempt from a TTL or cap that is set for them."""
    counts = Counter(
        entry.pod.owner.full_kind
        for uid, entry in (index.retained.items() if index.untrusted_kind_counts else ())
        if entry.pod.owner and not entry.is_owner_trusted and uid not in deletions
        if entry.ttl or index.resolved_policy.policy.sets_retention
    )
    return dict(sorted(counts.items(), key=lambda item: (-item[1], item[0])))


def iter_untrusted_kind_notes(index: ClusterIndex, deletions: Container[str]) -> Iterator[Note]:
    """Yield one note with the `trustedOwnerKinds` to set, if retention skips any pod for that."""
    if not (counts := count_untrusted_pods(index, deletions)):
        return
    kinds, total = list(counts)[:_MAX_LISTED_KINDS], pluralize(sum(counts.values()), "pod")
    by_kind = ", ".join(f"{counts[kind]:,} of {truncate(kind, 100)}" for kind in kinds)
    trusted = index.resolved_policy.policy.trusted_owner_kinds or ()
    # An ownerReference can hold any text, and "*" in the suggested line would trust every kind.
    suggested = [*trusted, *filter(_KIND_PATTERN.fullmatch, kinds)]
    yield Note(
        f"TTLs and the owner and namespace caps skip {total} whose owner may run a deleted pod "
        f"again: {by_kind}{', ...' * (len(counts) > len(kinds))}. If these owners never do, set "
        f"this in the policy: trustedOwnerKinds: {json.dumps(suggested)}"
    )


def _suggest_ttls(snapshot: ClusterSnapshot, deletions: Mapping[str, Decision]) -> Note:
    ttls = Ttls(**{outcome: Ttl.parse(ttl) for outcome, ttl in _SUGGESTED_TTLS.items()})
    trial = build_plan(snapshot.cluster_index.with_ttls(ttls), snapshot.now)
    count = sum(decision.pod.uid not in deletions for decision in trial.deletions)
    flags = [f"--ttl-{outcome}={ttl}" for outcome, ttl in _SUGGESTED_TTLS.items()]
    # `report` with limits of its own does not apply the install's `exclude`.
    subcommand = ["sweep", "--dry-run"] if snapshot.request.install_exclude else ["report"]
    more = " more" if deletions else ""
    text = f"No retention is set. These TTLs would delete {count:,}{more} of these pods"
    return Note(text, (*subcommand, *snapshot.request.arguments, *flags))
