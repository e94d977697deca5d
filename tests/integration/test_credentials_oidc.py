"""`auth-provider: oidc` authenticates podgc like kubectl, and the kubeconfig is not modified."""

import json
import os
import traceback

import pytest

from podgc.demo.objects import make_pod
from podgc.demo.processes import find_free_port, wait_until
from podgc.errors import InputError
from podgc.kube.auth import credentials
from podgc.kube.auth.kubeconfig import load_client_config
from podgc.kube.errors import ApiError
from tests.support.connect_proxy import ConnectProxy
from tests.support.control_plane import ControlPlane
from tests.support.logins import ExecPlugin, Logins
from tests.support.oidc_issuer import OidcIssuer
from tests.support.runner import Cluster

DISCOVERY = "/.well-known/openid-configuration"


@pytest.fixture
def issuer(tmp_path):
    with OidcIssuer(tmp_path) as server:
        yield server


@pytest.fixture
def oidc_logins(issuer, kubernetes_version, tmp_path):
    """Like `logins`, on a control plane that trusts the issuer."""
    flags = issuer.get_apiserver_flags()
    with (
        ControlPlane(kubernetes_version, audit=True, apiserver_flags=flags) as plane,
        Cluster(plane, tmp_path / "oidc") as cluster,
    ):
        logins = Logins(cluster)
        issuer.secrets = logins.secrets
        probe = plane.write_kubeconfig(token=issuer.issue_id_token("probe", 3600))
        wait_until(lambda: logins.run_kubectl_whoami("--kubeconfig", probe).returncode == 0)
        yield logins


def test_identity_matches_kubectl_before_and_after_refresh(oidc_logins, issuer):
    """One test, because it needs a control plane of its own."""
    fresh = issuer.make_user(id_token=issuer.issue_id_token("fresh", 120))
    assert oidc_logins.get_username(oidc_logins.write_kubeconfig(fresh)) == "fresh"
    assert issuer.refresh_count == 0

    # kubectl writes the refreshed token to the kubeconfig, so write the expired one again.
    expired = issuer.make_user("olga")
    whoami = oidc_logins.run_kubectl_whoami("--kubeconfig", oidc_logins.write_kubeconfig(expired))
    assert json.loads(whoami.stdout)["status"]["userInfo"]["username"] == "olga"
    event_count = len(oidc_logins.get_audit_events())
    assert (
        oidc_logins.run_report("--kubeconfig", oidc_logins.write_kubeconfig(expired)).returncode
        == 0
    )
    assert {
        request["user"]["username"] for request in oidc_logins.get_audit_events()[event_count:]
    } == {"olga"}
    assert issuer.refresh_count == 2

    # Each id-token is due for a refresh immediately, and each refresh-token works once.
    issuer.rotates_refresh_tokens, issuer.token_lifetime_seconds = True, 9
    kubeconfig, temp_directory = (
        oidc_logins.write_kubeconfig(issuer.make_user("rita")),
        oidc_logins.directory / "temp_directory",
    )
    saved = kubeconfig.read_bytes()
    temp_directory.mkdir()
    for directory in (temp_directory, kubeconfig.parent):
        os.utime(directory, (0, 0))
    env = dict.fromkeys(["TMPDIR", "HOME"], str(temp_directory))
    controller = oidc_logins.cluster.start_controller(
        "--ttl-succeeded=1m", kubeconfig=kubeconfig, env=env
    )

    def delete_one_pod():
        name = f"pod-{len(oidc_logins.get_audit_events())}"
        oidc_logins.cluster.seed_objects(make_pod(name))
        assert oidc_logins.wait_for_deleter(name) == "rita"

    wait_until(lambda: delete_one_pod() or issuer.refresh_count >= 4)
    assert controller.stop() == 0
    assert kubeconfig.read_bytes() == saved
    assert temp_directory.stat().st_mtime == kubeconfig.parent.stat().st_mtime == 0
    oidc_logins.assert_no_secret(controller.log_file.read_text())


def make_provider(logins, user):
    return credentials.CredentialProvider(
        load_client_config(str(logins.write_kubeconfig(user)), None)
    )


async def get_authorization_header(provider):
    return dict((await provider.get_current()).headers)["Authorization"]


@pytest.mark.parametrize(
    ("location", "secret"), [("header", "s3cret +/é"), ("form", "s3cret +/é"), ("form", None)]
)
async def test_client_credentials_are_sent_in_header_or_form(logins, issuer, location, secret):
    issuer.client_auth_location, issuer.client_secret = location, secret
    user = issuer.make_user(
        id_token=None,
        idp_certificate_authority_data=None,
        idp_certificate_authority=str(issuer.ca_file),
    )
    logins.run_kubectl_whoami("--kubeconfig", logins.write_kubeconfig(user))
    assert issuer.refresh_count == 1

    assert (await get_authorization_header(make_provider(logins, user))).endswith(
        issuer.secrets[-1]
    )
    assert issuer.refresh_count == 2


async def test_refresh_token_is_reused_after_issuer_outage(logins, issuer, monkeypatch):
    monkeypatch.setattr(credentials, "_MIN_RELOAD_INTERVAL_SECONDS", 0)
    issuer.token_lifetime_seconds = 9
    provider = make_provider(logins, issuer.make_user())
    first = await get_authorization_header(provider)

    issuer.faults["/token"] = 503, {}
    with pytest.raises(ApiError, match="answered 503"):
        await provider.get_current()

    issuer.faults.clear()
    assert await get_authorization_header(provider) != first


async def test_issuer_is_reached_through_https_proxy(logins, issuer, monkeypatch):
    issuer.url = "https://issuer.invalid"
    with ConnectProxy(issuer.server_port) as tunnel:
        monkeypatch.setenv("HTTPS_PROXY", tunnel.address)
        await make_provider(logins, issuer.make_user()).get_current()

    assert (tunnel.connect_targets, issuer.refresh_count) == ({"issuer.invalid:443"}, 1)


def test_static_token_overrides_auth_provider(logins, issuer):
    assert (
        logins.get_username(
            logins.write_kubeconfig(issuer.make_user() | {"token": logins.tokens["kcm"]})
        )
        == "kcm"
    )
    assert issuer.refresh_count == 0


# The expected message, the changes to the provider's config, and the issuer's faults.
FAILURES = [
    ("bad certificate", {"idp_certificate_authority_data": None}, {}),
    ("rejected the refresh-token or the client (401)", {"client_secret": "s3cret-old"}, {}),
    ("and no refresh-token", {"refresh_token": None}, {}),
    ("is not a JWT", {"id_token": "s3cret.s3cret.s3cret"}, {}),
    ("answered 404", {}, {DISCOVERY: (404, b"s3cret")}),
    ("sent an invalid response", {}, {DISCOVERY: (200, {})}),
    ("sent an invalid response", {}, {DISCOVERY: (200, [])}),
    ("sent an invalid response", {}, {"/token": (200, b"s3cret")}),
    ("sent an invalid response", {}, {"/token": (200, {"id_token": ["s3cret"]})}),
    ("returned no id-token", {}, {"/token": (200, {"access_token": "s3cret"})}),
]


@pytest.mark.parametrize(
    ("expected_message", "changes", "faults"), FAILURES, ids=[f[0] for f in FAILURES]
)
async def test_failed_refresh_reports_cause_without_secret(
    logins, issuer, expected_message, changes, faults
):
    issuer.faults = faults

    with pytest.raises(ApiError) as failure:
        await make_provider(logins, issuer.make_user(**changes)).get_current()

    assert expected_message in str(failure.value)
    traceback_text = "".join(traceback.format_exception(failure.value))
    assert [secret for secret in ["s3cret", *issuer.secrets] if secret in traceback_text] == []
    assert issuer.refresh_count == 0


def test_rejected_refresh_token_prevents_api_requests(logins, issuer):
    kubeconfig = logins.write_kubeconfig(issuer.make_user(refresh_token="s3cret"))

    assert "rejected the refresh-token" in logins.get_error_like_kubectl(kubeconfig, code=1)
    assert logins.get_audit_events() == []


async def test_unreachable_issuer_is_named_in_error(logins, issuer):
    closed_url = f"https://127.0.0.1:{find_free_port()}"

    with pytest.raises(ApiError, match=f"the OIDC issuer {closed_url} cannot be reached"):
        await make_provider(logins, issuer.make_user(idp_issuer_url=closed_url)).get_current()


def test_invalid_auth_provider_is_rejected_like_kubectl(logins, issuer):
    for expected_message, user in [
        ("needs a client-id", issuer.make_user(client_id=None)),
        ("a URL as idp-issuer-url", issuer.make_user(idp_issuer_url=None)),
        ("are mutually exclusive", issuer.make_user() | ExecPlugin(logins).make_user()),
    ]:
        assert logins.run_kubectl_whoami("--kubeconfig", logins.write_kubeconfig(user)).returncode
        with pytest.raises(InputError, match=expected_message):
            make_provider(logins, user)
    assert issuer.refresh_count == 0
