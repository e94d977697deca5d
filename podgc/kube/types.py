"""The fields of Kubernetes objects that podgc reads. Decoding skips all other fields.

An attribute's name determines its JSON key, and the number in `Annotated` is its protobuf field
number. JSON decodes to these classes. Protobuf decodes to message classes with the same attributes,
in which an absent value is empty instead of None, so test values for truth and not with `is None`.

All fields are optional and phases are plain strings, because the API server accepts almost any
status, and one unusual pod must not make a list undecodable.
"""

from collections.abc import Sequence
from typing import Annotated, Any, NewType

from msgspec import Raw, Struct, field

# A string in JSON, and an undecoded message in protobuf. `parse_time` accepts both.
Time = NewType("Time", str)
# A number or string in JSON, and a message in protobuf. `format_quantity` accepts all three.
Quantity = str | float


class ApiObject(Struct, rename="camel", frozen=True, gc=False):
    pass


class Identity(ApiObject, frozen=True):
    name: Annotated[str, 1] = ""
    uid: Annotated[str, 5] = ""
    resource_version: Annotated[str, 6] = ""


class AnyObject(ApiObject, frozen=True):
    api_version: str = ""
    kind: str = ""
    metadata: Annotated[Identity, 1] = Identity()


class OwnerReference(ApiObject, frozen=True):
    api_version: Annotated[str, 5] = ""
    kind: Annotated[str, 1] = ""
    name: Annotated[str, 3] = ""
    uid: Annotated[str, 4] = ""
    controller: Annotated[bool | None, 6] = None


class ManagedFields(ApiObject, frozen=True):
    manager: Annotated[str | None, 1] = None
    subresource: Annotated[str | None, 8] = None
    time: Annotated[Time | None, 4] = None
    fields_v1: Annotated[Raw, 7] = Raw()


class Metadata(Identity, frozen=True):
    namespace: Annotated[str, 3] = ""
    generation: Annotated[int | None, 7] = None
    creation_timestamp: Annotated[Time | None, 8] = None
    deletion_timestamp: Annotated[Time | None, 9] = None
    deletion_grace_period_seconds: Annotated[int | None, 10] = None
    labels: Annotated[dict[str, str] | None, 11] = None
    annotations: Annotated[dict[str, str] | None, 12] = None
    finalizers: Annotated[Sequence[str] | None, 14] = None
    owner_references: Annotated[Sequence[OwnerReference] | None, 13] = None
    managed_fields: Annotated[Sequence[ManagedFields] | None, 17] = None


Quantities = dict[str, Quantity]


class Resources(ApiObject, frozen=True):
    requests: Annotated[Quantities | None, 2] = None


class ExitCodes(ApiObject, frozen=True):
    operator: Annotated[str | None, 1] = None
    values: Annotated[Sequence[int] | None, 2] = None


class RestartRule(ApiObject, frozen=True):
    action: Annotated[str | None, 1] = None
    exit_codes: Annotated[ExitCodes | None, 2] = None


class Container(ApiObject, frozen=True):
    name: Annotated[str, 1] = ""
    restart_policy: Annotated[str | None, 24] = None
    restart_policy_rules: Annotated[Sequence[RestartRule] | None, 25] = None
    resources: Annotated[Resources | None, 8] = None


class Opaque(ApiObject, frozen=True):
    """An object of which only the presence matters."""


class ClaimSource(ApiObject, frozen=True):
    claim_name: Annotated[str, 1] = ""


class VolumeSource(ApiObject, frozen=True):
    persistent_volume_claim: Annotated[ClaimSource | None, 10] = None
    ephemeral: Annotated[Opaque | None, 29] = None


class Volume(ApiObject, frozen=True):
    name: Annotated[str, 1] = ""
    # Protobuf nests the source in `volume_source`. JSON inlines it as the next two fields.
    volume_source: Annotated[VolumeSource | None, 2] = None
    persistent_volume_claim: ClaimSource | None = None
    ephemeral: Opaque | None = None


class SecurityContext(ApiObject, frozen=True):
    fs_group: Annotated[int | None, 5] = None


class PodSpec(ApiObject, frozen=True):
    node_name: Annotated[str | None, 10] = None
    restart_policy: Annotated[str | None, 3] = None
    containers: Annotated[Sequence[Container] | None, 2] = None
    init_containers: Annotated[Sequence[Container] | None, 20] = None
    volumes: Annotated[Sequence[Volume] | None, 1] = None
    scheduling_gates: Annotated[Sequence[Opaque] | None, 38] = None
    overhead: Annotated[Quantities | None, 32] = None
    resources: Annotated[Resources | None, 40] = None
    security_context: Annotated[SecurityContext | None, 14] = None


class Condition(ApiObject, frozen=True):
    type: Annotated[str, 1] = ""
    status: Annotated[str, 2] = ""
    reason: Annotated[str | None, 5] = None
    last_transition_time: Annotated[Time | None, 4] = None


class Terminated(ApiObject, frozen=True):
    exit_code: Annotated[int, 1] = 0
    signal: Annotated[int | None, 2] = None
    reason: Annotated[str | None, 3] = None
    message: Annotated[str | None, 4] = None
    started_at: Annotated[Time | None, 5] = None
    finished_at: Annotated[Time | None, 6] = None


class Waiting(ApiObject, frozen=True):
    reason: Annotated[str | None, 1] = None
    message: Annotated[str | None, 2] = None


class Running(ApiObject, frozen=True):
    started_at: Annotated[Time | None, 1] = None


class State(ApiObject, frozen=True):
    waiting: Annotated[Waiting | None, 1] = None
    running: Annotated[Running | None, 2] = None
    terminated: Annotated[Terminated | None, 3] = None


class ContainerStatus(ApiObject, frozen=True):
    name: Annotated[str, 1] = ""
    ready: Annotated[bool, 4] = False
    started: Annotated[bool | None, 9] = None
    restart_count: Annotated[int, 5] = 0
    state: Annotated[State, 2] = State()
    last_state: Annotated[State, 3] = State()
    allocated_resources: Annotated[Quantities | None, 10] = None
    resources: Annotated[Resources | None, 11] = None


class PodStatus(ApiObject, frozen=True):
    phase: Annotated[str | None, 1] = None
    conditions: Annotated[Sequence[Condition] | None, 2] = None
    reason: Annotated[str | None, 4] = None
    message: Annotated[str | None, 3] = None
    start_time: Annotated[Time | None, 7] = None
    container_statuses: Annotated[Sequence[ContainerStatus] | None, 8] = None
    init_container_statuses: Annotated[Sequence[ContainerStatus] | None, 10] = None
    ephemeral_container_statuses: Annotated[Sequence[ContainerStatus] | None, 13] = None
    nominated_node_name: Annotated[str | None, 11] = None


class Pod(ApiObject, frozen=True):
    api_version: str = ""
    kind: str = ""
    metadata: Annotated[Metadata, 1] = Metadata()
    spec: Annotated[PodSpec, 2] = PodSpec()
    status: Annotated[PodStatus, 3] = PodStatus()


class Taint(ApiObject, frozen=True):
    key: Annotated[str, 1] = ""


class NodeSpec(ApiObject, frozen=True):
    taints: Annotated[Sequence[Taint] | None, 5] = None


class NodeStatus(ApiObject, frozen=True):
    conditions: Annotated[Sequence[Condition] | None, 4] = None


class NodeMetadata(Identity, frozen=True):
    deletion_timestamp: Annotated[Time | None, 9] = None
    finalizers: Annotated[Sequence[str] | None, 14] = None


class Node(ApiObject, frozen=True):
    metadata: Annotated[NodeMetadata, 1] = NodeMetadata()
    spec: Annotated[NodeSpec, 2] = NodeSpec()
    status: Annotated[NodeStatus, 3] = NodeStatus()


class Namespace(ApiObject, frozen=True):
    metadata: Annotated[Metadata, 1] = Metadata()


class ObjectReference(ApiObject, frozen=True):
    uid: Annotated[str, 4] = ""


class Event(ApiObject, frozen=True):
    metadata: Annotated[Metadata, 1] = Metadata()
    involved_object: Annotated[ObjectReference, 2] = ObjectReference()
    reason: Annotated[str | None, 3] = None
    message: Annotated[str | None, 4] = None
    last_timestamp: Annotated[Time | None, 7] = None
    count: Annotated[int | None, 8] = None
    type: Annotated[str | None, 9] = None
    event_time: Annotated[Time | None, 10] = None


# Jobs, PersistentVolumeClaims and CronJobs are read only as JSON, so they have no field numbers.
class JobSpec(ApiObject, frozen=True):
    ttl_seconds_after_finished: int | None = None


class JobStatus(ApiObject, frozen=True):
    conditions: Sequence[Condition] | None = None
    start_time: Time | None = None


class Job(ApiObject, frozen=True):
    metadata: Metadata = Metadata()
    spec: JobSpec = JobSpec()
    status: JobStatus = JobStatus()


class PersistentVolumeClaim(ApiObject, frozen=True):
    metadata: Metadata = Metadata()


class CronJobSpec(ApiObject, frozen=True):
    schedule: str = ""
    time_zone: str | None = None
    suspend: bool | None = None
    successful_jobs_history_limit: int = 3
    failed_jobs_history_limit: int = 1


class CronJob(ApiObject, frozen=True):
    metadata: Identity = Identity()
    spec: CronJobSpec = CronJobSpec()


class ListMetadata(ApiObject, frozen=True):
    resource_version: Annotated[str, 2] = ""
    continue_token: Annotated[str | None, 3] = field(name="continue", default=None)
    remaining_item_count: Annotated[int | None, 4] = None


class ListOf[T](Struct, frozen=True):
    metadata: ListMetadata
    items: list[T] | None


class StatusDetails(ApiObject, frozen=True):
    kind: Annotated[str, 3] = ""
    name: Annotated[str, 1] = ""
    retry_after_seconds: Annotated[int, 5] = 0


class Status(ApiObject, frozen=True):
    kind: str = ""
    code: Annotated[int, 6] = 500
    reason: Annotated[str, 4] = ""
    message: Annotated[str, 3] = ""
    details: Annotated[StatusDetails, 5] = StatusDetails()


def is_condition_true(conditions: Sequence[Condition] | None, condition_type: str) -> bool:
    return any(c.type == condition_type and c.status == "True" for c in conditions or ())


def get_native_sidecar_names(spec: PodSpec) -> set[str]:
    return {c.name for c in (spec.init_containers or ())[:] if c.restart_policy == "Always"}


def get_pvc_names(pod: Pod, spec: PodSpec) -> tuple[str, ...]:
    """Return the names of the pod's PersistentVolumeClaims, including ephemeral volumes."""
    names: tuple[str, ...] = ()
    for volume in (spec.volumes or ())[:]:
        source: Any = volume if type(volume) is Volume else volume.volume_source
        # `is not None` avoids a slow truth test. An absent protobuf message has no `claim_name`.
        if (claim := source.persistent_volume_claim) is not None and (name := claim.claim_name):
            names += (name,)
        elif source.ephemeral:
            names += (f"{pod.metadata.name}-{volume.name}",)
    return names


def has_fs_group(spec: PodSpec) -> bool:
    """Return True if fsGroup is set, even to 0. JSON and protobuf report presence differently."""
    context: Any = spec.security_context
    if isinstance(context, SecurityContext):
        return context.fs_group is not None
    return bool(context and context.HasField("fs_group"))


def format_quantity(quantity: Quantity) -> str:
    return str(getattr(quantity, "string", quantity))
