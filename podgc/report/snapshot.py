"""A report's input: the user's request and a snapshot of the cluster."""

import shlex
from collections.abc import Iterable
from itertools import chain

from msgspec import Struct, field
from msgspec.structs import replace

from podgc.kube import types
from podgc.kube.selectors import Selector
from podgc.planning.decisions import Plan
from podgc.planning.index import ClusterIndex
from podgc.planning.plan import build_plan
from podgc.policy.schema import Exclude, Policy
from podgc.policy.scope import Scope
from podgc.report.jobs import JobIndex


class Note(Struct, frozen=True):
    """A remark below a report, optionally with a command that the user can run."""

    text: str
    # The command's arguments, without the program name.
    command: tuple[str, ...] = ()

    def format_command(self, program: str) -> str:
        return f"{program} {shlex.join(self.command)}"

    def format(self, program: str = "podgc") -> str:
        """Return `text` with the command appended."""
        return f"{self.text}: {self.format_command(program)}" if self.command else self.text


class InstallContext(Struct, frozen=True):
    """The installed controller whose policy and scope a request uses."""

    name: str
    # The part of the install's scope to display. Pods outside it still count toward the caps.
    display_scope: Scope
    reads_nodes: bool
    notes: tuple[str, ...]
    # Why this client cannot read the install's archive, or None if it can.
    archive_access_error: str | None


class ReportRequest(Struct, frozen=True):
    policy: Policy
    # Where the policy came from, such as "ci.yaml + --min-age".
    policy_source: str
    scope: Scope
    kubeconfig: str | None = None
    context: str | None = None
    # The flags that repeat this request, for a suggested command.
    arguments: tuple[str, ...] = ()
    # The archive's URL or directory.
    archive: str | None = None
    installed: InstallContext | None = None
    # Notes about an install whose settings the request does not use.
    notes: tuple[Note, ...] = ()
    # For a sweep: the install's `exclude`, which applies in addition to the policy's own.
    install_exclude: Exclude | None = None

    @property
    def install_notes(self) -> tuple[Note, ...]:
        return (*map(Note, self.installed.notes if self.installed else ()), *self.notes)

    @property
    def approval_hash(self) -> str:
        """The hash that `podgc approve` takes, and the only one in text output."""
        return self.policy.compute_approval_hash(self.scope)

    @property
    def reads_nodes(self) -> bool:
        return not self.installed or self.installed.reads_nodes

    @property
    def namespace(self) -> str | None:
        """The namespace to display, or None for all."""
        return (self.installed.display_scope if self.installed else self.scope).namespace

    @property
    def scope_to_read(self) -> Scope:
        """The scope, with the user's label selector and the install's combined."""
        own, shown = (
            self.scope.selector,
            self.installed.display_scope.selector if self.installed else None,
        )
        both = Selector(f"{own},{shown}") if own and shown else own or shown
        return Scope(self.scope.namespace, both)

    def create_index(self, scope: Scope) -> ClusterIndex:
        return ClusterIndex(
            self.policy, scope, has_node_list=self.reads_nodes, install_exclude=self.install_exclude
        )

    @property
    def scope_text(self) -> str:
        shown = Scope(self.namespace, self.scope_to_read.selector)
        return str(shown) if shown == self.scope else f"{shown} (part of {self.scope})"


def find_terminating_pvcs(
    claims: Iterable[types.PersistentVolumeClaim],
) -> frozenset[tuple[str, str]]:
    """Return the namespace and name of each terminating PVC in `claims`."""
    deleted = (claim.metadata for claim in claims if claim.metadata.deletion_timestamp)
    return frozenset((each.namespace or "default", each.name) for each in deleted)


class ClusterSnapshot(Struct, frozen=True):
    request: ReportRequest
    cluster_index: ClusterIndex
    now: float
    # The cluster's name and address, or the files' names.
    origin: str
    files: tuple[str, ...] = ()
    # True if an input file was one page of a paginated list.
    is_partial: bool = False
    # Seconds by which the local clock is ahead of the API server's.
    clock_skew: float = 0
    jobs: JobIndex = field(default_factory=JobIndex)
    # The namespaces and names of the terminating PVCs, as far as they could be read.
    terminating_pvcs: frozenset[tuple[str, str]] = frozenset()
    # Set by `narrow_snapshot`, which plans for more pods than `cluster_index` has.
    plan: Plan | None = None
    # True if the scope is the cluster, but RBAC allows listing pods in only one namespace.
    is_namespace_limited: bool = False
    # The cluster's pod count, if it is below every threshold and only one namespace was read.
    cluster_pod_count: int | None = None
    # "path: error" for each unreadable file that was skipped in an input directory.
    skipped_files: tuple[str, ...] = ()

    @property
    def is_threshold_unknown(self) -> bool:
        """Whether `threshold` is set, but counts pods that the user cannot list."""
        return (
            self.is_namespace_limited and self.cluster_index.resolved_policy.threshold is not None
        )

    @property
    def are_nodes_unknown(self) -> bool:
        """Whether the install applies node rules, but the user cannot list nodes."""
        installed = self.request.installed
        return bool(installed and installed.reads_nodes and not self.cluster_index.has_node_list)


def narrow_snapshot(snapshot: ClusterSnapshot, *, for_single_pod: bool) -> ClusterSnapshot:
    """Plan for the install's scope, then keep only the pods that the user asked to display.

    With `to_one_pod`, as for `explain`, all pods in the install's scope are kept.
    """
    request, scope = snapshot.request, snapshot.cluster_index.scope
    if not request.installed:
        return snapshot
    planned = _filter_index(snapshot, replace(scope, selector=request.scope.selector))
    if for_single_pod:
        return replace(snapshot, cluster_index=planned)
    shown = _filter_index(snapshot, replace(scope, namespace=request.namespace))
    if shown is planned:
        return snapshot
    plan = build_plan(planned, snapshot.now)
    deletions = [decision for decision in plan.deletions if decision.pod.uid in shown.pods]
    waiting = [decision for decision in plan.waiting if decision.pod.uid in shown.pods]
    return replace(snapshot, cluster_index=shown, plan=Plan(deletions, waiting))


def _filter_index(snapshot: ClusterSnapshot, scope: Scope) -> ClusterIndex:
    """Return the snapshot's index limited to `scope`, without nodes if the install reads none."""
    source, policy = snapshot.cluster_index, snapshot.cluster_index.resolved_policy
    has_node_list = source.has_node_list and snapshot.request.reads_nodes
    if scope == source.scope and has_node_list == source.has_node_list:
        return source
    index = ClusterIndex(
        policy.policy, scope, has_node_list=has_node_list, install_exclude=policy.install_exclude
    )
    index.namespaces = source.namespaces
    for node in source.nodes.values() if has_node_list else ():
        index.upsert_node(node)
    for pod in chain(source.pods.values(), source.unselected_pods.values()):
        if scope.namespace in (None, pod.namespace):
            index.upsert_pod(pod)
    return index
