"""Predicts when Kubernetes deletes a Job and its pods, regardless of podgc's policy."""

from datetime import UTC, datetime
from functools import lru_cache
lazy from zoneinfo import ZoneInfo

from msgspec import Struct
lazy from croniter import croniter

from podgc.kube import types
from podgc.model import Pod
from podgc.pods.metadata import get_cron_job_reference
from podgc.util.text import pluralize
from podgc.util.time import NEVER, format_time, parse_time

_RESULTS = {"Complete": "successful", "Failed": "failed"}
# A history limit is unbounded, so the schedule is evaluated for at most this many runs.
_MAX_PREDICTED_RUNS = 1000


class JobRemoval(Struct, frozen=True):
    """The deletion of a Job by `ttlSecondsAfterFinished` or by a CronJob's history limit."""

    clause: str
    # NEVER if the time cannot be predicted.
    at: float = NEVER
    # False where `at` is only the earliest possible time.
    is_certain: bool = False


_UNKNOWN_JOB = JobRemoval("the Job's TTL, or a CronJob's history limit, may delete the pod earlier")


class JobIndex:
    """The Jobs and CronJobs that could be read."""

    def __init__(self) -> None:
        # All keys are UIDs.
        self._jobs: dict[str, types.Job] = {}
        self._cron_jobs: dict[str, types.CronJob] = {}
        self._jobs_by_cron_job: dict[str, dict[str, types.Job]] = {}

    def add(self, job: types.Job) -> None:
        """Store `job` with minimal metadata, because the input can have as many Jobs as pods."""
        original, parent = job.metadata, get_cron_job_reference(job)
        metadata = types.Metadata(
            original.name, original.uid, owner_references=[parent] if parent else None
        )
        self._jobs[original.uid] = job = types.Job(metadata, job.spec, job.status)
        if parent:
            self._jobs_by_cron_job.setdefault(parent.uid, {})[original.uid] = job

    def add_cron_job(self, cron_job: types.CronJob) -> None:
        self._cron_jobs[cron_job.metadata.uid] = cron_job

    def find_removals(self, pod: Pod, due_at: float, now: float) -> list[JobRemoval]:
        """Return the removals that can delete `pod` before `due_at`, earliest first."""
        if not (pod.owner and pod.owner.is_job):
            return []
        if (job := self._jobs.get(pod.owner.uid)) is None:
            return [_UNKNOWN_JOB]
        removals = _predict_ttl_removal(job), self._predict_history_removal(job, now)
        earlier = [each for each in removals if each and (each.at < due_at or each.at == NEVER)]
        earlier.sort(key=lambda removal: removal.at)
        return earlier[:1] if earlier and earlier[0].is_certain else earlier

    def _predict_history_removal(self, job: types.Job, now: float) -> JobRemoval | None:
        if not (parent := get_cron_job_reference(job)):
            return None
        cron_job, (result, _) = self._cron_jobs.get(parent.uid), _get_result(job)
        if not cron_job or not result:
            return JobRemoval(f"CronJob/{parent.name}'s history limit may delete the pod earlier")
        spec = cron_job.spec
        limit = spec.failed_jobs_history_limit
        limit = spec.successful_jobs_history_limit if result == "successful" else limit
        siblings, order = self._jobs_by_cron_job[parent.uid].values(), _get_start_order(job)
        later = [_get_result(other)[0] for other in siblings if _get_start_order(other) > order]
        subject = (
            f"CronJob/{parent.name} has {result}JobsHistoryLimit={limit}, which deletes the pod"
        )
        if (missing_runs := limit - later.count(result)) <= 0:
            return JobRemoval(f"{subject} immediately", now, is_certain=True)
        clause = f"{subject} after {pluralize(missing_runs, f'more {result} run')}"
        at = _predict_run_time(spec, missing_runs - later.count(None), now)
        return JobRemoval(
            f"{clause}: {format_time(at)} at the earliest" if at < NEVER else clause, at
        )


def _get_result(job: types.Job) -> tuple[str | None, float]:
    """Return "successful" or "failed" and the finish time, or None for an unfinished Job."""
    for condition in job.status.conditions or ():
        if condition.type in _RESULTS and condition.status == "True":
            return _RESULTS[condition.type], parse_time(condition.last_transition_time)
    return None, NEVER


def _predict_ttl_removal(job: types.Job) -> JobRemoval | None:
    if (seconds := job.spec.ttl_seconds_after_finished) is None:
        return None
    result, finished_at = _get_result(job)
    subject = f"Job/{job.metadata.name} has ttlSecondsAfterFinished={seconds}, which"
    if not result:
        return JobRemoval(f"{subject} may delete the pod earlier, once the Job has finished")
    at = finished_at + seconds
    return JobRemoval(f"{subject} deletes the pod at {format_time(at)}", at, is_certain=True)


def _get_start_order(job: types.Job) -> tuple[float, str]:
    """Return the sort key of the CronJob controller, which keeps the Jobs that started last."""
    return parse_time(job.status.start_time) or NEVER, job.metadata.name


@lru_cache(1024)
def _predict_run_time(spec: types.CronJobSpec, runs: int, now: float) -> float:
    """Return the start time of run number `runs` after `now`, or NEVER if it is unpredictable."""
    if runs <= 0:
        return now
    if spec.suspend or runs > _MAX_PREDICTED_RUNS:
        return NEVER
    try:
        zone = ZoneInfo(spec.time_zone) if spec.time_zone else UTC
        schedule = croniter(spec.schedule, datetime.fromtimestamp(now, zone))
        return max(schedule.get_next(float) for _ in range(runs))
    except ValueError, KeyError, OSError:
        return NEVER
