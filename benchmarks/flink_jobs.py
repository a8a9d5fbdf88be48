"""Runs one Flink job per JSON line of standard input, and prints its runtime in seconds.

This script runs in Flink's virtual environment.
"""

from __future__ import annotations

import json
import os
import sys

from pyflink.common import Configuration
from pyflink.table import EnvironmentSettings, TableEnvironment

_LOOPBACK = ("rest.bind-address", "jobmanager.bind-host", "taskmanager.bind-host", "taskmanager.host")
_SETTINGS = {
    "parallelism.default": str(os.cpu_count()),
    "pipeline.object-reuse": "true",
    "state.backend.type": "hashmap",
    "table.local-time-zone": "UTC",
    "table.optimizer.agg-phase-strategy": "AUTO",
    "taskmanager.memory.managed.size": "1g",
    **dict.fromkeys(_LOOPBACK, "127.0.0.1"),
}
_MILLISECONDS = "CAST(TIMESTAMPDIFF(SECOND, TIMESTAMP '1970-01-01 00:00:00', w) AS BIGINT) * 1000 AS w"


def run_job(tables: list[str], query: str, output_directory: str | None) -> float:
    configuration = Configuration()
    for key, value in _SETTINGS.items():
        configuration.set_string(key, value)
    settings = EnvironmentSettings.new_instance().in_streaming_mode().with_configuration(configuration)
    flink = TableEnvironment.create(settings.build())
    for table in tables:
        flink.execute_sql(table)
    sink = "'connector' = 'blackhole'"
    if output_directory:
        names = flink.sql_query(query).get_resolved_schema().get_column_names()
        query = f"SELECT {', '.join(_MILLISECONDS if name == 'w' else name for name in names)} FROM ({query})"
        sink = (
            f"'connector' = 'filesystem', 'path' = {output_directory}, "
            "'format' = 'csv', 'csv.null-literal' = ''"
        )
    job = flink.execute_sql(f"CREATE TABLE results WITH ({sink}) AS {query}").get_job_client()
    return float(job.get_job_execution_result().result().get_net_runtime() / 1000)


if __name__ == "__main__":
    # The JVM inherits standard output, and must not write between the responses.
    responses = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    os.environ["JVM_ARGS"] = "-Xms8g -Xmx12g -XX:+UseParallelGC"
    for line in sys.stdin:
        print(run_job(**json.loads(line)), file=responses, flush=True)
