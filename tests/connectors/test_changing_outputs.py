"""Tests that a query fails with error 4004 if its output file is deleted, replaced or truncated."""

import json
import os
from contextlib import closing
from pathlib import Path

import pytest
from support.connectors import make_batch, open_sink, parse_schema
from support.queries import TcpProducer, format_file_sink, start_query

from nes_core.errors import NesError
from nes_systest.distributed import wait_until
from nes_worker.formats.parquet import writer as parquet_writer
from nestream.session import Session

SCHEMA = parse_schema("N INT64")
DEAD_LETTER_SETTINGS = {"sql.dead_letter_file": "dead.jsonl", "INPUT_FORMATTER.ON_ERROR": "SKIP"}


@pytest.fixture(autouse=True)
def use_small_row_groups(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(parquet_writer, "_ROW_GROUP_ROWS", 1)


def rename_file(name):
    Path(name).rename("renamed")


def replace_file(name):
    Path("copy").write_bytes(Path(name).read_bytes())
    Path("copy").replace(name)


def truncate_file(name):
    os.truncate(name, Path(name).stat().st_size - 1)


def rewrite_with_longer_content(name):
    Path(name).write_bytes(b"x" * (Path(name).stat().st_size + 1))


def overwrite_file(name):
    Path(name).write_bytes(b"x" * Path(name).stat().st_size)


def write_row(writer):
    writer.write(writer.encode(make_batch(SCHEMA, [(1,)])))


def read_file_if_exists(name):
    return Path(name).read_bytes() if Path(name).exists() else None


@pytest.mark.parametrize("writes_again", [False, True])
@pytest.mark.parametrize(
    "change",
    [os.unlink, rename_file, replace_file, truncate_file, rewrite_with_longer_content, overwrite_file],
)
@pytest.mark.parametrize(
    ("name", "append"),
    [
        ("out.csv", False),
        ("out.csv", True),
        ("out.jsonl", False),
        ("out.csv.gz", False),
        ("out.parquet", False),
    ],
)
def test_file_sink_fails_without_writing_after_output_changes(name, append, change, writes_again):
    with (
        pytest.raises(NesError, match=rf"4004.*cannot write {name}: the file was"),
        closing(open_sink("FILE", SCHEMA, file_path=name, append=append)) as writer,
    ):
        write_row(writer)
        change(name)
        content = read_file_if_exists(name)
        if writes_again:
            write_row(writer)
    assert read_file_if_exists(name) == content


@pytest.mark.parametrize("change", [os.unlink, rename_file, replace_file, rewrite_with_longer_content])
def test_checksum_sink_fails_after_output_changes(change):
    writer = open_sink("CHECKSUM", SCHEMA, file_path="sum.csv")
    change("sum.csv")
    with pytest.raises(NesError, match=r"4004.*cannot write sum\.csv: the file was"):
        writer.close()


def test_file_sink_tolerates_metadata_and_working_directory_changes(tmp_path):
    with closing(open_sink("FILE", SCHEMA, file_path="out.csv")) as writer:
        os.utime("out.csv", (0, 0))
        Path("out.csv").chmod(0o600)
        os.chdir(tmp_path.parent)
        write_row(writer)
    assert (tmp_path / "out.csv").read_text() == "N\n1\n"


@pytest.mark.parametrize("checkpoint_interval", [0.01, 3600], ids=["at a checkpoint", "at the end"])
@pytest.mark.parametrize(
    ("sink", "deleted"),
    [
        (format_file_sink("out.csv"), "out.csv"),
        ("Checksum('out.csv' AS SINK.FILE_PATH)", "out.csv"),
        (format_file_sink("out.csv"), "dead.jsonl"),
    ],
    ids=["file", "checksum", "dead letters"],
)
def test_checkpoint_fails_after_output_is_deleted(sink, deleted, checkpoint_interval):
    checkpoints = {"checkpoint_dir": Path("state"), "checkpoint_interval": checkpoint_interval}
    with TcpProducer() as producer, Session(overrides=DEAD_LETTER_SETTINGS, **checkpoints) as session:
        query = start_query(session, f"SELECT * FROM {producer.sql} INTO {sink}")
        producer.send([1, "malformed"])
        wait_until(
            lambda: (
                query.status().checkpoint and read_file_if_exists("dead.jsonl") and Path("out.csv").exists()
            )
        )
        Path(deleted).unlink()
        if checkpoint_interval > 1:
            producer.close_connection()
        with pytest.raises(NesError, match=rf"4004.*{deleted}: the file was deleted"):
            query.wait(20)
    assert not json.loads(Path("state/query-1/manifest.json").read_text())["finished"]


@pytest.mark.parametrize("change", [os.unlink, replace_file, truncate_file, rewrite_with_longer_content])
def test_changed_dead_letter_file_fails_at_next_record(change):
    with TcpProducer() as producer, Session(overrides=DEAD_LETTER_SETTINGS) as session:
        query = start_query(session, f"SELECT * FROM {producer.sql} INTO Void()")
        producer.send(["malformed"])
        wait_until(lambda: read_file_if_exists("dead.jsonl"))
        change("dead.jsonl")
        producer.send(["malformed"])
        with pytest.raises(NesError, match=r"4004.*dead\.jsonl: the file was"):
            query.wait(20)
