"""Tests that checkpoints written by a release restore in every later release. Never regenerate them.

Each `format-*` directory has a query, its inputs, and the checkpoint and output of a run that was killed in
mid-stream.
"""

import shutil
from pathlib import Path

import pytest
from support.workers import run_command

FLAGS = ["--topology", "topology.yaml", "--set", "sql.max_time_jump_ms=400"]
# The checkpoints were written with all optimizer rules enabled, and with hash joins.
ANOTHER_OPTIMIZER = [
    "--set=default_query_optimization.disabled_rules=all",
    "--set=default_query_optimization.join_strategy=NESTED_LOOP_JOIN",
]


@pytest.mark.parametrize(
    "directory", sorted(Path(__file__).parent.glob("format-*")), ids=lambda path: path.name
)
def test_released_checkpoint_resumes_to_result_of_uninterrupted_run(directory, tmp_path):
    def run_query(name, *flags):
        copy = shutil.copytree(directory, tmp_path / name)
        result = run_command("nestream", "run", "query.sql", *FLAGS, *flags, cwd=copy)
        assert result.returncode == 0, result.stderr
        return sorted((copy / "out.csv").read_text().splitlines()), result.stderr

    resumed, messages = run_query("resumed", "--checkpoint-dir", "checkpoints", *ANOTHER_OPTIMIZER)
    assert "resumes from checkpoint" in messages
    assert resumed == run_query("uninterrupted")[0]
    assert 1 < len((directory / "out.csv").read_text().splitlines()) < len(resumed)
