"""Command-line options and fixtures that all test directories share."""

import secrets

import hypothesis
import pytest

from podgc.demo import binaries
from podgc.demo.binaries import KUBERNETES_VERSION
from tests.support import environment
from tests.support.archive import Archive, Kubelet
from tests.support.control_plane import ETCD_VERSIONS, ControlPlane
from tests.support.runner import Cluster
from tests.support.s3 import BUCKET, S3Server

hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
hypothesis.settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--kubernetes", default=KUBERNETES_VERSION, help="the control plane's version")
    parser.addoption(
        "--etcd", default=ControlPlane.default_etcd, choices=ETCD_VERSIONS, help="etcd's version"
    )


def pytest_configure(config):
    environment.scrub_environment()
    ControlPlane.default_etcd = config.getoption("--etcd")


def hide_proxies(monkeypatch):
    """Unset the proxy variables, except during sandbox downloads, and return their values."""
    proxy_variables, install_cached = environment.get_proxy_variables(), binaries.install_cached

    def install_through_proxies(name, contents, download):
        def download_through_proxies(prefix):
            with monkeypatch.context() as download_patch:
                for variable, value in proxy_variables.items():
                    download_patch.setenv(variable, value)
                download(prefix)

        return install_cached(name, contents, download_through_proxies)

    for variable in proxy_variables:
        monkeypatch.delenv(variable)
    monkeypatch.setattr(binaries, "install_cached", install_through_proxies)
    return proxy_variables


@pytest.fixture(autouse=True)
def proxies(monkeypatch):
    """The hidden proxy variables, for tests that pass them to a command that downloads."""
    return hide_proxies(monkeypatch)


@pytest.fixture(scope="session")
def kubernetes_version(request):
    return request.config.getoption("--kubernetes")


@pytest.fixture(scope="session")
def shared_plane(kubernetes_version):
    with ControlPlane(kubernetes_version, audit=True) as plane:
        yield plane


@pytest.fixture
def cluster(shared_plane, tmp_path):
    """The shared control plane, with no pods, Events or Leases, and one node, `node-1`."""
    with Cluster(shared_plane, tmp_path) as empty_cluster:
        yield empty_cluster


@pytest.fixture
def dedicated_cluster(kubernetes_version, tmp_path):
    """Like `cluster`, but on a dedicated control plane that the test may disrupt."""
    with (
        ControlPlane(kubernetes_version, audit=True) as plane,
        Cluster(plane, tmp_path / "dedicated") as empty_cluster,
    ):
        yield empty_cluster


@pytest.fixture(scope="session")
def s3_server():
    with S3Server() as server:
        yield server


@pytest.fixture
def local_archive(tmp_path):
    """An empty archive in a local directory."""
    return Archive(str(tmp_path / "archive"))


@pytest.fixture
def bucket(s3_server):
    """An empty archive under a random prefix of the session's S3 server."""
    prefix = f"clusters/{secrets.token_hex(4)}"
    return Archive(
        f"s3://{BUCKET}/{prefix}", s3_server.get_environment(), s3_server.create_client(prefix)
    )


@pytest.fixture
def kubelet(cluster):
    """A log server that acts as the kubelet of `node-1`."""
    with Kubelet(cluster) as running_kubelet:
        yield running_kubelet
