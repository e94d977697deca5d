import pytest

from tests.support.chart import PROJECT_ROOT, Install
from tests.support.fault_harness import FaultHarness
from tests.support.lagging_apiserver import LaggingServer
from tests.support.logins import Logins


@pytest.fixture
def logins(cluster):
    return Logins(cluster)


@pytest.fixture(scope="module")
def lagging_server(shared_plane):
    with LaggingServer(shared_plane) as server:
        yield server


@pytest.fixture
def harness(cluster):
    with FaultHarness(cluster) as fault_harness:
        yield fault_harness


@pytest.fixture(autouse=True)
def isolated_helm_home(monkeypatch, tmp_path):
    for kind in ("CACHE", "CONFIG", "DATA"):
        monkeypatch.setenv(f"HELM_{kind}_HOME", str(tmp_path / "helm"))


@pytest.fixture(scope="session")
def released_chart():
    """The parts of chart 0.1.0 that a default install renders."""
    return PROJECT_ROOT / "tests/data/released/0.1.0/chart"


@pytest.fixture
def install(cluster):
    installation = Install(cluster)
    yield installation
    cluster.cleanup.close()
    installation.remove()
