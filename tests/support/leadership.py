"""Helpers for tests with several replicas. Each replica has its own user in the audit log."""

from datetime import datetime

from podgc.demo.processes import wait_until
from tests.support.runner import WRITE_VERBS

FIRST_USER, SECOND_USER = "podgc", "kcm"


def wait_for_leadership(controller):
    return wait_until(lambda: controller.get_logs("leading"))[0]["identity"]


def get_write_events(cluster, user, *resources):
    events = cluster.get_audit_events(user, verbs=WRITE_VERBS)
    return [event for event in events if event["objectRef"]["resource"] in resources]


def filter_successful(events):
    return [event for event in events if event.get("responseStatus", {}).get("code", 500) < 300]


def get_request_times(events):
    return [datetime.fromisoformat(e["requestReceivedTimestamp"]).timestamp() for e in events]
