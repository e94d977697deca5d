"""Every `podgc/` key works on a pod and on a Namespace, as an annotation or a label."""

import pytest

from podgc.util.time import format_time
from tests.support.objects import make_namespace
from tests.support.planning import (
    DAY,
    HOUR,
    NOW,
    build_report,
    get_deletions,
    get_entries,
    make_pod,
)

TTL_POLICY = "ttl: {succeeded: 1m, failed: 1m}\n"
TEN_MINUTE_TTL = {"podgc/ttl": "10m"}


@pytest.fixture(params=["pod.annotations", "pod.labels", "ns.annotations", "ns.labels"])
def make_objects(request):
    """Build a Namespace and its failed pod `p`, with `settings` in one of the four locations."""
    target, field = request.param.split(".")

    def build_objects(settings, phase="Failed", **fields):
        objects = {"ns": make_namespace("default"), "pod": make_pod("p", phase, age=HOUR, **fields)}
        objects[target]["metadata"][field] = settings
        return objects.values()

    return build_objects


@pytest.mark.parametrize(
    ("settings", "reason", "expected_days"),
    [
        ({"podgc/keep": "true"}, None, None),
        ({"podgc/ttl": "never"}, None, None),
        ({"podgc/ttl": "2d"}, None, 2),
        ({"podgc/ttl-failed": "3d"}, None, 3),
        ({"podgc/ttl": "4d", "podgc/ttl-failed": "3d"}, None, 3),
        ({"podgc/ttl": "4d", "podgc/ttl-succeeded": "3d"}, None, 4),
        ({"podgc/ttl": "4d", "podgc/ttl-failed": "3d"}, "Evicted", 3),
        ({"podgc/ttl-disrupted": "2d", "podgc/ttl-failed": "3d"}, "Evicted", 2),
        ({"podgc/ttl": "soon"}, None, None),
    ],
)
def test_keep_and_ttl_keys_determine_due_time(make_objects, settings, reason, expected_days):
    entry = get_entries(TTL_POLICY, *make_objects(settings, reason=reason))["p"]
    expected_due_at = expected_days and format_time(NOW - HOUR + expected_days * DAY)
    assert (entry.action, entry.due_at) == ("keep", expected_due_at)


def test_generic_pod_ttl_overrides_namespace_outcome_ttl():
    objects = (
        make_namespace("default", {"podgc/ttl-succeeded": "never"}),
        make_pod("p", labels=TEN_MINUTE_TTL),
    )
    assert get_deletions("{}", *objects) == {"p": "ttl"}


@pytest.mark.parametrize("other_ttl", ["2d", "never", "soon"])
def test_conflicting_label_and_annotation_use_longer_ttl(other_ttl):
    first = make_pod("first", labels=TEN_MINUTE_TTL, annotations={"podgc/ttl": other_ttl})
    second = make_pod("second", annotations=TEN_MINUTE_TTL, labels={"podgc/ttl": other_ttl})
    assert get_deletions(TTL_POLICY, first, second) == {}


def is_archived(*objects):
    cluster_index = build_report("{}", *objects).cluster_index
    (cached_pod,) = cluster_index.pods.values()
    return cluster_index.should_archive(cached_pod)


@pytest.mark.parametrize("value", ["false", "False", "no", "off", "0"])
def test_false_archive_value_disables_archiving(make_objects, value):
    assert not is_archived(*make_objects({"podgc/archive": value}))
    assert is_archived(*make_objects({"podgc/archive": "true"}))


@pytest.mark.parametrize(("value", "expected"), [("true", True), ("flase", False)])
def test_pod_overrides_namespace_archive_opt_out_only_with_true_value(value, expected):
    opted_out_namespace = make_namespace("default", {"podgc/archive": "false"})
    assert (
        is_archived(opted_out_namespace, make_pod("p", labels={"podgc/archive": value})) is expected
    )


@pytest.mark.parametrize(
    ("key", "suggested_key"),
    [
        ("podgc/kep", "podgc/keep"),
        ("podgc.io/keep", "podgc/keep"),
        ("PodGC/Keep", "podgc/keep"),
        ("podgc/TTL", "podgc/ttl"),
        ("podgc/ttl-fail", "podgc/ttl-failed"),
        ("podgc/do-not-delete", "podgc/keep"),
        ("podgc/retain", "podgc/keep"),
        ("podgc/archiv", "podgc/archive"),
    ],
)
def test_unknown_key_protects_from_retention_and_is_reported(make_objects, key, suggested_key):
    result = build_report(TTL_POLICY, *make_objects({key: "true", "podgc/ttl": "1m"}))
    (entry,) = result.iter_entries()
    assert entry.action == "keep"
    for text in (entry.reason, " ".join(note.text for note in result.notes)):
        assert key in text
        assert f"nearest valid key is {suggested_key})" in text


def test_unknown_key_is_treated_as_invalid_ttl(make_objects):
    settings = {"podgc/kep": "true"}
    assert get_deletions(TTL_POLICY, *make_objects(settings, node="absent")) == {"p": "orphaned"}
    annotations_disabled_policy = (
        TTL_POLICY + "overrides: [{match: {namespaces: [default]}, annotations: false}]"
    )
    assert get_deletions(annotations_disabled_policy, *make_objects(settings)) == {"p": "ttl"}
    max_ttl_report = build_report(TTL_POLICY + "maxTtl: 30m", *make_objects(settings))
    assert len(max_ttl_report.deletions) == 1
    assert any(
        "podgc/kep" in note.text and "maxTtl=30m" in note.text for note in max_ttl_report.notes
    )


def test_unknown_key_is_reported_for_running_pod(make_objects):
    notes = build_report(TTL_POLICY, *make_objects({"podgc/kep": "true"}, "Running")).notes
    assert any("podgc/kep" in note.text for note in notes)


@pytest.mark.parametrize("key", ["podgc/marked-version", "example.com/podgc", "notpodgc/keep"])
def test_internal_keys_and_keys_with_other_prefixes_are_ignored(make_objects, key):
    assert get_deletions(TTL_POLICY, *make_objects({key: "1"})) == {"p": "ttl"}


@pytest.mark.parametrize("settings", [{"podgc/Keep": "true"}, {"podgc/ttl": "7x"}])
def test_max_ttl_does_not_shorten_retention_of_pod_with_invalid_setting(make_objects, settings):
    assert get_deletions("{maxTtl: 1m, ttl: {failed: 30d}}", *make_objects(settings)) == {}
    remedy_policy = "{maxTtl: 1m, remedies: [{cause: unschedulable, after: 1m}]}"
    assert get_deletions(remedy_policy, *make_objects(settings, "Pending", node=None)) == {}
    assert get_deletions(remedy_policy, *make_objects({}, "Pending", node=None)) == {"p": "stuck"}


def test_max_ttl_sets_no_ttl_on_pod_with_only_unknown_key(make_objects):
    assert get_deletions("maxTtl: 1m", *make_objects({"podgc/Keep": "true"})) == {}


@pytest.mark.parametrize(
    "settings",
    [
        {"podgc/ttl": "7x", "podgc/ttl-failed": "1m"},
        {"podgc/ttl-succeeded": "7x"},
        {"podgc/archive": "7x"},
    ],
)
def test_invalid_value_is_reported_even_if_unused(make_objects, settings):
    notes = build_report(TTL_POLICY, *make_objects(settings)).notes
    assert any(f"'7x' of {next(iter(settings))} is invalid" in note.text for note in notes)
