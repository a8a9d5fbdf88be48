"""Casts a mock to the schema of the source or model that it replaces."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from nes_coordinator.project.compiler import ParsedQuery, quote_identifier
from nes_coordinator.sql.ast import Identifier
from nes_core.errors import Code, NesError, format_suggestion
from nes_core.expressions import Value
from nes_core.types import Field, Schema
from nes_systest.modeltest.definitions import Cte
from nes_systest.modeltest.nestream.rows import RowValues, convert_value_losslessly, format_value


def match_columns(
    cte: Cte, cte_schema: Schema, relation: str, relation_schema: Schema
) -> list[tuple[Field, Field]]:
    """Returns each column of `cte_schema` paired with the column of the same name in `relation_schema`.

    Raises a `NesError` at `cte` if a column is duplicated or does not exist in the relation `relation`.
    """
    pairs: dict[str, tuple[Field, Field]] = {}
    for column in cte_schema:
        matching_names = Identifier(column.name).resolve_candidates(relation_schema.names)
        if len(matching_names) != 1:
            hint = (
                format_suggestion(column.name, relation_schema.names)
                or f"; name each with AS, as one of {', '.join(relation_schema.names)}"
            )
            message = f'"{relation}" has no column "{column.name}"{hint}'
            raise NesError(Code.CannotInferSchema, message, cte.location)
        if matching_names[0] in pairs:
            raise NesError(
                Code.CannotInferSchema, f'{cte.name} has "{matching_names[0]}" twice', cte.location
            )
        pairs[matching_names[0]] = column, relation_schema[matching_names[0]]
    return list(pairs.values())


@dataclass(frozen=True)
class Mock:
    cte: Cte
    relation_schema: Schema
    columns_by_name: Mapping[str, Field]
    """The columns of the mock's CTE, keyed by the name of the matching column in `relation_schema`."""

    @staticmethod
    def from_cte(cte: Cte, cte_schema: Schema, relation: str, relation_schema: Schema) -> Mock:
        return Mock(
            cte,
            relation_schema,
            {
                relation_column.name: mock_column
                for mock_column, relation_column in match_columns(cte, cte_schema, relation, relation_schema)
            },
        )

    def build_typed_query(self) -> ParsedQuery:
        """Returns a query that casts the mock's rows to `relation_schema`. Omitted columns are NULL."""
        # A column name with a dot is the text of an unnamed expression, which no query can reference.
        items = (
            f"{self._build_cast(column)} AS {quote_identifier(column.name)}"
            for column in self.relation_schema
            if "." not in column.name
        )
        return ParsedQuery.parse_generated_sql(
            f"SELECT {', '.join(items)} FROM {quote_identifier(self.cte.name)}", self.cte.location
        )

    def require_columns(self, columns: Iterable[str], consumer: str) -> None:
        if missing := sorted(set(columns) - self.columns_by_name.keys()):
            column_list = ", ".join(str(self.relation_schema[name]) for name in missing)
            message = f"{self.cte.name} lacks columns that {consumer} reads: {column_list}"
            raise NesError(Code.CannotInferSchema, message, self.cte.location)

    def validate_rows(self, rows: Iterable[RowValues]) -> None:
        """Raises if a value in `rows` violates the type or nullability of its column in `relation_schema`."""
        for row in rows:
            for name, mock_column in self.columns_by_name.items():
                if not _is_representable(row[mock_column.name], column := self.relation_schema[name]):
                    value = format_value(row[mock_column.name], mock_column.type)
                    message = f"{self.cte.name} has the value {value}, which does not fit {column}"
                    raise NesError(Code.CannotInferSchema, message, self.cte.location)

    def _build_cast(self, column: Field) -> str:
        mock_column = self.columns_by_name.get(column.name)
        return f"CAST({quote_identifier(mock_column.name) if mock_column else 'NULL'} AS {column.type})"


def _is_representable(value: Value, column: Field) -> bool:
    if value is None:
        return column.nullable
    # Rounding to the nearest float is allowed, since a source rounds its input in the same way.
    is_rounded = column.type.is_float and not isinstance(value, bytes)
    return is_rounded or convert_value_losslessly(value, column.type) is not None
