"""Infers the type of a column from a sample of its values, or from its Arrow type."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterable
from itertools import chain, islice
from typing import TYPE_CHECKING

from nes_coordinator.functions.literals import find_integer_type, make_string_literal
from nes_core.errors import format_value_for_error
from nes_core.types import DataType

if TYPE_CHECKING:
    import pyarrow as pa

# A value with leading zeros, such as 01234, is inferred as a string.
_INTEGER = re.compile(r"-?(0|[1-9][0-9]*)")
_FLOAT = re.compile(r"[-+]?(((0|[1-9][0-9]*)(\.[0-9]*)?|\.[0-9]+)(e[-+]?[0-9]+)?|inf|infinity|nan)")
_FORMATTED_NUMBER = re.compile(r"\W{0,3}[0-9][0-9,.'\s]*[^\w:/-]{0,3}")
_NUMBER_WITH_SEPARATORS = re.compile(r"-?[1-9][0-9]{0,2}(,[0-9]{3})+(\.[0-9]*)?")
_NULL_VALUES = (None, "", "NULL")
_HINT_SAMPLE_SIZE = 100


def infer_type_from_arrow(arrow_type: pa.DataType) -> DataType:
    """Returns the column type for the non-nested `arrow_type`. Temporal types become milliseconds."""
    import pyarrow as pa

    if pa.types.is_dictionary(arrow_type) or pa.types.is_run_end_encoded(arrow_type):
        return infer_type_from_arrow(arrow_type.value_type)
    if pa.types.is_integer(arrow_type):
        return DataType[str(arrow_type).upper()]
    if pa.types.is_floating(arrow_type):
        return DataType.FLOAT64 if arrow_type.bit_width == 64 else DataType.FLOAT32
    if pa.types.is_decimal(arrow_type):
        return DataType.FLOAT64 if arrow_type.scale else DataType.INT64
    if pa.types.is_temporal(arrow_type):
        return DataType.INT64
    return DataType.BOOLEAN if pa.types.is_boolean(arrow_type) else DataType.VARSIZED


def is_data_value(field: str) -> bool:
    """Returns whether the CSV `field` is a number or a boolean, and therefore not a column name."""
    return infer_csv_type([field]) is not DataType.VARSIZED or bool(_INTEGER.fullmatch(field))


def infer_csv_type(fields: Iterable[str]) -> DataType:
    values = {field.strip().lower() for field in set(fields) if field not in _NULL_VALUES}
    if not values:
        return DataType.VARSIZED
    if values <= {"true", "false"}:
        return DataType.BOOLEAN
    if all(map(_INTEGER.fullmatch, values)):
        return _infer_integer_type([int(value[:22]) for value in values])
    return DataType.FLOAT64 if all(map(_FLOAT.fullmatch, values)) else DataType.VARSIZED


def infer_json_type(values: Collection[object]) -> DataType:
    value_types = {type(value) for value in values if value is not None}
    if value_types == {bool}:
        return DataType.BOOLEAN
    if value_types == {int}:
        return _infer_integer_type([value for value in values if isinstance(value, int)])
    return DataType.FLOAT64 if value_types and value_types <= {int, float} else DataType.VARSIZED


def _infer_integer_type(values: list[int]) -> DataType:
    """Returns INT64 or UINT64 if all `values` fit that type, or else VARSIZED to preserve all digits."""
    return find_integer_type((DataType.INT64, DataType.UINT64), values) or DataType.VARSIZED


def make_inference_hint(name: str, file: str, values: Iterable[tuple[int, object]], is_json: bool) -> str:
    """Returns an error hint that names the value in `file` that makes the column `name` VARSIZED.

    `values` are pairs of a line number and a value, from JSON if `is_json` and otherwise from CSV. Returns ""
    if there is no such value, or if under half of the first `_HINT_SAMPLE_SIZE` non-null values look numeric.
    """
    non_null_values = ((line, value) for line, value in values if value not in _NULL_VALUES)
    sample = list(islice(non_null_values, _HINT_SAMPLE_SIZE))
    texts = [str(value).strip().lower() for _, value in sample]
    numbers = [text for text in texts if _FLOAT.fullmatch(text) or _FORMATTED_NUMBER.fullmatch(text)]
    if 2 * len(numbers) < len(sample):
        return ""
    for line, value in chain(sample, non_null_values):
        if not (infer_json_type([value]).is_numeric if is_json else _is_number(str(value))):
            hint = _make_conversion_hint(
                str(value), DataType.INT64 if infer_csv_type(numbers) is DataType.INT64 else DataType.FLOAT64
            )
            value_text = format_value_for_error(str(value))
            return f'"{name}" is text because line {line} of "{file}" holds {value_text}: {hint}'
    return ""


def _is_number(field: str) -> bool:
    return (len(field) < 19 and bool(_FLOAT.fullmatch(field))) or infer_csv_type([field]).is_numeric


def _make_conversion_hint(invalid_value: str, data_type: DataType) -> str:
    if _NUMBER_WITH_SEPARATORS.fullmatch(invalid_value.strip()):
        return "save the file without thousands separators"
    if _is_number(invalid_value) or invalid_value.strip().isdigit():
        return f"convert it with CAST(... AS {data_type})"
    if (
        _FORMATTED_NUMBER.fullmatch(invalid_value.strip())
        or not invalid_value.isprintable()
        or len(invalid_value) > 40
    ):
        return "save its numbers without formatting, as in 1234.5"
    null_if = f"NULLIF(..., {make_string_literal(invalid_value).sql_text})"
    return f"fix or remove that line, or convert it with CAST({null_if} AS {data_type})"
