"""Reads files through the File source, directly or in a query."""

from collections.abc import Mapping
from contextlib import closing
from pathlib import Path

from support.connectors import CounterRecorder

from nes_coordinator.sql import parse_statement
from nes_core.connectors.file import FileSource
from nes_core.connectors.formats import InputFormat
from nes_core.connectors.protocols import Context
from nes_core.connectors.registry import open_connector
from nes_core.errors import SourceLocation
from nes_worker.formats.decode_tasks import create_task_reader
from nestream.session import Session


def stream_rows(
    path, schema, block_bytes=1 << 20, on_error="FAIL", error_reporter=None, resolve_path=Path, **options
):
    """Yields the rows of `path` as tuples of `schema`, decoded in blocks of `block_bytes`.

    `options` are passed to `FileSource`. The source opens on the first `next` call, and closes with the
    generator.
    """
    error_reporter = CounterRecorder() if error_reporter is None else error_reporter
    input_format = InputFormat.parse({"INPUT_FORMATTER.ON_ERROR": on_error}, {}, str(path))
    context = Context(schema, resolve_path, None, input_format, error_reporter.add)
    readers = open_connector(FileSource(file_path=str(path), **options), context)
    for name, reader in (readers if isinstance(readers, Mapping) else {str(path): readers}).items():
        with closing(reader):
            task_reader = create_task_reader(reader, schema, input_format, name, error_reporter)
            while decode_task := task_reader.read_task(block_bytes):
                batch = decode_task()
                yield from zip(*(batch.column(column).to_pylist() for column in schema.names), strict=True)


def read_rows(*arguments, **options):
    return list(stream_rows(*arguments, **options))


def query_rows(sql, **session_options):
    with Session(**session_options) as session:
        query = session.execute(parse_statement(sql, SourceLocation("q.sql", 1, 1)))
        return [tuple(row.values()) for batch in query.iter_batches() for row in batch.to_pylist()]
