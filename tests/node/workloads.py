"""Builders for workloads that run busybox. Extra keyword arguments are pod spec fields."""

from tests.node.images import BUSYBOX, IDLE_SCRIPT


def make_container(script=IDLE_SCRIPT, name="main", **fields):
    """Return a container that runs `script`. The default script idles until SIGTERM."""
    command = ["sh", "-c", script]
    return {"name": name, "image": BUSYBOX, "imagePullPolicy": "Never", "command": command} | fields


def make_pod(name, script=IDLE_SCRIPT, *, namespace="default", labels=None, **spec):
    metadata = {"name": name, "namespace": namespace, "labels": labels or {}}
    return {
        "apiVersion": "v1",
        "kind": "Pod",
        "metadata": metadata,
        "spec": _make_pod_spec(script, spec),
    }


def make_job(name, script="true", *, namespace="default", labels=None, retries=0, **spec):
    template = {"metadata": {"labels": labels or {}}, "spec": _make_pod_spec(script, spec)}
    return {
        "apiVersion": "batch/v1",
        "kind": "Job",
        "metadata": {"name": name, "namespace": namespace},
        "spec": {"backoffLimit": retries, "template": template},
    }


def make_deployment(name, script=IDLE_SCRIPT, *, namespace="default", labels, **spec):
    pod_spec = _make_pod_spec(script, spec | {"restartPolicy": "Always"})
    template = {"metadata": {"labels": labels}, "spec": pod_spec}
    return {
        "apiVersion": "apps/v1",
        "kind": "Deployment",
        "metadata": {"name": name, "namespace": namespace},
        "spec": {"selector": {"matchLabels": labels}, "template": template},
    }


def make_cron_job(name, script="true", *, namespace="default", **spec):
    """Return a CronJob that runs every minute, with both history limits set to 1."""
    limits = {"successfulJobsHistoryLimit": 1, "failedJobsHistoryLimit": 1}
    template = {"spec": make_job(name, script, **spec)["spec"]}
    return {
        "apiVersion": "batch/v1",
        "kind": "CronJob",
        "metadata": {"name": name, "namespace": namespace},
        "spec": {"schedule": "* * * * *", "jobTemplate": template} | limits,
    }


def _make_pod_spec(script, fields):
    # The node has no cluster DNS.
    defaults = {
        "containers": [make_container(script)],
        "restartPolicy": "Never",
        "dnsPolicy": "Default",
    }
    return defaults | fields
