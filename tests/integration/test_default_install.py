"""Commands use the install podgc/podgc without `--installed`, against the real chart."""

import json
import re
import shlex

import pytest

from podgc import __version__
from podgc.demo.objects import make_pod
from podgc.demo.processes import wait_until
from podgc.installation.lease_annotations import BRAKED, LAST_LIVE, STATUS
from podgc.util.time import format_time
from tests.support import proxy as faults
from tests.support.archive import make_default_log
from tests.support.chart import DEPLOYMENT_PATH, PVC_ARCHIVE_VALUES, get_container
from tests.support.installation import (
    LEASES_PATH,
    bind_ci_viewer,
    get_install_statuses,
    get_rules_by_pod,
    join_notes,
    run_cli_on_cluster,
    run_json_command,
    wait_for_state,
)
from tests.support.planning import run_cli
from tests.support.runner import PODGC
from tests.support.terminal import Terminal

POLICY = {"ttl": {"succeeded": "1d"}}
EXPIRED_AGE = 2 * 86400
SWEEP = ("sweep", "--ttl-succeeded=1m", "--yes")


def create_lease(cluster, annotations=None, spec=None):
    metadata = {"name": "podgc", "annotations": annotations or {}}
    cluster.admin.request("POST", LEASES_PATH, {"metadata": metadata, "spec": spec or {}})


def create_braked_lease(cluster, **status_fields):
    """Write the Lease as a leader does whose brake holds the installed settings."""
    (row,) = get_install_statuses(cluster)
    leader_status = {key: row[key] for key in ("scope", "hash")} | status_fields
    leader_status |= {"leader": "replica", "version": __version__, "state": "braked", "backlog": 0}
    spec = {"holderIdentity": "replica", "leaseDurationSeconds": 15}
    spec["renewTime"] = format_time(2**32, "microseconds")
    create_lease(cluster, {BRAKED: row["hash"], STATUS: json.dumps(leader_status)}, spec)
    return row["hash"]


def get_planned_pods(result):
    assert result.exit_code == 0, result.stderr
    return set(re.findall(r"^  [a-z-]+/([a-z-]+) +Completed", result.stdout, re.MULTILINE))


def get_suggested_arguments(result):
    return shlex.split(re.search(r"^ +podgc (.*)", result.stdout, re.MULTILINE)[1])


def test_report_and_explain_use_install_unless_given_other_settings(install, cluster):
    install.apply_chart(policy=POLICY)
    expired = make_pod("expired", namespace="ci", age=EXPIRED_AGE)
    cluster.seed_objects(expired, make_pod("elsewhere", age=EXPIRED_AGE))
    (policy_file := cluster.directory / "policy.yaml").write_text("minAge: 2m")
    (pod_file := cluster.directory / "pod.json").write_text(json.dumps(expired))

    report = run_json_command(cluster, "report")
    assert get_rules_by_pod(report) == {"expired": "ttl", "elsewhere": "ttl"}
    assert report["summary"]["policy"]["source"] == "install podgc/podgc"
    assert get_rules_by_pod(run_json_command(cluster, "report", env={"PODGC_NAMESPACE": "ci"})) == {
        "expired": "ttl"
    }
    assert run_json_command(cluster, "explain", "ci/expired")["rule"] == "ttl"

    read_count = len(cluster.get_audit_events(resource="deployments"))
    for flags, env in (
        (["--no-installed"], None),
        (["--min-age=2m"], None),
        (["--policy", policy_file], None),
        (["-f", pod_file], None),
        ([], {"PODGC_MIN_AGE": "2m"}),
    ):
        assert run_json_command(cluster, "report", *flags, env=env)["summary"]["delete"] == 0
        assert (
            run_json_command(cluster, "explain", "ci/expired", *flags, env=env)["action"] == "keep"
        )
    assert len(cluster.get_audit_events(resource="deployments")) == read_count
    assert run_cli_on_cluster(cluster, "report", "--installed", "--no-installed").exit_code == 2

    expected_hash = get_install_statuses(cluster)[0]["hash"]
    for arguments in (["report"], ["report", "-o", "csv"], ["explain", "ci/expired"]):
        result = run_cli_on_cluster(cluster, *arguments)
        assert re.findall(r"\(([0-9a-f]{8})\)", result.stdout + result.stderr) == [expected_hash]


def test_request_outside_install_scope_uses_defaults_and_names_install(install, cluster):
    install.apply_chart(policy=POLICY, scope={"namespace": "ci", "selector": "tier in (a,b)"})
    cluster.seed_objects(
        make_pod("selected", namespace="ci", age=EXPIRED_AGE, labels={"tier": "a"}),
        make_pod("unselected", namespace="ci", age=EXPIRED_AGE),
        make_pod("elsewhere", age=EXPIRED_AGE, labels={"tier": "a"}),
    )

    assert get_rules_by_pod(run_json_command(cluster, "report", "-n", "ci", "-l", "tier=a")) == {
        "selected": "ttl"
    }
    assert run_json_command(cluster, "explain", "ci/selected")["rule"] == "ttl"
    for flags in ([], ["-n", "ci"], ["-n", "ci", "-l", "tier"], ["-n", "default", "-l", "tier=a"]):
        report = run_json_command(cluster, "report", *flags)
        assert report["summary"]["delete"] == 0
        assert "podgc/podgc, whose scope (namespace ci" in join_notes(report)
    for path in ("ci/unselected", "default/elsewhere"):
        result = run_cli_on_cluster(cluster, "explain", path, "-o", "json")
        assert json.loads(result.stdout)["action"] == "keep"
        assert "podgc/podgc, whose scope" in result.stderr
    suggested = run_cli(
        *get_suggested_arguments(run_cli_on_cluster(cluster, "report")), "-o", "json"
    )
    assert get_rules_by_pod(json.loads(suggested.stdout)) == {"selected": "ttl"}


def test_suggested_commands_keep_install_and_scope(install, cluster):
    install.apply_chart(policy={"exclude": {"selector": "pinned"}})
    cluster.seed_objects(
        make_pod("expired", namespace="ci", age=EXPIRED_AGE),
        make_pod("pinned", namespace="ci", age=EXPIRED_AGE, labels={"pinned": "1"}),
        make_pod("elsewhere", age=EXPIRED_AGE),
    )
    env = {"PODGC_NAMESPACE": "ci"}
    for command in (["report"], ["sweep", "--dry-run"]):
        result = run_cli_on_cluster(cluster, *command, env=env)
        assert "would delete 1 of these pods" in " ".join(result.stdout.split())
        assert get_planned_pods(run_cli(*get_suggested_arguments(result), env=env)) == {"expired"}


def test_sweep_combines_install_exclude_with_its_own(install, cluster):
    exclude = {"namespaces": ["priv*"], "selector": "pinned", "annotations": "audit=true"}
    install.apply_chart(policy={"ttl": {"failed": "1m"}, "exclude": exclude})
    cluster.seed_objects(
        make_pod("expired"),
        make_pod("failed", "Failed"),
        make_pod("by-namespace", namespace="private"),
        make_pod("by-label", labels={"pinned": "1"}),
        make_pod("by-annotation", annotations={"audit": "true"}),
        make_pod("by-own-label", labels={"mine": "1"}),
    )
    (policy_file := cluster.directory / "policy.yaml").write_text("exclude: {selector: mine}")
    flags = *SWEEP, "-A", "--policy", policy_file

    assert get_planned_pods(run_cli_on_cluster(cluster, *flags, "--dry-run")) == {"expired"}
    result = cluster.run_podgc(*flags)
    assert result.returncode == 0, result.stderr
    assert "Pods that the install podgc/podgc excludes are skipped" in result.stdout
    assert cluster.get_pod_writes() == [("delete", "expired")]

    assert cluster.run_podgc(*flags, "--no-installed").returncode == 0
    assert cluster.list_pod_names() == {"failed", "by-own-label"}


def test_sweep_installed_deletes_requested_part_of_install_plan(install, cluster):
    install.apply_chart(policy={"threshold": 2}, dryRun=True)
    cluster.seed_objects(
        make_pod("oldest", age=900, labels={"app": "a"}),
        make_pod("selected", namespace="ci", age=800, labels={"app": "a"}),
        make_pod("unselected", namespace="ci", age=700),
        make_pod("newer", age=200),
        make_pod("newest", age=100),
    )
    flags = "sweep", "--installed", "--yes"

    assert get_planned_pods(
        run_cli_on_cluster(cluster, *flags, "-n", "ci", "-l", "app=a", "--dry-run")
    ) == {"selected"}
    assert cluster.run_podgc(*flags, "-n", "ci", "-l", "app=a").returncode == 0
    assert cluster.get_pod_writes() == [("delete", "selected")]
    assert cluster.run_podgc(*flags).returncode == 2
    assert cluster.run_podgc(*flags, "-A").returncode == 0
    assert cluster.list_pod_names() == {"newer", "newest"}


def test_brake_is_reported_with_expired_records_and_blocks_sweep_installed(install, cluster):
    install.apply_chart(policy=POLICY)
    cluster.seed_objects(make_pod("expired", age=EXPIRED_AGE))
    braked_hash = create_braked_lease(cluster, expiredRecords=500)

    for text in (
        join_notes(run_json_command(cluster, "report")),
        join_notes(get_install_statuses(cluster)[0]),
    ):
        assert re.search(r"The install is braked: [^.]*archive\.keep.* 500 records", text)
    result = cluster.run_podgc("sweep", "--installed", "-A", "--yes")
    assert (result.returncode, f"podgc approve {braked_hash}" in result.stderr) == (1, True)
    assert cluster.list_pod_names() == {"expired"}


def test_status_and_explain_report_why_due_pods_are_blocked(install, cluster):
    install.apply_chart(policy=POLICY)
    cluster.seed_objects(make_pod("expired", age=EXPIRED_AGE), make_pod("recent"))
    assert get_install_statuses(cluster)[0]["blocked"] == {}
    blocked = {"braked": 2, "archive-pending": 1}
    create_braked_lease(cluster, blocked=blocked)

    def explain(*arguments):
        return " ".join(run_cli_on_cluster(cluster, "explain", *arguments).output.split())

    (row,) = get_install_statuses(cluster)
    assert row["blocked"] == blocked
    for text in (
        join_notes(row),
        explain("default/expired"),
        explain("--installed", "default/expired", "-ojson"),
    ):
        assert "2 due pods is blocked (braked)" in text
        assert "1 due pod is blocked (archive-pending)" in text
    assert "not necessarily for this pod" in explain("default/expired")
    assert "is blocked" not in explain("default/recent")
    assert "is blocked" not in explain("--installed", "default/expired", "--ttl-succeeded=1h")


def test_sweep_exits_while_install_is_stopped(install, cluster):
    install.apply_chart()
    wait_for_state(cluster, install.start_controller(), "live")
    assert run_cli_on_cluster(cluster, "stop").exit_code == 0
    cluster.seed_objects(make_pod("expired"))

    for flags in ([], ["--dry-run"], ["--installed"]):
        result = run_cli_on_cluster(cluster, *SWEEP, "-A", *flags)
        assert (result.exit_code, "podgc/podgc is stopped" in result.stderr) == (1, True)
    assert cluster.list_pod_names() == {"expired"}
    assert run_cli(*shlex.split(re.search("`podgc (.*?)`", result.stderr)[1])).exit_code == 0
    assert cluster.run_podgc(*SWEEP, "-A").returncode == 0
    assert cluster.list_pod_names() == set()


def test_stop_during_prompt_prevents_every_delete(install, cluster):
    create_lease(cluster)
    cluster.seed_objects(make_pod("expired"))
    terminal = Terminal(cluster, *PODGC, *SWEEP[:2], "--kubeconfig", cluster.kubeconfig)
    terminal.wait_for("[y/N]")
    assert run_cli_on_cluster(cluster, "stop").exit_code == 0
    terminal.type("y\n")
    terminal.wait_for("is stopped")
    assert (terminal.process.wait(60), cluster.get_pod_writes()) == (1, [])


@pytest.mark.parametrize("cause", ["is stopped, since", "cannot check whether"])
def test_stop_or_unreadable_lease_halts_running_sweep(install, cluster, cause):
    create_lease(cluster)
    cluster.seed_objects(*(make_pod(f"expired-{index}") for index in range(100)))
    with faults.Proxy(cluster.plane) as proxy:
        flags = "-A", "--qps=2", "--kubeconfig", proxy.write_kubeconfig()
        terminal = Terminal(cluster, *PODGC, *SWEEP, *flags)
        terminal.wait_for("pod deleted")
        if cause == "cannot check whether":
            proxy.inject(faults.respond_with(403), resource="leases")
        else:
            assert run_cli_on_cluster(cluster, "stop").exit_code == 0
        terminal.wait_for(cause)
        assert terminal.process.wait(60) == 1
    assert f"Deleted {100 - len(cluster.list_pod_names())} pod" in terminal.text
    assert cluster.list_pod_names()


def test_sweep_retries_transient_lease_errors(install, cluster):
    create_lease(cluster)
    cluster.seed_objects(make_pod("expired"))
    with faults.Proxy(cluster.plane) as proxy:
        terminal = Terminal(cluster, *PODGC, *SWEEP[:2], "--kubeconfig", proxy.write_kubeconfig())
        terminal.wait_for("[y/N]")
        with proxy.inject(faults.respond_with(503), resource="leases") as fault:
            terminal.type("y\n")
            wait_until(lambda: len(fault.hits) > 3)
            assert cluster.get_pod_writes() == []
        terminal.wait_for("Deleted 1 pod")
        assert terminal.process.wait(60) == 0


@pytest.mark.usefixtures("kubelet")
def test_sweep_needs_archive_where_install_has_one(install, cluster):
    install.apply_chart(archive=PVC_ARCHIVE_VALUES, scope={"namespace": "ci"})
    cluster.seed_objects(make_pod("expired", namespace="ci"), make_pod("elsewhere"))

    for flags in (["-A"], ["-n", "ci"], ["-A", "--dry-run"], ["--installed"]):
        result = run_cli_on_cluster(cluster, *SWEEP, *flags)
        assert (result.exit_code, "add --archive" in result.stderr) == (1, True)
    assert cluster.run_podgc(*SWEEP, "-n", "default").returncode == 0
    assert cluster.list_pod_names() == {"expired"}
    assert (
        cluster.run_podgc(*SWEEP, "-A", "--archive", cluster.directory / "archive").returncode == 0
    )
    assert cluster.list_pod_names() == set()


@pytest.mark.usefixtures("kubelet")
def test_archive_commands_use_install_bucket(install, cluster, bucket):
    assert run_cli_on_cluster(cluster, "history").exit_code == 2
    install.apply_chart(policy=POLICY, archive={"url": bucket.address})
    cluster.seed_objects(make_pod("expired", namespace="ci", age=EXPIRED_AGE))
    env = bucket.environment
    assert cluster.run_podgc("sweep", "--installed", "-A", "--yes", env=env).returncode == 0

    assert run_cli_on_cluster(
        cluster, "logs", "ci/expired", env=env
    ).stdout.encode() == make_default_log("expired")
    assert get_rules_by_pod(run_json_command(cluster, "history", "--since=3d", env=env)) == {
        "expired": "ttl"
    }
    assert run_json_command(cluster, "explain", "ci/expired", env=env)["deletedBy"] == "podgc"
    other_archive = env | {"PODGC_ARCHIVE": str(cluster.directory)}
    assert run_json_command(cluster, "history", "--since=3d", env=other_archive) == {"pods": []}
    assert (
        run_cli_on_cluster(cluster, "logs", "ci/expired", "--no-installed", env=env).exit_code == 2
    )
    hint = re.search(
        "`podgc (.*?)`", run_cli_on_cluster(cluster, "logs", "ci/absent", env=env).stderr
    )[1]
    assert "ci/expired" in run_cli(*shlex.split(hint), "--since=3d", env=env).stdout


def test_user_without_access_to_install_can_report_and_sweep(install, cluster):
    install.apply_chart(policy=POLICY, archive=PVC_ARCHIVE_VALUES)
    create_lease(cluster)
    assert run_cli_on_cluster(cluster, "stop").exit_code == 0
    cluster.seed_objects(make_pod("expired", namespace="ci", age=EXPIRED_AGE))
    guest = cluster.create_user_with_rules("get,list,watch,delete", "pods,namespaces", "ci")

    report = run_json_command(cluster, "report", "-n", "ci", kubeconfig=guest)
    result = cluster.run_podgc(*SWEEP, "-n", "ci", kubeconfig=guest)

    assert (get_rules_by_pod(report), report["summary"]["policy"]["source"]) == (
        {"expired": None},
        "defaults",
    )
    assert (result.returncode, cluster.list_pod_names()) == (0, set()), result.stderr
    assert {
        e["responseStatus"]["code"] for e in cluster.get_audit_events("guest", resource="leases")
    } == {403}


def test_policy_reader_is_bound_by_exclude_and_stop(install, cluster):
    install.apply_chart(
        policy=POLICY | {"exclude": {"selector": "pinned"}}, policyReaders=["guests"]
    )
    create_lease(cluster)
    cluster.seed_objects(
        make_pod("expired", namespace="ci", age=EXPIRED_AGE),
        make_pod("pinned", namespace="ci", age=EXPIRED_AGE, labels={"pinned": "1"}),
    )
    viewer = bind_ci_viewer(cluster)
    cluster.create_user_with_rules("delete", "pods", "ci")

    assert get_rules_by_pod(run_json_command(cluster, "report", "-n", "ci", **viewer)) == {
        "expired": "ttl",
        "pinned": None,
    }
    result = cluster.run_podgc("sweep", "--installed", "--yes", "-n", "ci", **viewer)
    assert (result.returncode, cluster.list_pod_names()) == (0, {"pinned"}), result.stderr
    assert (
        get_planned_pods(run_cli_on_cluster(cluster, *SWEEP, "-n", "ci", "--dry-run", **viewer))
        == set()
    )
    assert run_cli_on_cluster(cluster, "stop").exit_code == 0
    assert run_cli_on_cluster(cluster, *SWEEP, "-n", "ci", **viewer).exit_code == 1


def test_unreadable_install_fails_sweep_and_is_noted_by_report(install, cluster):
    original = get_container(install.apply_chart(policy=POLICY).objects)
    cluster.seed_objects(make_pod("expired"))

    def assert_install_is_unusable(cause, kubeconfig):
        for flags in ([], ["--dry-run"]):
            result = run_cli_on_cluster(cluster, *SWEEP, "-A", *flags, kubeconfig=kubeconfig)
            assert result.exit_code == 1
            assert re.search(f"{cause}.*--no-installed", result.stderr)
        report = run_json_command(cluster, "report", kubeconfig=kubeconfig)
        assert re.search(f"could not be read.*{cause}", join_notes(report))
        assert cluster.list_pod_names() == {"expired"}

    with faults.Proxy(cluster.plane) as proxy:
        for resource in ("deployments", "configmaps", "leases"):
            with proxy.inject(faults.respond_with(500), resource=resource):
                assert_install_is_unusable("answered 500", proxy.write_kubeconfig())
    changed = original | {"env": [*original["env"], {"name": "PODGC_MIN_AGE", "value": "5"}]}
    patch = {"spec": {"template": {"spec": {"containers": [changed]}}}}
    cluster.admin.request("PATCH", DEPLOYMENT_PATH, patch)
    assert_install_is_unusable("cannot interpret", cluster.kubeconfig)


@pytest.mark.parametrize("arguments", [("report",), ("explain", "ci/expired"), (*SWEEP, "-A")])
def test_install_and_pods_are_read_with_one_login(install, cluster, arguments):
    install.apply_chart(policy=POLICY)
    cluster.seed_objects(make_pod("expired", namespace="ci"))
    config, login_log = json.loads(cluster.kubeconfig.read_text()), cluster.directory / "logins"
    plugin = {"apiVersion": "client.authentication.k8s.io/v1", "interactiveMode": "Never"}
    credential = {"apiVersion": plugin["apiVersion"], "kind": "ExecCredential"}
    credential["status"] = {"token": cluster.plane.tokens["podgc"]}
    script = f"echo login >> {login_log}; echo {shlex.quote(json.dumps(credential))}"
    config["users"][0]["user"] = {"exec": plugin | {"command": "sh", "args": ["-c", script]}}
    (kubeconfig := cluster.directory / "kubeconfig").write_text(json.dumps(config))

    result = cluster.run_podgc(*arguments, kubeconfig=kubeconfig)

    assert (result.returncode, login_log.read_text()) == (0, "login\n"), result.stderr
    assert len(cluster.get_audit_events(resource="deployments")) == 1


def test_sweep_refuses_installed_settings_that_have_not_run_live(install, cluster):
    install.apply_chart(policy=POLICY)
    create_lease(cluster, {LAST_LIVE: "0123abcd"})
    cluster.seed_objects(make_pod("expired", age=EXPIRED_AGE))

    result = run_cli_on_cluster(cluster, "sweep", "--installed", "-A", "--yes")

    assert (result.exit_code, cluster.list_pod_names()) == (1, {"expired"})
    assert "have not run live" in result.stderr


def test_sweep_with_settings_of_a_dry_run_install_says_that_it_deletes(install, cluster):
    install.apply_chart(policy=POLICY, dryRun=True)
    result = run_cli_on_cluster(cluster, "sweep", "--installed", "-A", "--yes")
    assert "this sweep does delete pods" in " ".join(result.stdout.split())


def test_report_names_an_archive_keep_that_has_not_run_live(install, cluster):
    install.apply_chart(policy={"archive": {"keep": "7m"}}, archive=PVC_ARCHIVE_VALUES, dryRun=True)
    assert "archive.keep=7m has not run live yet" in join_notes(run_json_command(cluster, "report"))
