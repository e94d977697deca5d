"""Builds stuck pods with realistic statuses. `age` is the seconds since the last progress."""

import time

from podgc.demo.objects import make_container, make_container_status, make_pod
from podgc.model import JOB_TRACKING_FINALIZER
from podgc.util.time import format_time


def make_waiting_status(name, reason):
    return make_container_status(name, None, 0) | {
        "ready": False,
        "state": {"waiting": {"reason": reason}},
    }


def make_backoff_status(name, restarts, at, ran_for=5):
    run = {"exitCode": 1, "startedAt": format_time(at - ran_for), "finishedAt": format_time(at)}
    looping = {"restartCount": restarts, "lastState": {"terminated": run}}
    return make_waiting_status(name, "CrashLoopBackOff") | looping


class StuckPodFactory:
    def __init__(self, now=None):
        self.now = now or time.time()

    def make_pod(
        self, name, phase, age, apps, inits=(), *, restart="Never", sidecars=(), **options
    ):
        started = {"startTime": format_time(self.now - age), "conditions": None}
        status = started | {"containerStatuses": list(apps), "initContainerStatuses": list(inits)}
        requests = options.pop("requests", None)
        spec = {
            "restartPolicy": restart,
            "containers": [
                make_container(c["name"], None if i else requests) for i, c in enumerate(apps)
            ],
            "initContainers": [
                make_container(
                    c["name"], **({"restartPolicy": "Always"} if c["name"] in sidecars else {})
                )
                for c in inits
            ],
        } | options.pop("spec", {})
        return make_pod(name, phase, now=self.now, age=age, spec=spec, status=status, **options)

    def make_cannot_start(self, age, reason="ImagePullBackOff", name="p", **options):
        return self.make_pod(name, "Pending", age, [make_waiting_status("main", reason)], **options)

    def make_unschedulable(self, age, name="p", **options):
        return make_pod(name, "Pending", now=self.now, age=age - 60, node=None, **options)

    def make_dead(self, age, name="p", restart="Always", **options):
        exited = make_container_status("main", 255, self.now - age, "Unknown")
        return self.make_pod(name, "Running", age, [exited], restart=restart, **options)

    def make_crash_loop(
        self, age, restarts=17, ran_for=5, name="p", restart="OnFailure", **options
    ):
        looping = make_backoff_status("main", restarts, self.now - 30, ran_for)
        return self.make_pod(name, "Running", age, [looping], restart=restart, **options)

    def make_failing_init(self, age, first, name="p", **options):
        return self.make_pod(
            name,
            "Pending",
            age,
            [make_waiting_status("main", "PodInitializing")],
            [first],
            **options,
        )

    def make_sidecar(self, age, *others, main="main", code=0, name="p", **options):
        at = self.now - age
        apps = [
            make_container_status(main, code, at),
            *(make_container_status(o, None, at) for o in others),
        ]
        return self.make_pod(name, "Running", age, apps, **options)

    def make_terminating(self, age, phase="Running", name="p", grace=30, **options):
        return make_pod(name, phase, now=self.now, age=age + grace, grace=grace, **options)


def make_job_options():
    return {"owner": "Job/batch", "finalizers": [JOB_TRACKING_FINALIZER]}


def make_pvc_spec(name):
    return {"volumes": [{"name": "data", "persistentVolumeClaim": {"claimName": name}}]}
