"""A runtime's start error can quote the command, which must reach no log line or record."""

import json

import pytest

from podgc.archive.redaction import RedactedPod
from podgc.policy.schema import compile_patterns
from tests.support.guarded_pods import make_start_error_pod
from tests.support.planning import convert_object, make_pod

QUOTED_COMMAND = '"backup --password=hunter2secret"'


@pytest.mark.parametrize("reason", ["StartError", "ContainerCannotRun"])
@pytest.mark.parametrize("padding", [0, 150, 170, 300])
def test_start_error_is_redacted_before_truncation(reason, padding):
    message = f"exec: {QUOTED_COMMAND}: stat {'x' * padding}: no such file or directory"
    item = make_start_error_pod(make_pod("p", "Failed"), message, reason)
    assert (
        convert_object(item).termination.termination_message
        == "exec: [removed]: no such file or directory"
    )


def test_message_written_by_container_is_not_redacted():
    item = make_start_error_pod(make_pod("p", "Failed"), "backup: disk full", "Error")
    assert convert_object(item).termination.termination_message == "backup: disk full"


@pytest.mark.parametrize("ellipsis", ["", "..."])
def test_record_redacts_truncated_secret(ellipsis):
    item = make_start_error_pod(make_pod("p", "Failed"), "")
    redacted = RedactedPod(json.dumps(item).encode(), compile_patterns(()))
    assert (
        redacted.redact_message(f"cannot run hunter2se{ellipsis}")
        == f"cannot run [removed]{ellipsis}"
    )
