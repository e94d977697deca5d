"""Each field that podgc reads exists in kubernetes-asyncio's models, so in the API's schema.

Decoding ignores unknown keys, so a misspelled field would appear to be absent from every object.
"""

import re
import typing

import msgspec
from kubernetes_asyncio.client import models

from podgc.kube import types

API_TYPES = {
    value
    for value in vars(types).values()
    if isinstance(value, type) and issubclass(value, msgspec.Struct)
    if value.__module__ == types.__name__
}
# The model of a top-level type is found by name (Pod is V1Pod), except for these types.
MODELS_BY_TYPE_NAME = {
    "AnyObject": models.V1Pod,
    "Event": models.CoreV1Event,
    "ListMetadata": models.V1ListMeta,
    "ListOf": models.V1PodList,
}


def find_structs(annotation):
    if isinstance(annotation, type) and issubclass(annotation, msgspec.Struct):
        return [annotation]
    return [struct for part in typing.get_args(annotation) for struct in find_structs(part)]


def walk_fields(struct, model, path):
    """Yield (struct, path, exists_in_model) for each field of `struct`, recursively."""
    field_types = {key: model.openapi_types[name] for name, key in model.attribute_map.items()}
    for field in msgspec.structs.fields(struct):
        key = field.encode_name
        if key == "volumeSource":
            # Only protobuf has this level. JSON inlines its fields.
            yield from walk_fields(types.VolumeSource, model, path)
            continue
        yield struct, f"{path}.{key}", key in field_types
        for inner in find_structs(field.type) if key in field_types else ():
            yield inner, f"{path}.{key}", True
            # The keys of a map, such as annotations, are not fields.
            if not field_types[key].lower().startswith("dict"):
                inner_model = getattr(models, re.findall(r"\w+", field_types[key])[-1])
                yield from walk_fields(inner, inner_model, f"{path}.{key}")


def get_model(struct):
    model = getattr(models, f"V1{struct.__name__}", None)
    is_top_level = model and {"kind", "metadata"} <= model.attribute_map.keys()
    return model if is_top_level else MODELS_BY_TYPE_NAME.get(struct.__name__)


def list_all_fields():
    roots = {struct: model for struct in API_TYPES if (model := get_model(struct))}
    return [
        row
        for struct, model in roots.items()
        for row in walk_fields(struct, model, struct.__name__)
    ]


def test_every_field_exists_in_kubernetes_asyncio_models():
    assert [path for _, path, exists in list_all_fields() if not exists] == []


def test_schema_check_covers_every_api_type():
    reached = {base for struct, _, _ in list_all_fields() for base in struct.__mro__}

    assert API_TYPES - reached == set(), "name their models in MODELS_BY_TYPE_NAME"


def test_schema_check_detects_nested_misspelled_field():
    class Container(types.ApiObject, frozen=True):
        restart_policy: str
        restart_polisy: str

    class Spec(types.ApiObject, frozen=True):
        containers: list[Container] | None

    missing = [
        path for _, path, exists in walk_fields(Spec, models.V1PodSpec, "spec") if not exists
    ]

    assert missing == ["spec.containers.restartPolisy"]
