"""Matches missing and unexpected rows whose floats are equal within a tolerance."""

from __future__ import annotations

import math
import re
from collections import defaultdict
from collections.abc import Collection, Hashable, Sequence

from nes_systest.reporting.diff import Row, RowDiff

_STRING_OR_NUMBER = re.compile(
    r"'(?:[^'\\]|\\.)*'|(-?(?:[0-9]+(?:\.[0-9]*)?(?:e[-+]?[0-9]+)?|inf|nan))", re.I
)

_Floats = tuple[float, ...]


def remove_rows_within_tolerance(diff: RowDiff, float_columns: Collection[int], tolerance: float) -> RowDiff:
    """Returns `diff` without the pairs of missing and unexpected rows that are equal within `tolerance`.

    `tolerance` is relative, and applies only to the column indices `float_columns`. Even with a `tolerance`
    of 0, NaN equals NaN, and -0 equals 0.
    """
    if not (diff.missing and diff.unexpected and float_columns):
        return diff
    groups: dict[Hashable, tuple[list[tuple[_Floats, Row]], ...]] = defaultdict(lambda: ([], []))
    for side, rows in enumerate((diff.missing, diff.unexpected)):
        for row in rows:
            template, floats = _extract_floats(row, float_columns)
            # With a tolerance of 0 only equal floats match, so grouping by them avoids the search.
            groups[template, None if tolerance else floats][side].append((floats, row))
    missing, unexpected = [], []
    for expected, actual in groups.values():
        expected, actual = sorted(expected), sorted(actual)
        matching = _find_maximum_matching(
            [values for values, _ in expected], [values for values, _ in actual], tolerance
        )
        matched_indices = set(matching.values())
        missing += [row for index, (_, row) in enumerate(expected) if index not in matched_indices]
        unexpected += [row for index, (_, row) in enumerate(actual) if index not in matching]
    return RowDiff(diff.columns, missing, unexpected)


def _extract_floats(row: Row, float_columns: Collection[int]) -> tuple[Row, _Floats]:
    """Returns `row` with a placeholder for each finite number in `float_columns`, and those numbers.

    A cell may contain several numbers, as in an array.
    """
    floats = []

    def extract_number(match: re.Match[str]) -> str:
        if not match[1]:
            return match[0]
        if not math.isfinite(number := float(match[1])):
            return str(number)
        # Keep integers exact: a tuple may mix them with floats, and a float cannot represent all of them.
        floats.append(int(match[1]) if match[1].lstrip("-").isdecimal() else number)
        return "#"

    template = (
        _STRING_OR_NUMBER.sub(extract_number, cell) if index in float_columns else cell
        for index, cell in enumerate(row)
    )
    return tuple(template), tuple(floats)


def _find_maximum_matching(
    expected: Sequence[_Floats], actual: Sequence[_Floats], tolerance: float
) -> dict[int, int]:
    """Returns a maximum bipartite matching that maps indices of `actual` to indices of `expected`.

    Two rows can match if all their floats are equal within the relative `tolerance`. That relation is not
    transitive, so a greedy matching is extended along augmenting paths.
    """

    def is_close(expected_index: int, actual_index: int) -> bool:
        pairs = zip(expected[expected_index], actual[actual_index], strict=True)
        return all(math.isclose(a, b, rel_tol=tolerance) for a, b in pairs)

    matching = {index: index for index in range(min(len(expected), len(actual))) if is_close(index, index)}
    unvisited = set(range(len(actual)))
    for start in sorted(set(range(len(expected))) - set(matching)):
        if len(matching) == len(actual):
            break
        # Each entry is the index of an expected row to visit, and the augmenting path to that row.
        pending: list[tuple[int, dict[int, int]]] = [(start, {})]
        while pending:
            expected_index, path = pending.pop()
            neighbors = [actual_index for actual_index in unvisited if is_close(expected_index, actual_index)]
            if unmatched := [actual_index for actual_index in neighbors if actual_index not in matching]:
                matching |= {**path, unmatched[0]: expected_index}
                unvisited = set(range(len(actual)))
                break
            unvisited.difference_update(neighbors)
            pending += [
                (matching[actual_index], {**path, actual_index: expected_index}) for actual_index in neighbors
            ]
    return matching
