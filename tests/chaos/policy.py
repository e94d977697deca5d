"""The policy of a chaos run: the constants that the checker uses, and podgc's policy file."""

import math
from dataclasses import dataclass

TTL_SECONDS = {"Succeeded": 3, "Failed": 5}
MIN_AGE_SECONDS = 2
QUARANTINE_SECONDS = 2
# `archive.maxWait`: how long a deletion waits for a log that cannot be read.
MAX_WAIT_SECONDS = 5
# podgc guarantees that its view of other pods, and of the pod's own Namespace, was current at most
# this long before it sent a write.
MAX_STALENESS_SECONDS = 8
# Pods with these labels become due only after a stall has exceeded MAX_STALENESS_SECONDS.
LONG_MIN_AGE_LABELS = {"long-min-age": "true"}
LONG_MIN_AGE_SECONDS = MAX_STALENESS_SECONDS + 4
# An owner kind that would recreate a missing pod, so its finished pods wait for their siblings.
# podgc trusts this kind only through `trustedOwnerKinds`.
GANG_KIND = "Gang.example.com"
# Two more kinds that podgc does not know. An override names the second in `ownerKinds`.
UNTRUSTED_KIND, OVERRIDE_KIND = "Migration.example.com", "Backup.example.com"
# These labels match an override with `waitForOwner: false`.
NO_OWNER_WAIT_LABELS = {"wait-for-owner": "false"}
# The time that podgc may take to observe `podgc/keep` on a Namespace.
NAMESPACE_DELAY_SECONDS = 2

# The `after` of each cause's remedy. An unschedulable pod counts as stuck only after 1 h.
REMEDY_AFTER_SECONDS = {
    "cannot-start": 1200,
    "unschedulable": 1800,
    "init": 600,
    "crash-loop": 7200,
    "dead": 1200,
    "sidecar": 600,
    "finalizer": 600,
    "node-unreachable": 600,
}
JOB_TRACKING_FINALIZER = "batch.kubernetes.io/job-tracking"
RELEASABLE_FINALIZERS = (JOB_TRACKING_FINALIZER, "example.com/listed")
# The first is a built-in sidecar name. The policy's `sidecars` adds the second.
KNOWN_SIDECARS = ("istio-proxy", "shipper")
# These labels protect a pod without an owner from retention and remedies.
TRACKED_LABELS = {"karmada.io/managed": "true"}
# A stuck pod is seeded at most this long before its remedy is due.
MAX_LEAD_SECONDS = 4


@dataclass(frozen=True)
class Caps:
    owner: int = 2
    namespace: int = 6
    threshold: int = 14
    cluster_threshold: int = 32

    @property
    def max_finished_count(self):
        """Above this number of finished pods, podgc may delete for headroom."""
        return self.cluster_threshold * 95 // 100

    @property
    def min_retained_count(self):
        """Headroom never leaves fewer unprotected pods."""
        return math.ceil(self.threshold / 2)


def build_policy(caps):
    return {
        "ttl": {phase.lower(): f"{seconds}s" for phase, seconds in TTL_SECONDS.items()},
        "minAge": f"{MIN_AGE_SECONDS}s",
        "nodeQuarantine": f"{QUARANTINE_SECONDS}s",
        "maxPerOwner": caps.owner,
        "maxPerNamespace": caps.namespace,
        "threshold": caps.threshold,
        "clusterThreshold": caps.cluster_threshold,
        "trustedOwnerKinds": [GANG_KIND],
        "overrides": [
            {"match": {"selector": "long-min-age=true"}, "minAge": f"{LONG_MIN_AGE_SECONDS}s"},
            {"match": {"selector": "wait-for-owner=false"}, "waitForOwner": False},
            {"match": {"ownerKinds": [OVERRIDE_KIND]}, "minAge": f"{MIN_AGE_SECONDS}s"},
        ],
        "sidecars": KNOWN_SIDECARS[1:],
        "remedies": [
            {"cause": cause, "after": f"{seconds}s"}
            | ({"finalizers": RELEASABLE_FINALIZERS} if cause == "finalizer" else {})
            for cause, seconds in REMEDY_AFTER_SECONDS.items()
        ],
    }
