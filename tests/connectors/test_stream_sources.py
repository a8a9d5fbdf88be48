import os
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest
from support.connectors import open_source, parse_schema, read_block, read_bytes

from nes_core.errors import NesError

SCHEMA = parse_schema("A INT32")


def test_file_source_opens_path_through_resolve_path(tmp_path):
    (tmp_path / "in.csv").write_bytes(b"1\n2\n3")
    reader = open_source("FILE", SCHEMA, tmp_path.joinpath, file_path="in.csv")
    assert not reader.live
    assert read_bytes(reader, size=2) == b"1\n2\n3"
    reader.close()
    assert read_block(reader) == b""


@pytest.mark.parametrize(
    ("name", "expected_message"), [("absent.csv", "No such file"), (".", "Is a directory")]
)
def test_unreadable_file_raises_error_with_cause(tmp_path, name, expected_message):
    with pytest.raises(NesError, match=f"error 1000.*cannot read {name}: {expected_message}"):
        open_source("FILE", SCHEMA, tmp_path.joinpath, file_path=name)


def test_pipe_reader_blocks_until_writer_sends_data(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    reader = open_source("FILE", SCHEMA, file_path=tmp_path / "pipe")
    with ThreadPoolExecutor() as pool, closing(reader):
        read = pool.submit(read_block, reader)
        with (tmp_path / "pipe").open("wb", buffering=0) as writer:
            writer.write(b"1\n")
            assert (reader.live, read.result()) == (True, b"1\n")
        assert read_block(reader) == b""
