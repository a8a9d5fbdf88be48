"""Tests that a query returns the correct result after repeated crashes and checkpoint restores."""

import tempfile
from collections import Counter
from pathlib import Path
from random import Random

import pyarrow.csv
import pytest
from hypothesis import note
from support.differential_checks import compute_expected_rows, differential_test
from support.differential_data import StreamDataset
from support.differential_queries import QueryGenerator
from support.run_configs import BLOCK_BYTES, RunConfig, to_string_schema

from nes_coordinator.checkpoints.storage import CheckpointStorage
from nes_core.errors import Code, NesError
from nes_worker.operators.aggregate.operator import WindowAggregateOperator
from nes_worker.runtime.sources.reader import SourceReader
from nes_worker.runtime.stream_element import StreamElement

CRASH_COUNT = 6
LATENESS_SETTINGS = {"sql.late_rows": "DROP", "sql.max_time_jump_ms": "45"}


def run_query_with_crashes(random, dataset, sql, config, data_directory):
    """Runs `sql` over `dataset` under `config`, and returns the output as an Arrow table.

    Injects up to `CRASH_COUNT` crashes into `save_checkpoint`, and restarts the query after each crash.
    """
    data_directory = Path(tempfile.mkdtemp(dir=data_directory))
    save_checkpoint = CheckpointStorage.save_checkpoint
    poll_reader = SourceReader.poll
    blocks_per_checkpoint, block_counts = random.choice([1, 3, 8]), Counter()
    saves_before_crash = [random.randint(1, 3) for _ in range(CRASH_COUNT)]

    def save_or_crash(*arguments):
        if saves_before_crash and not saves_before_crash[0]:
            saves_before_crash.pop(0)
            raise NesError(Code.TestException, "crash")
        if saves_before_crash:
            saves_before_crash[0] -= 1
        save_checkpoint(*arguments)

    def poll_in_lockstep(reader):
        """Polls `reader`, limited to `blocks_per_checkpoint` blocks per checkpoint while crashes are pending.

        The limit prevents the input from ending before all crashes have occurred.
        """
        checkpoint_id = reader._snapshot_coordinator.current_checkpoint_id
        if saves_before_crash and block_counts[reader] >= blocks_per_checkpoint * checkpoint_id:
            return (
                StreamElement(barrier=barrier) if (barrier := reader.offset_tracker.poll_barrier()) else None
            )
        block_counts[reader] += not (element := poll_reader(reader)).barrier
        return element

    query = f"{sql} INTO File('{data_directory / 'out.csv'}' AS SINK.FILE_PATH);"
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(CheckpointStorage, "save_checkpoint", save_or_crash)
        patch.setattr(SourceReader, "poll", poll_in_lockstep)
        while True:
            try:
                with config.start_query(
                    dataset, query, checkpoint_dir=data_directory, checkpoint_interval=1e-4
                ) as query_handle:
                    query_handle.wait()
                    return read_output(data_directory / "out.csv", to_string_schema(query_handle.schema))
            except NesError as error:
                if error.code is not Code.TestException:
                    raise


def read_output(path, schema):
    return pyarrow.csv.read_csv(
        path,
        parse_options=pyarrow.csv.ParseOptions(newlines_in_values=True),
        convert_options=pyarrow.csv.ConvertOptions(
            column_types=schema, null_values=[""], strings_can_be_null=True, quoted_strings_can_be_null=False
        ),
    )


@differential_test(0.2)
def test_random_queries_match_duckdb_after_restores(data_directory, random):
    max_disorder = random.choice([0, 5, 40])
    dataset = StreamDataset.generate_random(
        random, data_directory, max_disorder=max_disorder, row_counts=(0, 60, 150), time_spans=(300, 2000)
    )
    relation = QueryGenerator(random, min_watermark_delay=max_disorder).generate_compound(
        random.choice([1, 1, 2])
    )
    config = RunConfig.generate_random(random, block_bytes=(64, 200))
    note(config)
    compute_expected_rows(dataset, relation)
    assert not dataset.find_mismatches(
        run_query_with_crashes(random, dataset, relation.query.sql, config, data_directory)
    )


@differential_test(0.1)
def test_limit_values_and_watermark_state_is_restored_after_crashes(data_directory, random):
    dataset = StreamDataset.generate_random(
        random, data_directory, max_disorder=60, row_counts=(150,), time_spans=(3000,)
    )
    sql = random.choice(
        [
            "SELECT start, k, SUM(n) AS n FROM one GROUP BY k WINDOW SLIDING(t, SIZE 50 MS, ADVANCE BY 9 MS)",
            "SELECT 1 AS a, 2 AS b FROM (SELECT * FROM one LIMIT 40) UNION SELECT 3 AS a, 4 AS b FROM two",
            "SELECT k, k AS j FROM one UNION SELECT CAST(7 AS INT32) AS k, CAST(8 AS INT32) AS j",
            "WITH c AS (SELECT start AS w, COUNT(*) AS n FROM one WINDOW TUMBLING(t, SIZE 20 MS))"
            " SELECT * FROM c UNION SELECT * FROM (SELECT * FROM c LIMIT 9)",
        ]
    )
    config = RunConfig.generate_random(random, block_bytes=(64,)).with_overrides(LATENESS_SETTINGS)
    note(f"{sql}\n{config}")
    expected = config.run_query(dataset, f"{sql};")
    actual = run_query_with_crashes(random, dataset, sql, config, data_directory)
    sort_keys = [(name, "ascending") for name in expected.column_names]
    assert actual.sort_by(sort_keys) == expected.sort_by(sort_keys)


def test_comparison_detects_missing_state_restore(data_directory, monkeypatch):
    dataset = StreamDataset.generate_random(Random(1), data_directory, row_counts=(100,))
    dataset.compute_expected("SELECT COUNT(*) AS n, 1 AS one FROM one")
    monkeypatch.setattr(WindowAggregateOperator, "restore_state", lambda self, snapshot: None)
    sql = "SELECT COUNT(*) AS n, 1 AS one FROM one WINDOW TUMBLING(t, SIZE 1000 DAYS)"
    config = RunConfig(overrides={BLOCK_BYTES: "64"})
    assert dataset.find_mismatches(run_query_with_crashes(Random(1), dataset, sql, config, data_directory))
