"""Records every pod, node, Job and Namespace change directly from etcd, bypassing the faults."""

import json
import threading
import time
from base64 import b64decode, b64encode
from dataclasses import dataclass

import urllib3

from podgc.demo.processes import wait_until
from tests.chaos import states

# The API server must store JSON, or the values in etcd could not be read.
APISERVER_FLAGS = ("--storage-media-type=application/json",)
_SYNC_MARKER_KEY = "/soak/marker"
# The resource segment of each kind's etcd keys.
POD, NODE, JOB, NAMESPACE = "pods", "minions", "jobs", "namespaces"
_PARSERS = {
    POD: states.parse_pod,
    NODE: states.parse_node,
    JOB: states.parse_job_uid,
    NAMESPACE: states.parse_namespace_keep,
}


@dataclass(frozen=True, slots=True)
class Change:
    revision: int
    # The time at which the watch delivered the change, which is never before it happened.
    observed_at: float
    kind: str
    # `namespace/name`, or the name alone.
    key: str
    # None when the object was removed.
    state: object


class History:
    def __init__(self, etcd):
        self.changes = []
        self.pod_count = self.pods_removed = 0
        self._etcd = etcd
        self._marker, self._latest = None, {}

    def __enter__(self):
        all_keys = b64encode(b"\0").decode()
        request = {"create_request": {"key": all_keys, "range_end": all_keys}}
        self._stream = urllib3.PoolManager().request(
            "POST", f"{self._etcd.url}/v3/watch", json=request, preload_content=False
        )
        self._reader = threading.Thread(target=self._read, daemon=True)
        self._reader.start()
        return self

    def __exit__(self, *_):
        self._stream.shutdown()
        self._reader.join()

    def sync(self):
        """Block until every change made so far has been recorded."""
        marker = str(time.monotonic()).encode()
        self._etcd.put([(_SYNC_MARKER_KEY, marker)])
        wait_until(lambda: self._marker == marker)

    def drop_deleted_objects(self):
        """Keep only the last change of each existing object. Nothing may write concurrently."""
        self.sync()
        self.changes = [change for change in self._latest.values() if change.state]

    def get_latest(self, kind, key):
        change = self._latest.get((kind, key))
        return change and change.state

    def _read(self):
        try:
            for line in self._stream:
                for event in json.loads(line)["result"].get("events", ()):
                    self._record(event["kv"])
        except urllib3.exceptions.ProtocolError:
            pass  # Closed by __exit__. If the stream ends earlier, `sync` times out.

    def _record(self, stored):
        key, value = b64decode(stored["key"]).decode(), b64decode(stored.get("value", ""))
        if key == _SYNC_MARKER_KEY:
            self._marker = value
        elif (kind := key.removeprefix("/registry/").partition("/")[0]) in _PARSERS:
            state = _PARSERS[kind](json.loads(value)) if value else None
            if kind == POD and state is None:
                self.pod_count -= 1
                self.pods_removed += 1
            elif kind == POD and stored["create_revision"] == stored["mod_revision"]:
                self.pod_count += 1
            name = key.split("/", 3)[3]
            change = Change(int(stored["mod_revision"]), time.time(), kind, name, state)
            self.changes.append(change)
            self._latest[kind, name] = change
