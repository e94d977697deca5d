"""podgc selects the same HTTP proxy as kubectl."""

import pytest

from podgc.demo.control_plane import encode_base64
from podgc.demo.processes import find_free_port
from tests.support.connect_proxy import ConnectProxy
from tests.support.logins import ExecPlugin

# Reachable only through the proxy. Go never uses HTTPS_PROXY for a loopback address.
PROXIED_CLUSTER = {"server": "https://api.cluster.invalid:6443", "tls_server_name": "localhost"}


@pytest.fixture
def tunnel(cluster):
    with ConnectProxy(cluster.plane.port) as server:
        yield server


@pytest.mark.parametrize("scheme", ["http", "https"])
def test_proxy_url_with_password_overrides_environment(logins, tunnel, scheme):
    tunnel.password = "s3cret@é€"
    if scheme == "https":
        tunnel.tls = logins.plane.create_server_tls_context()
    closed_address = f"127.0.0.1:{find_free_port()}"
    kubeconfig = logins.write_kubeconfig(
        server=f"https://{closed_address}",
        proxy_url=f"{scheme}://me:s3cret%40%C3%A9%E2%82%AC@{tunnel.address}",
    )

    assert (
        logins.get_username(kubeconfig, {"HTTPS_PROXY": closed_address, "NO_PROXY": "*"}) == "podgc"
    )
    assert tunnel.connect_targets == {closed_address}


@pytest.mark.parametrize(("name", "scheme"), [("HTTPS_PROXY", "http://"), ("https_proxy", "")])
def test_https_proxy_is_used_unless_no_proxy_matches(logins, tunnel, name, scheme):
    near_misses = ".api.cluster.invalid, cluster.invalid:443,luster.invalid,10.0.0.0/8,"
    env = {name: scheme + tunnel.address, "NO_PROXY": near_misses}

    assert logins.get_username(logins.write_kubeconfig(**PROXIED_CLUSTER), env) == "podgc"
    assert tunnel.connect_targets == {"api.cluster.invalid:6443"}


def test_https_proxy_is_not_used_for_loopback(logins, tunnel):
    assert (
        logins.get_username(logins.write_kubeconfig(), {"HTTPS_PROXY": tunnel.address}) == "podgc"
    )
    assert tunnel.connect_targets == set()


def test_proxy_error_omits_password(logins, tunnel):
    tunnel.password = "another"
    for address, expected_message in [
        (tunnel.address, "the proxy answered 407"),
        (f"127.0.0.1:{find_free_port()}", "cannot connect to the proxy"),
    ]:
        kubeconfig = logins.write_kubeconfig(proxy_url=f"http://me:s3cret@{address}")
        assert expected_message in logins.get_error_like_kubectl(kubeconfig, code=1)


@pytest.mark.parametrize("proxy", ["socks5://me:s3cret@127.0.0.1:1", "me:s3cret@127.0.0.1:port"])
def test_invalid_https_proxy_is_rejected_not_bypassed(logins, proxy):
    error = logins.get_error(logins.write_kubeconfig(**PROXIED_CLUSTER), env={"HTTPS_PROXY": proxy})

    assert "HTTPS_PROXY must be an http:// or https:// URL" in error


@pytest.mark.parametrize("login", [{"token": "s3cret"}, {"username": "me", "password": "s3cret"}])
def test_credentials_are_not_sent_over_plain_http(logins, tunnel, login):
    kubeconfig = logins.write_kubeconfig(
        login | {"as": "intern"}, server=f"http://{tunnel.address}"
    )

    logins.get_error_like_kubectl(kubeconfig, code=1)

    assert {
        (headers["User-Agent"].split("/")[0], headers["Impersonate-User"], headers["Authorization"])
        for headers in tunnel.plain_requests
    } == {("kubectl", "intern", None), ("podgc", "intern", None)}


def test_basic_auth_matches_kubectl_and_disables_plugin(logins, tunnel):
    """kube-apiserver does not support Basic auth, so the proxy records the header."""
    tunnel.tls = logins.plane.create_server_tls_context()
    plugin = ExecPlugin(logins)
    user = plugin.make_user() | {"username": "zoë", "password": "s3cret:€"}

    logins.get_error_like_kubectl(
        logins.write_kubeconfig(user, server=f"https://{tunnel.address}"), code=1
    )

    login = f"Basic {encode_base64('zoë:s3cret:€'.encode())}"
    assert {
        (headers["User-Agent"].split("/")[0], headers["Authorization"])
        for headers in tunnel.plain_requests
    } == {("kubectl", login), ("podgc", login)}
    assert plugin.get_calls() == []
