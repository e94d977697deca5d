"""Measures the delay from when a pod becomes due until a watch reports its deletion."""

import json
import random
import statistics
import threading
import time

import urllib3

from benchmarks.measure import print_result
from podgc.demo.objects import make_node, make_pod
from podgc.demo.processes import wait_until

QUARANTINE_SECONDS = 40
CAPS = {"owner-cap": 200, "namespace-cap": 1000}
ANNOTATED_NAMESPACE = "annotated"
_PROBE_LABELS = {"probe": "yes"}


class Probes:
    """Triggers deletions. `exceed_cap` and each `create_*` method return (pod name, due time)."""

    def __init__(self, plane):
        self._plane, self._serial, self.removed_at = plane, 0, {}
        plane.seed_objects(make_node("off", ready=False, out_of_service=True))
        version = plane.admin.request("GET", "/api/v1/pods?limit=1")["metadata"]["resourceVersion"]
        stream = urllib3.PoolManager(ca_certs=str(plane.ca_file)).request(
            "GET",
            f"{plane.url}/api/v1/pods?watch=1&labelSelector=probe&resourceVersion={version}",
            headers={"Authorization": f"Bearer {plane.tokens['admin']}"},
            preload_content=False,
        )
        threading.Thread(target=self._watch, args=[stream], daemon=True).start()
        self._filled_caps = {}

    def _watch(self, stream):
        try:
            for event in map(json.loads, stream):
                metadata, phase = event["object"]["metadata"], event["object"]["status"]["phase"]
                if event["type"] == "DELETED" or (metadata.get("finalizers") and phase == "Failed"):
                    self.removed_at.setdefault(metadata["name"], time.time())
        except urllib3.exceptions.HTTPError:
            return  # The API server was stopped.

    def _make_pod(self, phase="Succeeded", **fields):
        self._serial += 1
        return make_pod(f"probe-{self._serial:05}", phase, labels=_PROBE_LABELS, **fields)

    def _seed_pod(self, item):
        timestamp = time.time()
        self._plane.seed_objects(item)
        return item["metadata"]["name"], timestamp

    def fill_cap(self, rule, count):
        """Fill the cap `rule` with `count` pods. Each `exceed_cap` call makes the oldest due."""
        fields = {
            "terminated": {"phase": "Failed", "reason": "Evicted"},
            "owner-cap": {"owner": "Job/capped", "namespace": "owned"},
            "namespace-cap": {"namespace": "capped"},
        }[rule]
        pods = [self._make_pod(age=10**8 - i, **fields) for i in range(count)]
        self._plane.seed_objects(*pods)
        self._filled_caps[rule] = fields, iter(item["metadata"]["name"] for item in pods)

    def exceed_cap(self, rule):
        fields, names = self._filled_caps[rule]
        return next(names), self._seed_pod(self._make_pod(age=100, **fields))[1]

    def create_expiring_pod(self):
        finished = int(time.time()) - 100
        ttl = {"podgc/ttl": f"{time.time() - finished + 2:.3f}s"}
        name, timestamp = self._seed_pod(self._make_pod(now=finished, age=0, annotations=ttl))
        return name, timestamp + 2

    def create_out_of_service_pod(self):
        return self._seed_pod(self._make_pod("Running", node="off", grace=30))

    def create_unscheduled_pod(self):
        return self._seed_pod(
            self._make_pod("Pending", node=None, grace=0, finalizers=["example.com/hold"])
        )

    def create_orphaned_pod(self):
        name, timestamp = self._seed_pod(self._make_pod("Running", node=f"gone-{self._serial}"))
        return name, timestamp + QUARANTINE_SECONDS

    def measure_keep_removal_delay(self):
        """Remove the Namespace's `podgc/keep`, and return the seconds until its pod is deleted."""

        def annotate(keep):
            annotations = {"metadata": {"annotations": {"podgc/keep": keep}}}
            self._plane.admin.request(
                "PATCH", f"/api/v1/namespaces/{ANNOTATED_NAMESPACE}", annotations
            )

        annotate("true")
        time.sleep(2)
        name, _ = self._seed_pod(
            self._make_pod(namespace=ANNOTATED_NAMESPACE, annotations={"podgc/ttl": "0"})
        )
        time.sleep(random.uniform(1, 2))
        if name in self.removed_at:
            raise RuntimeError("pod was deleted although its Namespace had podgc/keep for 2 s")
        timestamp = time.time()
        annotate(None)
        return wait_until(lambda: self.removed_at.get(name)) - timestamp

    def measure_delays(self, triggers, count, seconds):
        """Call each trigger `count` times over about `seconds`. Return the delays by rule."""
        rng, due = random.Random(2), {rule: [] for rule in triggers}
        for _ in range(count):
            for rule, trigger in triggers.items():
                time.sleep(rng.uniform(0, 2 * seconds / count / len(triggers)))
                due[rule].append(trigger())
        names = {name for pairs in due.values() for name, _ in pairs}
        wait_until(lambda: names <= self.removed_at.keys(), 300)
        return {
            rule: [self.removed_at[n] - timestamp for n, timestamp in pairs]
            for rule, pairs in due.items()
        }


def print_delays(program, delays):
    for rule, samples in delays.items():
        p99 = statistics.quantiles(samples, n=100, method="inclusive")[-1]
        summary = f"median {statistics.median(samples):.3f} s, p99 {p99:.3f} s, n={len(samples)}"
        print_result(f"Due to deleted, {program}, {rule}", summary)
