"""Determines how and when a pod finished, and the state of its deletion."""

import re
from itertools import groupby

from podgc.kube import types
from podgc.model import (
    APP_SUCCEEDED_CONDITION,
    JOB_TRACKING_FINALIZER,
    ContainerExit,
    Deletion,
    Outcome,
    Termination,
)
from podgc.pods import integrations
from podgc.stuck import causes
from podgc.stuck.containers import is_service
from podgc.util.text import truncate
from podgc.util.time import MAX_TIMESTAMP, parse_time

# Values of status.reason: evictions, preemptions, shutdowns, and kubelet admission failures.
_DISRUPTION_REASONS = frozenset({
    "Evicted", "Preempting", "Terminated", "NodeShutdown", "Shutdown", "NodeLost",
    "AppArmor", "InitContainerRestartPolicyForbidden", "InvalidNodeInfo", "NodeAffinity",
    "NodeName", "NodePorts", "PodOSNotSupported", "PodOSSelectorNodeLabelDoesNotMatch",
    "SMTAlignmentError", "SysctlForbidden", "TaintToleration", "TopologyAffinityError",
    "UnexpectedAdmissionError", "VolumeAttachmentLimitExceeded",
})  # fmt: skip
_DISRUPTION_PHRASES = ("Pod was rejected", "imminent node shutdown", "node is shutting down")
_DISRUPTION_CONDITION = "DisruptionTarget"
_FINISH_CONDITIONS = {"Ready", "ContainersReady", _DISRUPTION_CONDITION, APP_SUCCEEDED_CONDITION}
# The kubelet's eviction messages for a pod that exceeds a storage limit in its own spec.
_STORAGE_LIMIT_PATTERN = re.compile(
    r"Usage of EmptyDir volume .* exceeds the limit"
    r"|Pod ephemeral local storage usage exceeds the total limit"
    r"|Container .* exceeded its local ephemeral storage limit"
)
_MAX_MESSAGE_LENGTH = 200

REDACTION_PLACEHOLDER = "[removed]"
# With these reasons, the container runtime wrote the message, which can quote the command.
START_ERROR_REASONS = ("StartError", "ContainerCannotRun")
# Constant parts of the error chains of containerd and runc, and errno texts.
_CONSTANT_SEGMENTS = frozenset({
    "failed to create containerd task", "failed to create shim task", "OCI runtime create failed",
    "runc create failed", "unable to start container process", "error during container init",
    "container init was OOM-killed (memory limit too low?)", "exec", "unknown",
    "executable file not found in $PATH", "no such file or directory", "permission denied",
    "exec format error", "not a directory", "is a directory", "read-only file system",
    "operation not permitted", "invalid argument", "argument list too long",
    "no space left on device", "cannot allocate memory", "context deadline exceeded",
    "context canceled",
})  # fmt: skip


def get_termination(
    pod: types.Pod, metadata: types.Metadata, status: types.PodStatus
) -> tuple[Termination, float, float, float]:
    """Return the `termination`, `finished_at`, `reported_at` and `phase_set_at` of a finished pod.

    `finished_at` is the latest candidate timestamp, so that no TTL expires early.
    """
    spec, times = pod.spec, {metadata.creation_timestamp, status.start_time}
    disruption, applied_remedy = "", None
    for condition in (status.conditions or ())[:]:
        if (condition_type := condition.type) in _FINISH_CONDITIONS:
            times.add(condition.last_transition_time)
            if condition_type == _DISRUPTION_CONDITION and condition.status == "True":
                disruption = truncate(condition.reason or condition_type, _MAX_MESSAGE_LENGTH)
            elif condition_type == APP_SUCCEEDED_CONDITION and condition.status == "True":
                applied_remedy = causes.SIDECAR.name if status.phase == "Succeeded" else None

    exits, has_message, was_oom_killed = [], False, False
    if init_statuses := status.init_container_statuses:
        sidecar_names = types.get_native_sidecar_names(spec)
        for container in init_statuses[:]:
            if run := container.state.terminated:
                times.add(run.finished_at)
                name, has_message = container.name, has_message or bool(run.message)
                exits.append(
                    ContainerExit(name, run.exit_code, run.reason or "", name in sidecar_names)
                )
    missing_time_count = len(spec.containers or ()) or 1
    for container in (status.container_statuses or ())[:]:
        if run := container.state.terminated:
            times.add(exited_at := run.finished_at)
            missing_time_count -= bool(parse_time(exited_at))
            exits.append(ContainerExit(container.name, run.exit_code, run.reason or "", False))
            was_oom_killed |= exits[-1].reason == "OOMKilled"
            has_message = has_message or bool(run.message)

    finished_at, reported_at, phase_set_at = max(map(parse_time, times)), 0.0, 0.0
    managed_fields = (metadata.managed_fields or ())[:]
    for entry in managed_fields:
        if entry.subresource == "status":
            reported_at = max(reported_at, updated_at := parse_time(entry.time))
            is_skewed = phase_set_at < updated_at < finished_at < MAX_TIMESTAMP
            if is_skewed and b'"f:phase"' in bytes(entry.fields_v1):
                phase_set_at = updated_at
    if missing_time_count > 0:
        finished_at = max(finished_at, reported_at)

    reason, message, restarts_always = status.reason or "", status.message or "", is_service(spec)
    # An eviction for the pod's own storage limit is a failure. For a service it remains a
    # disruption, because such evictions repeat rapidly and the `disrupted` cap must limit them.
    if reason == "Evicted" and not restarts_always and _STORAGE_LIMIT_PATTERN.match(message):
        outcome = Outcome.FAILED
    elif disruption or _is_disruption(reason, message):
        outcome = Outcome.DISRUPTED
    # If the kernel kills only a child process, the container can be OOMKilled with exit code 0.
    elif was_oom_killed or status.phase != "Succeeded":
        outcome = Outcome.FAILED
    else:
        # A service reaches the phase Succeeded only if something external stops it.
        outcome = Outcome.DISRUPTED if restarts_always else Outcome.SUCCEEDED
    termination = Termination(
        outcome=outcome,
        reason=reason and truncate(reason, _MAX_MESSAGE_LENGTH),
        message=message and truncate(message, _MAX_MESSAGE_LENGTH),
        disruption_reason=disruption,
        exits=tuple(exits),
        # Testing `has_message` saves 3 us for each pod without a message.
        termination_message=_summarize_termination_message(status) if has_message else "",
        pending_ack=integrations.get_pending_ack(metadata, outcome),
        restarts_always=restarts_always,
        retained_by=integrations.get_retaining_tool(metadata),
        is_finish_time_uncertain=missing_time_count > 0 and not managed_fields,
        applied_remedy=applied_remedy,
    )
    # A pod without any timestamp must not count as finished in 1970.
    return termination, finished_at or MAX_TIMESTAMP, reported_at, phase_set_at


def _is_disruption(reason: str, message: str) -> bool:
    if reason in _DISRUPTION_REASONS or reason.startswith("OutOf"):
        return True
    return bool(message) and any(phrase in message for phrase in _DISRUPTION_PHRASES)


def get_deletion(pod: types.Pod, deadline: float, finished_at: float) -> Deletion:
    """`deadline` is the deletionTimestamp. `finished_at` is 0 if the pod has not finished."""
    grace_seconds = pod.metadata.deletion_grace_period_seconds or 0
    conditions = (c for c in pod.status.conditions or () if c.type == _DISRUPTION_CONDITION)
    reasons = (c.reason or c.type for c in conditions if c.status == "True")
    disruption = truncate(next(reasons, ""), _MAX_MESSAGE_LENGTH)
    had_finished = 0 < finished_at < deadline - grace_seconds
    is_rollout = is_service(pod.spec) and not (had_finished or disruption)
    labels, job_name = pod.metadata.labels or {}, None
    if JOB_TRACKING_FINALIZER in (pod.metadata.finalizers or ()):
        job_name = labels.get("batch.kubernetes.io/job-name") or labels.get("job-name")
    return Deletion(deadline, not grace_seconds, is_rollout, disruption, job_name)


def get_termination_message(status: types.PodStatus) -> str:
    """Return the complete termination message. The caller must have redacted `status`."""
    return _find_run_with_message(status).message or ""


def _summarize_termination_message(status: types.PodStatus) -> str:
    """Return the termination message for log lines and reports, redacted and truncated."""
    run = _find_run_with_message(status)
    text = (run.message or "").strip()
    if run.reason in START_ERROR_REASONS:
        text = redact_start_error(text)
    # The message is often the tail of a log, whose last line is the most informative.
    return text if len(text) <= _MAX_MESSAGE_LENGTH else f"...{text[3 - _MAX_MESSAGE_LENGTH :]}"


def _find_run_with_message(status: types.PodStatus) -> types.Terminated:
    """Of the runs with a termination message, return the first that failed, or else the last."""
    containers = (*(status.init_container_statuses or ()), *(status.container_statuses or ()))
    runs = [run for c in containers if (run := c.state.terminated) and run.message]
    return next((run for run in runs if run.exit_code), runs[-1] if runs else types.Terminated())


def redact_start_error(message: str) -> str:
    """Keep only the constant segments of `message`.

    The pod cache does not decode commands, arguments or `env`, so any other text may be a secret.
    """
    segments = message.strip().split(": ")
    redacted = (
        segment if segment in _CONSTANT_SEGMENTS else REDACTION_PLACEHOLDER for segment in segments
    )
    return ": ".join(segment for segment, _ in groupby(redacted))
