"""Converts decoded pods, nodes and Namespaces to the compact records in podgc.model.

`convert_pod` dominates start-up time. The figures in this package are its CPU time for one
protobuf pod: about 11 us if the pod is running, and 35 us if it has finished. Loops iterate over
`field[:]`, because slicing a repeated protobuf field first saves about a tenth of that.
"""

from collections.abc import Mapping
from functools import lru_cache
from typing import Any

from podgc.kube import types
from podgc.model import (
    FINISHED_PHASES,
    AnnotatedSettings,
    Node,
    Outcome,
    Pod,
    PodDiagnostics,
    PodMetadata,
    SelectorKeys,
)
from podgc.pods.integrations import get_pending_ack, get_tracking_tool
from podgc.pods.metadata import get_owners, get_pod_group, parse_settings
from podgc.pods.resources import get_pod_requests
from podgc.pods.termination import get_deletion, get_termination
from podgc.stuck.containers import get_last_progress_time, is_service
from podgc.stuck.detect import detect_stalls, find_pod_remedy_skip
from podgc.util.text import truncate
from podgc.util.time import parse_time

_Pairs = tuple[tuple[str, str], ...]
_EMPTY_MAPPING: Mapping[str, str] = {}
_NO_KEYS = SelectorKeys()
_MAX_TEXT_LENGTH = 100

# Like sys.intern, but bounded. Records have a separate cache, because many are unique to one pod
# and would evict the common names.
_intern_name: Any = lru_cache(16384)(lambda name: name)
_intern_record: Any = lru_cache(4096)(lambda record: record)


def convert_pod(
    pod: types.Pod, keys: SelectorKeys = _NO_KEYS, *, with_diagnostics: bool = False
) -> Pod:
    """Convert `pod`. By default, `Pod.diagnostics` is omitted for a healthy unfinished pod."""
    metadata, spec, status = pod.metadata, pod.spec, pod.status
    namespace, phase = _intern_name(metadata.namespace), _intern_name(status.phase or None)
    controller, owner_pod_uids = get_owners(metadata, namespace)
    deadline, deletion, termination, diagnostics = metadata.deletion_timestamp, None, None, None
    finished_at = reported_at = phase_set_at = 0.0
    if phase in FINISHED_PHASES:
        termination, finished_at, reported_at, phase_set_at = get_termination(pod, metadata, status)
        if pvc_names := types.get_pvc_names(pod, spec):
            diagnostics = _intern_record(PodDiagnostics(pvc_names))
    else:
        stalls = () if deadline else detect_stalls(pod, status, keys.sidecar_pattern)
        if stalls or deadline or with_diagnostics:
            diagnostics = PodDiagnostics(
                pvc_names=types.get_pvc_names(pod, spec),
                requests=get_pod_requests(pod),
                progressed_at=get_last_progress_time(pod),
                stalls=stalls,
                restarts_always=spec.restart_policy == "Always" or is_service(spec),
                has_pending_ack=get_pending_ack(metadata, Outcome.SUCCEEDED) is not None,
                remedy_skip=find_pod_remedy_skip(pod),
            )
    if deadline:
        deletion = get_deletion(pod, parse_time(deadline), max(finished_at, reported_at))
    status_column = _get_status_column(pod, status, is_terminating=deletion is not None)
    labels, annotations = metadata.labels or _EMPTY_MAPPING, metadata.annotations or _EMPTY_MAPPING
    pod_metadata = _intern_metadata(
        _select_pairs(labels, keys.labels) if keys.labels else (),
        _select_pairs(annotations, keys.annotations) if keys.annotations else (),
        tuple(finalizers) if (finalizers := metadata.finalizers) else (),
        owner_pod_uids,
        parse_settings(labels, annotations),
        "kubernetes.io/config.mirror" in annotations,
        get_tracking_tool(metadata) if (termination or diagnostics) and not controller else None,
    )
    return Pod(
        uid=metadata.uid,
        namespace=namespace,
        name=metadata.name,
        resource_version=metadata.resource_version,
        generation=metadata.generation or 0,
        node=_intern_name(spec.node_name or None),
        owner=controller or get_pod_group(metadata),
        metadata=pod_metadata,
        phase=phase,
        status=_intern_name(truncate(status_column, _MAX_TEXT_LENGTH)),
        termination=termination and _intern_record(termination),
        finished_at=finished_at,
        reported_at=reported_at,
        phase_set_at=phase_set_at,
        deletion=deletion,
        diagnostics=diagnostics,
    )


def convert_namespace(namespace: types.Namespace) -> AnnotatedSettings:
    return parse_settings(namespace.metadata.labels or {}, namespace.metadata.annotations or {})


def convert_node(node: types.Node) -> Node:
    metadata, conditions = node.metadata, node.status.conditions or ()
    is_ready = types.is_condition_true(conditions, "Ready")
    is_tainted = any(t.key == "node.kubernetes.io/out-of-service" for t in node.spec.taints or ())
    changed_at = next((c.last_transition_time for c in conditions if c.type == "Ready"), None)
    return Node(
        _intern_name(metadata.name),
        is_ready,
        out_of_service=is_tainted and not is_ready,
        ready_changed_at=parse_time(changed_at),
        blocking_finalizers=tuple(metadata.finalizers or ()) if metadata.deletion_timestamp else (),
    )


@lru_cache(4096)
def _intern_metadata(labels: _Pairs, annotations: _Pairs, *fields: Any) -> PodMetadata:
    return PodMetadata(dict(labels) or _EMPTY_MAPPING, dict(annotations) or _EMPTY_MAPPING, *fields)


def _select_pairs(values: Mapping[str, str], keys: frozenset[str]) -> _Pairs:
    # Iterate over the smaller collection: a policy can have thousands of selector keys.
    found = filter(values.__contains__, keys) if len(keys) < len(values) else keys & set(values)
    # Selector values have at most 63 characters, so truncation cannot change what matches.
    return tuple([(_intern_name(key), values[key][:_MAX_TEXT_LENGTH]) for key in found])


def _get_status_column(pod: types.Pod, status: types.PodStatus, *, is_terminating: bool) -> str:
    """Return the STATUS column of `kubectl get pods`."""
    phase = status.phase
    if is_terminating and status.reason == "NodeLost":
        return "Unknown"
    if is_terminating and phase not in FINISHED_PHASES:
        return "Terminating"
    init_status = _get_init_status(pod, status)
    if init_status and not types.is_condition_true(status.conditions, "Initialized"):
        return init_status
    if text := _get_app_status(status) or init_status:
        return text
    # A Running pod has no scheduling gate. Skipping its conditions saves 1.7 us.
    for condition in (status.conditions or ()) if phase != "Running" else ():
        if condition.reason == "SchedulingGated" and condition.type == "PodScheduled":
            return condition.reason
    return status.reason or phase or ""


def _get_init_status(pod: types.Pod, status: types.PodStatus) -> str | None:
    """Return the status of the first init container that blocks start-up, such as Init:1/2."""
    for index, container in enumerate((status.init_container_statuses or ())[:]):
        if (run := container.state.terminated) and run.exit_code == 0:
            continue
        if container.started and container.name in types.get_native_sidecar_names(pod.spec):
            continue
        reason = _get_state_reason(container.state)
        if reason in (None, "PodInitializing"):
            reason = f"{index}/{len(pod.spec.init_containers or ())}"
        return f"Init:{reason}"
    return None


def _get_app_status(status: types.PodStatus) -> str | None:
    """Return the reason of the first app container that is waiting or terminated."""
    containers, reason = (status.container_statuses or ())[:], None
    for container in containers:
        if reason := _get_state_reason(container.state):
            break
    if reason != "Completed" or len(containers) == 1:
        return reason
    # One container has completed, but another may be running or may have failed.
    is_running = any(c.ready and c.state.running for c in containers)
    if is_running and types.is_condition_true(status.conditions, "Ready"):
        return "Running"
    for container in containers:
        if (run := container.state.terminated) and run.exit_code:
            return _get_state_reason(container.state)
    return "NotReady" if is_running else "Completed"


def _get_state_reason(state: types.State) -> str | None:
    if (waiting := state.waiting) is not None and (reason := waiting.reason):
        return reason
    if run := state.terminated:
        return run.reason or (f"Signal:{run.signal}" if run.signal else f"ExitCode:{run.exit_code}")
    return None
