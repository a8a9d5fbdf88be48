"""Tests that a query whose input file changes returns the original rows or fails with error 4002."""

import gzip
import io
import os
import random
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from support.connectors import parse_schema
from support.files import stream_rows
from support.queries import format_file_source, iter_first_column

from nes_coordinator.sql import parse_statement
from nes_core.connectors.file import FileSource
from nes_core.connectors.protocols import RestoreContext
from nes_core.connectors.registry import open_connector
from nes_core.errors import NesError, SourceLocation
from nes_systest.connectors.drivers import create_context
from nes_worker.formats.parquet import reader as parquet_reader
from nestream.session import Session

SCHEMA = parse_schema("N INT64")
# Random 10-digit values, so that a gzip file requires several reads, and a truncated value is detectable.
VALUES = random.Random(0).sample(range(10**9, 2 * 10**9), 20_000)
OTHER_VALUES = VALUES[::-1]
FILE_NAMES = ["in.csv", "in.csv.gz", "in.parquet"]
BACKPRESSURE_SETTINGS = {
    "worker.default_query_execution.operator_buffer_size": "1024",
    "worker.network.max_unacknowledged_bytes": "1024",
}
"""Settings under which backpressure blocks a query after a few kilobytes of unread results."""


@pytest.fixture(autouse=True)
def use_small_row_groups(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(parquet_reader, "_MIN_READ_ROWS", 1)


def encode_values(name, values):
    if name.endswith(".parquet"):
        options = {"row_group_size": 1000, "compression": "none", "use_dictionary": False}
        pq.write_table(pa.table({"n": values}), buffer := io.BytesIO(), **options)
        return buffer.getvalue()
    text = "".join(f"{value}\n" for value in values).encode()
    return gzip.compress(text, compresslevel=0) if name.endswith(".gz") else text


def create_input(name, values=VALUES):
    """Writes `values` to the file `name` and sets its mtime to 0.

    A later write therefore changes the mtime, even if the timestamp resolution is coarse.
    """
    Path(name).write_bytes(encode_values(name, values))
    os.utime(name, (0, 0))


def append_bytes(name, data):
    with Path(name).open("ab") as file:
        file.write(data)


def truncate_to_zero(name):
    os.truncate(name, 0)


def truncate_file(name):
    os.truncate(name, Path(name).stat().st_size - 5)


def rewrite_with_longer_content(name):
    Path(name).write_bytes(encode_values(name, OTHER_VALUES * 2))


def overwrite_one_byte(name):
    with Path(name).open("r+b") as file:
        file.seek(Path(name).stat().st_size // 2 + 1)
        file.write(b"0")


def rewrite_with_old_timestamp(name):
    create_input(name, OTHER_VALUES)


def replace_file(name):
    create_input(f"new-{name}", OTHER_VALUES)
    Path(f"new-{name}").replace(name)


def rename_file(name):
    Path(name).rename("renamed")


def open_row_stream(path):
    """Returns a generator of the rows of `path`, with the first row already consumed."""
    rows = stream_rows(path, SCHEMA, block_bytes=1000)
    assert next(rows) == (VALUES[0],)
    return rows


def assert_fails_after_original_rows(rows, name):
    delivered = []
    with pytest.raises(NesError, match=rf"4002.*{name} was .* while the query read it"):
        for (value,) in rows:
            delivered.append(value)
    assert delivered == VALUES[1 : len(delivered) + 1]


@pytest.mark.parametrize("pattern", ["", "*"], ids=["single", "pattern"])
@pytest.mark.parametrize("name", FILE_NAMES)
@pytest.mark.parametrize(
    "change",
    [
        truncate_to_zero,
        truncate_file,
        rewrite_with_longer_content,
        overwrite_one_byte,
        rewrite_with_old_timestamp,
    ],
)
def test_modified_input_fails_without_emitting_modified_rows(name, pattern, change):
    create_input(name)
    rows = open_row_stream(pattern + name)
    change(name)
    assert_fails_after_original_rows(rows, name)


@pytest.mark.parametrize("name", ["in.csv", "in.csv.gz"])
@pytest.mark.parametrize("change", [replace_file, rename_file, os.unlink])
def test_open_file_returns_original_rows_after_unlink_or_rename(name, change):
    create_input(name)
    rows = open_row_stream(name)
    change(name)
    assert [value for (value,) in rows] == VALUES[1:]


@pytest.mark.parametrize("path", ["*in.csv", "*in.csv.gz", "in.parquet"])
@pytest.mark.parametrize("change", [replace_file, rename_file, os.unlink])
def test_reopened_file_fails_after_unlink_or_rename(path, change):
    create_input(name := path.lstrip("*"))
    rows = open_row_stream(path)
    change(name)
    assert_fails_after_original_rows(rows, name)


def test_streamed_parquet_file_fails_when_truncated(monkeypatch):
    monkeypatch.setattr(parquet_reader, "_MAX_LAZY_BYTES", 0)
    create_input("in.parquet")
    rows = open_row_stream("in.parquet")
    truncate_file("in.parquet")
    assert_fails_after_original_rows(rows, "in.parquet")


@pytest.mark.parametrize("path", ["in.csv", "*in.csv", "in.csv.gz"])
def test_appended_records_are_ignored(path):
    create_input(name := path.lstrip("*"))
    rows = open_row_stream(path)
    append_bytes(name, encode_values(name, [1, 2]) + b"3")
    assert [value for (value,) in rows] == VALUES[1:]


def test_record_completed_after_open_is_read_to_delimiter():
    Path("in.csv").write_bytes(encode_values("in.csv", VALUES) + b"12")
    rows = open_row_stream("in.csv")
    append_bytes("in.csv", b"34\n56")
    assert [value for (value,) in rows] == [*VALUES[1:], 1234]


@pytest.mark.parametrize(("name", "encode"), [("in.csv", bytes), ("in.csv.gz", gzip.compress)])
def test_incomplete_last_record_fails_after_append(name, encode):
    Path(name).write_bytes(encode_values(name, VALUES) + encode(b"12"))
    rows = open_row_stream(name)
    append_bytes(name, encode(b"34"))
    with pytest.raises(NesError, match=r"4002.*ends in an incomplete record"):
        list(rows)


def start_union_of_two_scans(session):
    create_input("in.csv")
    sql = (
        f"SELECT * FROM {format_file_source('in.csv')} UNION ALL SELECT * FROM {format_file_source('in.csv')}"
    )
    return iter_first_column(session.execute(parse_statement(sql, SourceLocation("q.sql", 1, 1))))


@pytest.mark.parametrize("change", [lambda name: append_bytes(name, b"1\n"), replace_file])
def test_two_scans_of_one_file_return_same_rows(change):
    with Session(overrides=BACKPRESSURE_SETTINGS) as session:
        values = start_union_of_two_scans(session)
        change("in.csv")
        assert sorted(values) == sorted(VALUES * 2)


def test_query_with_two_scans_fails_when_file_is_rewritten():
    with (
        Session(overrides=BACKPRESSURE_SETTINGS) as session,
        pytest.raises(NesError, match=r"4002.*in\.csv was"),
    ):
        values = start_union_of_two_scans(session)
        rewrite_with_longer_content("in.csv")
        list(values)


def open_with_checkpoints(name, position=None):
    options = FileSource(file_path=name)
    return closing(
        open_connector(options, create_context(options, RestoreContext("job", position and {"": position})))
    )


@pytest.mark.parametrize("name", ["in.csv", "in.csv.gz"])
def test_position_does_not_advance_after_truncation(name):
    create_input(name)
    buffer = memoryview(bytearray(100_000))
    with open_with_checkpoints(name) as reader:
        reader.read_into(buffer)
        position = reader.position()
        truncate_file(name)
        with pytest.raises(NesError, match=r"4002.*was truncated"):
            reader.read_into(buffer)
        assert reader.position() == position


def test_restore_rejects_truncation_within_record_but_not_at_boundary():
    create_input("in.csv")
    buffer = memoryview(bytearray(11))
    with open_with_checkpoints("in.csv") as reader:
        reader.read_into(buffer)
        position = reader.position()
    truncate_file("in.csv")
    with pytest.raises(NesError, match=r"5100.*in\.csv was truncated.*incomplete record"):
        open_with_checkpoints("in.csv", position)
    create_input("in.csv", VALUES[:2])
    with open_with_checkpoints("in.csv", position) as reader:
        assert int(buffer[: reader.read_into(buffer)].tobytes()) == VALUES[1]


@pytest.mark.parametrize("new_values", [OTHER_VALUES[:10], OTHER_VALUES], ids=["shorter", "longer"])
def test_followed_file_drops_incomplete_record_after_rewrite(new_values):
    Path("in.csv").write_bytes(encode_values("in.csv", VALUES[:100]) + b"12")
    with closing(stream_rows("in.csv", SCHEMA, follow=True)) as rows:
        assert [next(rows)[0] for _ in range(100)] == VALUES[:100]
        create_input("in.csv", new_values)
        assert [next(rows)[0] for _ in new_values] == new_values


def test_stdin_reads_proc_file_with_zero_size():
    command = [sys.executable, "-m", "nestream", "run", "-c", "SELECT * FROM '-'"]
    with Path("/proc/vmstat").open("rb") as file:
        result = subprocess.run(command, stdin=file, capture_output=True, timeout=120)
    assert b"pgfault" in result.stdout, result.stderr


def test_stdin_fails_when_redirected_file_is_truncated():
    create_input("in.csv", VALUES * 10)
    Path("q.sql").write_text(f"SELECT * FROM {format_file_source('-')}")
    settings = [f"--set={key}={value}" for key, value in BACKPRESSURE_SETTINGS.items()]
    command = [sys.executable, "-m", "nestream", "run", "q.sql", *settings]
    with (
        Path("in.csv").open("rb") as file,
        subprocess.Popen(command, stdin=file, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process,
    ):
        # Backpressure from the unread stdout pipe blocks the query long before the end of its input.
        assert process.stdout.read(100)
        truncate_file("in.csv")
        _, stderr = process.communicate(timeout=60)
    assert b"standard input was truncated" in stderr
    assert process.returncode == 1
