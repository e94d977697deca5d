"""Verifies podgc's writes from the API server's audit log, which is streamed due to its size."""

import json

from tests.support.runner import WRITE_VERBS

_IGNORED_RESOURCES = ("events", "leases", "selfsubjectaccessreviews")


def find_invalid_requests(log, modified_keys):
    """Return a message for each unexpected or unconditional write, and each unexplained change.

    `modified_keys` are the keys of the pods that were changed by anything but the workload.
    """
    problems, requested_keys = set(), set()
    for write in _iter_writes(log):
        target = write["objectRef"]
        key = f"{target.get('namespace')}/{target.get('name')}"
        requested_keys.add(key)
        kind = write["verb"], target["resource"], target.get("subresource")
        body = write.get("requestObject", {})
        preconditions = body.get("preconditions") or body.get("metadata") or {}
        if kind not in (("delete", "pods", None), ("patch", "pods", "status")):
            problems.add(f"unexpected write: {kind}")
        elif body and not (preconditions.get("uid") and preconditions.get("resourceVersion")):
            problems.add(f"no preconditions: {write['verb']} {key}")
    return sorted(problems) + [
        f"changed without an audited request: {key}" for key in modified_keys - requested_keys
    ]


def get_deleted_uids(log):
    return {body["preconditions"]["uid"] for body in _iter_accepted_deletes(log)}


def get_force_deleted_revisions(log):
    """Return the resourceVersions of the pods that podgc deleted with `gracePeriodSeconds`."""
    forced_deletes = (body for body in _iter_accepted_deletes(log) if "gracePeriodSeconds" in body)
    return {int(body.get("preconditions", {}).get("resourceVersion", 0)) for body in forced_deletes}


def _iter_accepted_deletes(log):
    for write in _iter_writes(log):
        if write["verb"] == "delete" and write.get("responseStatus", {}).get("code") == 200:
            yield write["requestObject"]


def _iter_writes(log):
    for event in (json.loads(line) for line in log if line.endswith(b"\n")):
        is_write = event["user"].get("username") == "podgc" and event["verb"] in WRITE_VERBS
        if is_write and event["objectRef"]["resource"] not in _IGNORED_RESOURCES:
            yield event
