"""The guards of remedies and the redaction of log lines, against a real API server."""

import json
import time

from podgc.demo.objects import make_pod
from podgc.demo.processes import wait_until
from tests.support.agreement import assert_all_commands_agree
from tests.support.guarded_pods import (
    POLICY,
    make_down_node,
    make_guard_cases,
    make_restart_rule,
    make_start_error_pod,
    set_restart_policy,
)
from tests.support.stuck_pods import StuckPodFactory

# One pod for each guard. Each `explain` starts a process.
EXPLAINED = (
    "trainer-running",
    "sidecar-debugged",
    "main-succeeded",
    "nominated",
    "backoff-reset",
    "fs-group-0",
    "restarted-on-0",
)


def test_all_commands_agree_on_remedy_guards(cluster, kubernetes_version, tmp_path):
    now = time.time()
    cases = make_guard_cases(now)
    # Older API servers do not have restartPolicyRules.
    if tuple(map(int, kubernetes_version.split("."))) >= (1, 34):
        for name, exit_code, cause, skip_reason in (
            ("restarted-on-0", 0, "dead", "has succeeded"),
            ("restarted-on-42", 42, "sidecar", None),
        ):
            item = StuckPodFactory(now).make_sidecar(86400, "istio-proxy", name=name)
            set_restart_policy(item, "Never", make_restart_rule(exit_code))
            cases[name] = item, cause, skip_reason
    pods = [item for item, _, _ in cases.values()]
    for item in pods:
        # No kubelet would finish a graceful delete.
        item["spec"]["terminationGracePeriodSeconds"] = 0
    (tmp_path / "policy.yaml").write_text(POLICY)

    entries = assert_all_commands_agree(
        cluster,
        [make_down_node(now), *pods],
        ("--policy", tmp_path / "policy.yaml"),
        kubectl_output_flags=("-ojson", "--show-managed-fields"),
        explained=lambda found: [found[name] for name in EXPLAINED if name in cases],
    )

    assert {name: (entry["stuck"], entry["action"]) for name, entry in entries.items()} == {
        name: (cause, "keep" if skip_reason else "delete")
        for name, (_, cause, skip_reason) in cases.items()
    }


def test_log_and_events_omit_command_quoted_by_start_error(cluster):
    message = 'exec: "backup --password=hunter2secret": executable file not found in $PATH'
    cluster.seed_objects(make_start_error_pod(make_pod("p", "Failed"), message))

    controller = cluster.start_controller("--ttl-failed=1m")

    (line,) = wait_until(lambda: controller.get_logs("pod deleted"))
    assert controller.stop() == 0
    assert line["terminationMessage"] == "exec: [removed]: executable file not found in $PATH"
    assert "hunter2" not in json.dumps(controller.get_logs()) + cluster.run_kubectl(
        "get", "ev", "-ojson"
    )
