"""A rate-limited query with a known result, for tests that inject faults while it runs."""

from nes_systest.distributed import wait_until

SOURCE, SINK = "source-node:8080", "sink-node:8080"


class CountingQuery:
    """A query that sums the integers in `range(row_count)` in tumbling windows of ten rows.

    The query generates `rate` rows per second, and writes the sums to the shared file `{name}.csv`.
    """

    def __init__(self, cluster, row_count=6000, rate=6000, name="sums"):
        self.output = cluster.shared / f"{name}.csv"
        self.expected = [f"{start},{10 * start + 45}" for start in range(0, row_count, 10)]
        self.sql = f"""
            SELECT start, SUM(n) AS total FROM Generator(
                'SEQUENCE UINT64 0 {row_count} 1' AS SOURCE.GENERATOR_SCHEMA,
                'ONE' AS SOURCE.STOP_GENERATOR_WHEN_SEQUENCE_FINISHES,
                'emit_rate {rate}' AS SOURCE.GENERATOR_RATE_CONFIG,
                SCHEMA(n UINT64 NOT NULL) AS SOURCE.SCHEMA)
            WINDOW TUMBLING(n, SIZE 10 MS) INTO File('{self.output}' AS SINK.FILE_PATH)"""

    def read_rows(self):
        return self.output.read_text().splitlines()[1:] if self.output.exists() else []

    def wait_for_rows(self, row_count, run):
        """Waits until `output` has `row_count` rows, and asserts that the process `run` is running."""
        wait_until(lambda: len(self.read_rows()) >= row_count or not run.running)
        assert run.running, run.log
