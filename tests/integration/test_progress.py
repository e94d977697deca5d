"""Progress bars on a terminal."""

import sys

from podgc.demo.objects import make_pod
from tests.support import proxy as faults
from tests.support.runner import PODGC
from tests.support.terminal import Terminal


def test_slow_sweep_shows_progress_and_counts_releases_separately(cluster, tmp_path):
    long_name = "nightly-orders-export-to-the-warehouse-29350080-x7k2p"
    cluster.seed_objects(
        make_pod(long_name), make_pod("held", grace=0, finalizers=["example.com/x"])
    )
    remedy = "remedies: [{cause: finalizer, after: 10m, finalizers: [example.com/x]}]"
    (tmp_path / "policy").write_text(f"{remedy}\nttl: {{succeeded: 1m}}")
    with faults.Proxy(cluster.plane) as proxy:
        flags = "--kubeconfig", proxy.write_kubeconfig(), "--policy", tmp_path / "policy"
        with proxy.inject(faults.hold_request(), verb="list", resource="nodes"):
            sweep = Terminal(cluster, *PODGC, "sweep", *flags)
            sweep.wait_for("Listing pods")
        sweep.wait_for("[y/N]")
        assert f"\ndefault/{long_name}\r\n" in sweep.text
        assert "Delete 1 pod and remove finalizers from 1 pod in sandbox\r\n" in sweep.text
        with proxy.inject(faults.hold_request(), verb="delete", resource="pods"):
            sweep.type("y\n")
            sweep.wait_for("Deleting")
        sweep.wait_for("Removed finalizers from 1 pod.")
        assert "Deleted 1 pod (1 ttl)." in sweep.text
        assert (sweep.process.wait(60), cluster.list_pod_names()) == (0, set())


def test_fast_report_shows_no_progress_and_does_not_import_it(cluster):
    program = (
        "import atexit, sys; from podgc.cli.render.progress import ProgressBar;"
        "ProgressBar.delay_seconds = 600;"
        "atexit.register(lambda: print('display loaded:', 'rich.progress' in sys.modules, '.'));"
        "import podgc.__main__"
    )
    flags = "report", "--kubeconfig", cluster.kubeconfig
    report = Terminal(cluster, sys.executable, "-c", program, *flags)
    report.wait_for(" .\r\n")
    assert "0 to delete" in report.text
    assert "Listing" not in report.text
    assert "display loaded: False" in report.text
