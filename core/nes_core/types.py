"""Column types and schemas."""

from __future__ import annotations

from collections.abc import Container, Iterable, Iterator
from dataclasses import dataclass
from enum import Enum
from typing import assert_never

from nes_core.caching import cached_property
from nes_core.errors import Code, NesError, format_suggestion


class DataType(Enum):
    """The type of a column or an expression. A CHAR is one byte, and a VARSIZED any number of bytes."""

    BOOLEAN = "BOOLEAN"
    CHAR = "CHAR"
    INT8 = "INT8"
    INT16 = "INT16"
    INT32 = "INT32"
    INT64 = "INT64"
    UINT8 = "UINT8"
    UINT16 = "UINT16"
    UINT32 = "UINT32"
    UINT64 = "UINT64"
    FLOAT32 = "FLOAT32"
    FLOAT64 = "FLOAT64"
    VARSIZED = "VARSIZED"

    # Members are singletons, and are dictionary keys for every block. `Enum.__hash__` is a slow Python call.
    __hash__ = object.__hash__

    def __str__(self) -> str:
        return self.name

    @cached_property
    def is_signed(self) -> bool:
        """Whether this is a signed integer type."""
        return self in (DataType.INT8, DataType.INT16, DataType.INT32, DataType.INT64)

    @cached_property
    def is_unsigned(self) -> bool:
        return self in (DataType.UINT8, DataType.UINT16, DataType.UINT32, DataType.UINT64)

    @cached_property
    def is_integer(self) -> bool:
        return self.is_signed or self.is_unsigned

    @cached_property
    def is_float(self) -> bool:
        return self in (DataType.FLOAT32, DataType.FLOAT64)

    @cached_property
    def is_numeric(self) -> bool:
        return self.is_integer or self.is_float

    @cached_property
    def is_string(self) -> bool:
        return self in (DataType.CHAR, DataType.VARSIZED)

    @cached_property
    def bit_width(self) -> int:
        """The size of one value in bits. A VARSIZED value counts as a 16-byte reference."""
        match self:
            case DataType.BOOLEAN | DataType.CHAR | DataType.INT8 | DataType.UINT8:
                return 8
            case DataType.INT16 | DataType.UINT16:
                return 16
            case DataType.INT32 | DataType.UINT32 | DataType.FLOAT32:
                return 32
            case DataType.INT64 | DataType.UINT64 | DataType.FLOAT64:
                return 64
            case DataType.VARSIZED:
                return 128
            case _:
                assert_never(self)

    @cached_property
    def value_range(self) -> tuple[int, int]:
        """The minimum and maximum value of an integer type."""
        if self.is_signed:
            return -(1 << self.bit_width - 1), (1 << self.bit_width - 1) - 1
        return 0, (1 << self.bit_width) - 1


def get_common_type(left: DataType, right: DataType) -> DataType:
    """Returns the result type of arithmetic on `left` and `right`, by C++'s usual arithmetic conversions."""
    for float_type in (DataType.FLOAT64, DataType.FLOAT32):
        if float_type in (left, right):
            return float_type
    if max(left.bit_width, right.bit_width) < 32:
        return DataType.INT32
    return max(left, right, key=lambda data_type: (data_type.bit_width, data_type.is_unsigned))


@dataclass(frozen=True)
class Field:
    name: str
    type: DataType
    nullable: bool = True

    def __str__(self) -> str:
        return f"{self.name} {self.type}{'' if self.nullable else ' NOT NULL'}"


@dataclass(frozen=True)
class Schema:
    """An ordered list of columns. Their names are unique, and already case-folded."""

    fields: tuple[Field, ...]

    @staticmethod
    def from_fields(fields: Iterable[Field]) -> Schema:
        return Schema(tuple(fields))

    @cached_property
    def _fields_by_name(self) -> dict[str, Field]:
        return {field.name: field for field in self.fields}

    @cached_property
    def names(self) -> tuple[str, ...]:
        return tuple(field.name for field in self.fields)

    @property
    def byte_width(self) -> int:
        """The size of one row in bytes, computed from the `bit_width` of each column type."""
        return sum(field.type.bit_width for field in self.fields) // 8

    def __iter__(self) -> Iterator[Field]:
        return iter(self.fields)

    def __len__(self) -> int:
        return len(self.fields)

    def __contains__(self, name: str) -> bool:
        return name in self._fields_by_name

    def __getitem__(self, name: str) -> Field:
        if name not in self._fields_by_name:
            suggestion = format_suggestion(name, self.names)
            raise NesError(Code.CannotInferSchema, f'unknown column "{name}"{suggestion}')
        return self._fields_by_name[name]

    def __str__(self) -> str:
        return f"({', '.join(map(str, self.fields))})"


def make_unique_name(name: str, taken_names: Container[str]) -> str:
    """Returns `name`, with underscores appended until it is not in `taken_names`."""
    while name in taken_names:
        name += "_"
    return name
