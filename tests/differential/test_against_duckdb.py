"""Compares random queries over random streams with DuckDB, under random run configurations."""

import numpy as np
import pytest
from support.differential_checks import assert_matches_duckdb, compute_expected_rows, differential_test
from support.differential_data import StreamDataset
from support.differential_queries import JOIN_KINDS, QueryGenerator
from support.run_configs import BLOCK_BYTES, DISABLED_RULES, MINIMAL_BUFFERS, THREADS, TOPOLOGIES, RunConfig

from nes_core.errors import Code, NesError
from nes_worker.operators.aggregate.panes import PaneTable


def generate_out_of_order_case(random, data_directory, **dataset_options):
    """Returns a random dataset, and a `QueryGenerator` whose watermark delay covers the dataset's disorder.

    `dataset_options` are passed to `StreamDataset.generate_random`.
    """
    max_disorder = random.choice([0, 0, 5, 40])
    dataset = StreamDataset.generate_random(
        random, data_directory, max_disorder=max_disorder, **dataset_options
    )
    return dataset, QueryGenerator(random, min_watermark_delay=max_disorder)


@differential_test(0.4)
def test_projections_and_filters_match_duckdb(data_directory, random):
    dataset, generator = generate_out_of_order_case(random, data_directory)
    assert_matches_duckdb(dataset, generator.generate_select(1), RunConfig.generate_random(random))


@differential_test(0.5)
def test_window_aggregates_match_duckdb(data_directory, random):
    dataset, generator = generate_out_of_order_case(random, data_directory)
    assert_matches_duckdb(dataset, generator.generate_aggregate(1), RunConfig.generate_random(random))


@pytest.mark.parametrize("join_kind", JOIN_KINDS)
@differential_test(0.12)
def test_window_joins_match_duckdb(data_directory, join_kind, random):
    dataset, generator = generate_out_of_order_case(random, data_directory)
    assert_matches_duckdb(
        dataset, generator.generate_join(1, join_kind=join_kind), RunConfig.generate_random(random)
    )


@differential_test(0.4)
def test_nested_operators_match_duckdb(data_directory, random):
    dataset, generator = generate_out_of_order_case(random, data_directory)
    assert_matches_duckdb(
        dataset, generator.generate_compound(random.choice([2, 2, 3])), RunConfig.generate_random(random)
    )


@differential_test(0.04)
def test_result_is_independent_of_run_config(data_directory, random):
    dataset, generator = generate_out_of_order_case(random, data_directory)
    override_sets = (
        {BLOCK_BYTES: "64"},
        {BLOCK_BYTES: "200", THREADS: "8"},
        MINIMAL_BUFFERS,
        {DISABLED_RULES: "all"},
    )
    configs = [RunConfig(overrides=overrides) for overrides in override_sets] + [
        RunConfig(name) for name in TOPOLOGIES
    ]
    assert_matches_duckdb(dataset, generator.generate_compound(2), *configs)


@differential_test(0.05)
def test_results_match_duckdb_beyond_initial_capacities(data_directory, random):
    dataset, generator = generate_out_of_order_case(
        random, data_directory, row_counts=(3000, 9000), time_spans=(5000, 50_000), key_count=2000
    )
    relation = random.choice([generator.generate_aggregate, generator.generate_join])(1)
    assert_matches_duckdb(
        dataset, relation, RunConfig.generate_random(random, block_bytes=(4096, 30_000, 1 << 20))
    )


@differential_test(0.2)
def test_dropped_late_rows_are_independent_of_run_config(data_directory, random):
    dataset = StreamDataset.generate_random(random, data_directory, max_disorder=25)
    generator = QueryGenerator(random, drops_late_rows=True)
    relation = random.choice([generator.generate_aggregate, generator.generate_join])(random.choice([1, 2]))
    assert_matches_duckdb(
        dataset, relation, RunConfig.generate_random(random).with_overrides({"sql.late_rows": "DROP"})
    )


@differential_test(0.2)
def test_late_rows_yield_exact_result_or_windowing_error(data_directory, random):
    dataset = StreamDataset.generate_random(random, data_directory, max_disorder=8)
    generator = QueryGenerator(random)
    relation = random.choice([generator.generate_aggregate, generator.generate_join])(random.choice([1, 2]))
    try:
        assert_matches_duckdb(dataset, relation, RunConfig.generate_random(random))
    except NesError as error:
        assert error.code is Code.WindowingError


@differential_test(0.1)
def test_limit_returns_subset_with_requested_row_count(data_directory, random):
    dataset, generator = generate_out_of_order_case(random, data_directory)
    relation, limit = generator.generate_compound(2), random.choice([0, 1, 7, 50])
    expected_count = compute_expected_rows(dataset, relation)
    rows = RunConfig.generate_random(random).run_query(dataset, f"{relation.query.sql} LIMIT {limit};")
    assert len(rows) == min(expected_count, limit)
    assert [row for row in dataset.find_mismatches(rows) if row[0] == "unexpected"] == []


def test_comparison_detects_injected_operator_bug(data_directory, monkeypatch):
    remove_panes = PaneTable.remove_panes_before

    def drop_first_group(table, timestamp):
        return [
            partials.take_rows(np.arange(1, len(partials))) for partials in remove_panes(table, timestamp)
        ]

    monkeypatch.setattr(PaneTable, "remove_panes_before", drop_first_group)
    with pytest.raises(AssertionError, match="missing"):
        test_window_aggregates_match_duckdb(data_directory)
