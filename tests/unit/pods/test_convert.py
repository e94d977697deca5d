"""The STATUS column and the diagnostics of a converted pod."""

import msgspec
import pytest

from podgc.demo.objects import make_container, make_container_status
from podgc.kube import types
from podgc.pods.convert import convert_pod
from tests.support.planning import NOW, REAL_PODS_PATH, convert_object, load_real_objects, make_pod
from tests.support.stuck_pods import make_pvc_spec

REAL_POD_OBJECTS = {
    name: item for name, item in load_real_objects().items() if item["kind"] == "Pod"
}


def test_status_column_matches_kubectl_for_real_pods():
    rows = [
        line.split() for line in REAL_PODS_PATH.with_name("pods-table.txt").read_text().splitlines()
    ]
    assert len(REAL_POD_OBJECTS) == 30
    # Up to Kubernetes 1.34, a completed first container hid the failure of a later one.
    printed = {row[1]: row[3] for row in rows[1:]} | {"multi-ok-then-error": "Error"}
    assert {name: convert_object(item).status for name, item in REAL_POD_OBJECTS.items()} == printed


@pytest.mark.parametrize(
    ("others", "is_ready", "status"),
    [
        ([1], False, "Error"),
        ([None, 1], False, "Error"),
        ([None, 1], True, "Running"),
        ([None], False, "NotReady"),
        ([0], False, "Completed"),
    ],
)
def test_status_column_with_completed_first_container(others, is_ready, status):
    statuses = [make_container_status(f"c{i}", code, NOW) for i, code in enumerate([0, *others])]
    ready = [{"type": "Ready", "status": str(is_ready)}]
    item = make_pod("p", "Running", status={"containerStatuses": statuses, "conditions": ready})
    assert convert_object(item).status == status


def test_healthy_running_pod_has_no_diagnostics():
    spec = make_pvc_spec("data") | {"containers": [make_container("main", {"cpu": "1"})]}
    assert (
        convert_pod(msgspec.convert(make_pod("p", "Running", spec=spec), types.Pod)).diagnostics
        is None
    )
