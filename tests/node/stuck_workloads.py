"""A pod for each stuck cause that one node can produce, and similar healthy pods.

Each pod requests a GPU. Its `case` label identifies it.
"""

import json
import time
from contextlib import ExitStack, contextmanager

from tests.node import faults
from tests.node.images import IDLE_SCRIPT
from tests.node.remedies import get_container_status, is_container_in_state, wait_for_pods
from tests.node.workloads import make_container, make_deployment, make_job, make_pod

RESOURCES = {"requests": {"cpu": "10m", "memory": "8Mi"}, "limits": {"nvidia.com/gpu": "1"}}
LISTED_FINALIZER = "example.com/listed"
# By case: the container that crashes and is restarted indefinitely.
_CRASHING_CONTAINERS = {"init": "setup", "native": "side", "crashing": "main", "web": "main"}


def _make_main_container(script=IDLE_SCRIPT, name="main", **fields):
    mounts = [{"name": "scratch", "mountPath": "/scratch"}]
    return make_container(script, name, volumeMounts=mounts) | {"resources": RESOURCES} | fields


def _make_extra_container(script, name, **fields):
    return _make_main_container(script, name, resources={}, **fields)


def _build_first_runs_script(run_count, script):
    """Return a shell script that runs `script` in the first `run_count` runs, and then idles."""
    is_early_run = f"[ $(wc -l </scratch/runs) -le {run_count} ]"
    return f"echo >>/scratch/runs; {is_early_run} && {script}; {IDLE_SCRIPT}"


def _make_workloads(namespace):
    def make_case(name, *containers, builder=make_pod, finalizer=None, volumes=(), **spec):
        workload = builder(
            name,
            namespace=namespace,
            labels={"case": name},
            containers=containers or [_make_main_container()],
            volumes=[{"name": "scratch", "emptyDir": {}}, *volumes],
            **spec,
        )
        workload["metadata"]["finalizers"] = [finalizer] if finalizer else []
        return workload

    on_failure, always = {"restartPolicy": "OnFailure"}, {"restartPolicy": "Always"}
    missing_image = {"image": "localhost:1/absent", "imagePullPolicy": "IfNotPresent"}
    missing_volume = {"name": "absent", "configMap": {"name": "absent"}}
    slow_stop = {"preStop": {"exec": {"command": ["sleep", "9999"]}}}
    unready = always | {"startupProbe": {"exec": {"command": ["false"]}}}
    return [
        make_case("init", initContainers=[_make_extra_container("exit 1", "setup")], **on_failure),
        make_case(
            "native",
            initContainers=[_make_extra_container("exit 1", "side", **unready)],
            **on_failure,
        ),
        make_case(
            "init-recovered",
            initContainers=[_make_extra_container(_build_first_runs_script(3, "exit 1"), "setup")],
            **on_failure,
        ),
        make_case("crashing", _make_main_container("exit 1"), **on_failure),
        make_case("web", _make_main_container("exit 1"), builder=make_deployment),
        make_case(
            "retrying",
            _make_main_container(_build_first_runs_script(1, "exit 1")),
            builder=make_job,
            retries=6,
            **on_failure,
        ),
        make_case("pull", _make_main_container(**missing_image)),
        make_case("pull-server", _make_main_container(**missing_image), **always),
        make_case("config", _make_main_container(envFrom=[{"secretRef": {"name": "absent"}}])),
        make_case(
            "volume",
            _make_main_container(volumeMounts=[{"name": "absent", "mountPath": "/a"}]),
            volumes=[missing_volume],
        ),
        make_case("too-big", _make_main_container(resources={"limits": {"nvidia.com/gpu": "99"}})),
        make_case("gated", schedulingGates=[{"name": "example.com/queue"}]),
        make_case("init-hung", initContainers=[_make_extra_container(IDLE_SCRIPT, "setup")]),
        make_case(
            "rebooted",
            initContainers=[_make_extra_container(_build_first_runs_script(1, "exit 0"), "setup")],
            **always,
        ),
        make_case(
            "meshed",
            _make_main_container("true"),
            _make_extra_container(IDLE_SCRIPT, "istio-proxy"),
        ),
        make_case(
            "unknown-sidecar",
            _make_main_container("true"),
            _make_extra_container(IDLE_SCRIPT, "helper"),
        ),
        make_case(
            "steps",
            _make_main_container("true", "step-clone"),
            _make_extra_container(IDLE_SCRIPT, "step-build"),
        ),
        make_case("listed-finalizer", _make_main_container("true"), finalizer=LISTED_FINALIZER),
        make_case(
            "unlisted-finalizer", _make_main_container("true"), finalizer="example.com/other"
        ),
        make_case(
            "draining",
            _make_main_container(lifecycle=slow_stop),
            terminationGracePeriodSeconds=86400,
        ),
        make_case("busy", terminationGracePeriodSeconds=1),
        make_case("dead", **always),
    ]


class StuckWorkloads:
    def __init__(self, node, namespace):
        self.node, self.namespace = node, namespace
        self._path = f"/api/v1/namespaces/{namespace}/pods"

    def list_pods(self):
        return _index_by_case(self.node.list_pods(self.namespace))

    def wait_for(self, predicate):
        """Wait until `predicate(pods by case)` is true, and return those pods.

        Also annotates crashed pods to trigger a kubelet sync. Otherwise the kubelet can take a
        minute to report CrashLoopBackOff.
        """

        def check_pods(by_name):
            pods = _index_by_case(by_name)
            for case in _CRASHING_CONTAINERS.keys() & pods.keys():
                if is_container_in_state("terminated", pods[case], _CRASHING_CONTAINERS[case]):
                    self._trigger_sync(pods[case])
            return predicate(pods)

        return _index_by_case(wait_for_pods(self.node, self.namespace, check_pods))

    def wait_until_stable(self):
        """Wait for stable states. With podgc's clock hours ahead, a transient one looks stuck."""
        self.wait_for(
            lambda pods: all(_is_backing_off(pods[c], n) for c, n in _CRASHING_CONTAINERS.items())
        )
        return self.wait_for(
            lambda pods: get_container_status(pods["init-recovered"], "setup")["restartCount"] == 3
        )

    @contextmanager
    def create(self):
        workloads = _make_workloads(self.namespace)
        self.node.set_gpus(len(workloads))
        self.node.apply(*workloads)
        with ExitStack() as cleanup:
            self._inject_faults(
                cleanup,
                self.wait_for(
                    lambda pods: len(pods) == len(workloads) and _is_every_pod_started(pods)
                ),
            )
            yield self

    def _inject_faults(self, cleanup, pods):
        cleanup.enter_context(faults.block_volume_removal(self.node, pods["busy"], "scratch"))
        cleanup.callback(faults.kill_container, self.node, pods["draining"])
        finalizer_patch = {"metadata": {"finalizers": None}}
        cleanup.callback(
            self.node.request, "PATCH", f"{self._path}/unlisted-finalizer", finalizer_patch
        )
        for name in ("busy", "draining", "listed-finalizer", "unlisted-finalizer"):
            self.node.request("DELETE", f"{self._path}/{name}")
        faults.kill_sandbox(self.node, pods["rebooted"])
        self.wait_for(lambda pods: is_container_in_state("running", pods["rebooted"], "setup"))
        cleanup.enter_context(faults.exhaust_pod_addresses(self.node))
        faults.kill_sandbox(self.node, pods["dead"])
        self.wait_for(lambda pods: is_container_in_state("terminated", pods["dead"]))

    def _trigger_sync(self, pod):
        patch = json.dumps({"metadata": {"annotations": {"touched": str(time.time())}}})
        name = pod["metadata"]["name"]
        # check=False, because podgc may have just deleted the pod.
        self.node.run_kubectl("patch", "pod", name, "-n", self.namespace, "-p", patch, check=False)


def _index_by_case(pods):
    return {pod["metadata"]["labels"]["case"]: pod for pod in pods.values()}


def _is_every_pod_started(pods):
    ended = ("meshed", "unknown-sidecar", "listed-finalizer", "unlisted-finalizer")
    running = ("rebooted", "draining", "busy", "dead", "retrying")
    networked = pods.keys() - {"volume", "too-big", "gated", *ended}
    return (
        all(pods[case]["status"].get("podIP") for case in networked)
        and all(is_container_in_state("terminated", pods[case]) for case in ended)
        and all(is_container_in_state("running", pods[case]) for case in running)
    )


def _is_backing_off(pod, name):
    status = get_container_status(pod, name)
    return status["restartCount"] >= 3 and "waiting" in status["state"]
