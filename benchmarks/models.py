"""Times `modeltest` processes on embedded ClickHouse, for generated projects of two sizes."""

from __future__ import annotations

import statistics
import sys
from pathlib import Path

from benchmarks.footprint import time_process
from benchmarks.run import BenchmarkRun
from benchmarks.tables import Table

_MODELS_PER_PIPELINE = 5
"""The number of models in a pipeline, each of which reads the preceding model or the source."""
_TESTS_PER_MODEL = 4

_MODEL = """MODEL (order_by ["id"]);
SELECT id::UInt32 AS id, upper(label)::String AS label, @plus_one("amount")::Decimal(12, 2) AS amount
FROM {relation} WHERE id > 0
"""
_TEST = """TEST (name "{model} from {amount}");
WITH {mock} AS (SELECT 1 AS id, 'a' AS label, {amount} AS amount UNION ALL SELECT 0, 'b', 0),
__expected__{model} AS (SELECT 1 AS id, 'A' AS label, {result} AS amount)
SELECT 1
"""


def measure_modeltest(bench: BenchmarkRun) -> Table:
    table = Table(["Project", "Whole process, s", "Per test, ms"])
    for pipeline_count in 1, max(2, round(bench.scale_by_row_count(100))):
        root = bench.scratch_directory / f"models{pipeline_count}"
        _write_project(root, pipeline_count)
        command = [sys.executable, "-m", "nes_systest.modeltest", "--project-dir", str(root)]
        seconds = statistics.median(time_process(command) for _ in range(bench.repeat_count))
        test_count = pipeline_count * _MODELS_PER_PIPELINE * _TESTS_PER_MODEL
        table.add_row(
            f"{pipeline_count * _MODELS_PER_PIPELINE:,} models, {test_count:,} tests",
            seconds,
            1000 * seconds / test_count,
        )
    return table


def _write_project(root: Path, pipeline_count: int) -> None:
    """Writes a project with `pipeline_count` pipelines to the directory `root`.

    Half of the tests mock the direct input of their model, and half mock the source of the pipeline.
    """
    sources = "".join(f"  - {{name: feed{n}, kind: kafka, topic: feed{n}}}\n" for n in range(pipeline_count))
    files = {
        "streambuild_project.toml": 'name = "generated"\n',
        "sources/feeds.yml": f"sources:\n{sources}",
        "macros/sums.py": "def plus_one(column):\n    return f'({column} + 1)'\n",
    }
    for index in range(pipeline_count):
        relation = f'__source("feed{index}")'
        source_mock = input_mock = f"__source__feed{index}"
        for depth in range(1, _MODELS_PER_PIPELINE + 1):
            model = f"step{index}_{depth}"
            files[f"pipelines/pl__{index}/{model}.sql"] = _MODEL.format(relation=relation)
            mock_depths = [(input_mock, 1), (source_mock, depth)] * (_TESTS_PER_MODEL // 2)
            files[f"tests/{model}.sql"] = "\n".join(
                _TEST.format(model=model, mock=mock, amount=amount, result=amount + steps)
                for amount, (mock, steps) in enumerate(mock_depths)
            )
            relation, input_mock = f'__ref("{model}")', f"__ref__{model}"
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)
