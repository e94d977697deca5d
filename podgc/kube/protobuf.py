"""Decodes Kubernetes protobuf, with message classes generated from podgc.kube.types."""

import typing
from collections.abc import Callable, Sequence
from functools import cache
from types import NoneType, UnionType
from typing import Annotated, Any, cast

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory
from google.protobuf.message import DecodeError, Message
from msgspec import Raw

from podgc.kube import types

_Field = descriptor_pb2.FieldDescriptorProto

MEDIA_TYPE = "application/vnd.kubernetes.protobuf"
# The prefix of every top-level object. A runtime.Unknown envelope follows it.
MAGIC = b"k8s\0"
_SCALAR_TYPES = {
    str: _Field.TYPE_STRING,
    int: _Field.TYPE_INT64,
    bool: _Field.TYPE_BOOL,
    # These two are messages on the wire. They are kept as bytes, and parsed only when needed.
    Raw: _Field.TYPE_BYTES,
    types.Time: _Field.TYPE_BYTES,
    bytes: _Field.TYPE_BYTES,
}
_SURROGATE_REPLACEMENTS = dict.fromkeys(range(0xDC80, 0xDD00), "\ufffd")


class _Quantity(types.ApiObject, frozen=True):
    string: Annotated[str, 1]


class _Envelope(types.ApiObject, frozen=True):
    content: Annotated[bytes, 2]


class _RawExtension(types.ApiObject, frozen=True):
    raw: Annotated[bytes, 1]


class _Event(types.ApiObject, frozen=True):
    type: Annotated[str, 1]
    object: Annotated[_RawExtension, 2]


class _Schema:
    """Generates and caches a protobuf message class for each API type."""

    def __init__(self, *, validates_utf8: bool) -> None:
        self._pool = descriptor_pool.DescriptorPool()
        self._validates_utf8 = validates_utf8
        self._classes: dict[type, type[Message]] = {}

    def get_message_class(self, struct: type) -> type[Message]:
        if struct not in self._classes:
            file = descriptor_pb2.FileDescriptorProto(name=struct.__name__)
            if self._validates_utf8:
                file.syntax, file.edition = "editions", descriptor_pb2.EDITION_2023
            message = file.message_type.add(name=struct.__name__)
            for name, hint in typing.get_type_hints(struct, include_extras=True).items():
                if typing.get_origin(hint) is Annotated:
                    field_type, number = typing.get_args(hint)
                    self._define_field(
                        file, message, message.field.add(name=name, number=number), field_type
                    )
            self._pool.Add(file)
            message_class = message_factory.GetMessageClass(
                self._pool.FindMessageTypeByName(message.name)
            )
            # Make an absent message falsy, like None. Go serializes every non-pointer field, so
            # a message that is present is never empty.
            message_class.__len__ = message_class.ByteSize  # type: ignore[attr-defined]
            self._classes[struct] = message_class
        return self._classes[struct]

    def _define_field(
        self,
        file: descriptor_pb2.FileDescriptorProto,
        message: descriptor_pb2.DescriptorProto,
        field: _Field,
        field_type: Any,
    ) -> None:
        origin, type_arguments = typing.get_origin(field_type), typing.get_args(field_type)
        field.label = field.label or _Field.LABEL_OPTIONAL
        if field_type == types.Quantity:
            self._define_field(file, message, field, _Quantity)
        elif origin in (typing.Union, UnionType):
            self._define_field(
                file, message, field, next(p for p in type_arguments if p is not NoneType)
            )
        elif origin is Sequence:
            field.label = _Field.LABEL_REPEATED
            self._define_field(file, message, field, type_arguments[0])
        elif origin is dict:
            entry = message.nested_type.add(name=f"{field.name.title().replace('_', '')}Entry")
            # A map with an invalid UTF-8 key is unreadable, so the lenient schema uses a list.
            entry.options.map_entry = self._validates_utf8
            for number, (name, item_type) in enumerate(
                zip(("key", "value"), type_arguments, strict=True), 1
            ):
                self._define_field(
                    file, entry, entry.field.add(name=name, number=number), item_type
                )
            field.label, field.type = _Field.LABEL_REPEATED, _Field.TYPE_MESSAGE
            field.type_name = f".{message.name}.{entry.name}"
        elif field_type in _SCALAR_TYPES:
            field.type = _SCALAR_TYPES[field_type]
        else:
            self.get_message_class(field_type)
            field.type, field.type_name = _Field.TYPE_MESSAGE, f".{field_type.__name__}"
            if field_type.__name__ not in file.dependency:
                file.dependency.append(field_type.__name__)


_strict_schema, _lenient_schema = _Schema(validates_utf8=True), _Schema(validates_utf8=False)


def get_decoder[T](struct: type[T]) -> Callable[[bytes], T]:
    """Return a decoder for messages without an envelope. The decoder raises ValueError."""
    return _build_decoder(cast("type", struct))


@cache
def _build_decoder(struct: type) -> Callable[[bytes], Any]:
    parse = _strict_schema.get_message_class(struct).FromString

    def decode(data: bytes) -> Message:
        try:
            return parse(data)
        except DecodeError:
            return _decode_invalid_utf8(struct, data)

    return decode


def decode_object[T](data: bytes, struct: type[T]) -> T:
    if not data.startswith(MAGIC):
        raise ValueError("invalid protobuf object: the k8s magic prefix is missing")
    return get_decoder(struct)(get_decoder(_Envelope)(data[len(MAGIC) :]).content)


def decode_event(frame: bytes) -> tuple[str, bytes]:
    """Return the type of a watch event, and its encoded object for `decode_object`."""
    event = get_decoder(_Event)(frame)
    return event.type, event.object.raw


def _decode_invalid_utf8(struct: type, data: bytes) -> Message:
    """Replace invalid UTF-8, which clients can store, as the API server does in JSON responses."""
    try:
        message = _lenient_schema.get_message_class(struct).FromString(data)
        _repair_message(message)
        return _strict_schema.get_message_class(struct).FromString(message.SerializeToString())
    except DecodeError as error:
        raise ValueError(str(error)) from None


def _repair_message(message: Message) -> None:
    for field, value in message.ListFields():
        if field.type == field.TYPE_STRING and field.is_repeated:
            value[:] = map(_repair_string, value)
        elif field.type == field.TYPE_STRING:
            setattr(message, field.name, _repair_string(value))
        elif field.message_type:
            for child in value if field.is_repeated else [value]:
                _repair_message(child)


def _repair_string(text: str | bytes) -> str:
    """Replace each invalid byte, as Go does. errors="replace" would merge up to three bytes."""
    if isinstance(text, str):
        return text
    return text.decode(errors="surrogateescape").translate(_SURROGATE_REPLACEMENTS)
