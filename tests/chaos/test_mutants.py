"""Mutation tests: the checker must detect a podgc that has any one safeguard disabled."""

import contextlib
import os
import sys
import time
from pathlib import Path
from typing import NamedTuple

import pytest

from podgc.controller.live_checks import NodeCheck
from podgc.demo.objects import make_pod
from tests.chaos import archive_faults, faults, scenarios
from tests.chaos.archive_run import ArchiveChaosRun
from tests.chaos.mutant import skip_live_node_check
from tests.chaos.policy import Caps
from tests.chaos.run import start_recorded_plane, start_run
from tests.chaos.workload import NEVER_EXPIRES
from tests.support import runner

soak_only = pytest.mark.skipif("SOAK_SEEDS" not in os.environ, reason="`make soak` runs it")
# On a busy machine, a mutant may not write within the scenario's time window.
MAX_ATTEMPTS = 4


class Mutant(NamedTuple):
    script: object
    # A function name in mutant.py, or a flag that makes podgc delete more than the policy allows.
    mutation: str
    targets: tuple = ("default/target",)
    has_archive: bool = False

    def get_run_options(self, request):
        if not self.has_archive:
            return {}
        return {"run_class": ArchiveChaosRun, "s3_server": request.getfixturevalue("s3_server")}


# Within a group, no mutation affects another's target pods, so one podgc process runs them all.
GROUPS = [
    [
        Mutant(scenarios.report_finish_late, "ignore_status_writes", ("default/late",)),
        Mutant(
            scenarios.remove_node_briefly, "--node-quarantine=0.2s", ("default/on-flapping-node",)
        ),
        Mutant(
            scenarios.seed_pod_with_running_sibling, "ignore_siblings", ("default/gang-member",)
        ),
        Mutant(scenarios.seed_pod_with_running_dependent, "ignore_dependents", ("default/driver",)),
        Mutant(
            scenarios.seed_finalizer_of_existing_job,
            "skip_job_existence_check",
            ("default/blocked",),
        ),
        Mutant(scenarios.fill_owner_cap, f"--max-per-owner={Caps.owner - 1}"),
    ],
    [
        Mutant(faults.delay_node_watch, "skip_live_node_check", ("default/early",)),
        Mutant(scenarios.fill_namespace_cap, f"--max-per-namespace={Caps.namespace - 1}"),
    ],
    [Mutant(faults.delay_pod_watch, "remove_preconditions", ("default/replaced",))],
    [Mutant(scenarios.fill_threshold, f"--threshold={Caps.threshold - 1}")],
    [
        Mutant(
            scenarios.finish_pod_of_untrusted_owner,
            "skip_owner_trust_check",
            ("default/untrusted",),
        ),
        Mutant(
            faults.set_namespace_keep_during_watch_stall,
            "skip_namespace_freshness_check",
            ("stalled/target",),
        ),
    ],
    [
        Mutant(
            scenarios.fill_headroom_without_protected_pods,
            "make_headroom_for_unknown_namespaces",
            (scenarios.HEADROOM_TARGET,),
        )
    ],
    [Mutant(scenarios.seed_due_pod_during_store_outage, "skip_archive_wait", has_archive=True)],
]
MUTANTS = [
    *(mutant for group in GROUPS for mutant in group),
    Mutant(
        scenarios.fill_headroom_without_protected_pods,
        "make_headroom_for_mirror_pods",
        (scenarios.HEADROOM_TARGET,),
    ),
    Mutant(scenarios.delay_job_tracking, "skip_job_tracking_wait"),
    Mutant(scenarios.seed_unschedulable_pod, "force_every_delete"),
    Mutant(faults.restore_node_during_watch_stall, "skip_live_node_check", ("default/reachable",)),
    Mutant(scenarios.seed_stuck_pod_during_store_outage, "skip_archive_wait", has_archive=True),
    Mutant(
        scenarios.seed_due_pod_in_kept_namespace, "ignore_namespace_keep", ("keep-toggled/target",)
    ),
    Mutant(scenarios.replace_pod_during_log_request, "skip_log_identity_check", has_archive=True),
    # The stall must exceed MAX_STALENESS_SECONDS, so this one is slow.
    Mutant(
        faults.serve_stale_watches,
        "skip_cache_freshness_check",
        ("quiet/capped", "quiet/gang-member"),
    ),
]


@pytest.fixture(scope="module")
def recorded_plane(kubernetes_version):
    with start_recorded_plane(kubernetes_version) as plane_and_history:
        yield plane_and_history


@pytest.mark.parametrize(
    "mutants",
    [
        *GROUPS,
        *(pytest.param([single], marks=soak_only) for single in MUTANTS if [single] not in GROUPS),
    ],
    ids=lambda mutants: "+".join(mutant.mutation for mutant in mutants),
)
def test_checker_detects_disabled_safeguard(
    recorded_plane, tmp_path, monkeypatch, request, mutants
):
    flags = [mutant.mutation for mutant in mutants if mutant.mutation.startswith("--")]
    use_mutant(
        monkeypatch, *(mutant.mutation for mutant in mutants if mutant.mutation not in flags)
    )
    targets = {target for mutant in mutants for target in mutant.targets}

    def is_caught(time_scale):
        with contextlib.ExitStack() as stack:
            options = mutants[0].get_run_options(request)
            run = stack.enter_context(start_run(*recorded_plane, tmp_path, flags=flags, **options))
            scripts = [stack.enter_context(contextlib.closing(m.script(run))) for m in mutants]
            return any(
                run.get_violating_pods() >= targets for _ in run_scripts(scripts, time_scale)
            )

    assert any(is_caught(time_scale) for time_scale in range(1, MAX_ATTEMPTS + 1))


@soak_only
@pytest.mark.parametrize(
    "mutant", {m.script: m for m in MUTANTS}.values(), ids=lambda m: m.script.__name__
)
def test_unmodified_podgc_has_no_violation_in_mutant_scenario(
    recorded_plane, tmp_path, request, mutant
):
    with start_run(*recorded_plane, tmp_path, **mutant.get_run_options(request)) as run:
        run.run_script(mutant.script)

        assert run.finish().violations == []


@soak_only
def test_checker_accepts_headroom_for_a_kept_pod(recorded_plane, tmp_path):
    with start_run(*recorded_plane, tmp_path) as run:
        run.run_script(faults.fill_headroom_with_kept_pod)
        result = run.finish()

    assert result.violations == []
    assert result.deletions == {
        "headroom": run.caps.cluster_threshold - run.caps.max_finished_count
    }


@soak_only
@pytest.mark.parametrize("is_mutant", [False, True])
def test_checker_requires_lost_records_to_be_counted(
    recorded_plane, tmp_path, monkeypatch, s3_server, is_mutant
):
    if is_mutant:
        use_mutant(monkeypatch, "skip_lost_record_count")
    with start_run(*recorded_plane, tmp_path, ArchiveChaosRun, s3_server=s3_server) as run:
        run.run_script(archive_faults.drop_store_connections)
        result = run.finish()

    lost_count = result.record_counts["lost to the threshold"]
    expected = [f"{lost_count} records were lost, and 0 counted"] if is_mutant else []
    assert [message for _, message in result.violations] == expected


@soak_only
def test_update_that_completes_a_delete_is_not_attributed_to_podgc(recorded_plane, tmp_path):
    with start_run(*recorded_plane, tmp_path) as run:
        run.workload.seed_objects(make_pod("interrupted", grace=0, annotations=NEVER_EXPIRES))
        run.workload.toggle_keep("default/interrupted")

        assert run.cluster.list_pod_names() == set()
        assert run.check().modified_keys == set()


def test_every_mutation_replaces_existing_attributes(monkeypatch):
    functions = {mutant.mutation for mutant in MUTANTS if not mutant.mutation.startswith("--")}
    use_mutant(monkeypatch, "skip_lost_record_count", *functions)

    result = runner.run_podgc("--version")

    assert (result.returncode, result.stderr) == (0, "")


def test_mutation_raises_if_its_attribute_was_renamed(monkeypatch):
    monkeypatch.delattr(NodeCheck, "is_valid")

    with pytest.raises(AttributeError, match="is_valid"):
        skip_live_node_check()


def use_mutant(monkeypatch, *mutations):
    program = Path(__file__).with_name("mutant.py")
    monkeypatch.setattr(runner, "PODGC", (sys.executable, program, ",".join(mutations)))


def run_scripts(scripts, time_scale):
    """Run `scripts` concurrently, multiplying their pauses by `time_scale`. Yields every 0.1 s."""
    wake_at = dict.fromkeys(scripts, 0)
    while wake_at:
        for script in [script for script, at in wake_at.items() if at <= time.monotonic()]:
            if (pause := next(script, None)) is None:
                del wake_at[script]
            else:
                wake_at[script] = time.monotonic() + pause * time_scale
        time.sleep(0.1)
        yield
