"""Attribution of a deletion in `deleted.json`."""

from podgc.demo.objects import make_pod
from podgc.demo.processes import kill_process, wait_until
from tests.support.archive import write_policy
from tests.support.proxy import Effect, Proxy, hold_request
from tests.support.stuck_pods import StuckPodFactory


def test_deleter_is_unknown_if_pod_is_deleted_during_lost_delete_request(
    cluster, kubelet, local_archive
):
    item = make_pod("contested")

    def delete_and_abort_connection(*_):
        cluster.admin.delete(item)
        raise ConnectionAbortedError

    cluster.seed_objects(item)
    proxy = cluster.cleanup.enter_context(Proxy(cluster.plane))
    proxy.inject(Effect("request", delete_and_abort_connection), verb="delete", times=1)
    cluster.start_controller(
        *local_archive.flags, "--ttl-succeeded=0", kubeconfig=proxy.write_kubeconfig()
    )

    deletion_record = local_archive.wait_for("contested", "deleted.json")

    assert cluster.get_pod_writes() == []
    assert (deletion_record["by"], deletion_record["rule"]) == ("unknown", None)


def test_late_delete_of_killed_controller_is_not_attributed_to_other(
    cluster, kubelet, local_archive
):
    flags = *local_archive.flags, "--ttl-succeeded=0"
    cluster.seed_objects(make_pod("contested"))
    blocked_deletes = []
    for _ in range(2):
        proxy = cluster.cleanup.enter_context(Proxy(cluster.plane))
        fault = proxy.inject(hold_request(), verb="delete")
        blocked_deletes.append(
            (cluster.start_controller(*flags, kubeconfig=proxy.write_kubeconfig()), fault)
        )
    wait_until(lambda: all(fault.hits for _, fault in blocked_deletes))
    (killed, first_delete), (_, second_delete) = blocked_deletes

    kill_process(killed.process)
    first_delete.remove()
    cluster.wait_for_pods(set())
    second_delete.remove()

    assert local_archive.wait_for("contested", "deleted.json")["by"] == "unknown"


def test_finalizer_removal_is_not_recorded_as_deletion_by_podgc(cluster, kubelet, local_archive):
    remedy = "remedies: [{cause: finalizer, after: 1m, finalizers: [a.b/held]}]"
    cluster.seed_objects(
        StuckPodFactory().make_terminating(86400, "Succeeded", "held", 0, finalizers=["a.b/held"])
    )
    controller = cluster.start_controller(
        *local_archive.flags, *write_policy(cluster.directory, remedy)
    )

    deletion_record = local_archive.wait_for("held", "deleted.json")

    assert (len(controller.get_logs("pod released")), cluster.list_pod_names()) == (1, set())
    assert (deletion_record["by"] == "podgc", deletion_record["rule"]) == (False, None)
