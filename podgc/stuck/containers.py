"""Facts about a pod's containers: sidecar roles, restart behavior, failure streaks, progress."""

import re
from collections.abc import Collection

from podgc.kube import types
from podgc.model import APP_SUCCEEDED_CONDITION
from podgc.util.time import MAX_TIMESTAMP, parse_time

# Admission webhooks inject containers with these names, so they never run the workload.
_INJECTED_SIDECAR_NAMES = frozenset({
    "istio-proxy", "linkerd-proxy", "kuma-sidecar", "consul-dataplane", "envoy-sidecar", "daprd",
    "vault-agent", "otc-container", "jaeger-agent", "azwi-proxy",
})  # fmt: skip
# Users choose these names. Such a container is usually a sidecar, but can run the workload.
_COMMON_SIDECAR_NAMES = frozenset({
    "envoy", "cloud-sql-proxy", "cloudsql-proxy", "alloydb-auth-proxy", "oauth2-proxy",
    "kube-rbac-proxy", "aws-sigv4-proxy", "spiffe-helper",
    "fluent-bit", "fluentbit", "fluentd", "filebeat", "promtail", "vector", "otel-collector",
    "docker", "dind", "buildkitd", "wait", "airflow-xcom-sidecar",
})  # fmt: skip

RESTART_ALL_ACTION = "RestartAllContainers"
# The kubelet resets a container's back-off after a run of this duration.
_BACKOFF_RESET_SECONDS = 600
_INITIAL_BACKOFF_SECONDS = 10
_MAX_BACKOFF_SECONDS = 300
# The longest period of a crash loop: a run too short to reset the back-off, plus the back-off.
MAX_LOOP_PERIOD_SECONDS = _BACKOFF_RESET_SECONDS + _MAX_BACKOFF_SECONDS
# The time that the kubelet needs to detect an exit and to start the container again.
_RESTART_LATENCY_SECONDS = 5
# With the default back-off, this number of consecutive restarts takes about 30 minutes.
_CONFIRMED_LOOP_RESTART_COUNT = 10
_BACKOFF_MESSAGE_PATTERN = re.compile(r"back-off (?:(\d)m)?(\d{1,2})(?:\.\d+)?s ")
# The back-off doubles from 10 s, or from 1 s with ReduceDefaultCrashLoopBackOffDecay. Any other
# value is the node's maximum, which is configurable from 1 s to 300 s.
_BACKOFF_STEPS_SECONDS = frozenset({10, 20, 40, 80, 160, 1, 2, 4, 8, 16, 32, 64, 128, 256})


def is_confirmed_sidecar(name: str, sidecar_pattern: re.Pattern[str] | None) -> bool:
    """`sidecar_pattern` matches the container names in the policy's `sidecars`."""
    return name in _INJECTED_SIDECAR_NAMES or bool(sidecar_pattern and sidecar_pattern.match(name))


def is_likely_sidecar(name: str, sidecar_pattern: re.Pattern[str] | None) -> bool:
    return name in _COMMON_SIDECAR_NAMES or is_confirmed_sidecar(name, sidecar_pattern)


def get_main_container_name(
    pod: types.Pod, sidecar_pattern: re.Pattern[str] | None = None
) -> str | None:
    """Return the name of the container that most likely runs the pod's workload."""
    names = [container.name for container in pod.spec.containers or ()]
    candidates = (
        (pod.metadata.annotations or {}).get("kubectl.kubernetes.io/default-container"),
        "main",
        *(name for name in names if not is_likely_sidecar(name, sidecar_pattern)),
        *(name for name in names if not is_confirmed_sidecar(name, sidecar_pattern)),
        *names,
    )
    return next((name for name in candidates if name in names), None)


def get_restart_policy(container: types.Container, spec: types.PodSpec) -> str:
    return container.restart_policy or spec.restart_policy or "Always"


def find_restart_action(container: types.Container, exit_code: int) -> str | None:
    """Return the action of the first of `restartPolicyRules` that matches `exit_code`."""
    for rule in (container.restart_policy_rules or ()) if container.restart_policy else ():
        if codes := rule.exit_codes:
            matching_operator = "In" if exit_code in (codes.values or ()) else "NotIn"
            if codes.operator == matching_operator:
                return rule.action
    return None


def should_restart(container: types.Container, spec: types.PodSpec, exit_code: int) -> bool:
    """Return True if the kubelet restarts `container` after it exits with `exit_code`."""
    if find_restart_action(container, exit_code) in ("Restart", RESTART_ALL_ACTION):
        return True
    policy = get_restart_policy(container, spec)
    return bool(exit_code) if policy == "OnFailure" else policy != "Never"


def is_service(spec: types.PodSpec) -> bool:
    """Return True if the pod is a long-running service, and False if it runs to completion.

    Containers override the pod's restartPolicy only if all of them do: a Job's pod may have one
    helper that always restarts, and a Deployment's pod one that runs once.
    """
    is_always = spec.restart_policy == "Always"
    containers = spec.containers or ()
    for container in containers:
        policy = container.restart_policy
        if not policy or (policy == "Always") == is_always:
            return is_always
    return not is_always if containers else is_always


def get_last_run(container: types.ContainerStatus) -> types.Terminated | None:
    return container.state.terminated or container.last_state.terminated or None


def get_waiting_reason(container: types.ContainerStatus) -> str | None:
    return waiting.reason if (waiting := container.state.waiting) else None


def get_last_progress_time(pod: types.Pod, looping_names: Collection[str] = ()) -> float:
    """Return the latest status timestamp, except restarts of containers in `looping_names`."""
    metadata, status = pod.metadata, pod.status
    times = {metadata.creation_timestamp, status.start_time}
    for condition in status.conditions or ():
        # Each restart of a looping container updates the readiness conditions.
        is_from_restart = looping_names and condition.type in ("Ready", "ContainersReady")
        if not is_from_restart and condition.type != APP_SUCCEEDED_CONDITION:
            times.add(condition.last_transition_time)
    for container in (*(status.init_container_statuses or ()), *(status.container_statuses or ())):
        last_run, is_looping = get_last_run(container), container.name in looping_names
        if last_run and (not is_looping or _get_run_seconds(last_run) > _BACKOFF_RESET_SECONDS):
            times.add(last_run.finished_at)
        if not is_looping and (running := container.state.running):
            times.add(running.started_at)
    if not pod.spec.node_name and metadata.generation != 1:
        # The spec change may be the removal of a scheduling gate, which only managedFields date.
        times.update(entry.time for entry in metadata.managed_fields or ())
    # A pod without any timestamp must not count as stuck since 1970.
    return max(map(parse_time, times)) or MAX_TIMESTAMP


def may_be_recent_loop(container: types.ContainerStatus, since: float) -> bool:
    """Return True if `container` may have been healthy for much of the time after `since`.

    restartCount covers the pod's lifetime, and the status describes only the last run.
    """
    last_run, restart_count = get_last_run(container), container.restart_count
    lifetime = parse_time(last_run.finished_at) - since if last_run else 0
    if restart_count * MAX_LOOP_PERIOD_SECONDS >= lifetime:
        return False
    is_at_max_backoff = _get_backoff_seconds(container) >= _MAX_BACKOFF_SECONDS
    return restart_count < _CONFIRMED_LOOP_RESTART_COUNT or not is_at_max_backoff


def estimate_failure_streak(
    container: types.ContainerStatus, status: types.PodStatus
) -> tuple[float, float]:
    """Return the estimated start time and the last exit time of the consecutive failures.

    The status has only the last run, the back-off and the lifetime restartCount. The estimated
    duration is the time that all restarts would take at the current back-off, minus the rest of
    the container's lifetime, in which it may have been healthy. This underestimates the duration.
    """
    if not (last_run := get_last_run(container)):
        return 0, 0
    last_exit = parse_time(last_run.finished_at)
    lifetime = max(0, last_exit - _get_earliest_start(container, status))
    restart_count = max(1, container.restart_count)
    backoff, run_seconds = _get_backoff_seconds(container), _get_run_seconds(last_run)

    # A back-off below 300 s is either still doubling, which means that the loop is new, or is the
    # node's configured maximum. Assume the maximum only if the mean restart period matches it.
    is_measured = not container.state.waiting and backoff < _MAX_BACKOFF_SECONDS
    may_be_step = is_measured or backoff in _BACKOFF_STEPS_SECONDS
    max_period = 1.5 * backoff + run_seconds + _RESTART_LATENCY_SECONDS
    if may_be_step and lifetime > restart_count * min(max_period, _MAX_BACKOFF_SECONDS):
        return last_exit, last_exit
    looping_seconds = _sum_backoffs(restart_count, backoff) + restart_count * (
        run_seconds + _RESTART_LATENCY_SECONDS
    )
    unaccounted_seconds = max(0, lifetime - looping_seconds)
    streak_seconds = max(0, min(lifetime, looping_seconds) - unaccounted_seconds)
    return max(last_exit - streak_seconds, _get_last_ready_time(status, last_run)), last_exit


def _get_run_seconds(run: types.Terminated) -> float:
    started_at = parse_time(run.started_at)
    return max(0, parse_time(run.finished_at) - started_at) if started_at > 0 else 0


def _get_backoff_seconds(container: types.ContainerStatus) -> float:
    """Return the current back-off, or the previous one if the container is not waiting yet."""
    if not (waiting := container.state.waiting):
        run, previous_run = container.state.terminated, container.last_state.terminated
        if not (run and previous_run):
            return 0
        delay = parse_time(run.started_at) - parse_time(previous_run.finished_at)
        return max(0, min(delay, _MAX_BACKOFF_SECONDS))
    if match := _BACKOFF_MESSAGE_PATTERN.match(waiting.message or ""):
        return 60 * int(match[1] or 0) + int(match[2])
    return _MAX_BACKOFF_SECONDS


def _sum_backoffs(restart_count: int, max_backoff: float) -> float:
    """Return the total delay: none before the first restart, then doubling up to `max_backoff`."""
    delay_count = restart_count - 1
    doubling_delays = [
        min(_INITIAL_BACKOFF_SECONDS << i, max_backoff) for i in range(min(delay_count, 5))
    ]
    return sum(doubling_delays) + (delay_count - len(doubling_delays)) * max_backoff


def _get_earliest_start(container: types.ContainerStatus, status: types.PodStatus) -> float:
    """Return the pod's start, or the exit of an init container that preceded `container`."""
    earliest_start = parse_time(status.start_time)
    for init in status.init_container_statuses or ():
        if init.name == container.name:
            break
        if (terminated := init.state.terminated) and not init.restart_count:
            earliest_start = max(earliest_start, parse_time(terminated.finished_at))
    return earliest_start


def _get_last_ready_time(status: types.PodStatus, last_run: types.Terminated) -> float:
    """Return when the pod ceased to be Ready, or 0 if `last_run` itself changed the condition."""
    for condition in status.conditions or ():
        if condition.type == "Ready" and condition.status == "False":
            changed_at = parse_time(condition.last_transition_time)
            return changed_at if changed_at < parse_time(last_run.started_at) else 0
    return 0
