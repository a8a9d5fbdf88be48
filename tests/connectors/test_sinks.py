from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import closing

import pytest
from support.connectors import make_batch, open_sink, parse_schema, write_rows

from nes_core.connectors.formats import OutputFormat
from nes_core.errors import NesError
from nes_worker.connectors.file.output_file import OutputFile

SCHEMA = parse_schema("A INT32, B VARSIZED")
ROWS = [(1, b"x")]


@pytest.mark.parametrize(
    ("name", "options", "initial_text", "expected_text"),
    [
        ("out.csv", {}, "old and longer\n", "A,B\n1,x\n"),
        ("out.csv", {"append": True}, "", "A,B\n1,x\n"),
        ("out.csv", {"append": True}, "A,B\n", "A,B\n1,x\n"),
        ("out.csv", {"append": True}, "0,w", "0,w\n1,x\n"),
        ("out.jsonl", {}, "", '{"A":1,"B":"x"}\n'),
        ("out.jsonl", {"output_format": "csv"}, "", "A,B\n1,x\n"),
    ],
)
def test_file_sink_overwrites_or_appends_in_selected_format(
    tmp_path, name, options, initial_text, expected_text
):
    (tmp_path / name).write_text(initial_text)
    write_rows("FILE", SCHEMA, ROWS, resolve_path=tmp_path.joinpath, file_path=name, **options)
    assert (tmp_path / name).read_text() == expected_text


def test_concurrent_appending_sinks_write_one_header(tmp_path, monkeypatch):
    # The second sink must not time out on the lock while the first sink's thread is descheduled.
    monkeypatch.setattr("nes_worker.connectors.file.output_file._LOCK_TIMEOUT_SECONDS", 60)
    path, read_tail, futures = tmp_path / "out.csv", OutputFile.read_tail, []

    def read_tail_and_open_second_sink(file, count):
        tail_bytes = read_tail(file, count)
        if not futures:
            futures.append(pool.submit(open_sink, "FILE", SCHEMA, file_path=path, append=True))
            wait(futures, 0.1)
        return tail_bytes

    monkeypatch.setattr(OutputFile, "read_tail", read_tail_and_open_second_sink)
    with (
        ThreadPoolExecutor(1) as pool,
        closing(open_sink("FILE", SCHEMA, file_path=path, append=True)) as first,
        closing(futures[0].result()) as second,
    ):
        for writer in first, second:
            writer.write(writer.encode(make_batch(SCHEMA, ROWS)))
    assert path.read_text() == "A,B\n1,x\n1,x\n"


def test_file_sink_writes_without_buffering(tmp_path):
    with closing(open_sink("FILE", SCHEMA, file_path=tmp_path / "out")) as writer:
        for rows in ([], ROWS):
            writer.write(writer.encode(make_batch(SCHEMA, rows)))
        assert (tmp_path / "out").read_text() == "A,B\n1,x\n"


@pytest.mark.parametrize("connector", ["FILE", "CHECKSUM"])
def test_missing_output_directory_raises_error(tmp_path, connector):
    with pytest.raises(NesError, match=r"error 4004.*cannot write absent/out: No such file"):
        open_sink(connector, SCHEMA, resolve_path=tmp_path.joinpath, file_path="absent/out")


def test_checksum_sink_ignores_formatter_options_and_sums_signed_bytes(tmp_path):
    schema = parse_schema("A FLOAT32, B VARSIZED, C CHAR")
    writer = open_sink("CHECKSUM", schema, OutputFormat(null_text="-"), file_path=tmp_path / "sum")
    for rows in ([(23.2, 'é"\n'.encode(), b",")], [], [(None, None, None)]):
        writer.write(writer.encode(make_batch(schema, rows)))
    writer.close()
    writer.close()
    total = sum(memoryview('23.200001,"é""\n",,\nNULL,NULL,NULL\n'.encode()).cast("b"))
    assert (tmp_path / "sum").read_text().splitlines()[1:] == [f"3,{total}"]


def test_print_sink_omits_header_and_void_sink_writes_nothing(capsys):
    write_rows("PRINT", SCHEMA, ROWS)
    write_rows("PRINT", SCHEMA, ROWS, output_format="JSON", ingestion=1)
    write_rows("VOID", SCHEMA, ROWS)
    assert capsys.readouterr().out == '1,x\n{"A":1,"B":"x"}\n'
