"""Builders for pods and nodes with realistic statuses, and the demo's sample cluster."""

import random
import time
import uuid
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

from podgc.model import FINISHED_PHASES, JOB_TRACKING_FINALIZER
from podgc.util.time import format_time

Object = dict[str, Any]
_API_GROUP_BY_KIND = {
    "Job": "batch",
    "ReplicaSet": "apps",
    "StatefulSet": "apps",
    "DaemonSet": "apps",
}
SAMPLE_POLICY = """\
ttl: {succeeded: 24h, failed: 7d}
maxPerOwner: {disrupted: 3}
nodeQuarantine: 5s
exclude: {namespaces: [audit]}
"""
_HOUR_SECONDS, _DAY_SECONDS = 3600, 86400


def make_node(
    name: str = "node-1",
    *,
    ready: bool = True,
    out_of_service: bool = False,
    since: float | None = None,
) -> Object:
    """Return a Node. `since` is the lastTransitionTime of its Ready condition."""
    condition = {"type": "Ready", "status": "True" if ready else "Unknown"}
    condition |= {"lastTransitionTime": format_time(since)} if since else {}
    taint = {"key": "node.kubernetes.io/out-of-service", "effect": "NoExecute"}
    return {
        "apiVersion": "v1",
        "kind": "Node",
        "metadata": {"name": name, "uid": str(uuid.uuid4())},
        "spec": {"taints": [taint] if out_of_service else []},
        "status": {"conditions": [condition]},
    }


def make_pod(
    name: str,
    phase: str | None = "Succeeded",
    *,
    namespace: str = "default",
    node: str | None = "node-1",
    age: float = 3600,
    now: float | None = None,
    owner: str | None = None,
    exit_code: int | None = None,
    reason: str | None = None,
    labels: Mapping[str, str] | None = None,
    annotations: Mapping[str, str] | None = None,
    finalizers: Sequence[str] = (),
    grace: int | None = None,
    requests: Mapping[str, str] | None = None,
    spec: Object | None = None,
    status: Object | None = None,
) -> Object:
    """Return a Pod whose status last changed `age` seconds before `now`.

    `owner` is Kind/name or Kind.group/name. `reason` is status.reason, such as Evicted. `grace`
    makes the pod Terminating, as if deleted at that last change with that grace period in
    seconds. `spec` and `status` override top-level keys of the generated spec and status.
    """
    changed = (time.time() if now is None else now) - age
    created, changed_at = format_time(changed - 60), format_time(changed)
    metadata: Object = {
        "name": name,
        "namespace": namespace,
        "uid": str(uuid.uuid4()),
        "generation": 1,
        "creationTimestamp": created,
        "labels": dict(labels or {}),
        "annotations": dict(annotations or {}),
        "finalizers": list(finalizers),
    }
    if owner:
        full_kind, owner_name = owner.split("/")
        kind, _, group = full_kind.partition(".")
        api_version = f"{group or _API_GROUP_BY_KIND.get(kind, '')}/v1".lstrip("/")
        owner_uid = str(uuid.uuid5(uuid.NAMESPACE_URL, f"{namespace}/{owner}"))
        reference = {"kind": kind, "name": owner_name, "uid": owner_uid, "controller": True}
        metadata["ownerReferences"] = [{"apiVersion": api_version, **reference}]
    if grace is not None:
        metadata["deletionTimestamp"] = format_time(changed + grace)
        metadata["deletionGracePeriodSeconds"] = grace

    state: Object = {"phase": phase, "reason": reason}
    if phase in (*FINISHED_PHASES, "Running"):
        running = phase == "Running"
        code = int(phase == "Failed") if exit_code is None else exit_code
        ready = {"type": "Ready", "status": str(running), "lastTransitionTime": changed_at}
        state |= {
            "startTime": created,
            "conditions": [ready],
            "containerStatuses": [
                make_container_status("main", None if running else code, changed)
            ],
        }
    return {
        "apiVersion": "v1",
        "kind": "Pod",
        "metadata": metadata,
        "spec": {
            "containers": [make_container("main", requests)],
            "restartPolicy": "Never",
            **({"nodeName": node} if node else {}),
            **(spec or {}),
        },
        "status": {k: v for k, v in (state | (status or {})).items() if v is not None},
    }


def make_container(
    name: str, requests: Mapping[str, str] | None = None, **fields: object
) -> Object:
    resources = {"requests": dict(requests), "limits": dict(requests)} if requests else {}
    return {"name": name, "image": f"example.com/{name}:1", "resources": resources, **fields}


def make_container_status(
    name: str, exit_code: int | None, at: float, reason: str | None = None
) -> Object:
    """Return a status that terminated at time `at`, or without `exit_code` started at `at`."""
    state: Object = {"running": {"startedAt": format_time(at)}}
    if exit_code is not None:
        reason = reason or ("Error" if exit_code else "Completed")
        state = {
            "terminated": {"exitCode": exit_code, "reason": reason, "finishedAt": format_time(at)}
        }
    return {
        "name": name,
        "image": f"example.com/{name}:1",
        "imageID": "",
        "ready": exit_code is None,
        "restartCount": 0,
        "state": state,
    }


def make_sample_cluster(now: float) -> list[Object]:
    """Return the nodes and pods of the demo and of examples/cluster.json."""
    rng = random.Random(1)
    make_sample_pod = partial(make_pod, now=now)

    def generate_name(prefix: str) -> str:
        return f"{prefix}-{''.join(rng.choices('bcdfghjklmnpqrstvwxz2456789', k=5))}"

    objects = [make_node("node-1"), make_node("node-2", ready=False)]
    objects.append(make_node("node-3", ready=False, out_of_service=True))
    for run_index in range(24):
        phase, age = (
            "Failed" if run_index % 5 == 0 else "Succeeded",
            600 + run_index**2 * 1.6 * _HOUR_SECONDS,
        )
        job = f"nightly-{2900 - run_index}"
        objects.append(
            make_sample_pod(
                generate_name(job), phase, namespace="batch", owner=f"Job/{job}", age=age
            )
        )
    for _ in range(16):
        rejected = make_sample_pod(
            generate_name("infer-6f7d9"),
            "Failed",
            namespace="ml",
            owner="ReplicaSet/infer-6f7d9",
            reason="UnexpectedAdmissionError",
            age=rng.uniform(2, 20) * _HOUR_SECONDS,
            status={"containerStatuses": None, "conditions": None},
        )
        objects.append(rejected)
    make_web_pod = partial(make_sample_pod, namespace="shop", owner="ReplicaSet/web-5c8b4")
    objects += [make_web_pod(generate_name("web-5c8b4"), "Running") for _ in range(3)]
    objects += [
        make_web_pod(generate_name("web-5c8b4"), "Running", node="spot-7") for _ in range(2)
    ]
    objects.append(
        make_web_pod(generate_name("web-5c8b4"), "Failed", reason="Evicted", age=9 * _DAY_SECONDS)
    )

    make_database_pod = partial(
        make_sample_pod, phase="Running", namespace="shop", owner="StatefulSet/db", grace=30
    )
    sidecar_still_running = [
        make_container_status("istio-proxy", None, now - 4 * _HOUR_SECONDS),
        make_container_status("main", 0, now - 3 * _HOUR_SECONDS),
    ]
    trainer = make_container("main", {"cpu": "8", "memory": "32Gi", "nvidia.com/gpu": "1"})
    return [
        *objects,
        make_database_pod("db-1", node="node-2", requests={"cpu": "2", "memory": "8Gi"}),
        make_database_pod("db-2", node="node-3"),
        make_sample_pod(
            generate_name("train"),
            "Running",
            namespace="ml",
            owner="Job/train",
            finalizers=[JOB_TRACKING_FINALIZER],
            age=4 * _HOUR_SECONDS,
            spec={"containers": [trainer, make_container("istio-proxy", {"cpu": "100m"})]},
            status={"containerStatuses": sidecar_still_running},
        ),
        make_sample_pod(
            "backup",
            namespace="batch",
            grace=0,
            finalizers=["example.com/snapshot"],
            age=2 * _DAY_SECONDS,
        ),
        make_sample_pod(
            "crash",
            "Failed",
            namespace="shop",
            annotations={"podgc/keep": "true"},
            age=40 * _DAY_SECONDS,
        ),
        make_sample_pod("export-q3", namespace="audit", age=90 * _DAY_SECONDS),
    ]
