"""Planning for queries over registered tables: validation, planner options and the result schema."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping
from functools import partial
from typing import TypeAlias

import pyarrow as pa

from nes_coordinator.binder.lineage import ColumnOrigin, find_column_origins
from nes_coordinator.planner import PlanningOptions
from nes_coordinator.sql.ast import QueryWithSink
from nes_coordinator.sql.identifier_case import find_unquoted_columns, get_alias_spellings
from nes_core.config.settings import Settings
from nes_core.errors import Code, NesError
from nes_core.plan import WINDOW_END, WINDOW_START, ConnectorConfig, Plan, Sink, Source, find_source_columns
from nes_core.types import Field
from nes_worker.arrow import ARROW_TYPES
from nes_worker.formats.arrow_encodings import get_value_type
from nestream.exact_times import preserve_time_precision
from nestream.tables import BoundedTable, InMemorySource
from nestream.times import find_common_temporal_type, get_window_bound_type

TableRegistry: TypeAlias = Mapping[ConnectorConfig, InMemorySource]

_BINARY_TYPE_PREDICATES = (
    pa.types.is_binary,
    pa.types.is_large_binary,
    pa.types.is_binary_view,
    pa.types.is_fixed_size_binary,
)


def find_input_tables(plan: Plan, tables: TableRegistry) -> list[InMemorySource]:
    sources = (node for node in plan.iter_nodes() if isinstance(node, Source))
    return [tables[connector] for source in sources for connector in source.configs if connector in tables]


def _check_column_references(query: QueryWithSink, tables: TableRegistry, plan: Sink) -> None:
    """Raises an error if `plan` reads a column of `tables` whose type is unsupported.

    Also raises if an unquoted name in `query` matches several columns that differ only in letter case.
    """
    for source, names in find_source_columns(plan, set(plan.schema.names)):
        for table in find_input_tables(source, tables):
            if unsupported_columns := [name for name in table.unsupported_columns if name in names]:
                data_type = table.arrow_schema.field(unsupported_columns[0]).type
                type_name = getattr(data_type, "type_name", data_type)
                message = (
                    f'the column "{unsupported_columns[0]}" of "{table.name}" has the type {type_name}, '
                    "which no query can read; select the other columns by name"
                )
                raise NesError(Code.DifferentFieldTypeExpected, message)
    for table in find_input_tables(plan, tables):
        name_counts = Counter(name.upper() for name in table.schema.names)
        for name in find_unquoted_columns(query) if len(name_counts) < len(table.schema) else ():
            if name_counts[name.text] > 1:
                candidates = " or ".join(
                    f'"{each}"' for each in table.schema.names if each.upper() == name.text
                )
                message = f"the column {name.text} is ambiguous: write {candidates}"
                raise NesError(Code.CannotInferSchema, message, name.location)


def create_planning_options(
    query: QueryWithSink, tables: TableRegistry, settings: Settings
) -> PlanningOptions:
    """Returns the plan validation, table statistics and plan rewrite for a `query` over `tables`."""

    def rewrite_plan(plan: Sink) -> Sink:
        returned_fields = plan.schema if plan.config is None else ()
        temporal_outputs = {
            field.name
            for field in returned_fields
            if pa.types.is_temporal(_derive_result_type(plan, field, tables))
        }
        return preserve_time_precision(plan, temporal_outputs, tables, settings)

    has_native_columns = any(table.submillisecond_columns for table in tables.values())
    return PlanningOptions(
        validate_plan=partial(_check_column_references, query, tables),
        table_statistics={
            config: table for config, table in tables.items() if isinstance(table, BoundedTable)
        },
        rewrite_plan=rewrite_plan if has_native_columns else None,
    )


def derive_result_schema(query: QueryWithSink, plan: Sink, tables: TableRegistry) -> pa.Schema:
    """Returns the Arrow schema of the result of `query`, whose bound plan is `plan`.

    The letter case of aliases is preserved. Temporal and binary columns have their original type in `tables`;
    other VARSIZED columns are strings.
    """
    table_column_names = {name for table in find_input_tables(plan, tables) for name in table.schema.names}
    display_names = {
        bound.name: bound.name.lower()
        for bound in (WINDOW_START, WINDOW_END)
        if bound.name not in table_column_names
    }
    display_names |= get_alias_spellings(query)
    names = [display_names.get(name, name) for name in plan.schema.names]
    return pa.schema(
        pa.field(name if names.count(name) == 1 else field.name, _derive_result_type(plan, field, tables))
        for name, field in zip(names, plan.schema, strict=True)
    )


def _derive_result_type(plan: Sink, field: Field, tables: TableRegistry) -> pa.DataType:
    default_type = pa.string() if field.type.is_string else ARROW_TYPES[field.type]
    data_types = [
        _get_original_type(origin, tables) or default_type
        for origin in find_column_origins(plan, field.name) or ()
    ] or [default_type]
    if len(set(data_types)) == 1:
        return data_types[0]
    return find_common_temporal_type(data_types) or default_type


def _get_original_type(origin: ColumnOrigin, tables: TableRegistry) -> pa.DataType | None:
    for table in find_input_tables(origin.source, tables):
        data_type = get_value_type(table.arrow_schema.field(origin.column).type)
        if pa.types.is_temporal(data_type):
            return get_window_bound_type(data_type) if origin.is_windowed else data_type
        if not origin.is_windowed and any(
            predicate(getattr(data_type, "storage_type", data_type)) for predicate in _BINARY_TYPE_PREDICATES
        ):
            return pa.binary()
    return None
