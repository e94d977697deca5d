"""Seeded pods and nodes that fill every field that podgc reads, often with edge values."""

import random

from podgc.model import SelectorKeys

SELECTOR_KEYS = SelectorKeys(labels=frozenset({"app"}), annotations=frozenset({"note"}))
# `inject_protobuf_only_values` replaces these with values that JSON cannot represent.
_TEXT_PLACEHOLDER, _TIME_PLACEHOLDER = "~~~~", "9000-01-01T00:00:00Z"
_TIME_PLACEHOLDER_SECONDS = 221845392000
_INVALID_UTF8 = (b"a\xffb\xfe", b"\xe2\x82ab", b"\xf0\x9f\x98a", b"\xed\xa0\x80a", b"ab\xc0\x80")
_EDGE_TIMES = (
    None,
    "0000-06-01T00:00:00Z",
    "0001-01-01T00:00:00Z",
    "1969-12-31T23:59:59Z",
    "1970-01-01T00:00:00Z",
    "1970-12-31T23:59:59Z",
    "1971-01-01T00:00:00Z",
    "9999-12-31T23:59:59Z",
    "9999-12-31T23:59:59-12:00",
    _TIME_PLACEHOLDER,
)
_EDGE_TEXTS = ("", 'é\n"<\U0001f600\0', "long " * 60, _TEXT_PLACEHOLDER)
_CONTAINERS = ("main", "helper", "istio-proxy")
_CONDITIONS = ("Ready", "ContainersReady", "DisruptionTarget", "Initialized", "PodScheduled")


def encode_varint(number):
    return (
        bytes([number])
        if number < 128
        else bytes([number % 128 + 128]) + encode_varint(number >> 7)
    )


def inject_protobuf_only_values(stored, index):
    """Replace the placeholders in `stored` with invalid UTF-8 and times after the year 9999."""
    stored = stored.replace(_TEXT_PLACEHOLDER.encode(), _INVALID_UTF8[index % len(_INVALID_UTF8)])
    return stored.replace(encode_varint(_TIME_PLACEHOLDER_SECONDS), encode_varint(4 * 10**12))


class RandomObjectFactory:
    def __init__(self, seed):
        self._rng = random.Random(seed)

    def make_pod(self, name):
        spec = self._sample_fields(
            nodeName=self._make_text("node-1", "gone"),
            restartPolicy=self._choose("Always", "Never", "Never", "OnFailure"),
            initContainers=[self._make_container(name) for name in self._sample(("setup", "side"))],
            volumes=[self._make_volume(name) for name in self._sample(("data", "scratch"))],
            schedulingGates=self._choose([], [], [{"name": "queue"}]),
            overhead=self._make_quantities(),
            securityContext=self._choose({}, {"runAsUser": 1}, {"fsGroup": 0}, {"fsGroup": 1000}),
            resources=self._choose(None, {}, {"requests": self._make_quantities()}),
        )
        spec["containers"] = [
            self._make_container(name) for name in self._sample(_CONTAINERS) or ["main"]
        ]
        status = self._sample_fields(
            phase=self._make_text("Succeeded", "Failed", "Running", "Pending"),
            conditions=self._make_conditions(),
            reason=self._make_text("", "Evicted", "NodeLost", "OutOfcpu"),
            message=self._make_text("", "Pod was rejected: no room"),
            startTime=self._make_time(),
            containerStatuses=[self._make_status(name) for name in self._sample(_CONTAINERS)],
            initContainerStatuses=[
                self._make_status(name) for name in self._sample(("setup", "side"))
            ],
            ephemeralContainerStatuses=[
                self._make_status(name) for name in self._sample(("debugger",))
            ],
            nominatedNodeName=self._choose(None, None, self._make_text("node-1")),
        )
        metadata = self._make_metadata(name) | {"namespace": self._choose("default", "kube-system")}
        return self._make_object("Pod", metadata, spec, status)

    def make_node(self, name):
        keys = self._sample(("node.kubernetes.io/out-of-service", self._make_text("other")))
        spec = self._sample_fields(taints=[{"key": key, "effect": "NoExecute"} for key in keys])
        status = self._sample_fields(conditions=self._make_conditions())
        return self._make_object("Node", self._make_metadata(name), spec, status)

    def make_event(self, name):
        metadata = self._make_metadata(name) | {"namespace": "default"}
        return {"apiVersion": "v1", "kind": "Event", "metadata": metadata} | self._sample_fields(
            involvedObject=self._sample_fields(uid=self._make_text("uid-1")),
            reason=self._make_text("Killing"),
            message=self._make_text("Stopping container"),
            type=self._choose("Normal", "Warning"),
            count=self._choose(0, 1, 7),
            lastTimestamp=self._make_time(),
            eventTime=self._choose(None, "2026-03-10T10:00:10.000000Z"),
        )

    def _make_object(self, kind, metadata, spec, status):
        parts = {"metadata": metadata, "spec": spec, "status": status}
        return {"apiVersion": "v1", "kind": kind, **parts}

    def _make_metadata(self, name):
        values = {
            "podgc/keep": self._choose("true", "false"),
            "podgc/ttl": self._make_text("1h"),
            "kubernetes.io/config.mirror": "",
            "app.kubernetes.io/instance": "shop",
            "app": self._make_text("web"),
            "note": self._make_text("hello"),
            self._make_text("key"): "value",
        }
        return {"name": name, "uid": f"uid-of-{name}"} | self._sample_fields(
            generation=self._choose(0, 1, 7, -1, 2**62),
            creationTimestamp=self._make_time(),
            deletionTimestamp=self._choose(None, None, self._make_time()),
            deletionGracePeriodSeconds=self._choose(0, 30, -5),
            labels={key: values[key] for key in self._sample(list(values))},
            annotations={key: values[key] for key in self._sample(list(values))},
            finalizers=self._sample(("batch.kubernetes.io/job-tracking", self._make_text("a.b/c"))),
            ownerReferences=[
                self._make_owner(kind) for kind in self._sample(("Job", "Pod", "Workflow"))
            ],
            managedFields=[
                self._make_managed_fields(part) for part in self._sample(("", "status", "status"))
            ],
        )

    def _make_owner(self, kind):
        return self._sample_fields(
            apiVersion=self._make_text("v1", "batch/v1"),
            kind=kind,
            name=self._make_text("parent"),
            uid=self._make_text("uid-1", "uid-2"),
            controller=self._choose(True, False),
            blockOwnerDeletion=self._choose(True, False),
        )

    def _make_managed_fields(self, subresource):
        return self._sample_fields(
            manager=self._make_text("kubelet", "argocd-controller"),
            operation="Update",
            subresource=subresource,
            time=self._make_time(),
            fieldsType="FieldsV1",
            fieldsV1={"f:status": {self._choose("f:phase", "f:podIP"): {}}},
        )

    def _make_container(self, name):
        exit_codes = {
            "operator": self._choose("In", "NotIn"),
            "values": self._sample((0, 1, -1, 42)),
        }
        rule = {"action": self._choose("Restart", "RestartAllContainers"), "exitCodes": exit_codes}
        return {"name": name, "image": "example.com/image"} | self._sample_fields(
            restartPolicy=self._choose(None, "Always", "Never", "OnFailure"),
            restartPolicyRules=self._sample((rule, {})),
            resources=self._sample_fields(
                requests=self._make_quantities(), limits=self._make_quantities()
            ),
        )

    def _make_volume(self, name):
        return {"name": name} | self._choose(
            {"emptyDir": {}},
            {"persistentVolumeClaim": {"claimName": self._make_text("claim")}},
            {"ephemeral": {"volumeClaimTemplate": {"spec": {}}}},
        )

    def _make_quantities(self):
        names = self._sample(("cpu", "memory", "nvidia.com/gpu", self._make_text("disk") + "/gpu"))
        return {name: self._choose("0", "250m", "1.5", "2Gi", "1e3", "-1", 3) for name in names}

    def _make_conditions(self):
        return [
            self._sample_fields(
                type=kind,
                status=self._make_text("True", "True", "False"),
                reason=self._make_text("SchedulingGated", "PreemptionByScheduler"),
                lastTransitionTime=self._make_time(),
                lastProbeTime=self._make_time(),
            )
            for kind in self._sample(_CONDITIONS)
        ]

    def _make_status(self, name):
        return {"name": name} | self._sample_fields(
            ready=self._choose(True, False),
            started=self._choose(True, False),
            restartCount=self._choose(0, 2, 3, -1, 2**31 - 1),
            state=self._make_state(),
            lastState=self._make_state(),
            allocatedResources=self._make_quantities(),
            resources=self._choose(None, {}, {"requests": self._make_quantities()}),
        )

    def _make_state(self):
        terminated = self._sample_fields(
            exitCode=self._choose(0, 0, 1, 137, -1, -(2**31)),
            signal=self._choose(0, 9, -9),
            reason=self._make_text("", "Completed", "Error", "OOMKilled"),
            message=self._make_text("", "disk full"),
            startedAt=self._make_time(),
            finishedAt=self._make_time(),
        )
        states = {
            "waiting": self._sample_fields(
                reason=self._make_text("CrashLoopBackOff", "PodInitializing"),
                message=self._make_text("back-off 20s restarting", "back-off 5m0s restarting"),
            ),
            "running": self._sample_fields(startedAt=self._make_time()),
            "terminated": terminated,
        }
        chosen = self._choose([], *([name] for name in states), ["terminated"], list(states))
        return {name: self._choose({}, *[states[name]] * 5) for name in chosen}

    def _make_time(self):
        typical = f"2026-03-{self._rng.randint(10, 28)}T10:00:{self._rng.randint(10, 59)}Z"
        return self._choose(*_EDGE_TIMES) if self._rng.random() < 0.15 else typical

    def _make_text(self, *typical):
        return self._choose(*(_EDGE_TEXTS if self._rng.random() < 0.15 else typical))

    def _choose(self, *choices):
        return self._rng.choice(choices)

    def _sample(self, choices):
        return self._rng.sample(choices, self._rng.randint(0, len(choices)))

    def _sample_fields(self, **fields):
        return {key: value for key, value in fields.items() if self._rng.random() < 0.85}
