"""Parses string values by the rules for CSV fields."""

from __future__ import annotations

import pyarrow as pa

from nes_core.types import DataType
from nes_worker.formats.csv.fields import ColumnFields


def parse_text(strings: pa.Array, data_type: DataType) -> pa.Array:
    """Parses the trimmed `strings` as a numeric or BOOLEAN `data_type`. Invalid values become NULL."""
    return ColumnFields.from_array(strings).parse_values(data_type).values
