"""Compares aggregates and joins with DuckDB at the boundary values of each type, to expose precision loss."""

import numpy as np
import pyarrow as pa
import pytest
from support.differential_checks import assert_matches_duckdb, differential_test
from support.differential_data import STREAM_NAMES, StreamDataset
from support.differential_expressions import SqlPair
from support.differential_queries import JOIN_KINDS, Relation, Window
from support.run_configs import RunConfig

from nes_core.errors import Code, NesError
from nes_core.types import DataType, get_common_type
from nes_worker.arrow import NUMPY_TYPES

INTEGER_TYPES = [data_type for data_type in DataType if data_type.is_integer]
FLOAT_TYPES = [DataType.FLOAT32, DataType.FLOAT64]
WINDOWS = (Window(10, 10), Window(10, 3), Window(2, 2))


def list_boundary_values(data_type):
    if data_type.is_float:
        max_value = np.finfo(NUMPY_TYPES[data_type]).max
        return [0.0, -0.0, 0.1, 1, -1, 2**24, 2**53, 2**63, 2**64, max_value, np.inf, -np.inf, np.nan]
    bounds = np.iinfo(NUMPY_TYPES[data_type])
    candidates = [
        sign * 2**bits + step
        for bits in (0, 7, 8, 24, 31, 32, 53, 63, 64)
        for sign in (1, -1)
        for step in (-1, 0, 1)
    ]
    return [value for value in candidates if bounds.min <= value <= bounds.max] + [bounds.min, bounds.max] * 3


def generate_dataset(random, data_directory, data_types):
    """Returns a dataset of two streams with two files each, and the columns `t` (timestamp) and `v`.

    In stream `i`, `v` contains boundary values of `data_types[i]`.
    """

    def generate_table(data_type):
        values = np.array(random.choices(list_boundary_values(data_type), k=20), NUMPY_TYPES[data_type])
        null_mask = np.array([random.random() < 0.1 for _ in values])
        return pa.table({"t": sorted(random.choices(range(40), k=20)), "v": pa.array(values, mask=null_mask)})

    type_by_stream = dict(zip(STREAM_NAMES, data_types, strict=True))
    tables = {
        stream: [generate_table(data_type), generate_table(data_type)]
        for stream, data_type in type_by_stream.items()
    }
    return StreamDataset(
        data_directory,
        tables,
        {stream: f"t UINT64 NOT NULL, v {data_type.name}" for stream, data_type in type_by_stream.items()},
    )


def make_aggregate_relation(window, items, rounded_columns=(), keys=""):
    """Returns a relation that aggregates the stream `one` over `window`, grouped by the SQL list `keys`.

    `items` maps each result column to its aggregate call. The columns in `rounded_columns` are compared
    approximately.
    """
    select_list = SqlPair.join_all(
        ", ",
        [
            SqlPair.from_template("{} AS {}", SqlPair.from_template(template), name)
            for name, template in items.items()
        ],
    )
    from_item = SqlPair(
        f"(SELECT start AS t, {select_list.sql} FROM one {keys and 'GROUP BY'} {keys}"
        f" {window.format_clause('t')})",
        f"(SELECT w AS t, {select_list.duckdb_sql}"
        f" FROM (SELECT w, v FROM {window.format_window_assignment('one')}) GROUP BY w, {keys})",
    )
    return Relation(from_item, {name: "rounded" if name in rounded_columns else "exact" for name in items})


@differential_test(0.15)
def test_aggregates_match_duckdb_on_boundary_values(data_directory, random):
    data_type = random.choice(INTEGER_TYPES + FLOAT_TYPES * 2)
    items = {"low": "MIN(v)", "high": "MAX(v)", "n": "COUNT(v)"}
    if random.random() < 0.5:
        items["different"] = "COUNT(DISTINCT v)"
    if data_type.is_integer:
        items["mean"] = "AVG(v)"
    relation = make_aggregate_relation(random.choice(WINDOWS), items, ["mean"], keys=random.choice(["", "v"]))
    assert_matches_duckdb(
        generate_dataset(random, data_directory, [data_type, data_type]),
        relation,
        RunConfig.generate_random(random),
    )


@differential_test(0.1)
def test_sum_fails_only_if_exact_result_overflows(data_directory, random):
    data_type = random.choice(INTEGER_TYPES + [DataType.INT64, DataType.UINT64] * 4)
    dataset = generate_dataset(random, data_directory, [data_type, data_type])
    config = RunConfig.generate_random(random)
    relation = make_aggregate_relation(
        random.choice([*WINDOWS, Window(1, 9), Window(50, 50)]), {"total": "SUM(v)"}
    )
    sum_type = "BIGINT" if data_type.is_signed else "UBIGINT"
    if dataset.compute_expected(
        f"FROM {relation.from_item.duckdb_sql} WHERE total <> 0 AND TRY_CAST(total AS {sum_type}) IS NULL"
    ):
        with pytest.raises(NesError) as exc_info:
            assert_matches_duckdb(dataset, relation, config)
        assert exc_info.value.code is Code.ArithmeticalError
    else:
        assert_matches_duckdb(dataset, relation, config)


@differential_test(0.25)
def test_join_matches_duckdb_for_mixed_key_types(data_directory, random):
    data_types = random.choices(
        [*INTEGER_TYPES, *FLOAT_TYPES, *FLOAT_TYPES, DataType.INT64, DataType.UINT64], k=2
    )
    window, join_kind = random.choice(WINDOWS), random.choice(JOIN_KINDS)
    common_duckdb_type = {DataType.FLOAT32: "FLOAT", DataType.FLOAT64: "DOUBLE"}.get(
        get_common_type(*data_types), "HUGEINT"
    )
    query_prefix = "SELECT {} AS t, l.v AS a, r.v AS b FROM {} l " + join_kind + " JOIN {} r ON"
    from_item = SqlPair(
        f"({query_prefix.format('start', *STREAM_NAMES)} l.v = r.v {window.format_clause('l.t', 'r.t')})",
        # NaN equals NaN in DuckDB, so the condition excludes NaN keys.
        f"({query_prefix.format('coalesce(l.w, r.w)', *map(window.format_window_assignment, STREAM_NAMES))}"
        f" l.w = r.w AND l.v::{common_duckdb_type} = r.v::{common_duckdb_type} AND NOT isnan(l.v::DOUBLE))",
    )
    assert_matches_duckdb(
        generate_dataset(random, data_directory, data_types),
        Relation(from_item, {"a": "exact", "b": "exact"}),
        RunConfig.generate_random(random),
    )
