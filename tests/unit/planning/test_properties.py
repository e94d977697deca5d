"""Invariants of the planner, checked on randomly generated clusters."""

import random
from collections import Counter
from unittest import mock

from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec.structs import replace

from podgc.kube.selectors import Selector
from podgc.model import NODE_RULES, Node
from podgc.planning import ranking
from podgc.planning.guards import Guards
from podgc.planning.index import ClusterIndex, DirtyFlags
from podgc.planning.plan import build_plan, plan_node_rules
from podgc.planning.retention import plan_retention
from podgc.planning.stuck import find_stuck_pods
from podgc.policy.matcher import Matcher
from podgc.policy.schema import compile_patterns
from podgc.policy.scope import Scope
from tests.support.planning import (
    HOUR,
    NOW,
    convert_object,
    load_policy,
    make_pod,
    set_status_write_time,
)

NODES = ["node-1", "node-2", "node-3"]
SIBLING_WAIT_OWNER = "PyTorchJob.kubeflow.org/v"
UNTRUSTED = "Sandbox.example.com/s"
KEYS = load_policy("exclude: {selector: 'fast,hold', annotations: note}").get_selector_keys(Scope())
seeded_rng = st.integers(0, 2**32).map(random.Random)


def make_random_pod(rng, uids, *, owner_pod_uids=True):
    def choose(*choices):
        return rng.choice(choices)

    uid = str(choose(*uids))
    item = make_pod(
        f"pod-{uid}",
        choose(*["Succeeded", "Failed"] * 4, "Running", "Pending", "Bogus", None),
        namespace=choose("a", "a", "b"),
        node=choose(*["node-1"] * 4, *NODES, None),
        age=choose(-500, 10, 100, 101, 5000, 5000, 90000, 10**6),
        owner=choose(
            "Job/x",
            "Job/y",
            "DaemonSet/d",
            SIBLING_WAIT_OWNER,
            SIBLING_WAIT_OWNER + "2",
            UNTRUSTED,
            None,
            None,
        ),
        reason=choose(None, None, "Evicted"),
        labels=choose({}, {}, {"fast": ""}, {"hold": ""}, {"kubernetes_executor": ""}),
        annotations=choose(
            *[{}] * 6,
            {"podgc/keep": "1"},
            {"podgc/ttl": "1m"},
            {"podgc/ttl": "never"},
            {"note": ""},
        ),
        finalizers=choose(*[[]] * 6, ["a/b"], ["batch.kubernetes.io/job-tracking"]),
        grace=choose(*[None] * 8, 0, 30),
    )
    item["metadata"]["uid"] = uid
    if owner_pod_uids and rng.random() < 0.25:
        owner = {"apiVersion": "v1", "kind": "Pod", "name": "", "uid": str(choose(*uids))}
        item["metadata"].setdefault("ownerReferences", []).append(owner)
    if rng.random() < 0.3:
        set_status_write_time(item, NOW - choose(5, 3000))
    return convert_object(item, KEYS)


def make_random_node(rng):
    return Node(rng.choice(NODES), *rng.choice([(True, False), (False, False), (False, True)]))


def make_random_policy(rng, cluster_thresholds=(0, 8, 12)):
    fast = "overrides: [{match: {selector: fast}, %s}]"
    choices = [
        [f"threshold: {number}" for number in range(9)],
        [f"clusterThreshold: {number}" for number in cluster_thresholds],
        ["", "maxPerOwner: 1", "maxPerOwner: {disrupted: 1, failed: 2}"],
        ["", "", "maxPerNamespace: 1", "maxPerNamespace: 3"],
        ["", "ttl: {succeeded: 1h, failed: never}", "ttl: {disrupted: 0}"],
        ["", "exclude: {selector: hold}", "exclude: {annotations: note}"],
        ["", fast % "minAge: 1s, ttl: {failed: 5s}", fast % "waitForOwner: false"],
    ]
    return load_policy("\n".join(map(rng.choice, choices)))


def make_random_scope(rng):
    return rng.choice([Scope(), Scope(), Scope(), Scope(selector=Selector("!hold"))])


def make_random_index(rng, policy=None, **options):
    pods = [make_random_pod(rng, range(40), **options) for _ in range(40)]
    nodes = [make_random_node(rng), make_random_node(rng), Node("node-1", True, False)]
    return ClusterIndex.from_objects(
        policy or make_random_policy(rng), pods, nodes, make_random_scope(rng)
    )


def check_property(check, min_counts, seeds=400):
    """Run `check` per seed, and assert that it yields each case at least `min_counts` times."""
    seen = Counter(case for seed in range(seeds) for case in check(random.Random(seed)))
    assert {case: min(seen[case], count) for case, count in min_counts.items()} == min_counts


def get_all_pods(cluster_index):
    return [*cluster_index.pods.values(), *cluster_index.unselected_pods.values()]


def get_kept_uids(cluster_index, now=NOW):
    return cluster_index.pods.keys() - {d.pod.uid for d in build_plan(cluster_index, now).deletions}


def compute_plan_parts(cluster_index):
    def summarize_plan(part):
        return part.deletions, part.owner_deletions, set(map(repr, part.waiting))

    return {
        DirtyFlags.NODE_RULES: summarize_plan(plan_node_rules(cluster_index, NOW)),
        DirtyFlags.RETENTION: summarize_plan(plan_retention(cluster_index, NOW)),
        DirtyFlags.STUCK: find_stuck_pods(cluster_index, NOW, ()),
    }


def generate_events(rng):
    for _ in range(80):
        yield rng.choices(
            [
                ("upsert_pod", make_random_pod(rng, range(16))),
                ("remove_pod", str(rng.randrange(16))),
                ("upsert_node", make_random_node(rng)),
                ("remove_node", rng.choice(NODES)),
            ],
            [10, 3, 2, 0.5],
        )[0]


def replay_events(policy, rng, removed_at):
    """Return an incrementally updated index and a new one. Assert each event's DirtyFlags."""
    scope = make_random_scope(rng)
    incremental, live_pods, live_nodes = ClusterIndex(policy, scope), {}, {}
    after = compute_plan_parts(incremental)
    for method, argument in generate_events(rng):
        flags = getattr(incremental, method)(argument, *[removed_at] * (method == "remove_pod"))
        before, after = after, compute_plan_parts(incremental)
        assert all(before[part] == after[part] for part in before if part not in flags)
        live = live_pods if method.endswith("pod") else live_nodes
        if method.startswith("upsert"):
            live[getattr(argument, "uid", argument.name)] = argument
        else:
            live.pop(argument, None)
    return incremental, ClusterIndex.from_objects(
        policy, live_pods.values(), live_nodes.values(), scope
    )


def test_partial_execution_of_a_plan_does_not_change_the_kept_pods():
    def check(rng):
        # Headroom is planned before owner pods are resolved, so the two are not combined here.
        policy = make_random_policy(rng)
        cluster_index = make_random_index(rng, policy, owner_pod_uids=not policy.cluster_threshold)
        before, deletions = get_kept_uids(cluster_index), build_plan(cluster_index, NOW).deletions
        rng.shuffle(deletions)
        for decision in deletions:
            # Deleting an unfinished pod ends its siblings' wait, which may change the plan.
            if not decision.pod.termination and decision.pod.owner:
                continue
            cluster_index.remove_pod(decision.pod.uid, NOW)
            assert get_kept_uids(cluster_index) == before
            yield decision.limit and decision.limit.key

    min_counts = {"threshold": 50, "clusterThreshold": 10, "maxPerNamespace": 50}
    check_property(check, min_counts)


def test_retention_matches_no_unfinished_pod_and_no_delete_in_progress():
    def check(rng):
        cluster_index = make_random_index(rng)
        result = build_plan(cluster_index, NOW + 10**7)
        matched = [d for d in result.deletions + result.waiting if d.rule not in NODE_RULES]
        assert all(d.pod.phase in ("Succeeded", "Failed") for d in matched)
        terminating = [d.pod for d in matched if d.pod.deletion]
        assert all(p.deletion.is_forced and not p.metadata.finalizers for p in terminating)
        uids = [d.pod.uid for d in result.deletions + result.waiting]
        assert len(uids) == len(set(uids))
        return [d.rule for d in matched]

    rules = ("ttl", "owner-cap", "namespace-cap", "terminated")
    check_property(check, dict.fromkeys(rules, 30))


def test_no_plan_deletes_the_owner_of_a_kept_pod():
    def check(rng):
        cluster_index = make_random_index(rng)
        result = build_plan(cluster_index, NOW)
        order = {d.pod.uid: position for position, d in enumerate(result.deletions)}
        waiting = {d.pod.uid for d in result.waiting}
        for dependent in get_all_pods(cluster_index):
            for owner in map(cluster_index.pods.get, dependent.metadata.owner_pod_uids):
                if not owner or owner.namespace != dependent.namespace or dependent.deletion:
                    continue
                if owner.uid in order:
                    assert order[dependent.uid] < order[owner.uid]
                yield (
                    "deleted"
                    if owner.uid in order
                    else "waiting"
                    if owner.uid in waiting
                    else "kept"
                )

    check_property(check, {"deleted": 10, "waiting": 50})


def test_no_plan_deletes_a_pod_with_an_unfinished_sibling():
    def check(rng):
        cluster_index = make_random_index(rng)
        active_owners = {p.owner for p in get_all_pods(cluster_index) if not p.termination}
        result = build_plan(cluster_index, NOW)
        for verdict, decisions in (("deleted", result.deletions), ("waiting", result.waiting)):
            for p in (decision.pod for decision in decisions):
                if p.owner and "kubeflow" in p.owner.full_kind and p.termination and not p.deletion:
                    assert (
                        verdict == "waiting"
                        or p.owner not in active_owners
                        or "fast" in p.metadata.labels
                    )
                    yield verdict, p.owner in active_owners

    check_property(check, {("deleted", False): 30, ("waiting", True): 30})


def test_plan_does_not_change_before_requeue_time():
    def check(rng):
        cluster_index, now = make_random_index(rng), NOW
        for _ in range(4):
            before, requeue_at = (
                get_kept_uids(cluster_index, now),
                min(build_plan(cluster_index, now).requeue_at, 2 * NOW),
            )
            assert requeue_at > now or now == 2 * NOW
            assert get_kept_uids(cluster_index, max(now, requeue_at - 0.5)) == before
            now = requeue_at
            yield get_kept_uids(cluster_index, now) != before

    check_property(check, {True: 100}, seeds=200)


def test_candidate_indexes_give_the_same_plan_as_a_full_scan(monkeypatch):
    monkeypatch.setattr(ranking, "_MAX_CANDIDATE_FRACTION", 10)

    def scan_all_pods(cluster_index):
        policy, retained_entries = cluster_index.resolved_policy, []
        interrupted = [
            entry
            for entry in cluster_index.iter_incomplete_deletes(NOW)
            if entry.pod.deletion.deadline < NOW
            and Guards(cluster_index, NOW).get_ready_time(entry) <= NOW
        ]
        retained = (cluster_index.adjust_entry(t, NOW) for t in cluster_index.retained.values())
        ranked = sorted([*retained, *interrupted])
        for entry in reversed(ranked):
            if cluster_index.is_node_missing(entry.pod.node):
                continue
            siblings = sum(other.owner_group == entry.owner_group for other in retained_entries)
            namespace_count = entry.is_owner_trusted * sum(
                other.namespace == entry.namespace and other.is_owner_trusted
                for other in retained_entries
            )
            reasons = {
                "ttl": entry.expires_at <= NOW,
                "owner-cap": entry.owner_cap and siblings >= entry.owner_cap.value,
                "namespace-cap": policy.namespace_cap
                and namespace_count >= policy.namespace_cap.value,
                "terminated": policy.threshold and len(retained_entries) >= policy.threshold.value,
            }
            if rule := next((rule for rule, applies in reasons.items() if applies), None):
                yield entry.uid, rule
            elif not entry.pod.deletion:
                retained_entries.append(entry)

    def check(rng):
        cluster_index = make_random_index(rng, make_random_policy(rng, [0]))
        # The ranking builds its indexes in the first plan after an event.
        plan_retention(cluster_index, NOW)
        for uid in list(cluster_index.retained)[:3]:
            cluster_index.upsert_pod(cluster_index.pods[uid])
            plan_retention(cluster_index, NOW)
        result, expected = plan_retention(cluster_index, NOW), dict(scan_all_pods(cluster_index))
        matched = result.deletions + result.waiting + result.owner_deletions
        assert {d.pod.uid: d.rule for d in matched} == expected
        deleted_uids = [d.pod.uid for d in result.deletions]
        assert deleted_uids == [uid for uid in reversed(expected) if uid in deleted_uids]
        with cluster_index.open_ranking(NOW) as (ranked, _):
            skips = len(ranked.get_candidates(NOW, [])[0]) < len(ranked.entries)
        return expected.values() if skips else ()

    rules = ("ttl", "owner-cap", "namespace-cap", "terminated")
    check_property(check, dict.fromkeys(rules, 30), seeds=500)


def test_with_ttls_plans_like_a_new_index_and_leaves_the_original_unchanged():
    ttls = load_policy("ttl: {succeeded: 1s, failed: never, disrupted: 1m}").ttl

    def check(rng):
        cluster_index = make_random_index(rng)
        if rng.random() < 0.5:
            plan_retention(cluster_index, NOW)
        policy, nodes = (
            replace(cluster_index.resolved_policy.policy, ttl=ttls),
            cluster_index.nodes.values(),
        )
        fresh = ClusterIndex.from_objects(
            policy, get_all_pods(cluster_index), nodes, cluster_index.scope
        )
        untouched = ClusterIndex.from_objects(
            cluster_index.resolved_policy.policy, get_all_pods(cluster_index), nodes, fresh.scope
        )
        assert compute_plan_parts(cluster_index.with_ttls(ttls)) == compute_plan_parts(fresh)
        assert compute_plan_parts(cluster_index) == compute_plan_parts(untouched)
        return ["differs"] * (get_kept_uids(fresh) != get_kept_uids(cluster_index))

    check_property(check, {"differs": 20}, seeds=150)


@settings(max_examples=60)
@given(seeded_rng)
def test_incremental_index_equals_a_new_index_and_sets_dirty_flags(rng):
    with mock.patch.object(ranking, "_MAX_CANDIDATE_FRACTION", 10):
        incremental, fresh = replay_events(make_random_policy(rng), rng, removed_at=0)
        assert compute_plan_parts(incremental) == compute_plan_parts(fresh)
    indexes = vars(fresh).keys() - {
        "resolved_policy",
        "owner_index",
        "namespaces",
        "_ranking",
        "_has_changed_since_ranking",
    }
    assert {n: vars(incremental)[n] for n in indexes} == {n: vars(fresh)[n] for n in indexes}
    assert incremental.owner_index.dependents == fresh.owner_index.dependents
    assert incremental.owner_index.siblings.keys() == fresh.owner_index.siblings.keys()


def test_sibling_wait_ends_min_age_after_last_sibling_finished_or_was_deleted():
    def check(rng):
        cluster_index = ClusterIndex(load_policy("ttl: {succeeded: 0}"), has_node_list=False)
        # The model: the finish time of each pod (None while it runs), and of those deleted.
        finish_times, deleted_times = {}, []
        for now in range(int(NOW), int(NOW) + 200, 10):
            uid = str(rng.randrange(3))
            if rng.random() < 0.4:
                cluster_index.remove_pod(uid, now)
                if uid in finish_times:
                    deleted_times.append(finish_times.pop(uid) or now)
                deleted_times = deleted_times if finish_times else []
            else:
                finished_at = finish_times.get(uid) or rng.choice([None, NOW - HOUR])
                phase = "Succeeded" if finished_at else "Running"
                item = make_pod(uid, phase, owner=SIBLING_WAIT_OWNER, age=HOUR)
                item["metadata"]["uid"], finish_times[uid] = uid, finished_at
                cluster_index.upsert_pod(convert_object(item))
            if finish_times and all(finish_times.values()):
                expected = max([*finish_times.values(), *deleted_times]) + 60
                guards = Guards(cluster_index, now)
                assert {guards.get_ready_time(t) for t in cluster_index.retained.values()} == {
                    expected
                }
                yield expected > now

    check_property(check, {True: 100, False: 100}, seeds=100)


@settings(max_examples=60)
@given(seeded_rng)
def test_deleted_siblings_delay_no_deletion_beyond_min_age(rng):
    incremental, fresh = replay_events(make_random_policy(rng, [0]), rng, removed_at=NOW)
    assert get_kept_uids(incremental) >= get_kept_uids(fresh)
    assert build_plan(incremental, NOW + 60).deletions == build_plan(fresh, NOW + 60).deletions


def test_matcher_finds_the_same_override_as_a_linear_search():
    keys = {
        "namespaces": ["[a]", "[b, c]", "['?']", "['*b']", "['a*']"],
        "selector": ["fast", "'!hold'", "'fast,hold!=x'", "'hold in (,x)'"],
        "annotations": ["note", "'!note'"],
        "ownerKinds": ["[Job]", "[Job.batch, DaemonSet]"],
        "reasons": ["[Evicted]", "[error, Completed]"],
        "exitCodes": ["[0]", "[1, 2]"],
    }

    def matches_pod(match, p):
        kinds = {p.owner.kind, p.owner.full_kind} if p.owner else set()
        reasons = {
            r.lower() for r in (p.termination.reason, *(e.reason for e in p.termination.exits))
        }
        return all(
            [
                not match.namespaces or compile_patterns(match.namespaces).match(p.namespace),
                not match.selector or match.selector.matches(p.metadata.labels),
                not match.annotations or match.annotations.matches(p.metadata.annotations),
                not match.owner_kinds or kinds & set(match.owner_kinds),
                not match.reasons or reasons & set(map(str.lower, match.reasons)),
                not match.exit_codes or p.termination.exits[0].code in match.exit_codes,
            ]
        )

    def check(rng):
        def make_override():
            given = (f"{key}: {rng.choice(keys[key])}" for key in rng.sample(sorted(keys), 2))
            return f"{{match: {{{', '.join(given)}}}}}"

        parsed = load_policy(f"overrides: [{', '.join(make_override() for _ in range(5))}]")
        matches = [o.match for o in parsed.overrides]
        matcher = Matcher(matches)
        for p in (make_random_pod(rng, [0]) for _ in range(20)):
            if p.termination:
                expected = next((n for n, m in enumerate(matches, 1) if matches_pod(m, p)), 0)
                assert matcher.find_first_match(p) == expected
                yield expected

    check_property(check, dict.fromkeys(range(6), 30), seeds=150)
