"""Topologies and execution settings under which a query must return the same result."""

from collections import Counter
from contextlib import contextmanager
from dataclasses import dataclass, field, replace

import pyarrow as pa

from nes_coordinator.binder import bind
from nes_coordinator.optimizer import OPTIONAL_RULE_NAMES
from nes_coordinator.sql import parse_script
from nes_core.errors import SourceLocation
from nes_core.plan import Source
from nes_core.topology import load_topology
from nes_core.types import DataType
from nes_worker.arrow import ARROW_TYPES
from nestream.session import Session

THREADS = "worker.query_engine.number_of_worker_threads"
BLOCK_BYTES = "worker.default_query_execution.operator_buffer_size"
IN_FLIGHT = "worker.default_max_inflight_buffers"
CHANNEL_BYTES = "worker.network.max_unacknowledged_bytes"
JOIN_STRATEGY = "worker.default_query_optimization.join_strategy"
DISABLED_RULES = "worker.default_query_optimization.disabled_rules"
TOPOLOGIES = ("single-node", "two-node", "eight-node")

MINIMAL_BUFFERS = {THREADS: "1", BLOCK_BYTES: "64", IN_FLIGHT: "1", CHANNEL_BYTES: "1"}
"""Settings that limit a worker to one compute thread, and each queue to one 64-byte block."""


@dataclass(frozen=True)
class RunConfig:
    topology: str = "single-node"
    overrides: dict[str, str] = field(default_factory=dict)
    spare_operators: int | None = None
    """The slot count of each capacity-limited worker minus its source count, or None for unlimited slots.

    A negative value gives the worker fewer slots than sources.
    """

    @staticmethod
    def generate_random(random, block_bytes=(64, 100, 256, 1 << 20)):
        rules = random.choice([[], [], ["all"], random.sample(OPTIONAL_RULE_NAMES, 2)])
        choices = {
            THREADS: (1, 2, 5),
            BLOCK_BYTES: block_bytes,
            IN_FLIGHT: (1, 2, 16),
            CHANNEL_BYTES: (1, 1 << 20),
            JOIN_STRATEGY: ("OPTIMIZER_CHOOSES", "HASH_JOIN", "NESTED_LOOP_JOIN"),
            DISABLED_RULES: (",".join(rules),),
        }
        overrides = {key: str(random.choice(values)) for key, values in choices.items()}
        return RunConfig(
            random.choice(TOPOLOGIES), overrides, random.choice([None, None, -1000, -1, 0, 2, 5])
        )

    def with_overrides(self, overrides):
        return replace(self, overrides=self.overrides | overrides)

    def run_query(self, streams, query):
        with self.start_query(streams, query) as query_handle:
            return collect_table(query_handle)

    @contextmanager
    def start_query(self, streams, query, **options):
        with Session(load_topology(self.topology), overrides=self.overrides, **options) as session:
            *declarations, statement = parse_statements(
                streams.get_declarations(session.topology.source_hosts) + query
            )
            for declaration in declarations:
                session.execute(declaration)
            session.topology = self._resize_topology(session, statement)
            yield session.execute(statement)

    def _resize_topology(self, session, statement):
        """Returns `session.topology` with the capacity of each capacity-limited worker recomputed.

        The capacity is the worker's source count in `statement` plus `spare_operators`, and at least 0. It is
        unlimited if `spare_operators` is None.
        """
        topology = session.topology
        sources = Counter(
            endpoint.host
            for node in _iter_node_occurrences(bind(statement, session.catalog, session.settings))
            if isinstance(node, Source)
            for endpoint in node.configs
        )
        workers = {
            host: replace(
                spec,
                max_operators=None
                if self.spare_operators is None
                else max(sources[host] + self.spare_operators, 0),
            )
            for host, spec in topology.workers.items()
            if spec.max_operators is not None
        }
        return replace(topology, workers={**topology.workers, **workers})


def parse_statements(script):
    return parse_script(script, SourceLocation("query.sql", 1, 1))


def to_string_schema(schema):
    """Converts `schema` to Arrow, with the string type for VARSIZED columns."""
    types = {**ARROW_TYPES, DataType.VARSIZED: pa.string()}
    return pa.schema((column.name, types[column.type]) for column in schema)


def collect_table(query_handle):
    schema = to_string_schema(query_handle.schema)
    return pa.Table.from_batches([batch.cast(schema) for batch in query_handle.iter_batches()], schema)


def _iter_node_occurrences(node):
    yield node
    for child in node.inputs:
        yield from _iter_node_occurrences(child)
