"""SQL fragments, helpers that plan and start a query, and a TCP producer for cluster tests."""

import socket

from nes_coordinator.binder import bind
from nes_coordinator.catalog import Catalog
from nes_coordinator.planner import plan_query
from nes_coordinator.sql import parse_statement
from nes_core.config.settings import Settings
from nes_core.errors import SourceLocation

SCHEMA = 'SCHEMA(n UINT64) AS "SOURCE"."SCHEMA"'
UNBOUNDED_SOURCE = f"""Generator('SEQUENCE UINT64 0 1000000000000 1' AS "SOURCE".GENERATOR_SCHEMA,
    'NONE' AS "SOURCE".STOP_GENERATOR_WHEN_SEQUENCE_FINISHES, {SCHEMA})"""


def start_query(session, sql):
    return session.execute(parse_statement(sql, SourceLocation("q.sql", 1, 1)))


def format_file_source(path):
    return f"""File('{path}' AS "SOURCE".FILE_PATH, {SCHEMA})"""


def format_file_sink(path):
    return f"""File('{path}' AS "SINK".FILE_PATH)"""


def plan_sql(sql, topology):
    settings = Settings()
    return plan_query(
        bind(parse_statement(sql, SourceLocation("q.sql", 1, 1)), Catalog(), settings), topology, settings
    )


def iter_first_column(query):
    """Yields the values of the first result column of `query` as they arrive."""
    return (value for batch in query.iter_batches() for value in batch.column(0).to_pylist())


class TcpProducer:
    """A TCP server that sends integers to the source defined by `sql`.

    The connection remains open and idle between `send` calls.
    """

    def __init__(self):
        self._listener = socket.create_server(("127.0.0.1", 0))
        self._listener.settimeout(60)
        self._connection = None
        port = self._listener.getsockname()[1]
        self.sql = f"""TCP('127.0.0.1' AS "SOURCE".SOCKET_HOST, {port} AS "SOURCE".SOCKET_PORT, {SCHEMA})"""

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._listener.close()
        if self._connection:
            self._connection.close()

    def send(self, values):
        self._accept_connection().sendall("".join(f"{value}\n" for value in values).encode())

    def close_connection(self):
        self._accept_connection().close()

    def was_closed_by_reader(self):
        """Blocks until the source sends data or closes the connection. Returns True for a close."""
        return self._accept_connection().recv(1) == b""

    def _accept_connection(self):
        if not self._connection:
            self._connection, _ = self._listener.accept()
            self._connection.settimeout(60)
        return self._connection
