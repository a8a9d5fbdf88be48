"""Converts CREATE WORKER statements to worker specs, and worker specs to SHOW WORKERS records."""

from __future__ import annotations

from typing import Any

from nes_coordinator.sql.statements import CreateWorker
from nes_core.errors import Code, NesError, format_suggestion
from nes_core.options import make_option_error, parse_option_value
from nes_core.topology import Topology, WorkerSpec, is_address

_OPTION_KEYS = ("DATA", "CAPACITY", "DOWNSTREAM")


def build_worker_spec(statement: CreateWorker, topology: Topology) -> WorkerSpec:
    """Returns the `WorkerSpec` that `statement` declares, after validating it against `topology`.

    The data address defaults to port 9090 of the worker's host, as in `nes-worker`.
    """
    downstream = tuple(value for key, value in statement.options if key == "DOWNSTREAM")
    options: dict[str, str] = {}
    for key, value in statement.options:
        if key not in _OPTION_KEYS:
            raise make_option_error(f'unknown option "{key}"{format_suggestion(key, _OPTION_KEYS)}')
        if key in options and key != "DOWNSTREAM":
            raise make_option_error(f"the option {key} is repeated")
        options[key] = value
    data_address = options.get("DATA", f"{statement.host.rpartition(':')[0]}:9090")
    for address in (statement.host, data_address, *downstream):
        if not is_address(address):
            raise NesError(Code.InvalidTopology, f'{address!r} is not an address of the form "name:port"')
    for other in topology.workers.values():
        if other.data_address == data_address and other.host != statement.host:
            raise NesError(
                Code.InvalidTopology, f'"{data_address}" is already the DATA address of {other.host}'
            )
    capacity = options.get("CAPACITY")
    max_operators = (
        None if capacity is None else parse_option_value("CAPACITY", capacity, int, {"range": (0, 1 << 62)})
    )
    return WorkerSpec(statement.host, data_address, max_operators, tuple(dict.fromkeys(downstream)))


def describe_worker(spec: WorkerSpec) -> dict[str, Any]:
    return {
        "host": spec.host,
        "data_address": spec.data_address,
        "capacity": spec.max_operators,
        "downstream": list(spec.downstream),
    }
