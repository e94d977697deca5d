"""Checks that `explain`, `sweep` and `run` reach the same decisions as `report`."""

import json

from podgc.demo.processes import wait_until
from tests.support.planning import run_cli


def assert_all_commands_agree(cluster, objects, flags, *, kubectl_output_flags, explained):
    """Seed `objects`, run every command with `flags`, and return the report entries by pod name.

    `kubectl_output_flags` selects the input format of `report -f`. `explained` takes the
    entries by pod name, and returns those to check with `explain`.
    """

    def run_json_command(*args, stdin=""):
        result = run_cli(*args, "-ojson", *flags, "--kubeconfig", cluster.kubeconfig, stdin=stdin)
        assert result.exit_code == 0, result.stderr
        return json.loads(result.stdout)

    cluster.seed_objects(*objects)
    all_names = cluster.list_pod_names()
    report_entries = run_json_command("report")["pods"]
    rules_by_pod = {
        entry["name"]: entry["rule"] for entry in report_entries if entry["action"] == "delete"
    }

    kubectl_output = cluster.run_kubectl("get", "pods,nodes", "-A", *kubectl_output_flags)
    assert run_json_command("report", "-f-", stdin=kubectl_output)["pods"] == report_entries
    entries = {entry["name"]: entry for entry in report_entries}
    for entry in explained(entries):
        assert run_json_command("explain", f"{entry['namespace']}/{entry['name']}") == entry

    assert cluster.run_podgc("sweep", "-A", "--yes", *flags).returncode == 0
    assert cluster.list_pod_names() == all_names - rules_by_pod.keys()
    cluster.seed_objects(*objects)
    for mode, event in ((["--dry-run"], "pod would be deleted"), ([], "pod deleted")):
        controller = cluster.start_controller(*flags, *mode)
        wait_until(lambda: len(controller.get_logs(event)) >= len(rules_by_pod))  # noqa: B023
        assert controller.stop() == 0
        assert {line["pod"]: line["rule"] for line in controller.get_logs(event)} == rules_by_pod
    assert cluster.list_pod_names() == all_names - rules_by_pod.keys()
    return entries
