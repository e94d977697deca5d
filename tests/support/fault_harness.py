"""The fixture of the fault tests: podgc behind the proxy, with control pods that must survive."""

import time
from collections import Counter

from podgc.demo.objects import make_pod
from podgc.demo.processes import wait_until
from tests.support.proxy import Proxy

POLICY = ("--ttl-succeeded=30m", "--min-age=0", "--node-quarantine=0.5s")
CONTROL_PODS = frozenset({"running", "recent", "kept"})
# Allows for three informers. A retry loop without backoff would send hundreds of requests.
MAX_REQUESTS_PER_5_SECONDS = 45
# The minimum interval at which podgc repeats a warning.
WARNING_INTERVAL_SECONDS = 30


def make_pods(count, prefix="old", *args, **options):
    return [make_pod(f"{prefix}-{index}", *args, **options) for index in range(count)]


def get_pod_names(pods):
    return {pod["metadata"]["name"] for pod in pods}


class FaultHarness:
    """Runs podgc with the flags in POLICY, behind a fault-injecting proxy.

    With these flags, `make_pod("name")` is due for deletion, and `make_pod("name", "Running",
    node="gone")` is an orphan.
    """

    def __init__(self, cluster):
        self.cluster, self.seed_objects, self.admin = cluster, cluster.seed_objects, cluster.admin
        self.proxy = Proxy(cluster.plane)
        self.inject = self.proxy.inject

    def __enter__(self):
        self.proxy.__enter__()
        self.seed_objects(
            make_pod("running", "Running"),
            make_pod("recent", age=0),
            make_pod("kept", annotations={"podgc/keep": "true"}),
        )
        return self

    def __exit__(self, *_):
        self.cluster.cleanup.close()
        self.proxy.__exit__()

    def start_controller(self, *flags, user="podgc"):
        """Start `podgc run`, and wait until it is ready and its three watches are open."""
        self._start_time = time.monotonic()
        kubeconfig = self.proxy.write_kubeconfig(user)
        self.podgc = self.cluster.start_controller(
            *POLICY, *flags, kubeconfig=kubeconfig
        ).wait_until_ready()
        for resource in ("pods", "nodes", "namespaces"):
            self.wait_for_requests(
                verb="watch", resource=resource, status=200, since=self._start_time
            )
        return self.podgc

    def run_sweep(self):
        kubeconfig = self.proxy.write_kubeconfig()
        return self.cluster.run_podgc("sweep", "-A", "--yes", *POLICY, kubeconfig=kubeconfig)

    def wait_for_requests(self, count=1, **request_filter):
        """Wait until the proxy has seen `count` matching requests, and return all matches."""
        wait_until(lambda: len(self.proxy.get_requests(**request_filter)) >= count, 90)
        return self.proxy.get_requests(**request_filter)

    def wait_for_metric(self, name, value, **labels):
        wait_until(lambda: self.podgc.get_metric(name, **labels) == value, 90)

    def get_warnings(self, text=""):
        lines = [line for line in self.podgc.get_logs() if line["level"] in ("warning", "error")]
        return [line for line in lines if text in str(line)]

    def wait_for_warning(self, text=""):
        return wait_until(lambda: self.get_warnings(text), 90)

    def assert_deletes_a_new_pod(self):
        """Prove that podgc is reconciling, so that any pod it retains is retained by decision."""
        self.seed_objects(make_pod("canary", age=86400))
        wait_until(lambda: "canary" not in self.cluster.list_pod_names(), 90)

    def assert_remaining_pods(self, *names, max_requests=MAX_REQUESTS_PER_5_SECONDS):
        """Assert that only `names` and CONTROL_PODS remain, and that podgc is healthy.

        Healthy means: ready, synced, at most `max_requests` requests in any 5 s window, no flood of
        warnings, and no traceback.
        """
        self.cluster.wait_for_pods(CONTROL_PODS | set(names), 120)
        self.podgc.wait_until_ready()
        self.wait_for_metric("podgc_cache_synced", 3)
        self.assert_deletes_a_new_pod()
        assert self.cluster.list_pod_names() == CONTROL_PODS | set(names)

        times = [exchange.received_at for exchange in self.proxy.get_requests()]
        peak_request_count = max(
            sum(start <= arrival < start + 5 for arrival in times) for start in times
        )
        assert peak_request_count <= max_requests
        warning_counts = Counter(
            (line["event"], line.get("resource")) for line in self.get_warnings()
        )
        intervals = 1 + (time.monotonic() - self._start_time) // WARNING_INTERVAL_SECONDS
        assert max(warning_counts.values(), default=0) <= 3 * intervals, warning_counts
        assert "Traceback" not in self.podgc.log_file.read_text()
