"""Tests that sources and sinks restore a saved position, and reject files that do not match the position."""

import gzip
import json
import os
import random
import shutil
from collections.abc import Mapping
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from nes_core.connectors.protocols import Interrupted, RestoreContext
from nes_core.connectors.registry import open_connector
from nes_core.errors import Code, NesError
from nes_core.types import DataType, Field, Schema
from nes_systest.connectors import SCHEMA, batch, lines
from nes_systest.connectors.drivers import create_context, make_sink_options, make_source_options
from nes_worker.batch import materialize_batch
from nes_worker.connectors.file import prefix_checksum
from nes_worker.connectors.generator import source as generator_source
from nes_worker.formats.decode_tasks import create_task_reader
from nes_worker.formats.parquet import reader as parquet_reader
from nes_worker.runtime.metrics import Counters

NAME_SCHEMA = Schema.from_fields([Field("n", DataType.INT64), Field("name", DataType.VARSIZED)])
CSV_BYTES = b"".join(lines(range(100)))


@pytest.fixture(autouse=True)
def use_small_size_limits(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(prefix_checksum, "_SEGMENT_BYTES", 100)
    monkeypatch.setattr(parquet_reader, "_MIN_READ_ROWS", 40)
    monkeypatch.setattr(parquet_reader, "_MAX_BATCH_ROWS", 25)
    monkeypatch.setattr(generator_source, "_BATCH_BYTES", 500)


@pytest.fixture(params=["recent", "old"])
def file_age(request, monkeypatch):
    """Runs a test with a "recent" and with an "old" input file.

    The ctime of an "old" file is treated as reliable, so restore skips the segments that were already
    verified.
    """
    if request.param == "old":
        monkeypatch.setattr(prefix_checksum, "_MAX_TIMESTAMP_RESOLUTION_SECONDS", -1)


def round_trip_json(value):
    return json.loads(json.dumps(value))


def open_source_at(positions=None, connector="File", schema=SCHEMA, **raw_options):
    options = make_source_options(connector, raw_options)
    context = replace(create_context(options, RestoreContext("job", positions)), schema=schema)
    opened = open_connector(options, context)
    return (opened if isinstance(opened, Mapping) else {"": opened}), context


def open_sink_at(position=None, **raw_options):
    options = make_sink_options("File", raw_options)
    return closing(
        open_connector(options, create_context(options, RestoreContext("job", position and {"": position})))
    )


def read_rows_with_restarts(seed, schema, **raw_options):
    generator, positions, saved, rows = random.Random(seed), None, None, []
    while True:
        readers, context = open_source_at(positions, schema=schema, **raw_options)
        with closing(readers[""]) as reader:
            task_reader = create_task_reader(
                reader, schema, context.input_format, "input", Counters("bytes_in")
            )
            if saved is not None:
                task_reader.restore_state(saved)
            for _ in range(generator.randint(1, 3)):
                if not (decode_task := task_reader.read_task(generator.randint(1, 150))):
                    return rows
                rows += [
                    tuple(row.values()) for row in materialize_batch(decode_task(), schema.names).to_pylist()
                ]
            positions, saved = round_trip_json([{"": reader.position()}, task_reader.snapshot_state()])


def write_input(name, rows):
    if name.endswith(".parquet"):
        pq.write_table(pa.Table.from_pylist(rows), name, row_group_size=15, compression="none")
        return
    if ".jsonl" in name:
        text = "\n".join(json.dumps({key.upper(): value for key, value in row.items()}) for row in rows)
    else:
        text = "\ufeffname,extra,n\r\n" + "\r\n".join('"{name}",,{n}'.format(**row) for row in rows)
    Path(name).write_bytes(gzip.compress(text.encode()) if name.endswith(".gz") else text.encode())


def make_rows(count, first=0):
    return [{"n": n, "name": f"é,\n{n}"} for n in range(first, first + count)]


FILE_NAMES = ["in.csv", "in.jsonl", "in.csv.gz", "in.parquet"]


@pytest.mark.parametrize("name", FILE_NAMES)
@pytest.mark.parametrize("seed", range(3))
def test_restore_at_any_position_returns_same_rows(name, seed, file_age):
    write_input(name, make_rows(200))
    rows = read_rows_with_restarts(seed, NAME_SCHEMA, file_path=name)
    assert rows == [(n, f"é,\n{n}".encode()) for n in range(200)]


def test_decode_error_after_restore_has_file_line_number():
    Path("in.csv").write_bytes(CSV_BYTES + b"1,x\n")
    with pytest.raises(NesError) as raised:
        read_rows_with_restarts(0, SCHEMA, file_path="in.csv")
    assert raised.value.position.line == 101


def read_first_positions(pattern, **raw_options):
    readers, context = open_source_at(schema=NAME_SCHEMA, file_path=pattern, **raw_options)
    for reader in readers.values():
        with closing(reader):
            create_task_reader(
                reader, NAME_SCHEMA, context.input_format, "input", Counters("bytes_in")
            ).read_task(700)
    return round_trip_json({name: reader.position() for name, reader in readers.items()})


def capture_restore_error(call):
    with pytest.raises(NesError) as raised:
        call()
    assert raised.value.code is Code.CannotRestoreCheckpoint
    return raised.value.message


def change_one_row(name):
    original_stat = Path(name).stat()
    write_input(name, [{**row, "n": 7} if row["n"] == 0 else row for row in make_rows(200)])
    os.utime(name, ns=(original_stat.st_atime_ns, original_stat.st_mtime_ns))


@pytest.mark.parametrize("name", FILE_NAMES)
@pytest.mark.parametrize(
    "change",
    [change_one_row, lambda name: os.truncate(name, 20), os.unlink],
    ids=["edit", "truncate", "delete"],
)
def test_restore_fails_with_file_name_after_input_changes(name, change):
    write_input(name, make_rows(200))
    positions = read_first_positions(name)
    change(name)
    assert name in capture_restore_error(
        lambda: open_source_at(positions, schema=NAME_SCHEMA, file_path=name)
    )


def test_restore_detects_edit_with_unchanged_size_and_mtime(monkeypatch):
    monkeypatch.setattr(prefix_checksum, "_MAX_TIMESTAMP_RESOLUTION_SECONDS", -1)
    write_input("in.csv", make_rows(200))
    positions, path = read_first_positions("in.csv"), Path("in.csv")
    original_stat = path.stat()
    while path.stat().st_ctime_ns == original_stat.st_ctime_ns:
        change_one_row("in.csv")
    assert (path.stat().st_size, path.stat().st_mtime_ns) == (
        original_stat.st_size,
        original_stat.st_mtime_ns,
    )
    assert "has changed" in capture_restore_error(
        lambda: open_source_at(positions, schema=NAME_SCHEMA, file_path="in.csv")
    )


@pytest.mark.parametrize("name", FILE_NAMES)
@pytest.mark.parametrize("count", [200, 300])
def test_restore_accepts_copied_or_appended_input(name, count):
    write_input(name, make_rows(200))
    positions = read_first_positions(name)
    write_input(f"new-{name}", make_rows(count))
    shutil.move(f"new-{name}", name)
    with closing(open_source_at(positions, schema=NAME_SCHEMA, file_path=name)[0][""]) as reader:
        assert reader.position() == positions[""]


@pytest.mark.parametrize("name", ["a.csv", "c.csv"], ids=["missing", "new"])
def test_restore_fails_if_glob_matches_different_files(name):
    for file_name in "a.csv", "b.csv":
        write_input(file_name, make_rows(100))
    positions = read_first_positions("*.csv")
    Path(name).unlink() if Path(name).exists() else write_input(name, make_rows(1))
    assert name in capture_restore_error(
        lambda: open_source_at(positions, schema=NAME_SCHEMA, file_path="*.csv")
    )


def test_follow_mode_restores_position_only_in_current_file():
    Path("log.csv").write_bytes(b"1,1\n")
    buffer = memoryview(bytearray(100))
    with closing(open_source_at(file_path="log.csv", follow=True)[0][""]) as reader:
        reader.read_into(buffer)
        old_file_positions = {"": reader.position()}
        Path("log.csv").rename("log.1")
        Path("log.csv").write_bytes(b"2,2\n3,3\n")
        with pytest.raises(Interrupted):
            reader.read_into(buffer)
        reader.read_into(buffer[:4])
        new_file_positions = {"": reader.position()}
    with closing(open_source_at(new_file_positions, file_path="log.csv", follow=True)[0][""]) as reader:
        assert buffer[: reader.read_into(buffer)] == b"3,3\n"
    assert "log.csv" in capture_restore_error(
        lambda: open_source_at(old_file_positions, file_path="log.csv", follow=True)
    )


GENERATOR_SCHEMA = Schema.from_fields(
    Field(str(index), data_type)
    for index, data_type in enumerate(
        [DataType.INT64, DataType.VARSIZED, DataType.FLOAT64, DataType.VARSIZED, DataType.INT32]
    )
)
GENERATOR_OPTIONS = {
    "connector": "Generator",
    "generator_schema": "SEQUENCE INT64 0 300 1, RANDOMSTR 1 30, NORMAL_DISTRIBUTION FLOAT64 0 1, "
    "WORDLIST words.txt, NORMAL_DISTRIBUTION INT32 100 0.4",
    "stop_generator_when_sequence_finishes": "ALL",
    "generator_rate_config": "emit_rate 100000000",
}


def read_generator_to_end(positions, **changes):
    reader = open_source_at(positions, schema=GENERATOR_SCHEMA, **GENERATOR_OPTIONS | changes)[0][""]
    buffer = bytearray(97)
    blocks, read_positions = [], [round_trip_json({"": reader.position()})]
    while count := reader.read_into(memoryview(buffer)):
        blocks.append(bytes(buffer[:count]))
        read_positions.append(round_trip_json({"": reader.position()}))
    return blocks, read_positions


@pytest.mark.parametrize("changes", [{}, {"max_runtime_ms": 5, "generator_rate_config": "emit_rate 1000"}])
def test_unseeded_generator_returns_same_rows_after_restore(changes):
    Path("words.txt").write_text("one\ntwo\nthree\n")
    blocks, positions = read_generator_to_end(None, **changes)
    assert b"".join(blocks).count(b"\n") == (5 if changes else 300)
    for restart_index in {0, len(blocks), *random.Random(0).choices(range(len(blocks)), k=20)}:
        restored_blocks, _ = read_generator_to_end(positions[restart_index], **changes)
        assert b"".join(restored_blocks) == b"".join(blocks[restart_index:])
    Path("words.txt").write_text("one\ntwo\nfour\n")
    assert "words.txt" in capture_restore_error(lambda: read_generator_to_end(positions[1], **changes))


def write_rows_past_checkpoint(**raw_options):
    with open_sink_at(**raw_options) as writer:
        writer.write(writer.encode(batch(range(50))))
        writer.flush()
        position = round_trip_json(writer.position())
        writer.write(writer.encode(batch(range(50, 70))))
    return position


@pytest.mark.parametrize("name", ["out.csv", "out.jsonl", "out.csv.gz"])
@pytest.mark.parametrize("append", [False, True])
def test_sink_restore_truncates_output_to_checkpoint(name, append):
    for path in name, f"uninterrupted-{name}":
        write_rows_past_checkpoint(file_path=path)
    position = write_rows_past_checkpoint(file_path=name, append=append)
    with Path(name).open("ab") as file:
        file.write(b"half a wri")
    with open_sink_at(position, file_path=name, append=append) as writer:
        writer.write(writer.encode(batch(range(50, 70))))
    write_rows_past_checkpoint(file_path=f"uninterrupted-{name}", append=append)
    assert Path(name).read_bytes() == Path(f"uninterrupted-{name}").read_bytes()


@pytest.mark.parametrize(
    "change", [lambda text: text[:300], lambda text: text.replace(b"\n1,", b"\n2,"), None]
)
def test_sink_restore_fails_without_modifying_changed_output(change):
    position, path = write_rows_past_checkpoint(file_path="out.csv"), Path("out.csv")
    content = change and change(path.read_bytes())
    path.write_bytes(content) if change else path.unlink()
    assert "out.csv" in capture_restore_error(lambda: open_sink_at(position, file_path="out.csv"))
    assert (path.read_bytes() if path.exists() else None) == content


@pytest.mark.parametrize("append", [False, True])
def test_second_writer_of_locked_file_is_rejected(append, monkeypatch):
    monkeypatch.setattr("nes_worker.connectors.file.output_file._LOCK_TIMEOUT_SECONDS", 0)
    options = make_sink_options("File", {"file_path": "out.csv", "append": append})
    with open_sink_at(file_path="out.csv"), pytest.raises(NesError, match="another query is writing"):
        open_connector(options, create_context(options))
    assert Path("out.csv").read_bytes() == b"N,ECHO\n"


def test_pipe_output_is_rejected_with_checkpoints():
    os.mkfifo("out.csv")
    with pytest.raises(NesError, match="cannot be truncated to a checkpoint"):
        open_sink_at(file_path="out.csv")
    with open_sink_at(file_path=os.devnull) as writer:
        writer.flush()
