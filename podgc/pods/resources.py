"""Computes a pod's effective resource requests, as kube-scheduler does."""

import re
from collections import Counter
from functools import lru_cache, reduce
from operator import or_

from podgc.kube import types
from podgc.model import Requests

_RequestPairs = tuple[tuple[str, str], ...]
# Thousandths of a unit, by resource name. `+` adds, and `|` takes the maximum of each resource.
_MilliUnits = Counter[str]
_SUFFIX_SCALES: dict[str, float] = {
    "": 1,
    **{suffix: 1000.0**-power for power, suffix in enumerate("mun", 1)},
    **{suffix: 1000.0**power for power, suffix in enumerate("kMGTPE", 1)},
    **{suffix + "i": 1024.0**power for power, suffix in enumerate("KMGTPE", 1)},
}
_QUANTITY_PATTERN = re.compile(
    r"\+?((?:\d{1,20}\.?\d{0,20}|\.\d{1,20})(?:[eE][+-]?\d{1,2})?)([A-Za-z]*)"
)
_GPU_PATTERN = re.compile(r".+/gpu|nvidia\.com/mig-.+|gpu\.intel\.com/(i915|xe)")


def get_pod_requests(pod: types.Pod) -> Requests:
    """Return the resources that the scheduler reserves for `pod`: none if it is unscheduled."""
    spec, status = pod.spec, pod.status
    if not spec.node_name:
        return Requests()
    # A container that is being resized reserves the maximum of its actual, allocated and desired
    # requests. The desired requests do not count if the resize is infeasible.
    current_requests: dict[str, tuple[_RequestPairs, ...]] = {}
    for state in (*(status.init_container_statuses or ()), *(status.container_statuses or ())):
        if actual := _get_requests(state.resources):
            current_requests[state.name] = actual, _get_pairs(state.allocated_resources)
    is_infeasible = current_requests and any(
        c.type == "PodResizePending" and c.reason == "Infeasible" for c in status.conditions or ()
    )
    init_containers, containers = spec.init_containers or (), []
    for container in (*init_containers, *(spec.containers or ())):
        candidates = current_requests.get(container.name, ())
        if not (candidates and is_infeasible):
            candidates += (_get_requests(container.resources),)
        containers.append((candidates, container.restart_policy))
    pod_level, overhead = _get_requests(spec.resources), _get_pairs(spec.overhead)
    return _sum_requests(tuple(containers), len(init_containers), pod_level, overhead)


@lru_cache(4096)
def _sum_requests(
    containers: tuple[tuple[tuple[_RequestPairs, ...], str | None], ...],
    init_count: int,
    pod_level: _RequestPairs,
    overhead: _RequestPairs,
) -> Requests:
    """`containers` has each container's candidate requests and restartPolicy, starting with the
    `init_count` init containers. The cache makes pods with equal requests share one instance.
    """
    running, peak = _MilliUnits(), _MilliUnits()
    for index, (candidates, restart_policy) in enumerate(containers):
        # Init containers run one at a time, alongside the native sidecars that precede them.
        combined = running + reduce(or_, map(_parse_requests, candidates))
        peak |= combined
        if index >= init_count or restart_policy == "Always":
            running = combined
    total = _MilliUnits({**peak, **_parse_requests(pod_level)}) + _parse_requests(overhead)
    gpus = sum(amount for name, amount in total.items() if _GPU_PATTERN.fullmatch(name))
    return Requests(total["cpu"] / 1000, total["memory"] / 1000, gpus / 1000)


def _get_requests(resources: types.Resources | None) -> _RequestPairs:
    return _get_pairs(resources.requests) if resources else ()


def _get_pairs(quantities: types.Quantities | None) -> _RequestPairs:
    return tuple([(name, types.format_quantity(q)) for name, q in (quantities or {}).items()])


def _parse_requests(pairs: _RequestPairs) -> _MilliUnits:
    return _MilliUnits({name: _parse_milli_units(quantity) for name, quantity in pairs})


def _parse_milli_units(quantity: str) -> int:
    match = _QUANTITY_PATTERN.fullmatch(quantity)
    return round(float(match[1]) * _SUFFIX_SCALES.get(match[2], 0) * 1000) if match else 0
