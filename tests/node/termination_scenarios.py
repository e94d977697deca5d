"""Ways in which a pod terminates and is deleted. Each runs a pod and verifies its record."""

import json

from podgc.demo.processes import wait_until
from tests.node.archived_namespace import TTL_REASON_PREFIX
from tests.node.workloads import make_container, make_cron_job, make_job, make_pod

SECRETS = {
    location: f"canary{location}7f3a"
    for location in ("arg", "env", "exec", "path", "header", "note")
}
# Exceeds podgc's in-memory log buffer, so the log is spooled to a temporary file.
LONG_LOG_SCRIPT = "printf '%0400d\\n' $(seq 1000); printf 'no newline: \\303\\251\\033[31m'"
LONG_LOG_SUFFIX = "01000\nno newline: é\x1b[31m"
_SCRATCH = {"volumeMounts": [{"name": "scratch", "mountPath": "/scratch"}]}
_RUN_UNTIL_SIGTERM = "trap 'echo stopping; exit 143' TERM; echo serving; sleep 9999 & wait"
_FAIL_ONCE = "[ -e /scratch/ran ] || { touch /scratch/ran; echo first run; exit 3; }"


def get_exits(explanation):
    return [(entry["container"], entry["code"], entry["reason"]) for entry in explanation["exits"]]


def verify_job_ttl_deletion(pods):
    job = make_job("report", f"{LONG_LOG_SCRIPT}; echo no input >/dev/termination-log; exit 2")
    job["spec"]["ttlSecondsAfterFinished"] = 30
    pods.apply(job)
    name = pods.wait_until_finished("report-")
    log = pods.run_kubectl("logs", name)
    assert log.endswith(LONG_LOG_SUFFIX)

    explanation = pods.explain_after_deletion(name)
    assert "the ttlSecondsAfterFinished=30 of Job/report" in explanation["reason"]
    assert get_exits(explanation) == [("main", 2, "Error")]
    assert explanation["terminationMessage"].strip() == "no input"
    assert pods.read_logs(name) == pods.read_logs("job/report") == log


def verify_cron_job_history_limit(pods):
    codes = {"backup": 0, "billing": 1}
    for owner, code in codes.items():
        pods.apply(make_cron_job(owner, f"hostname; exit {code}"))
    names = {owner: pods.wait_until_finished(f"{owner}-") for owner in codes}
    logs = {name: pods.run_kubectl("logs", name) for name in names.values()}

    for owner, name in names.items():
        assert f"history limit of CronJob/{owner}" in pods.explain_after_deletion(name)["reason"]
        assert pods.read_logs(name) == logs[name] == f"{name}\n"


def verify_oom_kill(pods):
    limit = {"limits": {"memory": "16Mi"}}
    script = "echo allocating; sleep 2; exec dd if=/dev/zero of=/dev/null bs=1G count=1"
    pods.apply(make_pod("oom", containers=[make_container(script, resources=limit)]))
    log = pods.run_kubectl("logs", pods.wait_until_finished("oom"))
    pods.expire("oom")

    explanation = pods.explain_after_deletion("oom")
    assert explanation["reason"].startswith(TTL_REASON_PREFIX)
    assert get_exits(explanation) == [("main", 137, "OOMKilled")]
    assert pods.read_logs("oom") == log == "allocating\n"


def verify_failed_init_container(pods):
    pods.apply(
        make_pod(
            "init-failed", initContainers=[make_container("echo no schema >&2; exit 4", "migrate")]
        )
    )
    log = pods.run_kubectl("logs", pods.wait_until_finished("init-failed"), "-c", "migrate")
    pods.expire("init-failed")

    explanation = pods.explain_after_deletion("init-failed")
    assert explanation["reason"].startswith(TTL_REASON_PREFIX)
    assert (get_exits(explanation), explanation["logEnd"]) == (
        [("migrate", 4, "Error")],
        ["no schema"],
    )
    assert pods.read_logs("init-failed", "-c", "migrate") == log == "no schema\n"


def _make_restarting_pod(name, second_run_script, policy):
    main = make_container(f"{_FAIL_ONCE}; {second_run_script}", **_SCRATCH)
    volumes = [{"name": "scratch", "emptyDir": {}}]
    return make_pod(name, containers=[main], volumes=volumes, restartPolicy=policy)


def _has_restarted(status):
    return any(
        entry["restartCount"] and entry["ready"] for entry in status.get("containerStatuses", ())
    )


def _is_recorded_as_missing(pods, name, log):
    result = pods.run_podgc("logs", name, *(["--previous"] if log["previous"] else []), check=False)
    is_refused = (log["file"], result.returncode, result.stdout) == (None, 1, "")
    return is_refused and log["problem"] in " ".join(result.stderr.split())


def verify_success_after_restart(pods):
    pods.apply(_make_restarting_pod("retried", "echo second run", "OnFailure"))
    log = pods.run_kubectl("logs", pods.wait_until_finished("retried"))
    pods.expire("retried")

    explanation = pods.explain_after_deletion("retried")
    assert explanation["reason"].startswith(TTL_REASON_PREFIX)
    assert pods.read_logs("retried") == log == "second run\n"
    # The kubelet removes the first run's log when the second ends, usually before podgc reads it.
    _, previous = explanation["logs"]
    if not _is_recorded_as_missing(pods, "retried", previous):
        assert pods.read_logs("retried", "--previous") == "first run\n"


def verify_eviction_after_restart(pods):
    pods.apply(_make_restarting_pod("server", _RUN_UNTIL_SIGTERM, "Always"))
    previous = pods.run_kubectl("logs", pods.wait_for("server", _has_restarted), "--previous")
    with pods.node.start_process(
        "kubectl", "-n", pods.namespace, "logs", "-f", "server"
    ) as log_follower:
        wait_until(log_follower.log.read_text)
        pods.evict("server")
        log_follower.wait(60)

    explanation = pods.explain_after_deletion("server")
    assert "by an eviction" in explanation["reason"]
    assert explanation["outcome"] == "disrupted"
    assert pods.read_logs("server") == log_follower.log.read_text() == "serving\nstopping\n"
    assert pods.read_logs("server", "--previous") == previous == "first run\n"


def verify_kubelet_storage_eviction(pods):
    """The kubelet removes an evicted pod's log immediately.

    For `racing`, podgc may or may not read the log first. `delayed` opts out of the archive until
    its log has been removed.
    """
    main = make_container(
        f"head -c 5000000 /dev/zero >/scratch/big; {_RUN_UNTIL_SIGTERM}", **_SCRATCH
    )
    spec = {
        "containers": [main],
        "volumes": [{"name": "scratch", "emptyDir": {"sizeLimit": "1Mi"}}],
    }
    pods.apply(make_pod("racing", labels={"read": "yes"}, **spec))
    pods.apply(make_pod("delayed", labels={"podgc/archive": "false"}, **spec))
    pods.wait_until_finished("delayed")
    wait_until(
        lambda: "serving" not in pods.run_kubectl("logs", "delayed", check=False), poll_interval=1
    )
    pods.run_kubectl("label", "pod", "delayed", "podgc/archive-", "read=yes")

    for name in ("racing", "delayed"):
        explanation = pods.explain_after_deletion(name)
        assert explanation["reason"].startswith(TTL_REASON_PREFIX)
        assert "failed (Evicted)" in pods.run_podgc("explain", name).stdout
        (log,) = explanation["logs"]
        if not _is_recorded_as_missing(pods, name, log):
            assert (name, pods.read_logs(name)) == ("racing", "serving\nstopping\n")


def verify_user_delete_of_pod_with_secrets(pods):
    def make_probed_container(name, **probe):
        fields = {"args": [SECRETS["arg"]], "env": [{"name": "TOKEN", "value": SECRETS["env"]}]}
        return make_container(
            _RUN_UNTIL_SIGTERM, name, readinessProbe=probe | {"periodSeconds": 2}, **fields
        )

    def is_quoted_in_events():
        events = json.dumps(pods.node.request("GET", f"/api/v1/namespaces/{pods.namespace}/events"))
        return all(SECRETS[location] in events for location in ("env", "exec", "path"))

    headers = [{"name": "Authorization", "value": SECRETS["header"]}]
    request = {"port": 80, "path": f"/ready?key={SECRETS['path']}", "httpHeaders": headers}
    containers = [
        make_probed_container(
            "main", exec={"command": ["sh", "-c", f"echo $TOKEN {SECRETS['exec']}; false"]}
        ),
        make_probed_container("web", httpGet=request),
        # The container runtime includes the command in its start error message.
        make_container(name="typo", command=[f"connect --password={SECRETS['arg']}"]),
    ]
    manifest = make_pod("with-secrets", containers=containers)
    manifest["metadata"]["annotations"] = {"example.com/token": SECRETS["note"]}
    pods.apply(manifest)
    wait_until(is_quoted_in_events, 120, poll_interval=1)
    pods.run_kubectl("delete", "pod", "with-secrets", "--wait=false")

    explanation = pods.explain_after_deletion("with-secrets")
    assert explanation["reason"].startswith("Not deleted by podgc, but by a user")
    assert {"Unhealthy", "Failed"} <= {event["reason"] for event in explanation["events"]}
    assert pods.read_logs("with-secrets", "-c", "web") == "serving\nstopping\n"


# Ordered by duration, so that pytest reports the fast ones while the slow ones still run.
SCENARIOS = [
    verify_oom_kill,
    verify_failed_init_container,
    verify_user_delete_of_pod_with_secrets,
    verify_success_after_restart,
    verify_eviction_after_restart,
    verify_kubelet_storage_eviction,
    verify_job_ttl_deletion,
    verify_cron_job_history_limit,
]
