"""Converts the numbers of a protobuf enum to the members of a Python enum."""

from __future__ import annotations

from collections.abc import Callable
from enum import Enum
from typing import TypeVar

from google.protobuf.descriptor import EnumDescriptor

from nes_core.plan.validation import make_malformed_plan_error

EnumT = TypeVar("EnumT", bound=Enum)


def make_enum_decoder(enum_class: type[EnumT], descriptor: EnumDescriptor) -> Callable[[int], EnumT]:
    """Returns a function that maps a number of `descriptor` to the `enum_class` member of the same name."""
    members = {descriptor.values_by_name[member.name].number: member for member in enum_class}

    def decode_enum(number: int) -> EnumT:
        if number not in members:
            raise make_malformed_plan_error(f"{number} is not a valid {enum_class.__name__}")
        return members[number]

    return decode_enum
