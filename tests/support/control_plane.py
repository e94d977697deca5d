"""The demo's control plane, extended with what only tests and benchmarks need."""

import json
from base64 import b64decode
from concurrent.futures import ThreadPoolExecutor

from podgc.demo import binaries
from podgc.demo import control_plane as demo
from podgc.demo.control_plane import AdminError, encode_base64, get_storage_key
from podgc.demo.processes import kill_process
from tests.support import debian

__all__ = [
    "ETCD_VERSIONS",
    "Admin",
    "AdminError",
    "ControlPlane",
    "get_object_path",
    "get_storage_key",
]

ETCD_VERSIONS = ("3.4", "3.5")
_AUDIT_POLICY = {
    "apiVersion": "audit.k8s.io/v1",
    "kind": "Policy",
    "rules": [{"level": "None", "users": ["system:apiserver"]}, {"level": "Request"}],
}


def get_object_path(target):
    """Return the API path of `target`, an object of the core API group."""
    metadata = target["metadata"]
    namespace = f"/namespaces/{metadata['namespace']}" if "namespace" in metadata else ""
    return f"/api/v1{namespace}/{target['kind'].lower()}s/{metadata['name']}"


class Admin(demo.Admin):
    def create(self, *objects):
        """Create `objects` through the API server, which assigns their UIDs and timestamps."""
        self.ensure_namespaces(o["metadata"].get("namespace", "default") for o in objects)
        with ThreadPoolExecutor(4) as pool:
            return list(pool.map(self._create_object, objects))

    def _create_object(self, desired):
        collection_path = get_object_path(desired).rpartition("/")[0]
        metadata = {k: v for k, v in desired["metadata"].items() if k != "resourceVersion"}
        created = self.request("POST", collection_path, desired | {"metadata": metadata})
        if desired["kind"] == "Pod":
            created = self.set_status(desired, desired["status"])
        if "deletionTimestamp" in metadata:
            created = self.delete(desired, metadata["deletionGracePeriodSeconds"])
        return created

    def get(self, target):
        return self.request("GET", get_object_path(target))

    def set_status(self, target, status):
        return self.request("PATCH", f"{get_object_path(target)}/status", {"status": status})

    def delete(self, target, grace=0):
        return self.request("DELETE", get_object_path(target), {"gracePeriodSeconds": grace})

    def create_service_account_token(self, namespace, name):
        path = f"/api/v1/namespaces/{namespace}/serviceaccounts/{name}/token"
        return self.request("POST", path, {"spec": {}})["status"]["token"]


class Etcd(demo.Etcd):
    def get(self, key):
        response = self._request("range", {"key": encode_base64(key.encode())})
        return b64decode(response["kvs"][0]["value"])

    def delete_prefix(self, prefix):
        self._request("deleterange", _make_key_range(prefix))

    def count(self, prefix):
        response = self._request("range", _make_key_range(prefix) | {"count_only": True})
        return int(response.get("count", 0))

    def compact(self):
        """Compact to the current revision, so that older watches and continue tokens expire."""
        header = self._request("put", {"key": encode_base64(b"/podgc/compacted")})["header"]
        self._request("compaction", {"revision": header["revision"], "physical": True})


def _make_key_range(prefix):
    # The end of the range is exclusive, and "0" is the byte that follows "/".
    return {
        "key": encode_base64(f"{prefix}/".encode()),
        "range_end": encode_base64(f"{prefix}0".encode()),
    }


class ControlPlane(demo.ControlPlane):
    # pytest's --etcd option overwrites this default for the test session.
    default_etcd = "3.4"

    _admin_class, _etcd_class = Admin, Etcd
    # Each client has its own user name, so that tests can filter the audit log by client.
    # `guest` has no permissions until a test binds a role to it.
    _group_by_user = demo.ControlPlane._group_by_user | {"kcm": "system:masters", "guest": "guests"}

    def __init__(
        self, version=binaries.KUBERNETES_VERSION, *, etcd=None, audit=False, apiserver_flags=()
    ):
        super().__init__(version)
        self.etcd_version = etcd or self.default_etcd
        if self.etcd_version not in ETCD_VERSIONS:
            raise ValueError(f"etcd must be one of {ETCD_VERSIONS}, not {self.etcd_version!r}")
        if self.etcd_version == "3.5":
            self._etcd_program = _install_debian_etcd()
        self._audit, self._apiserver_flags = audit, apiserver_flags

    @property
    def audit_log(self):
        return self.directory / "audit.log"

    def start_apiserver(self):
        self.apiserver = self.add_apiserver(self.port, self.etcd.url)

    def kill_apiserver(self):
        kill_process(self.apiserver)

    def add_apiserver(self, port, etcd_url):
        """Start another API server with the same credentials, flags and log files."""
        return self._start_apiserver(port, etcd_url)

    def start_controller_manager(self, controller="pod-garbage-collector-controller", *flags):
        return self._start_process(
            self.bin_directory / "kube-controller-manager",
            f"--kubeconfig={self.write_kubeconfig('kcm')}",
            f"--controllers={controller}",
            "--leader-elect=false",
            "--secure-port=0",
            *flags,
        )

    def _start_apiserver(self, port, etcd_url):
        audit_flags = [
            f"--audit-policy-file={self.directory}/audit.json",
            f"--audit-log-path={self.audit_log}",
            "--audit-log-maxsize=10000",
        ]
        flags = [*(audit_flags if self._audit else ()), *self._apiserver_flags]
        return super()._start_apiserver(port, etcd_url, flags)

    def _write_apiserver_files(self):
        super()._write_apiserver_files()
        (self.directory / "audit.json").write_text(json.dumps(_AUDIT_POLICY))


def _install_debian_etcd():
    """Return the path of etcd 3.5, from Debian 13, because conda-forge's newest is 3.4.16."""
    prefix = binaries.install_cached(
        "etcd-3.5",
        "etcd 3.5",
        lambda prefix: debian.unpack_package("etcd-server", "trixie", prefix),
    )
    return prefix / "usr/bin/etcd"
