"""`make test-node`: the sidecar remedy with a real kubelet and the real Job controller."""

import json
import time
from contextlib import ExitStack

import pytest

from podgc.demo.processes import wait_until
from podgc.model import APP_SUCCEEDED_CONDITION
from tests.node.remedies import TIMEOUT_SECONDS, is_container_in_state, run_remedies, wait_for_pods
from tests.node.workloads import make_container, make_job

pytestmark = pytest.mark.system

PROXY = "istio-proxy"
# The proxy's SIGTERM trap, by name. Only `exits-0` would make its pod Succeeded by exit codes.
SIGTERM_TRAPS = {"exits-0": "exit 0", "exits-143": "exit 143", "ignores-sigterm": ""}
PARALLEL = {"completions": 4, "parallelism": 2}


class MeshedJobs:
    """Jobs whose main container exits while a proxy keeps running. Each retries on failure."""

    def __init__(self, node, namespace):
        self.node, self.namespace, self._jobs = node, namespace, {}

    def add(self, name, trap_name="ignores-sigterm", script="echo done", restart="Never", **spec):
        # The trailing no-op puts the namespace in the command line, where `list_proxies` finds it.
        proxy = f"trap '{SIGTERM_TRAPS[trap_name]}' TERM; sleep 9999 & wait; : {self.namespace}"
        job = make_job(
            name,
            namespace=self.namespace,
            retries=3,
            containers=[make_container(script), make_container(proxy, PROXY)],
            restartPolicy=restart,
            terminationGracePeriodSeconds=2,
        )
        job["spec"] |= spec
        self._jobs[name] = job

    def start(self):
        self._list_metadata = self.node.request("GET", "/api/v1/pods?limit=1")["metadata"]
        self.node.apply(*self._jobs.values())
        count = sum(job["spec"].get("parallelism", 1) for job in self._jobs.values())
        self.initial_pods = self.wait_for(
            lambda pods: sum(map(is_proxy_still_running, pods.values())) == count
        )
        assert len(self.list_proxies()) == count

    def wait_for(self, predicate):
        return wait_for_pods(self.node, self.namespace, predicate)

    def wait_for_initial_pods(self, predicate):
        self.wait_for(
            lambda pods: all(predicate(pods[name]) for name in self.initial_pods if name in pods)
        )

    def run_remedies(self, archive=None):
        remedies = [{"cause": "sidecar", "after": "30m"}]
        return run_remedies(self.node, self.namespace, time.time() + 3600, remedies, archive)

    def list_proxies(self):
        lines = self.node.run_inside("ps", "-eww", "-o", "args").splitlines()
        return [line for line in lines if line.endswith(f": {self.namespace}")]

    def wait_for_results(self):
        """Wait until every Job and proxy has ended.

        Return (condition type, succeeded count, failed count, pods ever created) by Job name.
        """
        path = f"/apis/batch/v1/namespaces/{self.namespace}/jobs"

        def get_final_statuses():
            jobs = self.node.request("GET", path)["items"]
            statuses = {
                item["metadata"]["name"]: (condition["type"], item["status"])
                for item in jobs
                for condition in item["status"].get("conditions", ())
                if condition["type"] in ("Complete", "Failed")
            }
            return len(statuses) == len(jobs) and not self.list_proxies() and statuses

        jobs = wait_until(get_final_statuses, TIMEOUT_SECONDS, poll_interval=0.5)
        created = [pod["metadata"]["labels"]["job-name"] for pod in self._list_created_pods()]
        return {
            name: (
                condition_type,
                status.get("succeeded", 0),
                status.get("failed", 0),
                created.count(name),
            )
            for name, (condition_type, status) in jobs.items()
        }

    def get_expected_results(self):
        """Return what `wait_for_results` gives if every Job completed without a retry."""
        counts = {name: job["spec"].get("completions", 1) for name, job in self._jobs.items()}
        return {name: ("Complete", count, 0, count) for name, count in counts.items()}

    def _list_created_pods(self):
        query = f"watch=1&timeoutSeconds=3&resourceVersion={self._list_metadata['resourceVersion']}"
        path = f"/api/v1/namespaces/{self.namespace}/pods?{query}"
        events = [
            json.loads(line) for line in self.node.run_kubectl("get", "--raw", path).splitlines()
        ]
        return [event["object"] for event in events if event["type"] == "ADDED"]


def is_proxy_still_running(pod):
    return is_container_in_state("terminated", pod) and is_container_in_state("running", pod, PROXY)


def is_marked(pod):
    return any(
        condition["type"] == APP_SUCCEEDED_CONDITION for condition in pod["status"]["conditions"]
    )


def has_kubelet_reacted(pod):
    """Whether the kubelet has reset the phase or stopped the proxy after podgc's patch."""
    is_phase_reset = pod["status"]["phase"] == "Running"
    return is_marked(pod) and (is_phase_reset or is_container_in_state("terminated", pod, PROXY))


@pytest.fixture
def jobs(node, namespace):
    meshed = MeshedJobs(node, namespace)
    for trap_name in SIGTERM_TRAPS:
        meshed.add(trap_name, trap_name)
    meshed.add("parallel", **PARALLEL)
    return meshed


def test_job_records_main_container_result_and_log_is_archived(node, jobs, tmp_path):
    jobs.add("on-failure", restart="OnFailure")
    jobs.add("indexed", completionMode="Indexed", **PARALLEL)
    jobs.add("failing", "exits-0", "echo done; exit 3", backoffLimit=0)
    jobs.start()

    with jobs.run_remedies(archive=tmp_path) as get_log_lines:
        results = jobs.wait_for_results()
        jobs.wait_for(lambda pods: not pods)
        assert results == jobs.get_expected_results() | {"failing": ("Failed", 0, 1, 1)}
        created = sum(result[-1] for result in results.values())
        wait_until(lambda: len(get_log_lines("pod deleted")) == created)
        assert get_log_lines("delete failed") == []

    for name in ("parallel", "failing"):
        pod = next(pod for pod in jobs.initial_pods if pod.startswith(name))
        log = node.run_podgc(
            "logs", pod, "-n", jobs.namespace, "-c", "main", f"--archive={tmp_path}"
        )
        assert log.stdout == "done\n"


def test_no_retry_when_job_controller_is_slower_than_kubelet(node, jobs):
    jobs.start()

    with ExitStack() as controller, ExitStack() as kubelet:
        controller.enter_context(node.pause_daemon("kube-controller-manager"))
        kubelet.enter_context(node.pause_daemon("kubelet"))
        with jobs.run_remedies():
            jobs.wait_for_initial_pods(is_marked)
            # Simulate a kubelet status update that was already in flight.
            for name in jobs.initial_pods:
                path = f"/api/v1/namespaces/{jobs.namespace}/pods/{name}/status"
                node.request("PATCH", path, {"status": {"phase": "Running"}})
            jobs.wait_for_initial_pods(lambda pod: pod["status"]["phase"] == "Succeeded")
            kubelet.close()
            jobs.wait_for_initial_pods(has_kubelet_reacted)
            assert node.list_pods(jobs.namespace).keys() == jobs.initial_pods.keys()
            controller.close()

            assert jobs.wait_for_results() == jobs.get_expected_results()


def test_no_retry_when_podgc_is_killed_between_patch_and_delete(node, jobs):
    jobs.start()
    with node.pause_daemon("kube-controller-manager"), jobs.run_remedies():
        jobs.wait_for_initial_pods(is_marked)

    # If a pod became Running again, the Job would exceed its parallelism and delete a newer pod.
    jobs.wait_for_initial_pods(has_kubelet_reacted)
    jobs.wait_for(
        lambda pods: all(is_container_in_state("terminated", pod) for pod in pods.values())
    )

    with jobs.run_remedies():
        assert jobs.wait_for_results() == jobs.get_expected_results()
    assert {pod["status"]["phase"] for pod in node.list_pods(jobs.namespace).values()} == {
        "Succeeded"
    }
