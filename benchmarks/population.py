"""Fills a control plane with realistic pods by cloning stored templates directly into etcd.

The clones keep the API server's protobuf encoding, so each name, UID and timestamp is replaced by a
value of the same length.
"""

import itertools
import random
import re
import time
import uuid

from podgc.demo.objects import make_container, make_container_status, make_node, make_pod
from podgc.demo.processes import wait_until
from podgc.util.time import format_time, parse_time
from tests.support.control_plane import get_storage_key
from tests.support.objects import make_namespace

NODE_COUNT = 300
# A pod shape is (app container count, environment variables per container).
_SMALL, _MEDIUM, _LARGE = (1, 2), (1, 14), (6, 10)
# Population name -> (namespace count, share of each pod shape). podgc is tuned on `uniform`. The
# published figures come from `varied`.
POPULATIONS = {
    "uniform": (60, {_MEDIUM: 1}),
    "varied": (5000, {_SMALL: 0.5, _MEDIUM: 0.35, _LARGE: 0.15}),
}
FINISHED_SHARES = {"succeeded": 0.7, "failed": 0.2, "evicted": 0.1}
_PLACEHOLDERS = {
    "name": "nnnnnnnnn",
    "owner": "ooooooooo",
    "namespace": "sssssss",
    "node": "ddd",
    "app": "aaaa",
}
_CHANGED_AT = 1_700_000_000


def _make_template(kind, shape):
    container_count, env_count = shape
    names = ["main", *(f"helper-{number}" for number in range(1, container_count))]
    labels = {
        "app": f"app-{_PLACEHOLDERS['app']}",
        "app.kubernetes.io/name": f"service-{_PLACEHOLDERS['app']}",
        "app.kubernetes.io/component": "worker",
        "batch.kubernetes.io/job-name": f"work-{_PLACEHOLDERS['owner']}",
        "team": _PLACEHOLDERS["namespace"],
        "tier": "backend" if kind == "running" else "batch",
    }
    phase = {"running": "Running", "job-running": "Running", "succeeded": "Succeeded"}.get(
        kind, "Failed"
    )
    main = make_container(
        "main",
        {"cpu": "250m", "memory": "512Mi"},
        command=["/bin/worker", "--config=/etc/worker/config.yaml", "--log-format=json"],
        env=[
            {"name": f"WORKER_SETTING_{i}", "value": f"value-{i}-for-this-run"}
            for i in range(env_count)
        ],
        ports=[{"name": "metrics", "containerPort": 9090}],
        volumeMounts=[
            {"name": name, "mountPath": f"/mnt/{name}"} for name in ("config", "scratch")
        ],
    )
    exit_code = {"Running": None, "Succeeded": 0, "Failed": 137}[phase]
    ids = {
        "containerID": f"containerd://{'c' * 64}",
        "imageID": f"example.com/main@sha256:{'e' * 64}",
    }
    conditions = (
        "PodReadyToStartContainers",
        "Initialized",
        "Ready",
        "ContainersReady",
        "PodScheduled",
    )
    timestamp = format_time(_CHANGED_AT)
    return make_pod(
        f"pod-{_PLACEHOLDERS['name']}",
        phase,
        namespace=_PLACEHOLDERS["namespace"],
        node=f"worker-{_PLACEHOLDERS['node']}",
        now=_CHANGED_AT,
        age=0,
        owner=f"{'ReplicaSet' if kind == 'running' else 'Job'}/work-{_PLACEHOLDERS['owner']}",
        reason="Evicted" if kind == "evicted" else None,
        labels=labels,
        annotations={"prometheus.io/scrape": "true", "checksum/config": "f" * 64},
        spec={
            "containers": [main | {"name": name} for name in names],
            "initContainers": [make_container("setup", {"cpu": "100m"}, command=["/bin/setup"])],
            "volumes": [
                {"name": "config", "configMap": {"name": "c"}},
                {"name": "scratch", "emptyDir": {}},
            ],
        },
        status={
            "conditions": [
                {"type": c, "status": str(exit_code is None), "lastTransitionTime": timestamp}
                for c in conditions
            ],
            "containerStatuses": [
                make_container_status(name, exit_code, _CHANGED_AT) | ids for name in names
            ],
            "initContainerStatuses": [make_container_status("setup", 0, _CHANGED_AT - 60) | ids],
            "hostIP": "192.0.2.1",
            "podIP": "192.0.2.2",
        },
    )


def _encode_protobuf_time(seconds):
    seconds = int(seconds)
    return b"\x08" + bytes(seconds >> shift & 0x7F | (shift < 28) << 7 for shift in range(0, 35, 7))


class Population:
    def __init__(self, plane, name):
        self.plane, self.size = plane, 0
        self._namespace_count, self._shapes = POPULATIONS[name]
        self._rng, self._serial, self._templates = random.Random(1), 0, {}
        plane.seed_objects(
            *(make_node(f"worker-{i:03}") for i in range(NODE_COUNT)), make_node("node-1")
        )
        plane.admin.ensure_namespaces(["backlog"])
        plane.seed_objects(*(make_namespace(f"ns-{i:04}") for i in range(self._namespace_count)))
        # A "running" pod belongs to a ReplicaSet. A "job-running" pod is a running pod of a Job.
        for kind, shape in itertools.product(
            ("running", "job-running", *FINISHED_SHARES), self._shapes
        ):
            (stored,) = plane.admin.create(_make_template(kind, shape))
            metadata = stored["metadata"]
            write_times = [
                metadata["creationTimestamp"],
                *(m["time"] for m in metadata["managedFields"]),
            ]
            placeholders = {placeholder.encode(): key for key, placeholder in _PLACEHOLDERS.items()}
            placeholders[metadata["uid"].encode()] = "uid"
            placeholders[metadata["ownerReferences"][0]["uid"].encode()] = "owner_uid"
            placeholders[_encode_protobuf_time(_CHANGED_AT)] = "changed"
            for timestamp in (_CHANGED_AT - 60, *map(parse_time, write_times)):
                placeholders[_encode_protobuf_time(timestamp)] = "created"
            pattern = b"(" + b"|".join(map(re.escape, placeholders)) + b")"
            parts = re.split(pattern, plane.etcd.get(get_storage_key(stored)))
            self._templates[kind, shape] = (
                parts,
                [placeholders[placeholder] for placeholder in parts[1::2]],
            )
            plane.admin.delete(stored)

    def expand_to(self, size):
        """Add pods up to `size`, half of them finished. Restarts the API server to load them."""
        kinds = self._rng.choices(
            list(FINISHED_SHARES), list(FINISHED_SHARES.values()), k=(size - self.size) // 2
        )
        self.plane.kill_apiserver()
        self.plane.etcd.put(
            self.clone(kind) for finished in kinds for kind in ("running", finished)
        )
        self.plane.start_apiserver()
        self.size = size

    def add_backlog(self, count):
        """Add `count` old evicted pods, which both podgc and PodGC delete first."""
        self.plane.etcd.put(self.clone("evicted", "backlog", age=10**7) for _ in range(count))

    def remove_backlog(self):
        self.remove("/registry/pods/backlog", "/api/v1/namespaces/backlog/pods")

    def remove(self, etcd_prefix, api_path):
        self.plane.etcd.delete_prefix(etcd_prefix)
        # Wait for the watch cache. KCM lists from it, and would spend minutes on deleted pods.
        cached = f"{api_path}?resourceVersion=0"
        wait_until(lambda: not self.plane.admin.list_metadata(cached), poll_interval=1)

    def count_backlog(self):
        return self.plane.etcd.count("/registry/pods/backlog")

    def allocate_serials(self, count):
        """Return `count` unused serial numbers. A serial number identifies a pod."""
        self._serial += count
        return range(self._serial - count + 1, self._serial + 1)

    def get_placeholder_values(self, kind, namespace, serial):
        """Return the names and UIDs that replace the template's placeholders for pod `serial`."""
        owner = serial // (40 if kind == "running" else 6)
        return {
            "name": f"{serial * 2654435761 % 2**36:09x}",
            "owner": f"{owner:09}",
            "namespace": namespace or f"ns-{owner % self._namespace_count:04}",
            "node": f"{self._rng.randrange(NODE_COUNT):03}",
            "app": f"{owner % 800:04}",
            "uid": str(uuid.uuid5(uuid.NAMESPACE_OID, str(serial))),
            "owner_uid": str(uuid.uuid5(uuid.NAMESPACE_URL, f"{kind == 'running'}{owner}")),
        }

    def clone(self, kind, namespace=None, age=None, serial=None):
        """Return a pod's etcd key and value. Reuse a `serial` to update the same pod."""
        changed_at = time.time() - (
            120 + self._rng.expovariate(1 / 200_000) if age is None else age
        )
        replacements = self.get_placeholder_values(
            kind, namespace, self.allocate_serials(1)[0] if serial is None else serial
        )
        values = {key: value.encode() for key, value in replacements.items()}
        values |= {
            "changed": _encode_protobuf_time(changed_at),
            "created": _encode_protobuf_time(changed_at - 60),
        }
        owner_rng = random.Random(int(replacements["owner"]))
        (shape,) = owner_rng.choices(list(self._shapes), list(self._shapes.values()))
        parts, keys = self._templates[kind, shape]
        parts = parts.copy()
        parts[1::2] = [values[key] for key in keys]
        return f"/registry/pods/{replacements['namespace']}/pod-{replacements['name']}", b"".join(
            parts
        )
