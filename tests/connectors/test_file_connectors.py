"""Tests the File connectors: glob patterns, gzip, standard input, FOLLOW and overwrite protection."""

import gzip
import json
import os
from contextlib import closing
from functools import partial
from pathlib import Path

import psutil
import pytest
from support.connectors import CounterRecorder, open_source, parse_schema, write_rows
from support.files import query_rows, read_rows, stream_rows
from support.queries import format_file_sink, format_file_source
from support.workers import CREDENTIALS, run_command, run_worker

from nes_core.connectors.file import find_input_files
from nes_core.errors import NesError
from nes_core.topology import load_topology
from nes_worker.server.paths import PathPolicy

SCHEMA = parse_schema("N INT32")


@pytest.fixture(autouse=True)
def use_temporary_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def append_text(name, text="1\n"):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    with Path(name).open("ab") as file:
        file.write(gzip.compress(text.encode()) if name.endswith(".gz") else text.encode())


@pytest.mark.parametrize(
    ("pattern", "expected"),
    [
        ("*.csv", ["a1.csv", "a[1].csv", "b.csv"]),
        ("a[1].csv", ["a[1].csv"]),
        ("a[0-9].csv", ["a1.csv"]),
        ("?.csv", ["b.csv"]),
        ("in [old]/*.csv", ["in [old]/c.csv"]),
        ("*/c.csv", ["in [old]/c.csv"]),
        ("**/c.csv", ["in [old]/c.csv", "in [old]/deep/c.csv"]),
        (".*", [".hidden.csv"]),
    ],
)
def test_glob_pattern_matches_expected_files(pattern, expected):
    for name in "a1.csv", "a[1].csv", "b.csv", ".hidden.csv", "in [old]/c.csv", "in [old]/deep/c.csv":
        append_text(name)
    assert find_input_files(pattern) == expected


def test_glob_pattern_without_match_raises_error():
    with pytest.raises(NesError, match=r"1000.*no file matches"):
        find_input_files("*.csv")


@pytest.mark.parametrize("pattern", ["*/*.csv", "closed/*.csv", "open/../closed/*", "open/*.csv"])
def test_glob_pattern_is_confined_to_allowed_directories(pattern):
    append_text("closed/secret.csv")
    append_text("open/a.csv")
    Path("open/link.csv").symlink_to("../closed/secret.csv")
    resolve_path = partial(PathPolicy([Path("open")], []).resolve_path, scratch_directory=None)
    with pytest.raises(NesError, match="outside what the worker allows") as raised:
        find_input_files(pattern, resolve_path)
    assert "secret" not in str(raised.value)


def test_matched_files_are_read_in_order_with_separate_headers():
    append_text("0.csv", "")
    append_text("1.csv", "a,b\n1,2")
    append_text("2.csv.gz", "b,a\n4,3\n")
    assert query_rows("SELECT * FROM '*.csv*'") == [(1, 2), (3, 4)]


@pytest.mark.parametrize(
    "get_timestamp", [lambda file, row: file * 10 + row, lambda file, row: row * 200 + file]
)
def test_each_matched_file_has_separate_watermark(get_timestamp):
    for file in range(200):
        append_text(f"{199 - file}.csv", "".join(f"{get_timestamp(file, row)}\n" for row in range(10)))
    sql = f"SELECT start, COUNT(*) FROM {format_file_source('*.csv')} WINDOW TUMBLING(n, SIZE 100 MS)"
    overrides = {"worker.default_query_execution.operator_buffer_size": "128"}
    assert sorted(query_rows(sql, overrides=overrides)) == [(start, 100) for start in range(0, 2000, 100)]


def test_glob_source_closes_file_descriptors_between_reads():
    for file in range(1000):
        append_text(f"{file}.csv", "1\n2\n")
    initial_descriptor_count = psutil.Process().num_fds()
    readers = open_source("FILE", SCHEMA, file_path="*.csv").values()
    assert sum(reader.read_into(memoryview(bytearray(2))) for reader in readers) == 2000
    assert psutil.Process().num_fds() < initial_descriptor_count + 10


def test_glob_source_read_fails_after_file_is_replaced():
    append_text("a.csv", "1\n2\n")
    append_text("new", "7\n8\n")
    rows = stream_rows("*.csv", SCHEMA, block_bytes=2)
    assert next(rows) == (1,)
    Path("new").replace("a.csv")
    with pytest.raises(NesError, match=r"a\.csv was replaced"):
        next(rows)


@pytest.mark.parametrize("content", [gzip.compress(b"1\n" * 99)[:-3], b"1\n2\n"], ids=["truncated", "plain"])
def test_corrupt_gzip_file_raises_format_error(content):
    Path("a.csv.gz").write_bytes(content)
    with pytest.raises(NesError, match=r"4000.*invalid or truncated gzip file"):
        read_rows("a.csv.gz", SCHEMA)


def test_append_to_gzip_file_terminates_last_line():
    append_text("a.csv.gz", "N\n1")
    for value in 2, 3:
        write_rows("FILE", SCHEMA, [(value,)], file_path="a.csv.gz", append=True)
    assert gzip.decompress(Path("a.csv.gz").read_bytes()) == b"N\n1\n2\n3\n"


@pytest.mark.parametrize(
    ("source", "text"),
    [("'-'", "N\n1\n2"), ("'-'", '{"N":1}\n{"N":2}\n'), (format_file_source("-"), "1\n2\n")],
)
def test_query_reads_stdin(source, text):
    append_text("q.sql", f"SELECT * FROM {source}")
    assert run_command("nestream", "run", "q.sql", input=text).stdout == "N\n1\n2\n"


def test_query_with_two_stdin_scans_is_rejected():
    with pytest.raises(NesError, match="standard input only once"):
        query_rows(f"SELECT * FROM {format_file_source('-')} UNION SELECT * FROM {format_file_source('-')}")


def test_follow_mode_handles_incomplete_lines_rotation_and_truncation():
    append_text("log.csv", "N\n1\n2")
    counters = CounterRecorder()
    with closing(stream_rows("log.csv", SCHEMA, error_reporter=counters, follow=True)) as rows:
        assert next(rows) == (1,)
        append_text("log.csv", "2\n")
        assert next(rows) == (22,)
        Path("log.csv").rename("old.csv")
        append_text("old.csv", "3\n4")
        append_text("log.csv", "N\n5\n")
        assert [next(rows), next(rows)] == [(3,), (5,)]
        Path("log.csv").write_text("666666\n")
        assert next(rows) == (666666,)
    assert (counters["rotations"], counters["truncations"], counters["unfinished_records"]) == (1, 1, 1)


@pytest.mark.parametrize("topology", ["single-node", "two-node"])
@pytest.mark.parametrize(
    ("source", "sink"),
    [("in.csv", "in.csv"), ("in.csv", "./soft"), ("hard", "in.csv"), ("*.csv", "in.csv"), ("*.csv", "hard")],
)
def test_file_sink_rejects_input_file_as_output(topology, source, sink):
    append_text("in.csv")
    Path("soft").symlink_to("in.csv")
    os.link("in.csv", "hard")
    sql = f"SELECT * FROM {format_file_source(source)} INTO {format_file_sink(sink)}"
    with pytest.raises(NesError, match=r"4004.*the query reads that file"):
        query_rows(sql, topology=load_topology(topology))
    assert Path("in.csv").read_text() == "1\n"


@pytest.mark.parametrize(
    "query",
    [
        f"SELECT absent FROM {format_file_source('in.csv')}",
        *(f"SELECT * FROM {format_file_source(name)}" for name in ("absent.csv", "*.absent", "in.parquet")),
    ],
)
def test_query_start_failure_leaves_output_unchanged(query):
    for name in "in.csv", "in.parquet", "out":
        append_text(name)
    with pytest.raises(NesError):
        query_rows(f"{query} INTO {format_file_sink('out')}", topology=load_topology("two-node"))
    assert Path("out").read_text() == "1\n"


def test_remote_worker_expands_globs_and_rejects_input_overwrite_and_stdin(tmp_path):
    with run_worker(tmp_path / "worker") as worker:
        for name in "a.csv", "b.csv":
            append_text(str(worker.working_directory / name))
        run = partial(query_rows, topology=worker.topology, remote=True, credentials=CREDENTIALS)
        assert run(f"SELECT * FROM {format_file_source('*.csv')}") == [(1,), (1,)]
        sink = format_file_sink(worker.working_directory / "b.csv")
        with pytest.raises(NesError, match="the query reads that file"):
            run(f"SELECT * FROM {format_file_source('*.csv')} INTO {sink}")
        with pytest.raises(NesError, match="cannot read standard input"):
            run(f"SELECT * FROM {format_file_source('-')}")

        for name in "tests/x1.csv", "tests/x2.csv":
            append_text(name)
        append_text(
            "tests/a.test", f"SELECT * FROM {format_file_source('x*.csv')} INTO File();\n----\n1\n1\n"
        )
        placement = {f"allow_{end}_placement": [worker.host] for end in ("source", "sink")}
        workers = [{"host": worker.host, "data_address": worker.data_address}]
        append_text("one.yaml", json.dumps({"workers": workers, **placement}))
        flags = ["--remote", "--clusterConfig", "one.yaml", "--data", "tests"]
        result = run_command("nes_systest", "-t", "tests/a.test", *flags)
        assert result.returncode == 0, result.stdout + result.stderr
