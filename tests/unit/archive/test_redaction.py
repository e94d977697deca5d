"""Removal of secrets from an archived pod."""

import json

from podgc.archive.redaction import RedactedPod
from podgc.demo.objects import make_container, make_pod
from podgc.pods.termination import REDACTION_PLACEHOLDER
from podgc.policy.schema import compile_patterns


def test_annotation_with_manifest_copy_is_redacted_despite_wildcard():
    item = make_pod("p", spec={"containers": [make_container("main", env=[{"value": "hunter2"}])]})
    applied = "kubectl.kubernetes.io/last-applied-configuration"
    item["metadata"]["annotations"] = {applied: json.dumps(item), "team": "data"}

    redacted = RedactedPod(json.dumps(item).encode(), compile_patterns(["*"]))

    assert redacted.pod["metadata"]["annotations"] == {
        applied: REDACTION_PLACEHOLDER,
        "team": "data",
    }
    assert redacted.redact_message("cannot run hunter2") == f"cannot run {REDACTION_PLACEHOLDER}"
