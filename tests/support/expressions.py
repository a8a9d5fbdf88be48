"""Binds and evaluates expressions over columns of Python values."""

from dataclasses import dataclass

import numpy as np
import pyarrow as pa
from hypothesis import strategies as st

from nes_coordinator import functions
from nes_core.config.settings import Settings
from nes_core.errors import NesError
from nes_core.expressions import Column, Literal
from nes_core.types import DataType
from nes_worker.arrow import ARROW_TYPES
from nes_worker.expressions import compile_expression

CHECKED_SETTINGS = Settings()
WRAPPING_SETTINGS = Settings.parse({"sql.integer_overflow": "WRAP"})
INTEGER_TYPES = [data_type for data_type in DataType if data_type.is_integer]


@dataclass
class ColumnData:
    """An input column. `null_slot_value` is stored in the data buffer for each NULL in `values`."""

    type: DataType
    values: list
    null_slot_value: object = None

    def to_arrow(self):
        """Returns the column as an Arrow array with a nonzero offset, like a slice of a larger batch."""
        padded = [None, *self.values]
        array = pa.array(
            [self.null_slot_value if value is None else value for value in padded], ARROW_TYPES[self.type]
        )
        valid = pa.py_buffer(np.packbits([value is not None for value in padded], bitorder="little"))
        return pa.Array.from_buffers(array.type, len(array), [valid, *array.buffers()[1:]]).slice(1)


def evaluate_call(function, *operands, settings=CHECKED_SETTINGS):
    """Evaluates `function` on `operands`, and returns the list of result values or the error code.

    `function` is a function name, or the target `DataType` of a CAST. Each operand is a `ColumnData` or a
    literal.
    """
    columns = {f"C{index}": data for index, data in enumerate(operands) if isinstance(data, ColumnData)}
    args = [
        Column(f"C{index}", data.type, True) if isinstance(data, ColumnData) else data
        for index, data in enumerate(operands)
    ]
    if isinstance(function, DataType):
        return evaluate_expression(functions.cast_expression(*args, function), columns, settings)
    return evaluate_expression(functions.bind_call(function, args, settings), columns, settings)


def evaluate_expression(expr, columns, settings=CHECKED_SETTINGS):
    batch = pa.record_batch({name: data.to_arrow() for name, data in columns.items()} or {"UNUSED": [0]})
    evaluator = compile_expression(expr, settings)
    assert evaluator(batch.slice(0, 0)).to_pylist() == []
    try:
        result = evaluator(batch)
    except NesError as error:
        return error.code
    result.validate(full=True)
    assert result.type == ARROW_TYPES[expr.type]
    assert expr.nullable or not result.null_count
    return result.to_pylist()


def zip_operand_values(*operands):
    """Returns one tuple per row with the value of each of `operands`."""
    row_count = max((len(data.values) for data in operands if isinstance(data, ColumnData)), default=1)
    columns = [data.values if isinstance(data, ColumnData) else [data.value] * row_count for data in operands]
    return list(zip(*columns, strict=True))


def generate_operands(data_type, values, row_count):
    """Returns a strategy for operands of `data_type`: a `ColumnData` of `row_count` rows, or a `Literal`.

    Each value is NULL or is drawn from the strategy `values`.
    """
    column = st.builds(
        ColumnData,
        st.just(data_type),
        st.lists(values | st.none(), min_size=row_count, max_size=row_count),
        values,
    )
    return column | st.builds(Literal, values | st.none(), st.just(data_type))


def list_boundary_integers(data_type):
    """Returns the values of `data_type` at which overflow and sign errors are likely."""
    minimum, maximum = data_type.value_range
    candidates = [
        sign * ((1 << bits) + step) for bits in (0, 7, 31, 32, 63) for step in (-1, 0) for sign in (1, -1)
    ]
    return sorted({value for value in (minimum, maximum, 7, -7, *candidates) if minimum <= value <= maximum})


def generate_integers(data_type):
    return st.sampled_from(list_boundary_integers(data_type)) | st.integers(*data_type.value_range)


def wrap_integer(value, data_type):
    minimum, _ = data_type.value_range
    return (value - minimum) % (1 << data_type.bit_width) + minimum
