"""A running podgc reloads credentials that expire, are revoked or are rotated."""

import os
import sys
import time

from podgc.demo.control_plane import encode_base64
from podgc.demo.objects import make_pod
from podgc.demo.processes import find_free_port, kill_process, spawn_process, wait_until
from podgc.kube.auth import credentials
from podgc.kube.auth.kubeconfig import load_client_config
from podgc.kube.client import GuardedBody, Writer
from podgc.kube.clock import ServerClock
from podgc.kube.transport import Transport
from podgc.util.time import format_time
from tests.support.in_cluster import IN_CLUSTER_PROGRAM
from tests.support.logins import ExecPlugin

POLICY = ("--ttl-succeeded", "1m")
SELF_SUBJECT_REVIEWS_PATH = "/apis/authentication.k8s.io/v1/selfsubjectreviews"


def seed_and_get_deleter(logins, name):
    logins.cluster.seed_objects(make_pod(name))
    return logins.wait_for_deleter(name)


def set_expiring_credential(plugin, **status):
    """Configure a credential that expires in 2 s, and return its expiry time."""
    expiry = time.time() + 2
    plugin.set_credential(expirationTimestamp=format_time(expiry), **status)
    return expiry


def test_plugin_is_called_again_after_credential_expires(logins):
    plugin, (certificate, key) = ExecPlugin(logins), logins.issue_certificate("carol")
    expiry = set_expiring_credential(plugin, token=logins.tokens["kcm"])
    logins.cluster.start_controller(*POLICY, kubeconfig=logins.write_kubeconfig(plugin.make_user()))
    assert seed_and_get_deleter(logins, "first") == "kcm"

    plugin.set_credential(clientCertificateData=certificate.decode(), clientKeyData=key.decode())
    # Credentials are reloaded at most once a second, even if they have expired.
    time.sleep(max(expiry - time.time(), 0) + 1.1)
    assert seed_and_get_deleter(logins, "second") == "carol"

    calls = len(plugin.get_calls())
    assert seed_and_get_deleter(logins, "third") == "carol"
    assert len(plugin.get_calls()) == calls


def test_plugin_failure_at_runtime_is_logged_and_retried(logins):
    plugin = ExecPlugin(logins)
    expiry = set_expiring_credential(plugin, token=logins.tokens["kcm"])
    controller = logins.cluster.start_controller(
        *POLICY, kubeconfig=logins.write_kubeconfig(plugin.make_user())
    )
    assert seed_and_get_deleter(logins, "first") == "kcm"

    plugin.set_output("s3cret", code=1)
    time.sleep(max(expiry - time.time(), 0) + 1.1)
    logins.cluster.seed_objects(make_pod("second"))
    # The first request to fail is the delete, or the consistent read that must precede it.
    errors = wait_until(lambda: [log["error"] for log in controller.get_logs() if "error" in log])
    assert all("failed with exit code 1" in error for error in errors)
    assert logins.cluster.list_pod_names() == {"second"}

    plugin.set_credential(token=logins.tokens["podgc"])
    assert logins.wait_for_deleter("second") == "podgc"
    logins.assert_no_secret(controller.log_file.read_text())


def test_revoked_token_is_reloaded_from_plugin_file_and_service_account(logins):
    """One test for the three, because revoking takes ten seconds."""
    cluster, old, new = (
        logins.cluster,
        logins.create_service_account(),
        logins.create_service_account(),
    )
    plugin = ExecPlugin(logins)

    def set_token(account):
        plugin.set_credential(
            token=account.token, expirationTimestamp=format_time(time.time() + 3600)
        )
        return logins.write_file("account/token", account.token).parent

    directory = set_token(old)
    logins.write_file("account/ca.crt", logins.plane.ca_file.read_bytes())
    users = {"plugin": plugin.make_user(), "file": {"tokenFile": str(directory / "token")}}
    kubeconfigs = {
        n: logins.write_file(f"config-{n}", logins.make_config(u)) for n, u in users.items()
    }
    logs = [
        cluster.start_controller(*POLICY, "-l", f"via={name}", kubeconfig=kubeconfig).log_file
        for name, kubeconfig in kubeconfigs.items()
    ]
    logs.append(logins.directory / "in-cluster.log")
    in_cluster_env = {
        "HOME": str(logins.directory),
        "KUBECONFIG": "",
        "KUBERNETES_SERVICE_HOST": "127.0.0.1",
        "KUBERNETES_SERVICE_PORT": str(logins.plane.port),
    }
    run = ["run", *POLICY, "-l", "via=pod", "--listen", f"127.0.0.1:{find_free_port()}"]
    process = spawn_process(
        [sys.executable, "-c", IN_CLUSTER_PROGRAM, directory, *run],
        logs[-1],
        os.environ | in_cluster_env,
    )
    cluster.cleanup.callback(kill_process, process)

    def seed_and_get_deleters(prefix):
        pods = {f"{prefix}-{via}": {"via": via} for via in (*users, "pod")}
        cluster.seed_objects(*(make_pod(name, labels=labels) for name, labels in pods.items()))
        return {logins.wait_for_deleter(name) for name in pods}

    assert seed_and_get_deleters("before") == {old.username}
    set_token(new)
    old.revoke()
    assert seed_and_get_deleters("after") == {new.username}

    assert {logins.get_username(kubeconfig) for kubeconfig in kubeconfigs.values()} == {
        new.username
    }
    for log in logs:
        assert "delete failed" not in log.read_text()
        logins.assert_no_secret(log.read_text())


async def get_username_after_each(changes, kubeconfig, monkeypatch):
    """Return one client's username after each of `changes`, with no delay between reloads."""
    monkeypatch.setattr(credentials, "_RELOAD_INTERVAL_SECONDS", 0)
    monkeypatch.setattr(credentials, "_MIN_RELOAD_INTERVAL_SECONDS", 0)
    users = []
    async with Transport(load_client_config(str(kubeconfig), None), ServerClock()) as transport:
        for change in changes:
            change()
            review = await Writer(transport).send(
                "create", SELF_SUBJECT_REVIEWS_PATH, GuardedBody({}), dict
            )
            users.append(review["status"]["userInfo"]["username"])
    return users


async def test_token_file_is_reloaded_and_last_token_used_while_unreadable(logins, monkeypatch):
    kubeconfig = logins.write_kubeconfig({"token": logins.tokens["guest"], "tokenFile": "token"})
    changes = [
        lambda: logins.write_file("kube/token", logins.tokens["podgc"]),
        lambda: logins.write_file("kube/token", ""),
        (logins.directory / "kube/token").unlink,
        lambda: logins.write_file("kube/token", logins.tokens["kcm"]),
    ]

    users = await get_username_after_each(changes, kubeconfig, monkeypatch)

    assert users == ["podgc", "podgc", "podgc", "kcm"]


async def test_rotated_certificate_is_used_once_its_key_matches(logins, monkeypatch):
    kubeconfig = logins.write_kubeconfig({"client-certificate": "tls.crt", "client-key": "tls.key"})
    (old_certificate, old_key), (certificate, key) = map(logins.issue_certificate, ("old", "new"))
    logins.write_file("kube/tls.crt", old_certificate)
    changes = [
        lambda: logins.write_file("kube/tls.key", old_key),
        lambda: logins.write_file("kube/tls.crt", certificate),
        lambda: logins.write_file("kube/tls.key", key),
    ]

    assert await get_username_after_each(changes, kubeconfig, monkeypatch) == ["old", "old", "new"]


def test_inline_client_key_is_never_written_to_disk(logins):
    certificate, key = map(encode_base64, logins.issue_certificate("carol"))
    kubeconfig = logins.write_kubeconfig(
        {"client-certificate-data": certificate, "client-key-data": key}
    )
    temp_directory = logins.directory / "temp_directory"
    temp_directory.mkdir()
    # Creating a file, even temporarily, would change the directory's mtime.
    os.utime(temp_directory, (0, 0))
    env = dict.fromkeys(
        ["TMPDIR", "HOME", "XDG_CACHE_HOME", "XDG_RUNTIME_DIR"], str(temp_directory)
    )
    controller = logins.cluster.start_controller(*POLICY, kubeconfig=kubeconfig, env=env)
    assert seed_and_get_deleter(logins, "first") == "carol"

    kill_process(controller.process)

    assert temp_directory.stat().st_mtime == 0
    assert list(kubeconfig.parent.iterdir()) == [kubeconfig]
    logins.assert_no_secret(controller.log_file.read_text())
