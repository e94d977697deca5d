"""Randomized runs of podgc under faults. `make soak` sets the SOAK_* environment variables."""

import os
import time

import pytest

from tests.chaos import archive_faults, faults, flood, scenarios
from tests.chaos.archive_run import ArchiveChaosRun
from tests.chaos.policy import REMEDY_AFTER_SECONDS
from tests.chaos.run import get_steps, start_recorded_plane, start_run

FIRST_SEED = int(os.environ.get("SOAK_FIRST_SEED", "1"))
SEEDS = range(FIRST_SEED, FIRST_SEED + int(os.environ.get("SOAK_SEEDS", "1")))
DURATION_SECONDS = float(os.environ.get("SOAK_SECONDS", "15"))
FLOOD_DELETION_COUNT = int(os.environ.get("SOAK_DELETIONS", "0"))
IS_LONG = DURATION_SECONDS > 120
MAX_MEMORY_GROWTH_MIB = 2
PROGRESS_TIMEOUT_SECONDS = 300


@pytest.mark.parametrize("seed", SEEDS)
def test_random_faults_cause_no_violation_and_run_converges(
    kubernetes_version, tmp_path, request, seed
):
    # A long run does not kill podgc, because a restart would hide a memory leak.
    selected_faults = [s for s in faults.CLUSTER_FAULTS if not (IS_LONG and s is faults.kill_podgc)]
    options, extra_fault_sets = {"seed": seed}, []
    # Half of the seeds have an archive, and half of those use leader election. Both halves include
    # runs with and without a watch cache.
    if has_archive := seed % 4 in (1, 2):
        options |= {"run_class": ArchiveChaosRun, "s3_server": request.getfixturevalue("s3_server")}
        extra_fault_sets = [archive_faults.STORE_FAULTS, archive_faults.KUBELET_FAULTS]
    if seed % 8 in (2, 5) and not IS_LONG:
        options["flags"] = ["--leader-elect"]
        extra_fault_sets.append([archive_faults.replace_leader])

    with (
        start_recorded_plane(kubernetes_version, watch_cache=seed % 2 == 1) as (plane, history),
        start_run(plane, history, tmp_path, **options) as run,
    ):
        # First, because the random workload nearly always has a pod that justifies headroom.
        run.run_script(scenarios.fill_headroom_without_protected_pods)
        run.run_random_faults(
            get_steps(DURATION_SECONDS), selected_faults, extra_fault_sets=extra_fault_sets
        )
        result = run.finish()

    print(f"seed {seed}: {result}")
    assert result.violations == []
    assert result.deletions.keys() - REMEDY_AFTER_SECONDS.keys()
    assert result.deletions.keys() & REMEDY_AFTER_SECONDS.keys()
    assert not has_archive or result.record_counts["deleted after its record"]
    assert not has_archive or result.record_counts["remedied after its record"]
    # Memory is still warming up throughout a short run.
    if IS_LONG:
        assert result.memory_mib[3] - result.memory_mib[1] < MAX_MEMORY_GROWTH_MIB


@pytest.mark.skipif(not FLOOD_DELETION_COUNT, reason="`make soak-flood` runs it")
def test_flood_at_full_rate_causes_no_violation(kubernetes_version, tmp_path):
    options = {"seed": FIRST_SEED, "caps": flood.CAPS, "workload": flood.FloodWorkload}

    with (
        start_recorded_plane(kubernetes_version) as (plane, history),
        start_run(plane, history, tmp_path, flags=["--qps=0"], **options) as run,
    ):
        run.run_random_faults(
            iter_steps_until_deleted(run, FLOOD_DELETION_COUNT),
            faults.CLUSTER_FAULTS,
            mean_pauses=(10, 30),
        )
        result = run.finish()

    print(f"seed {FIRST_SEED}: {result}")
    assert result.violations == []
    assert sum(result.deletions.values()) >= FLOOD_DELETION_COUNT


def iter_steps_until_deleted(run, expected_count):
    """Yield until podgc has deleted `expected_count` pods, or has stopped making progress."""
    max_deleted, progressed_at = 0, time.monotonic()
    while (
        max_deleted < expected_count and time.monotonic() - progressed_at < PROGRESS_TIMEOUT_SECONDS
    ):
        deleted = run.history.pods_removed - len(run.run_log.removed_uids)
        if deleted > max_deleted:
            max_deleted, progressed_at = deleted, time.monotonic()
        yield
