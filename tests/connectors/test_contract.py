"""Runs the connector contract on the built-in connectors, except Kafka and MQTT.

`test_kafka_faults.py` and `test_mqtt_faults.py` run the contract on those two connectors.
"""

import gzip
import importlib
import io
import os
import sys
from contextlib import closing, suppress
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from support.connectors import encode_records
from support.tcp_harnesses import TcpSinkHarness, TcpSourceHarness

from nes_core.connectors.registry import BUILT_IN_SINKS, BUILT_IN_SOURCES
from nes_systest.connectors import (
    SINK_CONTRACT,
    SOURCE_CONTRACT,
    ConnectorFault,
    SinkRig,
    SourceRig,
    batch,
)
from nes_systest.connectors.records import ECHO_OFFSET
from nes_systest.connectors.resume_checks import resumes_reading, resumes_writing


class FileHarness:
    connector = "FILE"
    path = Path("records.csv")
    invalid_options = ({"FILE_PATH": None}, {"FILE_PATH": ""})

    def options(self):
        return {"FILE_PATH": self.path}

    def close(self):
        pass


class FileSourceHarness(FileHarness, SourceRig):
    live = False

    def __init__(self):
        self.record_count = 0
        self.write_input()

    def send(self, numbers):
        self.record_count += len(numbers)
        self.write_input()

    def write_input(self):
        self.path.write_bytes(encode_records(range(self.record_count)))


class GzipSourceHarness(FileSourceHarness):
    path = Path("records.csv.gz")

    def write_input(self):
        self.path.write_bytes(gzip.compress(encode_records(range(self.record_count))))


class GlobSourceHarness(FileSourceHarness):
    path = Path("part-*.csv")

    def write_input(self):
        for file_index in range(3):
            Path(f"part-{file_index}.csv").write_bytes(
                encode_records(range(file_index, self.record_count, 3))
            )


class ParquetSourceHarness(FileSourceHarness):
    path = Path("records.parquet")

    def write_input(self):
        pq.write_table(pa.table(batch(range(self.record_count))), self.path, row_group_size=700)


class FollowedFileHarness(FileHarness, SourceRig):
    ends = False
    invalid_options = ({"FOLLOW": "sometimes"},)

    def __init__(self):
        self.path.touch()

    def options(self):
        return {**super().options(), "FOLLOW": True}

    def send(self, numbers):
        with self.path.open("ab") as file:
            file.write(encode_records(numbers))


class PipeSourceHarness(FileHarness, SourceRig):
    resumes = False

    def __init__(self):
        os.mkfifo(self.path)

    def ready(self):
        self.pipe = self.path.open("wb", buffering=0)

    def send(self, numbers):
        # The write fails once the source is cancelled or the harness is closed.
        with suppress(BrokenPipeError, ValueError):
            self.pipe.write(encode_records(numbers))

    def end(self):
        self.pipe.close()

    def close(self):
        if hasattr(self, "pipe"):
            self.end()


class StdinSourceHarness(PipeSourceHarness):
    path = "-"

    def __init__(self):
        self._original_stdin = os.dup(0)
        read_end, write_end = os.pipe()
        os.dup2(read_end, 0)
        os.close(read_end)
        self.pipe = io.FileIO(write_end, "w")

    def ready(self):
        pass

    def close(self):
        os.dup2(self._original_stdin, 0)
        os.close(self._original_stdin)
        super().close()


class GeneratorSourceHarness(FileSourceHarness):
    connector = "GENERATOR"
    invalid_options = ({"GENERATOR_SCHEMA": None}, {"GENERATOR_RATE_TYPE": "RANDOM"}, {"SEED": "x"})

    def options(self):
        # A sequence cannot be empty, so MAX_RUNTIME_MS 0 produces the empty stream.
        fields = (
            f"SEQUENCE INT64 {first} {first + max(self.record_count, 1)} 1" for first in (0, ECHO_OFFSET)
        )
        return {
            "GENERATOR_SCHEMA": ",".join(fields),
            "STOP_GENERATOR_WHEN_SEQUENCE_FINISHES": "ALL",
            "GENERATOR_RATE_CONFIG": "emit_rate 1000000",
            "MAX_RUNTIME_MS": -1 if self.record_count else 0,
        }


class FileSinkHarness(FileHarness, SinkRig):
    read_offset = 0

    def received(self):
        complete_lines, delimiter, _ = self.read_output()[self.read_offset :].rpartition(b"\n")
        self.read_offset += len(complete_lines + delimiter)
        return [complete_lines]

    def read_output(self):
        return self.path.read_bytes() if self.path.exists() else b""


class AppendingSinkHarness(FileSinkHarness):
    invalid_options = ({"APPEND": "maybe"},)

    def __init__(self):
        self.path.write_bytes(b"N,ECHO")

    def options(self):
        return {**super().options(), "APPEND": True}


class ParquetSinkHarness(FileSinkHarness):
    path = Path("records.parquet")
    live = resumes = False

    def received(self):
        rows = pq.read_table(self.path)[self.read_offset :]
        self.read_offset += len(rows)
        return rows.to_batches()


class ChecksumSinkHarness(FileSinkHarness):
    connector = "CHECKSUM"
    live = False

    def read_output(self):
        """Returns as many records as the checksum file counts, or `b""` if their checksum does not match."""
        count, checksum = map(int, super().read_output().splitlines()[1].split(b","))
        return encode_records(range(count)) if checksum == sum(encode_records(range(count))) else b""


class PrintSinkHarness(FileSinkHarness):
    connector = "PRINT"
    invalid_options = ({"INGESTION": -1},)

    def __init__(self):
        self._original_stdout, sys.stdout = sys.stdout, self.path.open("w")

    def options(self):
        return {}

    def close(self):
        sys.stdout.close()
        sys.stdout = self._original_stdout


class VoidSinkHarness(FileSinkHarness):
    connector = "VOID"
    live = False
    discards = True
    invalid_options = ({"FILE_PATH": "records.csv"},)

    def options(self):
        return {}


SOURCES = [
    FileSourceHarness,
    GzipSourceHarness,
    GlobSourceHarness,
    ParquetSourceHarness,
    FollowedFileHarness,
    PipeSourceHarness,
    StdinSourceHarness,
    GeneratorSourceHarness,
    TcpSourceHarness,
]
SINKS = [
    FileSinkHarness,
    AppendingSinkHarness,
    ParquetSinkHarness,
    ChecksumSinkHarness,
    PrintSinkHarness,
    VoidSinkHarness,
    TcpSinkHarness,
]
CASES = [(harness_class, check) for harness_class in SOURCES for check in SOURCE_CONTRACT]
CASES += [(harness_class, check) for harness_class in SINKS for check in SINK_CONTRACT]


@pytest.mark.parametrize(("harness_class", "check"), CASES)
def test_connector_satisfies_contract(harness_class, check, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with closing(harness_class()) as harness:
        check(harness)


@pytest.mark.parametrize(
    ("harness_class", "check", "module", "expected_message"),
    [
        (FileSourceHarness, resumes_reading, "file.source", r"0 lost, [1-9]\d* repeated"),
        (FileSinkHarness, resumes_writing, "file.sink", r"[1-9]\d* lost"),
    ],
)
def test_contract_check_detects_ignored_position(
    harness_class, check, module, expected_message, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(f"nes_worker.connectors.{module}.get_saved_position", lambda *_: None)
    with pytest.raises(ConnectorFault, match=expected_message):
        check(harness_class())


@pytest.mark.parametrize(
    ("base", "local_classes", "built_in_names"),
    [(SourceRig, SOURCES, BUILT_IN_SOURCES), (SinkRig, SINKS, BUILT_IN_SINKS)],
)
def test_every_built_in_connector_has_harness(base, local_classes, built_in_names):
    support = Path(__file__).parents[1] / "support"
    modules = [importlib.import_module(f"support.{path.stem}") for path in support.glob("*_harnesses.py")]
    classes = [value for module in modules for value in vars(module).values() if isinstance(value, type)]
    harness_classes = [
        cls for cls in (*local_classes, *classes) if issubclass(cls, base) and hasattr(cls, "connector")
    ]
    assert {cls.connector.upper() for cls in harness_classes} == built_in_names
