"""Matches the columns of a query to the column names that a sink or a UNION expects."""

from __future__ import annotations

from collections.abc import Collection, Sequence

from nes_coordinator.binder.scope import NameOrigin, Scope, ScopeColumn


def match_columns(
    expected_names: Sequence[str], scope: Scope, named_origins: Collection[NameOrigin]
) -> dict[str, ScopeColumn]:
    """Maps each of `expected_names` to its matching column in `scope`, omitting unmatched names.

    Columns whose name origin is in `named_origins` match by name: exactly, or else ignoring case. The
    remaining columns with generated names then match the remaining names by position.
    """
    unmatched_columns = dict(enumerate(scope))
    matched: dict[str, ScopeColumn] = {}
    for fold in (str, str.upper):
        indices_by_name = {
            fold(column.name): index
            for index, column in unmatched_columns.items()
            if column.name_origin in named_origins
        }
        for name in expected_names:
            if name not in matched and fold(name) in indices_by_name:
                matched[name] = unmatched_columns.pop(indices_by_name.pop(fold(name)))
    missing_names = [name for name in expected_names if name not in matched]
    unnamed = [
        column for column in unmatched_columns.values() if column.name_origin is not NameOrigin.EXPLICIT
    ]
    return matched | dict(zip(missing_names, unnamed, strict=False))


def describe_mismatches(
    expected_names: Sequence[str], scope: Scope, matched: dict[str, ScopeColumn]
) -> list[str]:
    """Returns a message for each expected name and each column of `scope` that is not in `matched`."""
    matched_names = {column.name for column in matched.values()}
    extra = [column.name for column in scope if column.name not in matched_names]
    missing = [name for name in expected_names if name not in matched]
    if len(missing) == len(extra) == 1:
        return [f'it has "{extra[0]}" instead of "{missing[0]}" (rename it with AS)']
    return [
        *(f'"{name}" is missing (select it, or rename a column with AS)' for name in missing),
        *(f'"{name}" is unexpected (remove it, or rename it)' for name in extra),
    ]


def summarize_mismatches(mismatches: Sequence[str], max_count: int = 5) -> str:
    remainder = [f"and {len(mismatches) - max_count} more"] if len(mismatches) > max_count else []
    return "; ".join([*mismatches[:max_count], *remainder])
