"""`make test-node`: the chart and the image, run by a real kubelet."""

import pytest

from podgc.demo.processes import wait_until
from tests.node.workloads import make_job, make_pod

pytestmark = pytest.mark.system


def test_installed_chart_deletes_expired_pod_and_keeps_running_pod(node, namespace):
    def get_phases():
        return sorted(pod["status"]["phase"] for pod in node.list_pods(namespace).values())

    node.apply(make_job("batch", namespace=namespace), make_pod("server", namespace=namespace))
    wait_until(lambda: get_phases() == ["Running", "Succeeded"], poll_interval=0.5)

    node.install({"policy": {"ttl": {"succeeded": "5s"}, "minAge": "1s"}})
    deployment = node.request("GET", "/apis/apps/v1/namespaces/podgc/deployments/podgc")
    assert deployment["status"]["readyReplicas"] == 2

    wait_until(lambda: get_phases() == ["Running"], poll_interval=0.5)
    assert "deletionTimestamp" not in node.list_pods(namespace)["server"]["metadata"]
    log = node.run_kubectl("logs", "-n", "podgc", "-l", "app.kubernetes.io/name=podgc", "--tail=-1")
    (deletion,) = (line for line in log.splitlines() if "batch-" in line)
    assert '"ttl"' in deletion
