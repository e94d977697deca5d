"""Policies and Jobs for the tests of stuck-pod remedies."""

import json

from podgc.demo.objects import make_container
from tests.support.archive import write_policy

JOBS_PATH = "/apis/batch/v1/namespaces/default/jobs"


def write_remedy_policy(directory, *causes, **extra):
    listed = [{"cause": cause, "after": "1m", **extra} for cause in causes]
    return write_policy(directory, json.dumps({"remedies": listed}))


def create_job(cluster, name):
    template = {"spec": {"restartPolicy": "Never", "containers": [make_container("main")]}}
    spec = {"template": template, "backoffLimit": 0}
    cluster.cleanup.callback(
        cluster.admin.request, "DELETE", f"{JOBS_PATH}?propagationPolicy=Background"
    )
    return cluster.admin.request("POST", JOBS_PATH, {"metadata": {"name": name}, "spec": spec})
