"""Decides whether a write may be sent now, and if not, why."""

from collections.abc import Callable, Container
from dataclasses import dataclass

from podgc.archive.archiver import Archiver
from podgc.cache.cluster_cache import ClusterCache
from podgc.cache.freshness import (
    MAX_AGE_OTHER_PODS_SECONDS,
    MAX_AGE_SINGLE_POD_SECONDS,
    MAX_CLUSTER_CACHE_AGE_SECONDS,
    NamespaceCheck,
)
from podgc.controller.attempt import BlockReason
from podgc.controller.brake import LeaseControls
from podgc.controller.deletion_queue import DeletionQueue
from podgc.controller.live_checks import depends_on_node
from podgc.kube.leader_election import LeaderElector, LeaseState
from podgc.model import CAP_RULES, NODE_RULES, Rule
from podgc.planning.decisions import Decision
from podgc.planning.guards import depends_on_other_pods, has_unfinished_sibling


@dataclass(kw_only=True)
class WriteGate:
    """Only `request_prerequisites` has side effects. The other methods only read state."""

    cache: ClusterCache
    queue: DeletionQueue
    namespace_check: NamespaceCheck
    # Both are None without leader election.
    elector: LeaderElector | None
    controls: LeaseControls | None
    archiver: Archiver | None
    # The command's own reason to pause every write.
    get_pause_reason: Callable[[], BlockReason | None]
    # If not None, the uids of the only pods that may be deleted.
    selected_uids: Container[str] | None
    is_dry_run: bool
    is_shutting_down: bool = False

    @property
    def lease_state(self) -> LeaseState:
        return self.elector.get_state() if self.elector else LeaseState.LEADING

    @property
    def brake_reason(self) -> BlockReason | None:
        return self.controls.brake_reason if self.controls else None

    def check(self, decision: Decision) -> BlockReason | None:
        """Return the first reason that blocks `decision`, or None if its write may be sent."""
        return self.check_pause() or self.check_pod(decision)

    def check_pause(self) -> BlockReason | None:
        """The first half of `check`: return the reason that blocks the writes to every pod."""
        if reason := self._get_process_block_reason():
            return reason
        if self.is_shutting_down:
            return BlockReason.STOPPED
        return None if self.queue.has_complete_plan else BlockReason.CACHE_STALE

    def check_pod(self, decision: Decision) -> BlockReason | None:
        """The second half of `check`: return the reason that blocks this pod in particular."""
        cluster_index, pod = self.cache.cluster_index, decision.pod
        if self.selected_uids is not None and pod.uid not in self.selected_uids:
            return BlockReason.NOT_SELECTED
        if decision.rule not in NODE_RULES and (reason := self.brake_reason):
            return reason
        if self.archiver and not self.archiver.allows_deletion(decision):
            return BlockReason.ARCHIVE_PENDING
        # Dependents are deleted first, each with its own preconditions. A dry run deletes none.
        if not self.is_dry_run and cluster_index.owner_index.has_dependents(pod):
            return BlockReason.DEPENDENTS
        # The planner checks this too, but the plan can be slightly older than the cache.
        if has_unfinished_sibling(cluster_index, pod):
            return BlockReason.SIBLING_RUNNING
        return None if self._is_cache_fresh(decision) else BlockReason.CACHE_STALE

    def allows_events(self) -> bool:
        """Whether Events may be written. They need no plan, and are written during a shutdown."""
        return self._get_process_block_reason() is None

    def allows_record_expiry(self) -> bool:
        """Whether `archive.keep` may remove records from the archive."""
        return self.check_pause() is None and self.brake_reason is None

    def request_prerequisites(self, decision: Decision, reason: BlockReason | None) -> None:
        """Request the archive record or the consistent reads that would clear `reason`.

        If `reason` is None, renew the reads that expire soon, so that deletions do not pause.
        """
        if reason is BlockReason.ARCHIVE_PENDING and self.archiver:
            self.archiver.request_record(decision.pod)
        elif reason is None or reason is BlockReason.CACHE_STALE:
            for resource, max_age in self._get_max_cache_ages(decision):
                self.cache.freshness.request_renewal(resource, max_age)
            if "namespaces" in self.cache.informers:
                self.namespace_check.request_renewal(decision.pod.namespace)

    def _get_process_block_reason(self) -> BlockReason | None:
        if self.lease_state is not LeaseState.LEADING:
            return BlockReason.NOT_LEADER
        if self.controls and self.controls.is_stopped:
            return BlockReason.STOPPED
        return self.get_pause_reason()

    def _is_cache_fresh(self, decision: Decision) -> bool:
        for resource, max_age in self._get_max_cache_ages(decision):
            if not self.cache.freshness.is_recent(resource, max_age):
                return False
        return self._is_namespace_fresh(decision)

    def _is_namespace_fresh(self, decision: Decision) -> bool:
        """Whether the pod's cached Namespace equals a recent read. Every rule depends on it."""
        if "namespaces" not in self.cache.informers:
            return True
        return self.namespace_check.matches_cache(decision.pod.namespace)

    def _get_max_cache_ages(self, decision: Decision) -> list[tuple[str, float]]:
        """Return each resource that `decision` depends on, with its maximum age in seconds."""
        cluster_index, rule = self.cache.cluster_index, decision.rule
        max_ages: list[tuple[str, float]] = []
        if depends_on_other_pods(cluster_index, decision):
            max_ages.append(("pods", MAX_AGE_OTHER_PODS_SECONDS))
        elif rule not in NODE_RULES:
            # Node rules do not wait, because PodGC would apply them in any case.
            max_ages.append(("pods", MAX_AGE_SINGLE_POD_SECONDS))
        # Caps do not count orphaned pods, and remedies depend on the readiness of the pod's node.
        uses_node_cache = rule in CAP_RULES or (
            rule is Rule.STUCK and decision.pod.node and not depends_on_node(decision)
        )
        if uses_node_cache and cluster_index.has_node_list:
            max_ages.append(("nodes", MAX_CLUSTER_CACHE_AGE_SECONDS))
        # `terminated` counts the pods of all namespaces, so it depends on every Namespace.
        is_cluster_wide = rule is Rule.TERMINATED and not cluster_index.scope.namespace
        if is_cluster_wide and "namespaces" in self.cache.informers:
            max_ages.append(("namespaces", MAX_CLUSTER_CACHE_AGE_SECONDS))
        return max_ages
