"""Generates random streams, as CSV files for Nestream and as tables for DuckDB."""

import duckdb
import numpy as np
import pyarrow as pa
import pyarrow.csv
from support.differential_expressions import STRING_VALUES

STREAM_NAMES = ("one", "two")
COLUMNS = {"k": "int", "n": "int", "u": "unsigned", "x": "float", "s": "text", "b": "bool"}

_COLUMN_DEFINITIONS = {
    "one": "t UINT64 NOT NULL, k INT32 NOT NULL, n INT64, u UINT8, x FLOAT64, s VARSIZED, b BOOLEAN",
    "two": "t UINT64 NOT NULL, k INT64, n INT8, u UINT64 NOT NULL, x FLOAT64 NOT NULL, s VARSIZED, b BOOLEAN",
}
_NULLABLE_COLUMNS = {"one": "nuxsb", "two": "knsb"}
# Shared, because opening a database is slower than most examples. Temporary tables are per cursor.
_DATABASE = duckdb.connect(config={"threads": 1})


class StreamDataset:
    """The input streams of one test case. `tables` maps each stream name to one table per input file."""

    def __init__(self, data_directory, tables, column_definitions=_COLUMN_DEFINITIONS, glob_streams=()):
        """Writes `tables` as CSV files to `data_directory`, and loads the same rows into DuckDB.

        `column_definitions` maps each stream to its SQL columns. A stream in `glob_streams` has one physical
        source with a glob pattern; any other stream has one per file.
        """
        self._column_definitions, self._files = column_definitions, []
        self._cursor = _DATABASE.cursor()
        for stream, file_tables in tables.items():
            paths = [data_directory / f"{stream}-{index}.csv" for index in range(len(file_tables))]
            for file_table, path in zip(file_tables, paths, strict=True):
                pyarrow.csv.write_csv(file_table, path, pyarrow.csv.WriteOptions(include_header=False))
            pattern = data_directory / f"{stream}-[0-{len(file_tables) - 1}].csv"
            self._files += [(stream, path) for path in ([pattern] if stream in glob_streams else paths)]
            stream_rows = pa.concat_tables(
                file_table.append_column(
                    "max_timestamp", pa.array(np.maximum.accumulate(file_table["t"].to_numpy()))
                )
                for file_table in file_tables
            )
            self._cursor.register("stream_rows", stream_rows)
            self._cursor.execute(f"CREATE TEMPORARY TABLE {stream} AS FROM stream_rows")

    @staticmethod
    def generate_random(
        random,
        data_directory,
        *,
        max_disorder=0,
        row_counts=(0, 1, 8, 25, 25),
        time_spans=(30, 100, 300),
        key_count=3,
    ):
        """Returns a random dataset, written to `data_directory` as one to three files per stream.

        No timestamp is more than `max_disorder` ms behind an earlier timestamp of its file. Each file's row
        count is chosen from `row_counts`, and the dataset's duration in ms from `time_spans`. The key column
        `k` is in `range(-1, key_count)`.
        """
        rng = np.random.default_rng(random.getrandbits(32))
        start_time = random.choice([0, 0, 1_700_000_000_003])
        time_range = (start_time, start_time + random.choice(time_spans))
        return StreamDataset(
            data_directory,
            {
                stream: [
                    _generate_table(
                        rng,
                        _NULLABLE_COLUMNS[stream],
                        random.choice(row_counts),
                        time_range,
                        key_count,
                        max_disorder,
                    )
                    for _ in range(random.randint(1, 3))
                ]
                for stream in STREAM_NAMES
            },
            glob_streams=[stream for stream in STREAM_NAMES if random.random() < 0.4],
        )

    def get_declarations(self, hosts):
        """Returns the CREATE statements, with the physical sources assigned to `hosts` round-robin."""
        logical_sources = [
            f"CREATE LOGICAL SOURCE {stream} ({columns});"
            for stream, columns in self._column_definitions.items()
        ]
        physical_sources = [
            f"CREATE PHYSICAL SOURCE FOR {stream} TYPE File"
            f""" SET ('{path}' AS "SOURCE".FILE_PATH, '{hosts[index % len(hosts)]}' AS "SOURCE"."HOST");"""
            for index, (stream, path) in enumerate(self._files)
        ]
        return "\n".join(logical_sources + physical_sources)

    def compute_expected(self, duckdb_query, rounded_columns=()):
        """Stores the result of `duckdb_query` in the table `expected`, and returns its row count.

        `find_mismatches` compares the columns in `rounded_columns` to six significant digits.
        """
        self._cursor.execute(f"CREATE OR REPLACE TEMPORARY TABLE expected AS {duckdb_query}")
        self._select_list = ", ".join(
            # The irrational factors move round values away from the rounding boundaries of printf.
            f"printf('%.6g', {name} * pi() + exp(1))" if name in rounded_columns else name
            for name in self._cursor.table("expected").columns
        )
        return len(self._cursor.table("expected"))

    def find_mismatches(self, actual):
        """Compares the Arrow table `actual` with the result of the last `compute_expected` call.

        Returns up to five rows prefixed with "missing", and up to five prefixed with "unexpected".
        """
        self._cursor.register("actual", actual)
        expected, actual = (f"SELECT {self._select_list} FROM {table}" for table in ("expected", "actual"))
        return self._cursor.execute(
            f"(SELECT 'missing', * FROM ({expected} EXCEPT ALL {actual}) LIMIT 5) UNION ALL"
            f" (SELECT 'unexpected', * FROM ({actual} EXCEPT ALL {expected}) LIMIT 5)"
        ).fetchall()


def _generate_table(rng, nullable_columns, row_count, time_range, key_count, max_disorder):
    draw_integers = rng.integers
    values = {
        "t": np.sort(draw_integers(*time_range, row_count)) + draw_integers(0, max_disorder + 1, row_count),
        "k": draw_integers(-1, key_count, row_count),
        "n": draw_integers(-4, 9, row_count),
        "u": draw_integers(0, 5, row_count),
        "x": draw_integers(-12, 13, row_count) / 4,
        "s": np.array(STRING_VALUES)[draw_integers(0, len(STRING_VALUES), row_count)],
        "b": draw_integers(0, 2, row_count) == 1,
    }
    null_masks = {name: rng.random(row_count) < rng.choice([0, 0.1, 0.3, 0.9]) for name in nullable_columns}
    return pa.table({name: pa.array(column, mask=null_masks.get(name)) for name, column in values.items()})
