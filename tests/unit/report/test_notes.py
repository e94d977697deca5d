"""The notes below a report."""

import pytest

from podgc.demo.objects import make_node
from tests.support.objects import make_namespace
from tests.support.planning import encode_list, make_pod, run_json_report


def test_input_file_namespaces_are_used_or_reported_missing():
    items = make_node(), make_pod("p")
    without = run_json_report(encode_list(*items))
    given = run_json_report(
        encode_list(*items, make_namespace("default", {"podgc/ttl-succeeded": "1m"}))
    )
    assert [any("no Namespaces" in note for note in r["notes"]) for r in (without, given)] == [
        True,
        False,
    ]
    assert "podgc/ttl-succeeded=1m (its Namespace)" in given["pods"][0]["reason"]


def test_note_on_invalid_ttl_names_the_object():
    data = encode_list(make_namespace("default", {"podgc/ttl-succeeded": "1 day"}), make_pod("p"))
    (note,) = (note for note in run_json_report(data)["notes"] if "podgc/ttl-succeeded" in note)
    assert "the Namespace default" in note


@pytest.mark.parametrize(
    ("saved_count", "missing_count", "is_noted"), [(1, 1, 1), (3, 1, 0), (40, 4, 0), (40, 5, 1)]
)
def test_note_warns_if_input_lacks_many_nodes(saved_count, missing_count, is_noted):
    pods = [make_pod(f"p{i}", "Running", node=f"n{i}") for i in range(saved_count + missing_count)]
    notes = run_json_report(encode_list(*pods, *(make_node(f"n{i}") for i in range(saved_count))))[
        "notes"
    ]
    matching_notes = [
        note for note in notes if f"{missing_count} node" in note and "get nodes -l" in note
    ]
    assert len(matching_notes) == is_noted
