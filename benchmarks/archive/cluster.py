"""A cluster whose pods have Jobs, Events and logs, and the archives to store them in."""

import json
import random
import secrets
import time
from contextlib import ExitStack
from functools import cached_property

from obstore.store import LocalStore

from benchmarks.measure import start_podgc
from benchmarks.population import NODE_COUNT, Population
from podgc.demo.control_plane import LogServer
from podgc.demo.objects import make_container
from podgc.util.time import format_time
from tests.support.archive import Archive
from tests.support.s3 import BUCKET, S3Server

_EVENTS = {
    "Scheduled": "Successfully assigned the pod to a worker",
    "Pulled": 'Container image "example.com/main:1.4.2" already present on machine',
    "Created": "Created container: main",
    "Started": "Started container main",
}


def generate_log(size):
    """Return `size` bytes of log lines with random IDs, which gzip compresses to about a third."""
    rng, text = random.Random(1), bytearray()
    while len(text) < size:
        text += (
            f"{format_time(1_700_000_000 + len(text) // 900)} INFO request done "
            f"trace={rng.getrandbits(128):032x} item={rng.randrange(10**6)} "
            f"seconds={rng.random():.4f}\n"
        ).encode()
    return bytes(text[:size])


DEFAULT_LOG = generate_log(10_000)


class ArchiveCluster(ExitStack):
    """Pods are spread over 60 namespaces. Each has one init container and one app container."""

    def __init__(self, plane):
        super().__init__()
        self.plane, self.population = plane, Population(plane, "uniform")
        self.kubelet = self.enter_context(LogServer(plane, None))
        plane.seed_objects(*(self.kubelet.make_node(f"worker-{i:03}") for i in range(NODE_COUNT)))

    @cached_property
    def s3(self):
        return self.enter_context(S3Server())

    def create_directory_archive(self):
        path = self.plane.directory / f"archive-{secrets.token_hex(4)}"
        return Archive(str(path), objects=LocalStore(path, mkdir=True))

    def create_s3_archive(self):
        prefix = secrets.token_hex(4)
        return Archive(
            f"s3://{BUCKET}/{prefix}", self.s3.get_environment(), self.s3.create_client(prefix)
        )

    def create_archives(self):
        return {"a directory": self.create_directory_archive(), "S3": self.create_s3_archive()}

    def start_podgc(self, archive, *flags):
        return start_podgc(self.plane, *archive.flags, *flags, env=archive.environment)

    def clear(self):
        self.kubelet.log_handler = lambda _: DEFAULT_LOG
        self.kubelet.requests.clear()
        for resource in ("events", "jobs"):
            self.plane.etcd.delete_prefix(f"/registry/{resource}")
        self.population.remove("/registry/pods", "/api/v1/pods")

    def get_identity(self, serial):
        """Return the namespace, name and UID of pod `serial`."""
        values = self.population.get_placeholder_values("succeeded", None, serial)
        return values["namespace"], f"pod-{values['name']}", values["uid"]

    def start_pods(self, count):
        """Create `count` running pods with their Jobs and Events. Return their serial numbers."""
        serials = self.population.allocate_serials(count)
        self.plane.etcd.put(dict(p for s in serials for p in self.iter_related_objects(s)).items())
        self.plane.etcd.put(self.population.clone("job-running", age=60, serial=s) for s in serials)
        return serials

    def finish_pods(self, serials, age=0):
        self.plane.etcd.put(self.population.clone("succeeded", age=age, serial=s) for s in serials)

    def iter_related_objects(self, serial):
        """Yield the etcd (key, value) pairs of the Job and Events of pod `serial`."""
        namespace, name, uid = self.get_identity(serial)

        def encode_object(version, kind, object_name, **fields):
            metadata = {"namespace": namespace, "name": object_name, "uid": f"uid-{object_name}"}
            item = {"apiVersion": version, "kind": kind, "metadata": metadata, **fields}
            return f"/registry/{kind.lower()}s/{namespace}/{object_name}", json.dumps(item).encode()

        job = f"work-{self.population.get_placeholder_values('succeeded', None, serial)['owner']}"
        template = {"spec": {"containers": [make_container("main")], "restartPolicy": "Never"}}
        yield encode_object("batch/v1", "Job", job, spec={"completions": 6, "template": template})
        pod_reference = {"kind": "Pod", "namespace": namespace, "name": name, "uid": uid}
        event_fields = {
            "involvedObject": pod_reference,
            "type": "Normal",
            "lastTimestamp": format_time(time.time()),
        }
        for reason, message in _EVENTS.items():
            yield encode_object(
                "v1",
                "Event",
                f"{name}.{reason.lower()}",
                reason=reason,
                message=message,
                **event_fields,
            )
