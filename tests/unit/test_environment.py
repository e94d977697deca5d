"""Which environment variables the tests and benchmarks inherit from the shell."""

import json
import subprocess
import sys

from podgc.demo import binaries
from tests.conftest import hide_proxies
from tests.support import environment
from tests.support.generated import ROOT

PROXY_URL = "http://127.0.0.1:1"


def test_scrub_removes_cluster_cloud_and_podgc_variables_and_bypasses_proxy_for_loopback():
    scrubbed_names = (
        "HELM_KUBEAPISERVER",
        "AWS_PROFILE",
        "PODGC_ARCHIVE",
        "podgc_dry_run",
        "KUBECONFIG",
    )
    retained = {"LANG": "C.UTF-8", "PIP_CERT": "ambient", "HTTPS_PROXY": PROXY_URL}
    shell_env = dict.fromkeys(scrubbed_names, "ambient") | retained | {"NO_PROXY": ".internal"}
    code = (
        "import json, os; from tests.support.environment import scrub_environment; "
        "scrub_environment(); print(json.dumps(dict(os.environ)))"
    )

    remaining = json.loads(
        subprocess.check_output([sys.executable, "-Bc", code], env=shell_env, cwd=ROOT)
    )

    no_proxy = dict.fromkeys(("no_proxy", "NO_PROXY"), ".internal,127.0.0.1,localhost,::1")
    assert remaining == retained | no_proxy | {"KUBECONFIG": "/nonexistent/kubeconfig"}


def test_proxy_variables_are_visible_only_to_downloads(monkeypatch, tmp_path):
    download_proxies = []

    async def download(*_):
        download_proxies.append(environment.get_proxy_variables()["HTTPS_PROXY"])

    monkeypatch.setattr(binaries, "_download_packages", download)
    monkeypatch.setattr(
        binaries, "install_cached", lambda _name, _contents, get: get(tmp_path) or tmp_path
    )
    monkeypatch.setenv("HTTPS_PROXY", PROXY_URL)
    hide_proxies(monkeypatch)

    binaries.install("tool==1")

    assert (download_proxies, environment.get_proxy_variables()) == ([PROXY_URL], {})
