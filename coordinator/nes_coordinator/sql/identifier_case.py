"""Recovers the original letter case of a query's identifiers, which are folded to upper case."""

from __future__ import annotations

from collections.abc import Iterator

from nes_coordinator.sql import ast


def get_alias_spellings(query: ast.QueryWithSink) -> dict[str, str]:
    """Maps each case-folded column alias in `query` to its original text. Outer aliases take precedence."""
    spellings: dict[str, str] = {}
    for node in ast.iter_nodes([query.body]):
        if isinstance(node, ast.SelectItem | ast.Aliased):
            for name in node.columns if isinstance(node, ast.Aliased) else filter(None, [node.alias]):
                spellings.setdefault(name.text, name.original_text or name.text)
    return spellings


def find_unquoted_columns(query: ast.QueryWithSink) -> Iterator[ast.Identifier]:
    """Yields the unquoted names of the column references in `query`."""
    for node in ast.iter_nodes([query.body]):
        if isinstance(node, ast.ColumnReference) and not node.name.quoted:
            yield node.name
