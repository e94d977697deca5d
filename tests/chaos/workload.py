"""Simulates the users, controllers and kubelets of a busy cluster, bypassing the fault proxy.

A pod's key is `namespace/name`.
"""

import contextlib
import json
import time

from podgc.demo.objects import make_node, make_pod
from tests.chaos.policy import (
    GANG_KIND,
    LONG_MIN_AGE_LABELS,
    NO_OWNER_WAIT_LABELS,
    OVERRIDE_KIND,
    UNTRUSTED_KIND,
)
from tests.chaos.states import MIRROR_ANNOTATION
from tests.chaos.stuck_workload import StuckWorkload
from tests.support.control_plane import AdminError, get_object_path, get_storage_key
from tests.support.objects import add_owner, make_namespace

STABLE_NODE = "node-1"
NEVER_EXPIRES = {"podgc/ttl": "never"}
MIRROR_ANNOTATIONS = {MIRROR_ANNOTATION: "hash"}
# Pods of an owner that podgc does not know: three are exempt from TTLs, and four are not.
_UNKNOWN_OWNER_VARIANTS = (
    (UNTRUSTED_KIND, {}),
    (UNTRUSTED_KIND, {"annotations": NEVER_EXPIRES}),
    (OVERRIDE_KIND, {"labels": LONG_MIN_AGE_LABELS}),
    (OVERRIDE_KIND, {}),
    (UNTRUSTED_KIND, {"annotations": {"podgc/ttl": "4s"}}),
    (UNTRUSTED_KIND, {"labels": NO_OWNER_WAIT_LABELS}),
    (UNTRUSTED_KIND, {"spec": {"restartPolicy": "Always"}}),
)
_SPOT_NODES = [f"spot-{number}" for number in range(4)]
# The workload sets and removes `podgc/keep` on this Namespace at random.
KEEP_NAMESPACE = "keep-toggled"
_POD_COUNTS = {"default": 16, "busy": 32, "quiet": 12, KEEP_NAMESPACE: 8}
# Few names, so that each is soon reused.
_POD_KEYS = [f"{ns}/pod-{number}" for ns, count in _POD_COUNTS.items() for number in range(count)]


class Workload:
    def __init__(self, plane, history, run_log, rng):
        self.admin, self.rng = plane.admin, rng
        self._plane, self._history, self._run_log = plane, history, run_log
        self.created_count = 0
        # Extra status fields for each new node.
        self.node_status = {}
        self._node_creation_times = {}
        self.admin.ensure_namespaces(_POD_COUNTS)
        self.stuck = StuckWorkload(self, history, rng, ("default", "busy", KEEP_NAMESPACE))

    def run_step(self):
        self.stuck.run_step()
        draw = self.rng.random()
        if draw < 0.04:
            self._mutate_node(self.rng.choice(_SPOT_NODES))
        elif draw < 0.05:
            self.set_namespace_keep(is_kept=draw < 0.045)
        else:
            self._mutate_pod(self.rng.choice(_POD_KEYS), self.rng.random())

    def run_final_step(self):
        """Clear what would otherwise block deletions forever after the last step."""
        self.set_namespace_keep(is_kept=False)
        self.stuck.record_successes()

    def set_namespace_keep(self, name=KEEP_NAMESPACE, *, is_kept):
        metadata = {"annotations": {"podgc/keep": "true" if is_kept else None}}
        self.admin.request("PATCH", get_object_path(make_namespace(name)), {"metadata": metadata})

    def get(self, target):
        with _ignore_conflicts():
            return self.admin.get(target)
        return None

    def seed_objects(self, *pods):
        """Store `pods`, whose names must not be in use."""
        self._plane.seed_objects(*pods, one_by_one=True)
        self.created_count += len(pods)

    def seed_without_namespace(self, new_pod):
        """Store `new_pod` without creating its Namespace, as if that event had yet to arrive."""
        self._plane.etcd.put([(get_storage_key(new_pod), json.dumps(new_pod).encode())])
        self.created_count += 1

    def start_pod(self, key, driver=None, **options):
        manifest = _make_pod(key, "Pending", **options)
        if driver:
            add_owner(driver, manifest)
        with _ignore_conflicts():
            created_pod = self.admin.request(
                "POST", get_object_path(manifest).rpartition("/")[0], manifest
            )
            self.created_count += 1
            if options.get("node", STABLE_NODE):
                self._patch(
                    created_pod, "/status", status=_make_pod(key, "Running", age=0)["status"]
                )

    def finish_pod(self, key, phase="Succeeded", *, age=0, reason=None):
        live = self.get(_make_pod(key))
        if live and live["status"]["phase"] == "Running":
            status = _make_pod(key, phase, age=age, reason=reason)["status"]
            with _ignore_conflicts():
                self._patch(live, "/status", status=status)

    def toggle_keep(self, key):
        if live := self.get(_make_pod(key)):
            is_kept = "podgc/keep" in live["metadata"].get("annotations", {})
            with _ignore_conflicts():
                self._patch(live, annotations={"podgc/keep": None if is_kept else "true"})

    def patch_pod(self, key, status=None, **metadata):
        live = self.get(_make_pod(key))
        if live and "deletionTimestamp" not in live["metadata"]:
            with _ignore_conflicts():
                self._patch(live, "/status" if status else "", status, **metadata)

    def remove_pod(self, key):
        live = self.get(_make_pod(key))
        if not live:
            return
        with _ignore_conflicts():
            if not live["metadata"].get("finalizers"):
                self._delete(live, grace=0)
            elif live["metadata"].get("deletionGracePeriodSeconds") == 0:
                self._patch(live, finalizers=None)
            else:
                self._record_revision(live, self._delete(live, grace=0))
                return
            self._run_log.removed_uids.add(live["metadata"]["uid"])

    def replace_pod(self, key, **options):
        self.remove_pod(key)
        self.start_pod(key, **options)

    def add_node(self, manifest):
        name = manifest["metadata"]["name"]
        if name not in self._node_creation_times:
            self.admin.create(manifest | {"status": manifest["status"] | self.node_status})
            self._node_creation_times[name] = time.time()

    def remove_node(self, name):
        self._run_log.node_lifetimes[name].append(
            (self._node_creation_times.pop(name), time.time())
        )
        self.admin.delete(make_node(name))

    def _mutate_pod(self, key, draw):
        live = self.get(_make_pod(key))
        if not live:
            self._start_random_pod(key, draw)
        elif draw < 0.1:
            self.toggle_keep(key)
        elif draw < 0.2:
            self.replace_pod(key)
        elif not live["spec"].get("nodeName") or "deletionTimestamp" in live["metadata"]:
            if draw < 0.6:
                self.remove_pod(key)
        elif live["spec"]["nodeName"] != STABLE_NODE and draw < 0.7:
            if live["status"]["phase"] == "Running":
                with _ignore_conflicts():
                    self._record_revision(live, self._delete(live, grace=3600))
        elif draw < 0.8:
            # Some kubelets report late.
            self.finish_pod(key, age=30 if draw < 0.35 else 0)
        else:
            self.finish_pod(key, "Failed", reason="Evicted" if draw < 0.85 else None)

    def _start_random_pod(self, key, draw):
        is_on_spot_node = self.rng.random() < 0.35
        node_name = self.rng.choice(_SPOT_NODES) if is_on_spot_node else STABLE_NODE
        variant_draw = self.rng.random()
        if variant_draw < 0.2:
            kind, options = self.rng.choice(_UNKNOWN_OWNER_VARIANTS)
            self.start_pod(
                key, node=node_name, owner=f"{kind}/run-{self.rng.randrange(8)}", **options
            )
        elif variant_draw < 0.23:
            self.start_pod(key, node=node_name, annotations=MIRROR_ANNOTATIONS)
        elif variant_draw < 0.27:
            # The state that an interrupted delete leaves.
            annotations = NEVER_EXPIRES if draw < 0.3 else None
            self.seed_objects(_make_pod(key, age=0, grace=0, annotations=annotations))
        elif draw < 0.25:
            self.start_pod(key, owner="Job/nightly", annotations=NEVER_EXPIRES)
        elif draw < 0.3:
            self.start_pod(key, node=None, finalizers=["example.com/hold"])
        elif draw < 0.45:
            self.start_pod(
                key, node=node_name, owner=f"{GANG_KIND}/training-{self.rng.randrange(2)}"
            )
        elif draw < 0.6:
            namespace = key.partition("/")[0]
            driver_key = f"{namespace}/pod-{self.rng.randrange(_POD_COUNTS[namespace])}"
            self.start_pod(key, node=node_name, driver=self.get(_make_pod(driver_key)))
        else:
            self.start_pod(key, node=node_name, annotations=NEVER_EXPIRES if draw < 0.75 else None)

    def _mutate_node(self, name):
        should_remove = self.rng.random() < 0.5
        live = self.get(make_node(name))
        if not live:
            self.add_node(make_node(name))
        elif should_remove:
            self.remove_node(name)
        else:
            is_ready = live["status"]["conditions"][0]["status"] == "True"
            updated = make_node(name, ready=not is_ready, out_of_service=is_ready)
            self.admin.request("PATCH", get_object_path(live), {"spec": updated["spec"]})
            self.admin.set_status(live, updated["status"])

    # Every write has a resourceVersion precondition, so that it cannot mask a write by podgc.
    def _patch(self, live, subresource="", status=None, **metadata):
        metadata["resourceVersion"] = live["metadata"]["resourceVersion"]
        body = {"metadata": metadata} | ({"status": status} if status else {})
        response = self.admin.request("PATCH", get_object_path(live) + subresource, body)
        self._record_revision(live, response)
        # The API server removes a pod whose delete is incomplete at its next update.
        previous = live["metadata"]
        if previous.get("deletionGracePeriodSeconds") == 0 and not previous.get("finalizers"):
            self._run_log.removed_uids.add(previous["uid"])

    def _delete(self, live, grace):
        preconditions = {"resourceVersion": live["metadata"]["resourceVersion"]}
        body = {"gracePeriodSeconds": grace, "preconditions": preconditions}
        return self.admin.request("DELETE", get_object_path(live), body)

    def _record_revision(self, live, response):
        # A no-op write returns the previous resourceVersion, which may be from a write by podgc.
        version = response["metadata"]["resourceVersion"]
        if version != live["metadata"]["resourceVersion"]:
            self._run_log.revisions.add(int(version))


def _make_pod(key, *args, **options):
    namespace, name = key.split("/")
    return make_pod(name, *args, namespace=namespace, **options)


@contextlib.contextmanager
def _ignore_conflicts():
    """Suppress 404 and 409, which occur when podgc changes or deletes the pod first."""
    try:
        yield
    except AdminError as error:
        if error.code not in (404, 409):
            raise
