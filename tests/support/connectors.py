"""Opens connectors and decoders directly, without the engine."""

import collections
import io
from contextlib import closing
from pathlib import Path

import pyarrow as pa

from nes_core.connectors.formats import Format, InputFormat, OutputFormat
from nes_core.connectors.protocols import Context
from nes_core.connectors.registry import open_connector, parse_sink_options, parse_source_options
from nes_core.plan import ConnectorConfig
from nes_core.types import DataType, Field, Schema
from nes_systest.connectors import lines
from nes_worker.arrow import ARROW_TYPES
from nes_worker.formats.block_splitter import BlockSplitter
from nes_worker.formats.csv.decoder import CsvDecoder
from nes_worker.formats.json.decoder import JsonDecoder


def parse_schema(text):
    """Parses `text`, such as `A INT32 NOT NULL, B VARSIZED`, into a schema."""
    columns = (column.split() for column in text.split(","))
    return Schema.from_fields(
        Field(name, DataType[type_name], not constraints) for name, type_name, *constraints in columns
    )


def make_batch(schema, rows):
    return pa.record_batch(
        {
            field.name: pa.array([row[index] for row in rows], ARROW_TYPES[field.type])
            for index, field in enumerate(schema)
        }
    )


def make_connector_config(connector, prefix, options):
    return ConnectorConfig(
        connector, {f"{prefix}.{key.upper()}": str(value) for key, value in options.items()}
    )


def open_source(connector, schema, resolve_path=Path, **options):
    parsed = parse_source_options(make_connector_config(connector, "SOURCE", options))
    return open_connector(parsed, Context(schema, resolve_path))


def open_sink(connector, schema, output=None, resolve_path=Path, **options):
    parsed = parse_sink_options(make_connector_config(connector, "SINK", options))
    return open_connector(parsed, Context(schema, resolve_path, output or OutputFormat()))


def write_rows(connector, schema, rows, **options):
    with closing(open_sink(connector, schema, **options)) as writer:
        writer.write(writer.encode(make_batch(schema, rows)))


def encode_records(numbers):
    """Returns the connector kit's records for the record numbers in `numbers`, as CSV bytes."""
    return b"".join(lines(numbers))


def read_block(reader):
    """Calls `reader.read_into` once with a 100-byte buffer, and returns the bytes read."""
    buffer = memoryview(bytearray(100))
    return bytes(buffer[: reader.read_into(buffer)])


def read_bytes(reader, size=1 << 16):
    buffer, data = memoryview(bytearray(size)), bytearray()
    with closing(reader):
        while count := reader.read_into(buffer):
            data += buffer[:count]
    return bytes(data)


class CounterRecorder(collections.Counter):
    def write_dead_letters(self, dead_letters):
        pass

    def add(self, counter, amount):
        self[counter] += amount


def decode_rows(data, schema, block_bytes=1 << 20, error_reporter=None, **options):
    """Decodes `data` in blocks of `block_bytes`, and returns the rows of `schema` as tuples.

    `options` are the fields of `InputFormat`. `error_reporter` defaults to a new `CounterRecorder`.
    """
    options = InputFormat(**options)
    decoder_class = JsonDecoder if options.type is Format.JSON else CsvDecoder
    decoder = decoder_class(
        schema, options, "input", CounterRecorder() if error_reporter is None else error_reporter
    )
    rows = []
    for index, block in enumerate(
        iter(BlockSplitter(io.BytesIO(data).readinto, options, block_bytes, "input").read_block, None)
    ):
        decoded = decoder.decode(block if index else decoder.read_header(block))
        rows += zip(*(decoded.column(name).to_pylist() for name in schema.names), strict=True)
    return rows
