"""Incremental updates of ClusterIndex."""

from msgspec.structs import replace

from podgc.model import NO_SETTINGS, Node
from podgc.planning.index import ClusterIndex, DirtyFlags
from podgc.planning.plan import build_plan
from podgc.planning.resolved_policy import Protection
from tests.support.planning import NOW, convert_object, load_policy, make_pod

SIBLING_WAIT_OWNER = "PyTorchJob.kubeflow.org/v"


def test_update_of_last_pod_keeps_the_wait_for_a_deleted_sibling():
    finished_pod, running_pod = (
        convert_object(make_pod("done", owner=SIBLING_WAIT_OWNER)),
        convert_object(make_pod("busy", "Running", owner=SIBLING_WAIT_OWNER)),
    )
    cluster_index = ClusterIndex.from_objects(
        load_policy("ttl: {succeeded: 0}"), [finished_pod, running_pod], None
    )
    cluster_index.remove_pod(running_pod.uid, NOW)
    cluster_index.upsert_pod(replace(finished_pod, resource_version="2"))
    assert [len(build_plan(cluster_index, NOW + later).deletions) for later in (59, 60)] == [0, 1]


def test_deleted_unfinished_sibling_delays_the_others_for_min_age():
    finished_pod, running_pod = (
        convert_object(make_pod("done", owner=SIBLING_WAIT_OWNER)),
        convert_object(make_pod("busy", "Running", owner=SIBLING_WAIT_OWNER)),
    )
    cluster_index = ClusterIndex.from_objects(
        load_policy("ttl: {succeeded: 0}"), [finished_pod, running_pod], None
    )
    assert DirtyFlags.RETENTION in cluster_index.remove_pod(running_pod.uid, NOW)
    assert [len(build_plan(cluster_index, NOW + later).deletions) for later in (59, 60)] == [0, 1]


def test_node_heartbeats_and_running_pods_set_no_dirty_flags():
    cluster_index = ClusterIndex.from_objects(load_policy("{}"), [], [Node("node-1", True, False)])
    running = convert_object(make_pod("p", "Running", owner=SIBLING_WAIT_OWNER))
    build_plan(cluster_index, NOW)
    assert cluster_index.upsert_node(Node("node-1", True, False)) is DirtyFlags.NOTHING
    assert cluster_index.upsert_pod(running) is DirtyFlags.NOTHING
    assert cluster_index.remove_pod(running.uid, NOW) is DirtyFlags.NOTHING
    cluster_index.upsert_pod(running)
    cluster_index.upsert_pod(convert_object(make_pod("done", owner=SIBLING_WAIT_OWNER)))
    assert cluster_index.upsert_pod(running) is DirtyFlags.NOTHING


def test_recreated_namespace_is_unknown_until_cached():
    first, second = convert_object(make_pod("first")), convert_object(make_pod("second"))
    cluster_index = ClusterIndex.from_objects(
        load_policy("{}"), [first], None, namespaces={"default": NO_SETTINGS}
    )
    cluster_index.namespaces.is_required = True
    cluster_index.update_namespaces({"default": None})
    assert cluster_index.get_protection(first) is None

    cluster_index.remove_pod(first.uid, NOW)
    cluster_index.upsert_pod(second)

    assert cluster_index.get_protection(second) is Protection.UNKNOWN_NAMESPACE
