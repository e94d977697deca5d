"""`podgc/archive: "false"` on a Namespace, against a real API server."""

import secrets
import threading

from podgc.demo.objects import make_pod
from podgc.demo.processes import wait_until
from tests.support.archive import make_default_log
from tests.support.namespaces import annotate_namespace
from tests.support.proxy import Proxy, hold_data

OPT_OUT = {"podgc/archive": "false"}


def create_namespace(cluster, annotations):
    name = f"team-{secrets.token_hex(4)}"
    metadata = {"name": name, "annotations": annotations}
    cluster.admin.request("POST", "/api/v1/namespaces", {"metadata": metadata})
    return name


def wait_until_idle(cluster, controller, archive):
    """Wait until the archiver has processed each pod event from before this call."""
    name = f"canary-{secrets.token_hex(4)}"
    cluster.seed_objects(make_pod(name, age=0))
    archive.wait_for(name)
    wait_until(lambda: controller.get_metric("podgc_archive_pending") == 0)


def list_keys(archive, namespace):
    return [key for key in archive.list_files() if key.startswith(f"{namespace}/")]


def test_opt_out_applies_at_startup_and_its_removal_archives_pods(cluster, kubelet, local_archive):
    private = create_namespace(cluster, OPT_OUT)
    cluster.seed_objects(
        make_pod("kept", namespace=private), make_pod("due", "Failed", namespace=private)
    )

    controller = cluster.start_controller(*local_archive.flags, "--ttl-failed=0").wait_until_ready()

    cluster.wait_for_pods({"kept"})
    wait_until_idle(cluster, controller, local_archive)
    assert list_keys(local_archive, private) == []
    assert not {"kept", "due"} & set(kubelet.get_requests())
    annotate_namespace(cluster, private, archive=None)
    assert local_archive.wait_for("kept", "main.log.gz") == make_default_log("kept")


def test_pods_that_arrive_before_their_namespace_wait_for_it(cluster, kubelet, local_archive):
    proxy = cluster.cleanup.enter_context(Proxy(cluster.plane))
    controller = cluster.start_controller(
        *local_archive.flags, kubeconfig=proxy.write_kubeconfig()
    ).wait_until_ready()
    with proxy.inject(hold_data(), verb="watch", resource="namespaces"):
        private, public = create_namespace(cluster, OPT_OUT), create_namespace(cluster, {})
        for namespace in (private, public):
            short_lived = make_pod("deleted", namespace=namespace, age=0)
            cluster.seed_objects(make_pod("existing", namespace=namespace, age=0), short_lived)
            cluster.admin.delete(short_lived)
        cluster.seed_objects(make_pod("canary", age=0))
        local_archive.wait_for("canary")
        assert list_keys(local_archive, private) + list_keys(local_archive, public) == []

    assert local_archive.wait_for("existing", "main.log.gz") == make_default_log("existing")
    local_archive.wait_for("deleted", "deleted.json")
    wait_until_idle(cluster, controller, local_archive)
    assert local_archive.find_files()["deleted"]["namespace"] == public
    assert list_keys(local_archive, private) == []


def test_opt_out_during_a_log_read_stores_nothing(cluster, kubelet, local_archive):
    namespace, may_respond = create_namespace(cluster, {}), threading.Event()
    kubelet.logs["slow"] = lambda _: may_respond.wait(60) and b"private\n"
    cluster.seed_objects(
        make_pod("slow", namespace=namespace), make_pod("probe", "Failed", namespace=namespace)
    )
    controller = cluster.start_controller(*local_archive.flags).wait_until_ready()
    wait_until(lambda: "slow" in kubelet.get_requests())

    # The deletion of `probe` shows that podgc has seen the change.
    annotate_namespace(cluster, namespace, archive="false", ttl_failed="0")
    cluster.wait_for_pods({"slow"})
    may_respond.set()

    wait_until_idle(cluster, controller, local_archive)
    assert [key for key in list_keys(local_archive, namespace) if "slow" in key] == []


def test_opt_out_outlives_a_namespace_that_is_removed_before_its_pods(
    cluster, kubelet, local_archive
):
    private = create_namespace(cluster, OPT_OUT | {"podgc/keep": "true"})
    cluster.seed_objects(make_pod("left", "Failed", namespace=private))
    controller = cluster.start_controller(*local_archive.flags, "--ttl-failed=0").wait_until_ready()

    path = f"/api/v1/namespaces/{private}"
    terminating = cluster.admin.request("DELETE", path)
    cluster.admin.request("PUT", f"{path}/finalize", terminating | {"spec": {"finalizers": []}})

    cluster.wait_for_pods(set())
    wait_until_idle(cluster, controller, local_archive)
    assert list_keys(local_archive, private) == []
