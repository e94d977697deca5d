"""Parses the metadata of a pod or Namespace: owners, and the `podgc/` annotations and labels."""

import difflib
from collections.abc import Mapping, Sequence
from functools import lru_cache

import msgspec

from podgc.kube import types
from podgc.model import NO_SETTINGS, AnnotatedSettings, Outcome, Owner
from podgc.pods import integrations
from podgc.util.text import truncate
from podgc.util.time import NEVER, parse_ttl


def get_owners(metadata: types.Metadata, namespace: str) -> tuple[Owner | None, tuple[str, ...]]:
    """Return the pod's controller, and the UIDs of its owners of kind Pod."""
    controller, pod_uids = None, {}
    for ref in (metadata.owner_references or ())[:]:
        kind = ref.kind
        if kind == "Pod" and "/" not in ref.api_version:
            pod_uids[ref.uid] = True
        if not ref.controller:
            continue
        if kind == "Service" and (virtual_namespace := _get_vcluster_namespace(metadata)):
            controller = _get_vcluster_controller(metadata, f"{ref.uid}/{virtual_namespace}")
        else:
            controller = _intern_owner(namespace, ref.api_version, kind, ref.name, ref.uid)
    return controller, tuple(pod_uids)


def get_cron_job_reference(job: types.Job) -> types.OwnerReference | None:
    controller = _find_controller(job.metadata.owner_references)
    return controller if controller and controller.kind == "CronJob" else None


def get_pod_group(metadata: types.Metadata) -> Owner | None:
    """Return the pod's Kueue pod group, which serves as the owner of pods without a controller."""
    if name := integrations.get_group_name(metadata):
        return _intern_owner(metadata.namespace, "kueue.x-k8s.io/v1", "PodGroup", name, "")
    return None


def _find_controller(refs: Sequence[types.OwnerReference] | None) -> types.OwnerReference | None:
    return next((ref for ref in refs or () if ref.controller), None)


def _get_vcluster_namespace(metadata: types.Metadata) -> str | None:
    get_value = (metadata.annotations or {}).get
    return get_value("vcluster.loft.sh/namespace") or get_value("vcluster.loft.sh/object-namespace")


def _get_vcluster_controller(metadata: types.Metadata, uid_prefix: str) -> Owner | None:
    """vcluster makes one Service own all its pods, and stores the real owner in annotations."""
    annotations = metadata.annotations or {}
    text = annotations.get("vcluster.loft.sh/owner-references", "null")
    try:
        ref = _find_controller(msgspec.json.decode(text, type=list[types.OwnerReference] | None))
    except msgspec.DecodeError, RecursionError, UnicodeError:
        ref = None
    if ref:
        api_version, kind, name = ref.api_version, ref.kind, ref.name
    else:
        kind = annotations.get("vcluster.loft.sh/owner-set-kind", "")
        name = annotations.get("vcluster.loft.sh/owner-set-name", "")
        api_version = "apps/v1" if kind in ("DaemonSet", "ReplicaSet", "StatefulSet") else ""
    if not (kind and name):
        return None
    return _intern_owner(metadata.namespace, api_version, kind, name, f"{uid_prefix}/{kind}/{name}")


@lru_cache(4096)
def _intern_owner(namespace: str, api_version: str, kind: str, name: str, uid: str) -> Owner:
    """The cache makes the pods of one owner share one instance, which saves memory."""
    return Owner(namespace, _intern_full_kind(api_version, kind), name, uid)


@lru_cache(1024)
def _intern_full_kind(api_version: str, kind: str) -> str:
    group, has_group, _ = api_version.partition("/")
    return f"{kind}.{group}" if has_group else kind


KEEP_KEY, ARCHIVE_KEY, TTL_KEY = "podgc/keep", "podgc/archive", "podgc/ttl"
_TTL_KEYS = (TTL_KEY, *(f"{TTL_KEY}-{outcome}" for outcome in Outcome))
_VALID_KEYS = (KEEP_KEY, ARCHIVE_KEY, *_TTL_KEYS)
# podgc writes this key itself, when the `sidecar` remedy patches a pod's phase.
_KNOWN_KEYS = frozenset({*_VALID_KEYS, "podgc/marked-version"})
_RESERVED_PREFIXES = ("podgc/", "podgc.io/")
_FALSE_VALUES = frozenset({"false", "no", "off", "0"})
_TRUE_VALUES = frozenset({"true", "yes", "on", "1"})
_MAX_TEXT_LENGTH = 100


def parse_settings(labels: Mapping[str, str], annotations: Mapping[str, str]) -> AnnotatedSettings:
    """If a label and an annotation conflict, prefer `keep`, the longer TTL, `archive: false`."""
    # Few objects have a podgc key. This early return saves 5 to 9 us for each pod.
    if "podgc" not in ("".join(labels) + "".join(annotations)).lower():
        return NO_SETTINGS

    def get_values(key: str) -> list[str]:
        return [source[key] for source in (annotations, labels) if key in source]

    keep_values, archive_values = get_values(KEEP_KEY), get_values(ARCHIVE_KEY)
    unknown_keys = (
        truncate(key, _MAX_TEXT_LENGTH)
        for key in (*labels, *annotations)
        if key.lower().startswith(_RESERVED_PREFIXES) and key not in _KNOWN_KEYS
    )
    invalid = [(key, text) for key in _TTL_KEYS for text in get_values(key) if _rank_ttl(text)[1]]
    invalid += [(ARCHIVE_KEY, text) for text in archive_values if _parse_boolean([text]) is None]
    return AnnotatedSettings(
        keep=any(value != "false" for value in keep_values) if keep_values else None,
        archive=_parse_boolean(archive_values),
        ttls=tuple(
            (key, truncate(max(values, key=_rank_ttl), _MAX_TEXT_LENGTH))
            for key in _TTL_KEYS
            if (values := get_values(key))
        ),
        unknown_key=min(unknown_keys, default=None),
        invalid_values=tuple((key, truncate(text, _MAX_TEXT_LENGTH)) for key, text in invalid),
    )


def find_nearest_key(unknown_key: str) -> str:
    """Return the valid key with the most similar name, or `podgc/keep` if none is similar."""
    by_name = {key.partition("/")[2]: key for key in _VALID_KEYS}
    similar = difflib.get_close_matches(unknown_key.lower().partition("/")[2], by_name, n=1)
    return by_name[similar[0]] if similar else KEEP_KEY


def _parse_boolean(values: list[str]) -> bool | None:
    normalized = {value.strip().lower() for value in values}
    if normalized & _FALSE_VALUES:
        return False
    return True if normalized & _TRUE_VALUES else None


def _rank_ttl(text: str) -> tuple[float, bool]:
    """Return (seconds, is_invalid). An invalid TTL sorts last, so that it is the one reported."""
    try:
        return parse_ttl(text), False
    except ValueError:
        return NEVER, True
