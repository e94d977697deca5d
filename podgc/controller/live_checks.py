"""Reads a pod's Node or Job just before a write, since preconditions cover only the pod."""

import asyncio
import time
from collections.abc import Mapping
from dataclasses import dataclass

from podgc.kube import types
from podgc.kube.client import Reader
from podgc.model import JOB_TRACKING_FINALIZER, Node, Pod, Rule
from podgc.planning.decisions import Action, Decision
from podgc.planning.index import ClusterIndex, match_node_rule
from podgc.pods.convert import convert_node
from podgc.stuck import causes

# How long the response to a Node read is reused for other pods on that node.
_MAX_LOOKUP_AGE_SECONDS = 0.25


def depends_on_node(decision: Decision) -> bool:
    """Return whether `decision` depends on the state of the pod's Node."""
    if decision.remedy_target:
        return decision.remedy_target.finding.cause.name == causes.NODE_UNREACHABLE.name
    return decision.rule in (Rule.ORPHANED, Rule.OUT_OF_SERVICE)


@dataclass(frozen=True, slots=True)
class _NodeLookup:
    # Returns the node (None if it does not exist) and the monotonic time of the response.
    task: asyncio.Task[tuple[Node | None, float]]
    # The cached pods at the time of the request, by UID. The response is invalid for a newer pod or
    # pod version, because the node may have been recreated since.
    pods: Mapping[str, Pod]

    @property
    def is_stale(self) -> bool:
        if not self.task.done():
            return False
        if self.task.cancelled() or self.task.exception():
            return True
        return time.monotonic() - self.task.result()[1] > _MAX_LOOKUP_AGE_SECONDS


class NodeCheck:
    """Validates decisions against a live read of the Node, which its pods share."""

    def __init__(self, reader: Reader, cluster_index: ClusterIndex) -> None:
        self._reader, self._index = reader, cluster_index
        self._lookups: dict[str, _NodeLookup] = {}

    async def is_valid(self, decision: Decision) -> bool:
        pod = decision.pod
        if not (pod.node and depends_on_node(decision)):
            return True
        node = await self._get_recent_node(pod.node, pod)
        if decision.remedy_target:
            # A different transition time means that the node was Ready in between, which restarts
            # the remedy's `after` period.
            cached = self._index.nodes.get(pod.node)
            if not node or not cached or node.ready:
                return False
            return node.ready_changed_at == cached.ready_changed_at
        return match_node_rule(pod, node) is decision.rule

    def close(self) -> None:
        for lookup in self._lookups.values():
            lookup.task.cancel()

    async def _get_recent_node(self, name: str, pod: Pod) -> Node | None:
        """Return the node from a read that started after this version of `pod` was cached."""
        while True:
            # Expire lookups here and not with a timer, because the process may have been paused.
            self._lookups = {key: old for key, old in self._lookups.items() if not old.is_stale}
            if name not in self._lookups:
                task = asyncio.create_task(self._read_node(name))
                pods_on_node = self._index.pods_by_node.get(name, {})
                self._lookups[name] = _NodeLookup(task, {**pods_on_node, pod.uid: pod})
            lookup = self._lookups[name]
            known_pod = lookup.pods.get(pod.uid)
            if known_pod and known_pod.resource_version == pod.resource_version:
                return (await asyncio.shield(lookup.task))[0]
            await asyncio.wait([lookup.task])
            if self._lookups.get(name) is lookup and not lookup.is_stale:
                del self._lookups[name]

    async def _read_node(self, name: str) -> tuple[Node | None, float]:
        found = await self._reader.find("nodes", name, types.Node)
        return None if found is None else convert_node(found), time.monotonic()


class LiveChecks:
    def __init__(self, reader: Reader, cluster_index: ClusterIndex) -> None:
        self._reader, self.node_check = reader, NodeCheck(reader, cluster_index)

    async def validate_decision(self, decision: Decision) -> Decision | None:
        """Return the part of `decision` that live reads support, or None.

        The Job tracking finalizer is removed from a release if the Job may still exist.
        """
        remedy_target = decision.remedy_target
        if decision.action is not Action.RELEASE or not remedy_target:
            return decision if await self.node_check.is_valid(decision) else None
        finalizers = remedy_target.finalizers
        if JOB_TRACKING_FINALIZER not in finalizers or await self._is_job_gone(decision.pod):
            return decision
        others = tuple(name for name in finalizers if name != JOB_TRACKING_FINALIZER)
        return decision.with_finalizers(others) if others else None

    async def _is_job_gone(self, pod: Pod) -> bool:
        job = pod.owner if pod.owner and pod.owner.is_job else None
        # After a Job is deleted with `--cascade=orphan`, only the job-name label identifies it.
        if not (name := job.name if job else pod.deletion and pod.deletion.job_name):
            return False
        found = await self._reader.find("jobs", name, types.AnyObject, namespace=pod.namespace)
        return found is None or (job is not None and found.metadata.uid != job.uid)
