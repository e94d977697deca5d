import re
import shlex

from podgc.demo.objects import make_pod
from tests.support.generated import ROOT
from tests.support.runner import PODGC
from tests.support.terminal import Terminal


def test_readme_cluster_commands_succeed(cluster):
    section = (ROOT / "README.md").read_text().partition("## On your cluster")[2]
    block = re.search(r"```sh\n(.*?)```", section, re.S)[1].replace("NAMESPACE/POD", "default/old")
    cluster.seed_objects(
        make_pod("old", age=2 * 86400), make_pod("recent"), make_pod("running", "Running")
    )
    script = f'set -e; podgc() {{ {shlex.join(PODGC)} "$@"; }}\n{block}'

    shell = Terminal(cluster, "bash", "-c", script, env={"KUBECONFIG": str(cluster.kubeconfig)})

    for expected in ("3 pods: 2 finished, 0 to delete", "No TTL applies to the pod", "[y/N]"):
        shell.wait_for(expected)
    shell.type("y\n")
    shell.wait_for("Deleted 1 pod (1 ttl).")
    assert (shell.process.wait(60), cluster.list_pod_names()) == (0, {"recent", "running"})
