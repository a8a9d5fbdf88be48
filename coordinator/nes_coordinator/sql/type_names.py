"""The spellings of data types in SQL."""

from __future__ import annotations

from nes_core.types import DataType

DATA_TYPES_BY_NAME = {
    **DataType.__members__,
    "TINYINT": DataType.INT8,
    "SMALLINT": DataType.INT16,
    "INT": DataType.INT32,
    "INTEGER": DataType.INT32,
    "BIGINT": DataType.INT64,
    "FLOAT": DataType.FLOAT32,
    "REAL": DataType.FLOAT32,
    "DOUBLE": DataType.FLOAT64,
    "BOOL": DataType.BOOLEAN,
    "VARCHAR": DataType.VARSIZED,
    "TEXT": DataType.VARSIZED,
    "STRING": DataType.VARSIZED,
}
"""Maps each single-word SQL type name to its `DataType`."""

_DATA_TYPES_BY_SPELLING = {
    **DATA_TYPES_BY_NAME,
    "DOUBLE PRECISION": DataType.FLOAT64,
    **{
        f"UNSIGNED {name}": DataType[f"UINT{data_type.bit_width}"]
        for name, data_type in DATA_TYPES_BY_NAME.items()
        if data_type.is_signed
    },
}


def find_data_type(spelling: str) -> DataType | None:
    """Returns the `DataType` for the upper-case type name `spelling`, or None if it is unknown."""
    return _DATA_TYPES_BY_SPELLING.get(spelling)
