"""`--installed` and `status`, against the real chart and the plain manifests."""

import json
import re

import pytest

from podgc.demo.objects import make_pod
from podgc.demo.processes import wait_until
from tests.support.archive import make_default_log
from tests.support.chart import (
    DEPLOYMENT_PATH,
    PVC_ARCHIVE_VALUES,
    get_container,
    get_container_env,
    get_mounted_policy,
)
from tests.support.installation import (
    bind_ci_viewer,
    get_install_statuses,
    get_lease_annotations,
    get_rules_by_pod,
    join_notes,
    run_cli_on_cluster,
    run_json_command,
    wait_for_state,
)

POLICY = {"threshold": 2, "ttl": {"succeeded": "1d"}}


def seed_pods(cluster):
    """The threshold deletes `crowded-out` only if pods in the other namespace are counted."""
    cluster.seed_objects(
        make_pod("expired", namespace="ci", age=2 * 86400),
        make_pod("crowded-out", namespace="ci", age=900, labels={"app": "a"}),
        make_pod("newest", namespace="ci", age=100),
        make_pod("private-kept", namespace="private", age=200),
        make_pod("private-expired", namespace="private", age=2 * 86400, labels={"app": "a"}),
    )


def test_policy_reader_gets_controller_verdicts_and_visibility_warnings(install, cluster):
    secret = [{"name": "TOKEN", "value": "hunter2"}]
    install.apply_chart(policy=POLICY, policyReaders=["guests"], extraEnv=secret)
    viewer = bind_ci_viewer(cluster)
    controller = install.start_controller()
    wait_for_state(cluster, controller, "live")
    assert run_cli_on_cluster(cluster, "stop").exit_code == 0
    install.apply_chart(policy=POLICY, policyReaders=["guests"], extraEnv=secret, qps=50)
    assert "podgc/stopped" in get_lease_annotations(cluster)
    seed_pods(cluster)

    admin_report = run_json_command(cluster, "report", "--installed", "-n", "ci")
    viewer_report = run_json_command(cluster, "report", "--installed", "-n", "ci", **viewer)
    expired = run_json_command(cluster, "explain", "--installed", "ci/expired", **viewer)
    crowded = run_cli_on_cluster(
        cluster, "explain", "--installed", "crowded-out", "-n", "ci", **viewer
    ).stdout
    refused = [
        run_cli_on_cluster(cluster, *arguments, **viewer)
        for arguments in (
            ["report", "--installed"],
            ["explain", "--installed", "private/private-kept"],
        )
    ]

    assert get_rules_by_pod(admin_report) == {
        "expired": "ttl",
        "crowded-out": "terminated",
        "newest": None,
    }
    assert get_rules_by_pod(viewer_report) == get_rules_by_pod(admin_report) | {"crowded-out": None}
    assert viewer_report["summary"]["policy"] == admin_report["summary"]["policy"]
    assert (expired["action"], "permissions do not show" in expired["reason"]) == ("delete", False)
    for row in viewer_report["pods"][1:]:
        assert re.search("permissions do not show.*threshold=2.*the pod's node", row["reason"])
    assert not re.search("cannot be evaluated|permissions do not show", json.dumps(admin_report))
    assert "The install is stopped" in join_notes(viewer_report)
    crowded = " ".join(crowded.split())
    for phrase in (
        "as far as your permissions show",
        "orphaned cannot be evaluated",
        "PodGC headroom",
    ):
        assert phrase in crowded
    assert not re.search("every cap|are off", crowded)
    assert [result.exit_code for result in refused] == [1, 1]
    assert "With -n NAMESPACE" in refused[0].stderr
    assert not re.search(
        "private|hunter2", json.dumps([admin_report, viewer_report, expired, crowded])
    )

    assert run_cli_on_cluster(cluster, "resume").exit_code == 0
    cluster.wait_for_pods({"newest", "private-kept"})
    deleted = wait_until(lambda: len(found := controller.get_logs("pod deleted")) == 3 and found)
    in_ci = {record["pod"]: record["rule"] for record in deleted if record["namespace"] == "ci"}
    assert in_ci | {"newest": None} == get_rules_by_pod(admin_report)

    install.apply_chart(policy=POLICY | {"threshold": 3}, policyReaders=["guests"], qps=50)
    assert (
        "runs other settings"
        in run_json_command(cluster, "status", **viewer)["installs"][0]["notes"][0]
    )


def test_flags_narrow_or_override_install_and_env_vars_are_ignored(install, cluster):
    install.apply_chart(
        policy=POLICY, dryRun=True, archive=PVC_ARCHIVE_VALUES, scope={"selector": "!canary"}
    )
    seed_pods(cluster)
    cluster.seed_objects(
        make_pod("canary", namespace="ci", age=50, labels={"canary": "1", "app": "a"})
    )
    (other := cluster.directory / "other.yaml").write_text("ttl: {succeeded: 10m}")
    env = {"PODGC_POLICY": str(other), "PODGC_THRESHOLD": "9", "PODGC_NAMESPACE": "default"}

    labeled = run_json_command(
        cluster, "report", "--installed", "podgc/podgc", "-l", "app=a", env=env
    )
    trial = run_json_command(
        cluster, "report", "--installed", "--policy", other, "--ttl-succeeded", "3d"
    )
    gone = run_cli_on_cluster(cluster, "explain", "--installed", "podgc/podgc", "ci/gone")
    directory = run_cli_on_cluster(cluster, "logs", "--installed", "ci/gone")

    assert get_rules_by_pod(labeled) == {"crowded-out": "terminated", "private-expired": "ttl"}
    assert re.search("dry run.*ignores this shell's.*PODGC_THRESHOLD", join_notes(labeled))
    assert (trial["summary"]["pods"], trial["summary"]["delete"]) == (5, 0)
    assert "a trial" in join_notes(trial)
    for result in (gone, directory):
        assert (result.exit_code, "cannot be read from here" in result.stderr) == (1, True)
    assert (
        "did you mean private"
        in run_cli_on_cluster(cluster, "report", "--installed", "-n", "privat").stderr
    )
    assert run_json_command(cluster, "history", "--installed", "--archive", cluster.directory) == {
        "pods": []
    }
    (row,) = get_install_statuses(cluster)
    assert (row["state"], row["scope"]) == ("dry-run", "all namespaces, labels !canary")
    assert row["hash"] == labeled["summary"]["policy"]["approvalHash"]


def test_saved_file_is_evaluated_with_install_policy_and_scope(install, cluster):
    install.apply_chart(policy=POLICY, scope={"selector": "!canary"})
    cluster.seed_objects(make_pod("only-live", namespace="ci", age=2 * 86400))
    saved = [
        make_pod("expired", namespace="ci", age=2 * 86400),
        make_pod("canary", namespace="ci", age=2 * 86400, labels={"canary": "1"}),
        make_pod("crowded-out", namespace="ci", age=900),
        make_pod("newest", namespace="ci", age=100),
        make_pod("elsewhere", age=200),
    ]
    (file := cluster.directory / "pods.json").write_text(
        json.dumps({"kind": "List", "items": saved})
    )

    admin_report = run_json_command(cluster, "report", "--installed", "-f", file)
    narrowed = run_json_command(cluster, "report", "--installed", "-f", file, "-n", "ci")

    in_ci = {"expired": "ttl", "crowded-out": "terminated", "newest": None}
    assert get_rules_by_pod(admin_report) == in_ci | {"elsewhere": None}
    assert get_rules_by_pod(narrowed) == in_ci
    (row,) = get_install_statuses(cluster)
    assert admin_report["summary"]["policy"]["approvalHash"] == row["hash"]


@pytest.mark.usefixtures("kubelet")
def test_namespaced_install_supplies_archive_and_disables_node_rules(install, cluster, bucket):
    install.apply_chart(policy=POLICY, scope={"namespace": "ci"}, archive={"url": bucket.address})
    cluster.seed_objects(make_pod("expired", namespace="ci", age=86500))
    cluster.seed_objects(make_pod("orphan", "Running", namespace="ci", node="gone"))
    (policy := cluster.directory / "policy.yaml").write_text(get_mounted_policy(install.objects))
    env = {name: value for name, value in get_container_env(install.objects).items() if value}
    env |= {"PODGC_POLICY": str(policy), "PODGC_LEASE_NAMESPACE": "podgc", **bucket.environment}
    account = cluster.plane.write_kubeconfig("account", token=install.create_token())
    wait_for_state(cluster, cluster.start_controller(kubeconfig=account, env=env), "live")
    cluster.wait_for_pods({"orphan"})

    log = run_cli_on_cluster(cluster, "logs", "--installed", "ci/expired", env=bucket.environment)
    assert log.stdout.encode() == make_default_log("expired")
    assert (
        run_json_command(cluster, "explain", "--installed", "expired", env=bucket.environment)[
            "rule"
        ]
        == "ttl"
    )
    assert (
        run_json_command(cluster, "explain", "--installed", "orphan", env=bucket.environment)[
            "action"
        ]
        == "keep"
    )
    outside = run_cli_on_cluster(cluster, "report", "--installed", "-n", "default")
    assert (outside.exit_code, "only the namespace ci" in outside.stderr) == (2, True)


def test_settings_come_from_deployment_and_unresolvable_values_are_rejected(
    install, cluster, released_chart
):
    seed_pods(cluster)
    assert (
        "no Deployment podgc/podgc" in run_cli_on_cluster(cluster, "report", "--installed").stderr
    )
    assert (
        install.run_helm("install", "podgc", released_chart, values={"policy": POLICY}).returncode
        == 0
    )
    assert (
        run_json_command(cluster, "explain", "--installed", "ci/crowded-out")["rule"]
        == "terminated"
    )
    install.remove()
    original = get_container(install.apply_kustomization(POLICY).objects)

    def explain_after_patch(*added, **fields):
        changed = original | {"env": [*original["env"], *added]} | fields
        patch = {"spec": {"template": {"spec": {"containers": [changed]}}}}
        cluster.admin.request("PATCH", DEPLOYMENT_PATH, patch)
        return run_cli_on_cluster(cluster, "explain", "--installed", "ci/newest", "-o", "json")

    assert (
        json.loads(explain_after_patch({"name": "PODGC_TTL_SUCCEEDED", "value": "1s"}).stdout)[
            "rule"
        ]
        == "ttl"
    )
    hidden = {"name": "PODGC_MIN_AGE", "valueFrom": {"secretKeyRef": {"name": "s", "key": "k"}}}
    for result, expected_error in (
        (explain_after_patch(hidden), "PODGC_MIN_AGE comes from valueFrom"),
        (
            explain_after_patch({"name": "PODGC_MIN_AGE", "value": "5"}),
            "PODGC_MIN_AGE: '5' needs a unit",
        ),
        (explain_after_patch(args=["run", "--context=hunter2"]), "args are not just `run`"),
    ):
        assert (result.exit_code, expected_error in result.stderr, "hunter2" in result.stderr) == (
            1,
            True,
            False,
        )
