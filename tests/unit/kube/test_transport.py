"""Selection of the HTTP proxy."""

import pytest

from podgc.kube.auth.kubeconfig import Cluster
from podgc.kube.transport import get_proxy_url


@pytest.mark.parametrize(
    ("host", "no_proxy", "is_direct"),
    [
        ("api.example.com", "*", True),
        ("api.example.com", "other.org, API.example.com", True),
        ("api.example.com", "example.com", True),
        ("api.example.com", ".example.com", True),
        ("api.example.com", "*.example.com:6443", True),
        ("api.example.com", "example.com:443", False),
        ("example.com", "*.example.com", False),
        ("api.localhost", "", False),
        ("localhost", "", True),
        ("[::1]", "", True),
        ("10.96.0.1", "10.96.0.0/12", True),
        ("10.96.0.1", "10.96.0.1:6443", True),
        ("10.96.0.1", "10.0.0.0/16,10.96.0.10", False),
        ("[fd00::1]", "fd00::/8", True),
        ("[fd00::1]", "[fd00::1]:6443", True),
        ("[fd00::1]", "[fd00::1]:443", False),
    ],
)
def test_no_proxy_follows_go_rules(monkeypatch, host, no_proxy, is_direct):
    """Only the choice is tested, because a direct request would leave the machine."""
    monkeypatch.setenv("HTTPS_PROXY", "http://127.0.0.1:1")
    monkeypatch.setenv("NO_PROXY", no_proxy)

    assert (get_proxy_url(Cluster(server=f"https://{host}:6443")) is None) == is_direct
