"""Detects stalls: states of an unfinished pod that count as stuck if they outlast a timeout."""

import re
from collections.abc import Iterator
from functools import cached_property
from itertools import dropwhile

from msgspec.structs import replace

from podgc.kube import types
from podgc.model import APP_SUCCEEDED_CONDITION, AppState, Cause, RemedySkip, SkipCode, Stall
from podgc.stuck import causes, containers
from podgc.stuck.containers import get_last_progress_time, get_last_run, get_waiting_reason
from podgc.util.time import parse_time

_MIN_LOOP_RESTART_COUNT = 3
# The kubelet reports this reason, with exit code 137, for the healthy containers that a
# RestartAllContainers rule kills.
_RESTART_ALL_REASON = "RestartingAllContainers"
_CANNOT_START_REASONS = frozenset({
    "ErrImagePull", "ImagePullBackOff", "ErrImageNeverPull", "InvalidImageName",
    "ImageInspectError", "RegistryUnavailable", "SignatureValidationFailed",
    "CreateContainerConfigError", "CreateContainerError",
})  # fmt: skip
_TEKTON_STEP_PREFIX = "step-"
_TEKTON_LABEL = "tekton.dev/taskRun"


def detect_stalls(
    pod: types.Pod, status: types.PodStatus, sidecar_pattern: re.Pattern[str] | None
) -> tuple[Stall, ...]:
    """Return the pod's stalls by priority. The first whose timeout has expired is reported."""
    if status.phase == "Running":
        for container in (status.container_statuses or ())[:]:
            if not container.state.running:
                break
        else:
            return ()
    return tuple(_StallDetector(pod, sidecar_pattern).iter_stalls())


def find_pod_remedy_skip(pod: types.Pod) -> RemedySkip | None:
    """Return a reason to skip every remedy for `pod`, regardless of the stuck cause."""
    for container in pod.status.ephemeral_container_statuses or ():
        if container.state.running:
            return RemedySkip(SkipCode.EPHEMERAL_CONTAINER_RUNNING, container.name)
    if node_name := pod.status.nominated_node_name:
        return RemedySkip(SkipCode.NODE_NOMINATED, node_name)
    # Other pods get this check through Stall.remedy_skip, but a terminating pod has no stalls.
    if pod.metadata.deletion_timestamp:
        return _StallDetector(pod, None).find_succeeded_workload()
    return None


class _StallDetector:
    """Analyzes the container statuses of one pod.

    A workload container is one that may produce the pod's result: the main container, and every
    container that is not a confirmed sidecar.
    """

    def __init__(self, pod: types.Pod, sidecar_pattern: re.Pattern[str] | None) -> None:
        self._pod, self._spec, self._status = pod, pod.spec, pod.status
        self._sidecar_pattern = sidecar_pattern
        self._init_statuses = list(pod.status.init_container_statuses or ())
        self._app_statuses = list(pod.status.container_statuses or ())
        self._all_statuses = self._init_statuses + self._app_statuses
        self._native_sidecar_names = types.get_native_sidecar_names(pod.spec)
        self._main_name = containers.get_main_container_name(pod, sidecar_pattern)

    def iter_stalls(self) -> Iterator[Stall]:
        conditions = self._status.conditions or ()
        if self._status.phase == "Unknown":
            yield self._build_stall(causes.PHASE_UNKNOWN)
        elif not self._spec.node_name:
            is_gated = any(c.reason == "SchedulingGated" for c in conditions)
            if not (is_gated or self._spec.scheduling_gates):
                yield self._build_stall(causes.UNSCHEDULABLE)
        elif not types.is_condition_true(conditions, "AllContainersRestarting"):
            stalls = (
                self._detect_running_sidecars(),
                self._detect_start_error(),
                self._detect_missing_restart(),
                self._detect_stale_phase(),
                self._detect_init_loop(),
                self._detect_crash_loop(),
                self._detect_slow_start(),
            )
            yield from filter(None, stalls)

    def _detect_running_sidecars(self) -> Stall | None:
        exits = {c.name: c.state.terminated for c in self._app_statuses if self._has_final_exit(c)}
        remaining = [c for c in self._app_statuses if c.name not in exits]
        started_names = [c.name for c in remaining if _has_run(c)]
        remaining_names = started_names + [c.name for c in remaining if not _has_run(c)]
        has_tekton_step = any(name.startswith(_TEKTON_STEP_PREFIX) for name in remaining_names)
        if self._main_name not in exits or not started_names or has_tekton_step:
            return None
        detail = f"container{'s' if len(started_names) > 1 else ''} {', '.join(started_names)}"
        if not all(map(self._is_likely_sidecar, remaining_names)):
            return Stall(causes.POSSIBLE_SIDECAR, get_last_progress_time(self._pod), detail)

        since = get_last_progress_time(self._pod, self._looping_names | {started_names[0]})
        workload_name = next(filter(self._may_be_workload, remaining_names), None)
        skip = RemedySkip(SkipCode.SIDECAR_UNCONFIRMED, workload_name) if workload_name else None
        runs = (run for name, run in exits.items() if run and self._may_be_workload(name))
        if any(map(_has_failed, runs)):
            app_state = AppState.FAILED
        elif types.is_condition_true(self._status.conditions, APP_SUCCEEDED_CONDITION):
            app_state = AppState.MARKED_SUCCEEDED
        else:
            app_state = AppState.SUCCEEDED
        return Stall(causes.SIDECAR, since, detail, skip, app_state)

    def _detect_start_error(self) -> Stall | None:
        for container in self._all_statuses:
            if (reason := get_waiting_reason(container)) in _CANNOT_START_REASONS:
                return self._build_stall(causes.CANNOT_START, container.name, reason)
        return None

    def _detect_missing_restart(self) -> Stall | None:
        incomplete_inits = (c for c in self._init_statuses if not _has_completed(c))
        for container in self._app_statuses if self._has_app_started() else incomplete_inits:
            if container.state.terminated and not self._has_final_exit(container):
                return self._build_stall(causes.DEAD, container.name)
        return None

    def _detect_stale_phase(self) -> Stall | None:
        if not self._app_statuses or any(c.state.running for c in self._init_statuses):
            return None
        if all(map(self._has_final_exit, self._app_statuses)):
            return self._build_stall(causes.PHASE_NOT_UPDATED)
        return None

    def _detect_init_loop(self) -> Stall | None:
        for index, container in enumerate(self._init_statuses):
            is_sidecar = container.name in self._native_sidecar_names
            # Once a later container has run, a failing native sidecar no longer blocks start-up.
            has_later_run = any(map(_has_run, self._init_statuses[index + 1 :]))
            if is_sidecar and (container.started or has_later_run or self._has_app_started()):
                continue
            last_run, reason = get_last_run(container), get_waiting_reason(container)
            if not last_run or not (last_run.exit_code or is_sidecar):
                continue
            if _RESTART_ALL_REASON in (last_run.reason, reason):
                continue
            if reason == "CrashLoopBackOff" or container.restart_count >= _MIN_LOOP_RESTART_COUNT:
                cause = causes.INIT_RETRYING if container.state.running else causes.INIT
                stall = self._build_loop_stall(cause, container)
                if containers.may_be_recent_loop(container, stall.since):
                    return replace(stall, remedy_skip=RemedySkip(SkipCode.INIT_FAILURES_RECENT))
                return stall
        return None

    def _detect_crash_loop(self) -> Stall | None:
        for container in filter(self._is_looping, self._app_statuses):
            if self._is_retried_on_failure(container) and not self._is_likely_sidecar(
                container.name
            ):
                is_recent = containers.may_be_recent_loop(container, self._started_at)
                cause = causes.POSSIBLE_CRASH_LOOP if is_recent else causes.CRASH_LOOP
                return self._build_loop_stall(
                    cause, container, f"{container.restart_count:,} restarts"
                )
        return None

    def _detect_slow_start(self) -> Stall | None:
        """A slow start and a hung start have the same status, so most results are guesses."""
        if self._has_app_started():
            return None
        for container in self._init_statuses:
            if container.state.running and container.name not in self._native_sidecar_names:
                return self._build_stall(causes.LONG_RUNNING_INIT, container.name)
        if self._status.phase == "Running":
            return None
        # This condition becomes true once the volumes are mounted and the sandbox has a network.
        if types.is_condition_true(self._status.conditions, "PodReadyToStartContainers"):
            return self._build_stall(causes.SLOW_START)
        if types.has_fs_group(self._spec) and types.get_pvc_names(self._pod, self._spec):
            return self._build_stall(causes.APPLYING_FS_GROUP)
        return self._build_stall(causes.NOT_STARTED)

    def _build_stall(
        self, cause: Cause, container_name: str = "", note: str | None = None
    ) -> Stall:
        # The last exit of `container_name` counts as progress: its restart may be imminent.
        since = get_last_progress_time(self._pod, self._looping_names - {container_name})
        detail = container_name and f"container {container_name}{f': {note}' if note else ''}"
        # `since` ignores the restarts of looping containers, which may have been healthy recently.
        streak_starts = [
            containers.estimate_failure_streak(c, self._status)[0]
            for c in self._all_statuses
            if c.name in self._looping_names and self._may_be_workload(c.name)
            if c.name not in self._native_sidecar_names
        ]
        skip = self._find_running_workload() or self.find_succeeded_workload()
        return Stall(cause, since, detail, skip, failing_since=max(streak_starts, default=0))

    def _build_loop_stall(
        self, cause: Cause, container: types.ContainerStatus, note: str | None = None
    ) -> Stall:
        since = get_last_progress_time(self._pod, self._looping_names | {container.name})
        stall = self._build_stall(cause, container.name, note)
        streak_start, last_exit = containers.estimate_failure_streak(container, self._status)
        stall = replace(stall, since=since, failing_since=max(stall.failing_since, streak_start))
        if streak_start > since + containers.MAX_LOOP_PERIOD_SECONDS:
            # `streak_start` changes with each restart, so no due time can be derived from it.
            return replace(stall, failing_seconds=last_exit - streak_start)
        return stall

    def _find_running_workload(self) -> RemedySkip | None:
        """Return a RemedySkip if any container that may run the workload is running.

        The main container may be misidentified, because sidecar injectors point the
        default-container annotation at the first container.
        """
        idle_names = self._native_sidecar_names | self._get_blocked_step_names()
        for container in self._app_statuses + self._init_statuses:
            name = container.name
            if container.state.running and name not in idle_names and self._may_be_workload(name):
                is_main = name == self._main_name
                return RemedySkip(
                    SkipCode.MAIN_RUNNING if is_main else SkipCode.WORKLOAD_RUNNING, name
                )
        return None

    def find_succeeded_workload(self) -> RemedySkip | None:
        """Find a container that has succeeded, and that a replacement pod would run again."""
        is_main_uncertain = self._main_name != "main" and not containers.is_service(self._spec)
        candidate_names = {
            c.name
            for c in self._spec.containers or ()
            if c.name == self._main_name or (is_main_uncertain and self._may_be_workload(c.name))
            if containers.get_restart_policy(c, self._spec) != "Always"
        }
        for container in self._app_statuses:
            run = get_last_run(container)
            if container.name in candidate_names and run and not _has_failed(run):
                return RemedySkip(SkipCode.WORKLOAD_SUCCEEDED, container.name)
        return None

    def _get_blocked_step_names(self) -> set[str]:
        """Return the first Tekton step that has not started, and all later steps.

        Tekton starts all step containers at once, and each idles until the previous one exits.
        """
        if _TEKTON_LABEL not in (self._pod.metadata.labels or {}):
            return set()
        unstarted = {c.name for c in self._app_statuses if c.state.waiting and not get_last_run(c)}
        names = (c.name for c in self._spec.containers or ())
        steps = (name for name in names if name.startswith(_TEKTON_STEP_PREFIX))
        return set(dropwhile(lambda name: name not in unstarted, steps))

    @cached_property
    def _started_at(self) -> float:
        return parse_time(self._status.start_time)

    @cached_property
    def _looping_names(self) -> set[str]:
        """The containers in a crash loop. Their restarts do not count as progress of the pod."""
        return {
            c.name
            for c in filter(self._is_looping, self._all_statuses)
            if self._is_likely_sidecar(c.name)
            or not containers.may_be_recent_loop(c, self._started_at)
        }

    @cached_property
    def _is_restart_all_pending(self) -> bool:
        return any(
            containers.find_restart_action(self._get_container_spec(c), run.exit_code)
            == containers.RESTART_ALL_ACTION
            for c in self._all_statuses
            if (run := c.state.terminated)
        )

    def _is_looping(self, container: types.ContainerStatus) -> bool:
        if container.restart_count < _MIN_LOOP_RESTART_COUNT:
            return False
        if not container.state.terminated:
            return get_waiting_reason(container) == "CrashLoopBackOff"
        # For some seconds after each exit, the state is `terminated` and not yet CrashLoopBackOff.
        is_init = any(container.name == init.name for init in self._init_statuses)
        return not (self._has_final_exit(container) or (is_init and _has_completed(container)))

    def _is_likely_sidecar(self, name: str) -> bool:
        return name != self._main_name and containers.is_likely_sidecar(name, self._sidecar_pattern)

    def _may_be_workload(self, name: str) -> bool:
        is_sidecar = containers.is_confirmed_sidecar(name, self._sidecar_pattern)
        return name == self._main_name or not is_sidecar

    def _has_app_started(self) -> bool:
        # In a new sandbox, the init containers run again while app containers show an old exit.
        inits = (c for c in self._init_statuses if c.name not in self._native_sidecar_names)
        is_initializing = any(_has_run(c) and not _has_completed(c) for c in inits)
        return any(
            c.state.running or (_has_run(c) and not is_initializing) for c in self._app_statuses
        )

    def _has_final_exit(self, container: types.ContainerStatus) -> bool:
        """Return True if `container` has terminated, and the kubelet will not restart it."""
        run = container.state.terminated
        if not run or run.reason == _RESTART_ALL_REASON or self._is_restart_all_pending:
            return False
        container_spec = self._get_container_spec(container)
        return not containers.should_restart(container_spec, self._spec, run.exit_code)

    def _is_retried_on_failure(self, container: types.ContainerStatus) -> bool:
        """Return True if `container` runs to completion, has failed, and will be restarted."""
        container_spec, last_run = self._get_container_spec(container), get_last_run(container)
        if containers.get_restart_policy(container_spec, self._spec) == "Always":
            return False
        exit_code = last_run.exit_code if last_run else 1
        return bool(exit_code) and containers.should_restart(container_spec, self._spec, exit_code)

    def _get_container_spec(self, container: types.ContainerStatus) -> types.Container:
        specs = (*(self._spec.containers or ()), *(self._spec.init_containers or ()))
        return next((c for c in specs if c.name == container.name), types.Container())


def _has_run(container: types.ContainerStatus) -> bool:
    return bool(container.state.running or get_last_run(container))


def _has_completed(container: types.ContainerStatus) -> bool:
    return bool((run := container.state.terminated) and not run.exit_code)


def _has_failed(run: types.Terminated) -> bool:
    return bool(run.exit_code) or run.reason == "OOMKilled"
