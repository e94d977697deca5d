"""`report`, `explain`, `sweep` and `run` select the same pods under a policy with every key."""

import random

from podgc.demo.objects import make_node, make_pod
from podgc.model import Rule
from tests.support.agreement import assert_all_commands_agree
from tests.support.stuck_pods import StuckPodFactory

POLICY_WITH_EVERY_KEY = """
threshold: 40
minAge: 30m
nodeQuarantine: 1s
clusterThreshold: 100
ttl: {succeeded: 2d, failed: 5d, disrupted: 3d}
maxPerOwner: {succeeded: 4, failed: 3, disrupted: 1}
maxPerNamespace: 10
exclude: {namespaces: ["audit-*"], selector: legal-hold, annotations: backup=pending}
maxTtl: 1d
sidecars: ["ship-*"]
remedies: [{cause: sidecar, after: 1h}]
overrides:
  - {match: {selector: no-owner-wait}, waitForOwner: false}
  - name: oom
    match:
      namespaces: ["ci-*"]
      selector: app in (a,b)
      ownerKinds: [Job]
      reasons: [Error]
      exitCodes: [1]
    ttl: {succeeded: 10m, failed: never, disrupted: 1m}
    minAge: 3h
"""
# For individual policy keys: a pod that the key selects and one that it narrowly misses. None means
# that the pod is retained.
EXPECTED_RULES = {
    "excluded": None,
    "not-excluded": Rule.TTL,
    "past-max-ttl": Rule.TTL,
    "no-owner-wait": Rule.TTL,
    "waits-for-owner": None,
    "named-sidecar": Rule.STUCK,
    "guessed-sidecar": None,
    "before-its-remedy": None,
}


def make_boundary_pods():
    old, trainer = {"age": 500000}, "PyTorchJob.kubeflow.org/render"
    # The sandbox has no kubelet to complete a graceful delete.
    no_grace_period = {"spec": {"terminationGracePeriodSeconds": 0}}
    return [
        make_pod("excluded", annotations={"backup": "pending"}, **old),
        make_pod("not-excluded", annotations={"backup": "done"}, **old),
        make_pod("past-max-ttl", annotations={"podgc/ttl": "never"}, age=100000),
        make_pod("sibling", "Running", owner=trainer),
        make_pod("no-owner-wait", owner=trainer, labels={"no-owner-wait": "1"}, **old),
        make_pod("waits-for-owner", owner=trainer, **old),
        StuckPodFactory().make_sidecar(7200, "ship-logs", name="named-sidecar", **no_grace_period),
        StuckPodFactory().make_sidecar(7200, "helper", name="guessed-sidecar", **no_grace_period),
        StuckPodFactory().make_sidecar(
            1200, "ship-logs", name="before-its-remedy", **no_grace_period
        ),
    ]


def make_random_objects():
    rng = random.Random(3)
    objects = [
        make_node("off", ready=False, out_of_service=True),
        make_pod("stranded", "Running", node="off", grace=30),
        make_pod("no-node", "Running", node=None, grace=30),
        *(make_pod(f"evicted-{i}", "Failed", reason="Evicted", owner="Job/e") for i in range(3)),
        *(make_pod(f"retry-{i}", "Failed", age=2400, owner="Job/r") for i in range(6)),
    ]
    for i in range(300):
        objects.append(
            make_pod(
                f"pod-{i}",
                rng.choice(["Succeeded", "Succeeded", "Failed", "Failed", "Running"]),
                namespace=rng.choice(["ci-1", "ci-1", "ci-1", "web", "data", "ml", "audit-eu"]),
                node=rng.choice([*["node-1"] * 12, "off", "gone", None]),
                # Ages are far from every limit, so the test's duration cannot change a decision.
                age=rng.choice([60, 4000, 20000, 100000, 500000]) + rng.randrange(300),
                owner=rng.choice(["Job/a", "Job/b", "ReplicaSet/c", None]),
                reason=rng.choice([None, None, None, "Evicted"]),
                labels=rng.choice([{"app": "a"}, {"app": "c"}, {}, {}, {"legal-hold": "1"}]),
                annotations=rng.choice([*[{}] * 8, {"podgc/keep": "1"}, {"podgc/ttl": "2h"}]),
                grace=rng.choice([*[None] * 6, 30]),
            )
        )
    return objects


def test_commands_select_same_pods_under_every_policy_key(cluster, tmp_path):
    (tmp_path / "policy.yaml").write_text(POLICY_WITH_EVERY_KEY)

    entries = assert_all_commands_agree(
        cluster,
        make_random_objects() + make_boundary_pods(),
        ("--policy", tmp_path / "policy.yaml"),
        kubectl_output_flags=("-oyaml", "--show-managed-fields"),
        explained=lambda entries: [
            next(entry for entry in entries.values() if entry["rule"] == Rule.TERMINATED)
        ],
    )

    rules_by_pod = {
        name: entry["rule"] for name, entry in entries.items() if entry["action"] == "delete"
    }
    assert set(rules_by_pod.values()) == set(Rule)
    assert {name: rules_by_pod.get(name) for name in EXPECTED_RULES} == EXPECTED_RULES
