"""Compares expected and actual result lines as multisets of rows.

Identical lines are matched first. Each remaining line needs one field per column, and a line on the other
side whose fields match by their data type. An expected float matches an interval of actual floats.
"""

from __future__ import annotations

from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from nes_core.config.settings import Comparison
from nes_core.types import Schema
from nes_systest.driver.fields import normalize_separators, parse_field, split_expected_fields, split_fields
from nes_systest.driver.float_intervals import FloatField, Interval, get_lenient_interval, get_strict_interval
from nes_systest.reporting.diff import Row, RowDiff

_RowKey: TypeAlias = tuple[Hashable, ...] | None


@dataclass(frozen=True)
class _ParsedRow:
    cells: Row
    key: _RowKey
    """The field values to compare exactly, or None if the field count is wrong and no row can match."""
    floats: tuple[FloatField, ...] = ()


def compare_rows(
    schema: Schema,
    expected: Iterable[str],
    actual: Iterable[str],
    comparison: Comparison = Comparison.STRICT,
    *,
    is_rounded: bool = True,
) -> RowDiff:
    """Returns the diff of the unmatched rows in `expected` and `actual`, with fields typed by `schema`.

    `comparison` selects strict or lenient matching. `is_rounded` is false if `expected` is another query's
    output, whose floats have full precision.
    """
    is_lenient = comparison is Comparison.LENIENT

    def split_line(line: str, is_expected: bool) -> list[str]:
        if is_lenient:
            return [field for field in normalize_separators(line).split(" ") if field]
        return split_expected_fields(line, schema) if is_expected else split_fields(line)

    def get_interval(field: FloatField) -> Interval:
        return get_lenient_interval(field) if is_lenient else get_strict_interval(field, is_rounded)

    groups: dict[_RowKey, tuple[list[_ParsedRow], list[_ParsedRow]]] = defaultdict(lambda: ([], []))
    unpaired_lines = _remove_identical_lines(expected, actual, normalize_separators if is_lenient else str)
    for side, lines in enumerate(unpaired_lines):
        for line in lines:
            row = _parse_row(line, split_line(line, is_expected=side == 0), schema, comparison)
            groups[row.key][side].append(row)
    missing, unexpected = groups.pop(None, ([], []))
    for expected_rows, actual_rows in groups.values():
        expected_rows, actual_rows = _remove_matching_rows(expected_rows, actual_rows, get_interval)
        missing += expected_rows
        unexpected += actual_rows
    return RowDiff(schema.names, [row.cells for row in missing], [row.cells for row in unexpected])


def _remove_identical_lines(
    expected: Iterable[str], actual: Iterable[str], normalize: Callable[[str], str]
) -> tuple[list[str], list[str]]:
    expected_counts, actual_counts = Counter(expected), Counter(actual)
    unpaired = defaultdict(list)
    for line in (actual_counts - expected_counts).elements():
        unpaired[normalize(line)].append(line)
    missing = []
    for line in (expected_counts - actual_counts).elements():
        if matching_lines := unpaired.get(normalize(line)):
            matching_lines.pop()
        else:
            missing.append(line)
    return missing, [line for lines in unpaired.values() for line in lines]


def _parse_row(line: str, fields: Sequence[str], schema: Schema, comparison: Comparison) -> _ParsedRow:
    if len(fields) != len(schema):
        cells = tuple(field or "NULL" for field in split_fields(line))
        return _ParsedRow(cells if len(cells) == len(schema) else (line,), None)
    values = [
        parse_field(field, column.type, comparison) for field, column in zip(fields, schema, strict=True)
    ]
    return _ParsedRow(
        tuple(field or "NULL" for field in fields),
        tuple(FloatField if isinstance(value, FloatField) else value for value in values),
        tuple(value for value in values if isinstance(value, FloatField)),
    )


def _remove_matching_rows(
    expected: list[_ParsedRow], actual: list[_ParsedRow], get_interval: Callable[[FloatField], Interval]
) -> tuple[list[_ParsedRow], list[_ParsedRow]]:
    """Returns the unmatched rows of `expected` and of `actual`. All rows must have the same `key`.

    `get_interval` returns the range of actual values that match an expected float.
    """
    if not expected or not actual or not actual[0].floats:
        return expected[len(actual) :], actual[len(expected) :]
    # Searching along the column with the most distinct values keeps the number of candidates small.
    column_index = max(
        range(len(actual[0].floats)), key=lambda index: len({row.floats[index] for row in actual})
    )
    unpaired = sorted(
        actual, key=lambda row: [field.value for field in (row.floats[column_index], *row.floats)]
    )
    searches = [(tuple(map(get_interval, row.floats)), row) for row in expected]
    # Match by ascending upper bound, so that a wide interval cannot consume a nested interval's only match.
    searches.sort(key=lambda search: [interval.high for interval in (search[0][column_index], *search[0])])
    missing = []
    for intervals, row in searches:
        if (index := _find_matching_row(intervals, unpaired, column_index)) is None:
            missing.append(row)
        else:
            del unpaired[index]
    return missing, unpaired


def _find_matching_row(
    intervals: Sequence[Interval], candidates: Sequence[_ParsedRow], column_index: int
) -> int | None:
    """Returns the index of the first of `candidates` whose floats lie in `intervals`, or None.

    `candidates` must be sorted by the float at `column_index`.
    """
    start = bisect_left(
        candidates, intervals[column_index].low, key=lambda row: row.floats[column_index].value
    )
    for index in range(start, len(candidates)):
        floats = candidates[index].floats
        if floats[column_index].value > intervals[column_index].high:
            break
        if all(low <= field.value <= high for (low, high), field in zip(intervals, floats, strict=True)):
            return index
    return None
