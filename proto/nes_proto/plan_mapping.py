"""Derives the conversion between plan nodes and their messages, from the dataclasses and the descriptors.

A dataclass field corresponds to the message field of the same name, and its type hint selects the conversion:

| Type hint | Message field |
|---|---|
| `bool`, `int`, `float`, `str`, `bytes` | A scalar |
| An `Enum` | An enum whose values have the names of the members |
| A dataclass | A message, by these same rules |
| `Expr`, `Literal` | `Expression`, `Literal` |
| `T | None` | An `optional` field, or a message |
| `Mapping[str, str]` | A map |
| `tuple[T, ...]`, `Schema` | A repeated field; inside another tuple, a message with one repeated field |
| `tuple[T, U]` | A message with one field per element |
| `Plan` | None: the inputs of an operator precede it in the fragment |
| `tuple[Plan, ...]` | An integer: the number of inputs |

A field with `compare=False` is not sent. Any other field that exists on only one side raises `TypeError` when
this module is imported.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from enum import Enum
from functools import cache
from types import NoneType, UnionType
from typing import Any, get_args, get_origin, get_type_hints

from google.protobuf.descriptor import Descriptor, FieldDescriptor
from google.protobuf.message import Message

from nes_core import plan
from nes_core.expressions import Expr, Literal
from nes_core.types import Field, Schema
from nes_proto import plan_pb2 as pb
from nes_proto.enums import make_enum_decoder
from nes_proto.plan_expressions import decode_expression, decode_literal, encode_expression, encode_literal

_SCALAR_TYPES = (bool, int, float, str, bytes)
_INLINED_FIELDS: Mapping[type, str] = {plan.Infer: "model"}
"""The name of the only field of each node class that is encoded as the message of that field.

Checkpoint format 1 requires this layout.
"""

_get_type_hints = cache(get_type_hints)


@dataclass(frozen=True)
class _Converter:
    """A pair of functions that convert between a Python value and a protobuf field.

    `encode` returns an argument for a message constructor, and `decode` converts the value of a message
    field.
    """

    encode: Callable[[Any], Any]
    decode: Callable[[Any], Any]


class _MessageMapping:
    """Converts between named Python values and the fields of one message type."""

    def __init__(self, type_hints: Mapping[str, Any], descriptor: Descriptor) -> None:
        if mismatched_names := type_hints.keys() ^ descriptor.fields_by_name.keys():
            names = ", ".join(sorted(mismatched_names))
            raise TypeError(f"the message {descriptor.full_name} and its dataclass differ in: {names}")
        self._optional_names = {name for name, hint in type_hints.items() if _remove_none(hint) != hint}
        self._converters = {
            name: _make_field_converter(_remove_none(hint), descriptor.fields_by_name[name])
            for name, hint in type_hints.items()
        }

    def encode_fields(self, values: Mapping[str, Any]) -> dict[str, Any]:
        """Returns the encoded `values` by field name, omitting None values.

        The result is a dict, which the constructor of the parent message converts without a further copy.
        """
        return {
            name: converter.encode(values[name])
            for name, converter in self._converters.items()
            if values[name] is not None
        }

    def decode_fields(self, message: Message) -> dict[str, Any]:
        return {
            name: None
            if name in self._optional_names and not message.HasField(name)
            else converter.decode(getattr(message, name))
            for name, converter in self._converters.items()
        }


class NodeMapping:
    """Converts between instances of `node_class` and their protobuf message, excluding operator ids."""

    def __init__(self, node_class: type[plan.Plan], descriptor: Descriptor) -> None:
        self.node_class = node_class
        type_hints = _get_transmitted_type_hints(node_class)
        self._input_names = [name for name, hint in type_hints.items() if hint is plan.Plan]
        self._input_list_names = [name for name, hint in type_hints.items() if hint == tuple[plan.Plan, ...]]
        field_hints = {
            name: int if name in self._input_list_names else hint
            for name, hint in type_hints.items()
            if name not in self._input_names
        }
        self._inlined_name = _INLINED_FIELDS.get(node_class)
        if self._inlined_name:
            (self._inlined_class,) = field_hints.values()
            field_hints = _get_transmitted_type_hints(self._inlined_class)
        self._message_mapping = _MessageMapping(field_hints, descriptor)

    def encode_node(self, node: plan.Plan) -> dict[str, Any]:
        values = vars(getattr(node, self._inlined_name) if self._inlined_name else node)
        input_counts = {name: len(values[name]) for name in self._input_list_names}
        return self._message_mapping.encode_fields(values | input_counts)

    def count_inputs(self, message: Message) -> int:
        return len(self._input_names) + sum(getattr(message, name) for name in self._input_list_names)

    def decode_node(self, message: Message, inputs: tuple[plan.Plan, ...], **ids: Any) -> plan.Plan:
        """Constructs the plan node from `message`, its input nodes `inputs` and the operator id fields `ids`.

        In `inputs`, the values of `Plan` fields precede the elements of `tuple[Plan, ...]` fields.
        """
        values = self._message_mapping.decode_fields(message)
        if self._inlined_name:
            values = {self._inlined_name: self._inlined_class(**values)}
        values.update(zip(self._input_names, inputs, strict=False))
        start = len(self._input_names)
        for name in self._input_list_names:
            values[name] = inputs[start : start + values[name]]
            start += len(values[name])
        return self.node_class(**values, **ids)


def _get_transmitted_type_hints(dataclass_type: Any) -> dict[str, Any]:
    type_hints = _get_type_hints(dataclass_type)
    return {
        field.name: type_hints[field.name] for field in dataclasses.fields(dataclass_type) if field.compare
    }


def _remove_none(type_hint: Any) -> Any:
    """Returns `T` for `T | None`, and any other `type_hint` unchanged."""
    if type_hint == Expr | None:
        return Expr
    if isinstance(type_hint, UnionType) and NoneType in get_args(type_hint):
        (value_hint,) = set(get_args(type_hint)) - {NoneType}
        return value_hint
    return type_hint


def _is_variadic_tuple(type_hint: Any) -> bool:
    return get_origin(type_hint) is tuple and get_args(type_hint)[-1] is ...


def _make_field_converter(type_hint: Any, field: FieldDescriptor) -> _Converter:
    """Returns the converter between `type_hint` and `field`, including all elements of a repeated field."""
    if get_origin(type_hint) is Mapping:
        return _Converter(dict, dict)
    if type_hint is Schema:
        return _make_repeated_converter(_make_element_converter(Field, field), Schema.from_fields)
    if _is_variadic_tuple(type_hint):
        return _make_repeated_converter(_make_element_converter(get_args(type_hint)[0], field), tuple)
    return _make_element_converter(type_hint, field)


def _make_repeated_converter(element: _Converter, collect: Callable[[Iterable[Any]], Any]) -> _Converter:
    return _Converter(
        lambda values: list(map(element.encode, values)), lambda values: collect(map(element.decode, values))
    )


def _make_element_converter(type_hint: Any, field: FieldDescriptor) -> _Converter:
    """Returns the converter between `type_hint` and a singular `field`, or one element of a repeated one."""
    if type_hint == Expr:
        return _Converter(encode_expression, decode_expression)
    if type_hint is Literal:
        return _Converter(encode_literal, decode_literal)
    if type_hint in _SCALAR_TYPES:
        return _Converter(type_hint, type_hint)
    if field.enum_type and issubclass(type_hint, Enum):
        return _Converter(lambda member: member.name, make_enum_decoder(type_hint, field.enum_type))
    if field.message_type and get_origin(type_hint) is tuple:
        return _make_tuple_converter(type_hint, field.message_type)
    if field.message_type and dataclasses.is_dataclass(type_hint):
        return _make_dataclass_converter(type_hint, field.message_type)
    raise TypeError(f"the type {type_hint} cannot be converted to the field {field.full_name}")


def _make_tuple_converter(type_hint: Any, descriptor: Descriptor) -> _Converter:
    names = [field.name for field in descriptor.fields]
    if _is_variadic_tuple(type_hint):
        (name,) = names
        wrapper = _MessageMapping({name: type_hint}, descriptor)
        return _Converter(
            lambda values: wrapper.encode_fields({name: values}),
            lambda message: wrapper.decode_fields(message)[name],
        )
    mapping = _MessageMapping(dict(zip(names, get_args(type_hint), strict=True)), descriptor)
    return _Converter(
        lambda values: mapping.encode_fields(dict(zip(names, values, strict=True))),
        lambda message: tuple(mapping.decode_fields(message).values()),
    )


def _make_dataclass_converter(dataclass_type: Any, descriptor: Descriptor) -> _Converter:
    mapping = _MessageMapping(_get_transmitted_type_hints(dataclass_type), descriptor)
    return _Converter(
        lambda value: mapping.encode_fields(vars(value)),
        lambda message: dataclass_type(**mapping.decode_fields(message)),
    )


NODE_MAPPINGS: Mapping[str, NodeMapping] = {
    field.name: NodeMapping(getattr(plan, field.message_type.name), field.message_type)
    for field in pb.Operator.DESCRIPTOR.oneofs_by_name["kind"].fields
    if field.message_type
}
"""The mapping of each operator, by the name of its field in `Operator.kind`."""
