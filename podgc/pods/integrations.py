"""How other tools label, own and recreate pods. `INTEGRATIONS` has one entry for each tool."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Literal

from msgspec import Struct

from podgc.kube import types
from podgc.model import JOB_TRACKING_FINALIZER, Outcome, PendingOwnerAck


class Marker(Struct, frozen=True):
    """A label, annotation, finalizer or owner kind that a tool sets on a pod."""

    field: Literal["label", "annotation", "finalizer", "owner"]
    key: str
    # None matches any value.
    value: str | None = None

    def __str__(self) -> str:
        return f"the {self.field} {self.key}" + (f"={self.value}" if self.value else "")

    def matches(self, metadata: types.Metadata) -> bool:
        if self.field == "finalizer":
            return self.key in (metadata.finalizers or ())
        if self.field == "owner":
            return any(owner.kind == self.key for owner in metadata.owner_references or ())
        values = (metadata.labels if self.field == "label" else metadata.annotations) or {}
        return self.key in values and self.value in (None, values[self.key])


class AckRule(Struct, frozen=True):
    """The tool has not recorded the result of a pod that has `marker` and lacks `until`."""

    marker: Marker
    until: Marker | None = None
    # Whether the tool records the result by default. If not, podgc waits at most one hour.
    is_expected: Callable[[types.Metadata, Outcome], bool] = lambda metadata, outcome: True


class Integration(Struct, frozen=True):
    name: str
    # Owner kinds that tolerate the deletion of a finished pod while its siblings are running.
    safe_owners: tuple[str, ...] = ()
    # Other owner kinds that never recreate a pod after all their pods have finished.
    # docs/rules.md cites the source for each kind, here and in `safe_owners`.
    trusted_owners: tuple[str, ...] = ()
    # Owner kinds that recreate a deleted pod, even after all their pods have finished.
    rerunning_owners: tuple[str, ...] = ()
    # Owner kinds that delete their failed pods, after a back-off of up to 15 minutes.
    backoff_owners: tuple[str, ...] = ()
    ack_rules: tuple[AckRule, ...] = ()
    # The tool applied a pod that has one of these markers, and would recreate the pod.
    tracked_by: tuple[Marker, ...] = ()
    # The tool does not recreate a pod that is a Helm or Argo CD hook.
    runs_hooks_once: bool = False
    # A pod with one of these markers copies its launcher's metadata, including tracking markers.
    inheritance_markers: tuple[Marker, ...] = ()
    # The tool is configured to retain a pod that has one of these markers.
    retention_markers: tuple[Marker, ...] = ()


_Label, _Annotation = partial(Marker, "label"), partial(Marker, "annotation")
_HOOK_MARKERS = _Annotation("helm.sh/hook"), _Annotation("argocd.argoproj.io/hook")
_ARGO_COMPLETED_KEY = "workflows.argoproj.io/completed"
_ARGO_ARTIFACT_GC = _Label("workflows.argoproj.io/component", "artifact-gc")
_KUEUE_GROUP_KEY = "kueue.x-k8s.io/pod-group-name"
KUEUE_FINALIZER = "kueue.x-k8s.io/managed"


def _make_finalizer_rules(*names: str) -> tuple[AckRule, ...]:
    return tuple(AckRule(Marker("finalizer", name)) for name in names)


INTEGRATIONS = (
    Integration(
        "Kubernetes",
        safe_owners=(
            "Deployment.apps",
            "ReplicaSet.apps",
            "ReplicationController",
            "StatefulSet.apps",
            "DaemonSet.apps",
            "Job.batch",
            "Pod",
            "Service",
        ),
        backoff_owners=("DaemonSet.apps",),
        ack_rules=_make_finalizer_rules(JOB_TRACKING_FINALIZER),
    ),
    Integration(
        "Airflow",
        ack_rules=(
            AckRule(
                _Label("kubernetes_executor"),
                until=_Label("airflow_executor_done"),
                is_expected=lambda _, outcome: outcome is Outcome.SUCCEEDED,
            ),
            AckRule(
                _Label("kubernetes_pod_operator"),
                until=_Label("already_checked"),
                is_expected=lambda *_: False,
            ),
        ),
    ),
    Integration(
        "Argo Workflows",
        safe_owners=("Workflow.argoproj.io",),
        ack_rules=(
            *_make_finalizer_rules("workflows.argoproj.io/status"),
            AckRule(
                _Label(_ARGO_COMPLETED_KEY),
                until=_Label(_ARGO_COMPLETED_KEY, "true"),
                is_expected=lambda metadata, _: not _ARGO_ARTIFACT_GC.matches(metadata),
            ),
        ),
    ),
    Integration(
        "Kueue",
        trusted_owners=("PodGroup.kueue.x-k8s.io",),
        ack_rules=_make_finalizer_rules(KUEUE_FINALIZER),
    ),
    Integration(
        "Flyte",
        trusted_owners=(
            "FlyteWorkflow.flyte.lyft.com",
            "flyteworkflow.flyte.lyft.com",
            "TaskAction.flyte.org",
        ),
        ack_rules=_make_finalizer_rules(
            "flyte/flytek8s", "flyte/array", "flyte.org/finalizer-k8s", "flyte.org/finalizer-array"
        ),
    ),
    Integration("Prow", ack_rules=_make_finalizer_rules("prow.x-k8s.io/gcsk8sreporter")),
    Integration(
        "Spark",
        trusted_owners=("SparkApplication.sparkoperator.k8s.io",),
        inheritance_markers=(_Label("spark-role"),),
    ),
    Integration("Tekton", trusted_owners=("TaskRun.tekton.dev",)),
    Integration(
        "Kubeflow Trainer",
        # Not MPIJob, which recreates its workers while its launcher Job is running.
        trusted_owners=tuple(
            f"{framework}Job.kubeflow.org"
            for framework in ("PyTorch", "TF", "XGBoost", "Paddle", "JAX", "MX")
        ),
    ),
    Integration("KubeRay", trusted_owners=("RayCluster.ray.io",)),
    Integration("Agones", trusted_owners=("GameServer.agones.dev",)),
    Integration(
        "Actions Runner Controller", trusted_owners=("EphemeralRunner.actions.github.com",)
    ),
    Integration("OpenShift", trusted_owners=("Build.build.openshift.io",)),
    Integration("Velero", trusted_owners=("DataUpload.velero.io", "PodVolumeBackup.velero.io")),
    Integration("KubeVirt", safe_owners=("VirtualMachineInstance.kubevirt.io",)),
    Integration(
        "CDI",
        # The first annotation is often only on the PVC. The second suffices, because CDI
        # deletes the finished pods that it does not retain.
        retention_markers=(
            _Annotation("cdi.kubevirt.io/storage.pod.retainAfterCompletion", "true"),
            _Annotation("cdi.kubevirt.io/storage.createdByController", "yes"),
        ),
    ),
    Integration(
        "OpenKruise",
        safe_owners=("DaemonSet.apps.kruise.io",),
        rerunning_owners=("BroadcastJob.apps.kruise.io",),
        backoff_owners=("DaemonSet.apps.kruise.io",),
    ),
    Integration("Flux", tracked_by=(_Label("kustomize.toolkit.fluxcd.io/name"),)),
    Integration("Flux", tracked_by=(_Label("helm.toolkit.fluxcd.io/name"),), runs_hooks_once=True),
    Integration(
        "Argo CD",
        ack_rules=_make_finalizer_rules("argocd.argoproj.io/hook-finalizer"),
        tracked_by=(
            _Annotation("argocd.argoproj.io/tracking-id"),
            _Label("argocd.argoproj.io/instance"),
        ),
        runs_hooks_once=True,
    ),
    Integration(
        "Config Sync", tracked_by=(_Annotation("configmanagement.gke.io/managed", "enabled"),)
    ),
    Integration(
        "Fleet", tracked_by=(_Label("objectset.rio.cattle.io/hash"),), runs_hooks_once=True
    ),
    Integration("Gardener", tracked_by=(_Annotation("resources.gardener.cloud/origin"),)),
    Integration("kapp", tracked_by=(_Annotation("kapp.k14s.io/identity"),)),
    Integration("Karmada", tracked_by=(_Label("karmada.io/managed", "true"),)),
    Integration("kube-addon-manager", tracked_by=(_Label("addonmanager.kubernetes.io/mode"),)),
    Integration("MultiKueue", tracked_by=(_Label("kueue.x-k8s.io/multikueue-origin"),)),
    Integration("Kyverno", tracked_by=(_Label("generate.kyverno.io/policy-name"),)),
    Integration("Open Cluster Management", tracked_by=(Marker("owner", "AppliedManifestWork"),)),
    Integration("Sveltos", tracked_by=(_Annotation("projectsveltos.io/hash"),)),
)

SAFE_OWNER_KINDS = frozenset(kind for tool in INTEGRATIONS for kind in tool.safe_owners)
TRUSTED_OWNER_KINDS = SAFE_OWNER_KINDS.union(*(tool.trusted_owners for tool in INTEGRATIONS))
RERUNNING_OWNER_KINDS = frozenset(kind for tool in INTEGRATIONS for kind in tool.rerunning_owners)
BACKOFF_SECONDS_BY_KIND = {kind: 1800 for tool in INTEGRATIONS for kind in tool.backoff_owners}
_ACK_RULES = [rule for tool in INTEGRATIONS for rule in tool.ack_rules]
_RETENTION_MARKERS = [(m, tool) for tool in INTEGRATIONS for m in tool.retention_markers]
_TRACKING_MARKERS = [(m, tool) for tool in INTEGRATIONS for m in tool.tracked_by]
_INHERITANCE_MARKERS = [m for tool in INTEGRATIONS for m in tool.inheritance_markers]
# Most pods have none of these keys. Testing for them first saves 7 us for each finished pod.
_ACK_LABEL_KEYS = [rule.marker.key for rule in _ACK_RULES if rule.marker.field == "label"]
_RETENTION_KEYS = [marker.key for marker, _ in _RETENTION_MARKERS]


def _has_any_key(values: Mapping[str, str] | None, keys: list[str]) -> bool:
    if values is not None:
        # This loop saves about 1 us for each finished pod, compared with `any`.
        for key in keys:
            if key in values:
                return True
    return False


def get_pending_ack(metadata: types.Metadata, outcome: Outcome) -> PendingOwnerAck | None:
    """Return evidence that a tool has not recorded the pod's result. Prefer an expected ack."""
    if not metadata.finalizers and not _has_any_key(metadata.labels, _ACK_LABEL_KEYS):
        return None
    acks = (
        PendingOwnerAck(
            f"{rule.until} is missing" if rule.until else f"{rule.marker} is still set",
            rule.is_expected(metadata, outcome),
        )
        for rule in _ACK_RULES
        if rule.marker.matches(metadata) and not (rule.until and rule.until.matches(metadata))
    )
    return max(acks, key=lambda ack: ack.is_expected, default=None)


def get_retaining_tool(metadata: types.Metadata) -> str | None:
    if not _has_any_key(metadata.annotations, _RETENTION_KEYS):
        return None
    return next((tool.name for m, tool in _RETENTION_MARKERS if m.matches(metadata)), None)


def get_group_name(metadata: types.Metadata) -> str | None:
    """Return the name of the pod's Kueue pod group."""
    label = (metadata.labels or {}).get(_KUEUE_GROUP_KEY)
    return label or (metadata.annotations or {}).get(_KUEUE_GROUP_KEY) or None


def get_tracking_tool(metadata: types.Metadata) -> str | None:
    """Return the name of the tool that would recreate a pod that has no controller."""
    if any(marker.matches(metadata) for marker in _INHERITANCE_MARKERS):
        return None
    is_hook = any(marker.matches(metadata) for marker in _HOOK_MARKERS)
    for marker, tool in _TRACKING_MARKERS:
        if marker.matches(metadata) and not (is_hook and tool.runs_hooks_once):
            return tool.name
    # Argo CD 2 tracks by this label. Many tools set it too, so also require evidence of an apply.
    if is_hook or "app.kubernetes.io/instance" not in (metadata.labels or {}):
        return None
    is_applied = "kubectl.kubernetes.io/last-applied-configuration" in (metadata.annotations or {})
    managers = (entry.manager or "" for entry in metadata.managed_fields or ())
    return "Argo CD" if is_applied or any(m.startswith("argocd") for m in managers) else None
