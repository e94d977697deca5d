"""Simulates the kubelets, Job controller and users that create and change stuck pods."""

import contextlib
import heapq
import itertools
import time
from functools import partial

from podgc.demo.objects import make_container, make_container_status, make_node
from tests.chaos import stuck_cases
from tests.chaos.history import POD
from tests.chaos.policy import JOB_TRACKING_FINALIZER, MAX_LEAD_SECONDS
from tests.support.control_plane import AdminError

_POD_LIFETIME_SECONDS = 12
_JOB_SPEC = {
    "template": {"spec": {"restartPolicy": "Never", "containers": [make_container("main")]}}
}


class StuckWorkload:
    def __init__(self, workload, history, rng, namespaces):
        self._workload, self._admin, self._history = workload, workload.admin, history
        self._rng, self._namespaces = rng, namespaces
        self._pending_cases, self._sequence = [], itertools.count()
        # A heap of (due time, sequence number, callback).
        self._timers = []
        # The keys of the pods whose success the Job controller has not yet recorded.
        self._tracked = set()

    def run_step(self):
        if not self._pending_cases:
            self._pending_cases = [*stuck_cases.REMEDIABLE_CASES, *stuck_cases.RETAINED_CASES]
            self._rng.shuffle(self._pending_cases)
        draw = self._rng.random()
        if draw < 0.15:
            self._start_case(self._pending_cases.pop())
        elif draw < 0.17:
            self.set_ready(self._rng.choice(stuck_cases.FLAKY_NODES), ready=draw < 0.158)
        while self._timers and self._timers[0][0] <= time.time():
            heapq.heappop(self._timers)[2]()
        self.record_successes(probability=0.05)

    def record_successes(self, probability=1):
        """Remove the tracking finalizer from pods marked as succeeded, as the Job controller does.

        In 30% of the cases, the kubelet first resets the phase to Running.
        """
        for key in sorted(self._tracked):
            pod = self._history.get_latest(POD, key)
            if pod and pod.is_marked_succeeded and self._rng.random() < probability:
                if JOB_TRACKING_FINALIZER not in pod.finalizers:
                    self._tracked.remove(key)
                    continue
                if self._rng.random() < 0.3:
                    self._workload.patch_pod(key, status={"phase": "Running"})
                self._workload.patch_pod(key, finalizers=None)

    def seed_pod(self, case, key, overdue_seconds=0, **options):
        namespace, name = key.split("/")
        pod = case(overdue_seconds, name=name, namespace=namespace, **options)
        for owner in pod["metadata"].get("ownerReferences", ()):
            if f"{owner['kind']}/{owner['name']}" == stuck_cases.OWN_JOB:
                owner |= {"name": name, "uid": self._replace_job(key)}
        node_name = pod["spec"].get("nodeName")
        if node_name in (*stuck_cases.FLAKY_NODES, stuck_cases.DOWN_NODE):
            self._workload.add_node(make_node(node_name, ready=False))
        self._workload.seed_objects(pod)
        if case is stuck_cases.SUCCEEDED_WITH_SIDECAR:
            self._tracked.add(key)
        return pod

    def set_ready(self, name, *, ready):
        self._workload.add_node(make_node(name, ready=ready))
        self._admin.set_status(make_node(name), make_node(name, ready=ready)["status"])

    def remove_pod(self, key):
        self._tracked.discard(key)
        self._remove_job(key)
        # With finalizers, the first call only starts the deletion, and the second removes them.
        self._workload.remove_pod(key)
        self._workload.remove_pod(key)

    def _start_case(self, case):
        rng = self._rng
        key = f"{rng.choice(self._namespaces)}/stuck-{next(self._sequence)}"
        lead_seconds = rng.uniform(0, MAX_LEAD_SECONDS)
        pod = self.seed_pod(case, key, overdue_seconds=-lead_seconds)
        draw, near_due_seconds = rng.random(), lead_seconds + rng.uniform(-1.5, 0.3)
        if case in stuck_cases.REMEDIABLE_CASES and draw < 0.15:
            self._schedule(near_due_seconds, self._workload.toggle_keep, key)
            if draw < 0.07:
                self._schedule(lead_seconds + 3, self._workload.toggle_keep, key)
        elif case in stuck_cases.REMEDIABLE_CASES and draw < 0.35:
            self._schedule(near_due_seconds, self._simulate_recovery, key, pod)
        if "deletionTimestamp" in pod["metadata"] and rng.random() < 0.7:
            # A replacement Job has the same name but another UID, so it does not own the pod.
            end_job = rng.choice([self._remove_job, self._replace_job])
            if JOB_TRACKING_FINALIZER in pod["metadata"]["finalizers"]:
                self._schedule(rng.uniform(0, lead_seconds + 1), end_job, key)
        self._schedule(_POD_LIFETIME_SECONDS, self.remove_pod, key)

    def _simulate_recovery(self, key, pod):
        if "deletionTimestamp" in pod["metadata"]:
            if pod["spec"]["nodeName"] in stuck_cases.FLAKY_NODES:
                self.set_ready(pod["spec"]["nodeName"], ready=True)
        elif "nodeName" in pod["spec"] and len(pod["spec"]["containers"]) == 1:
            now, inits = time.time(), pod["spec"]["initContainers"]
            status = {
                "phase": "Running",
                "containerStatuses": [make_container_status("main", None, now)],
                "initContainerStatuses": [make_container_status(c["name"], 0, now) for c in inits],
            }
            self._workload.patch_pod(key, status=status)

    def _schedule(self, seconds, action, *args):
        entry = time.time() + seconds, next(self._sequence), partial(action, *args)
        heapq.heappush(self._timers, entry)

    def _replace_job(self, key):
        self._remove_job(key)
        path, _, name = _get_job_path(key).rpartition("/")
        job = self._admin.request("POST", path, {"metadata": {"name": name}, "spec": _JOB_SPEC})
        return job["metadata"]["uid"]

    def _remove_job(self, key):
        with contextlib.suppress(AdminError):
            self._admin.request("DELETE", _get_job_path(key), {"propagationPolicy": "Background"})


def _get_job_path(key):
    return "/apis/batch/v1/namespaces/{}/jobs/{}".format(*key.split("/"))
