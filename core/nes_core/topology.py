"""The workers of a cluster, and the directed links along which they may send data."""

from __future__ import annotations

import graphlib
import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path

from nes_core.config.settings import Overrides, Settings, merge_settings
from nes_core.config.yaml_loader import (
    ADDRESS_KEYS,
    YamlNode,
    find_config_file,
    load_yaml_file,
    read_settings,
)
from nes_core.errors import Code, NesError, format_suggestion
from nes_core.options import make_option_error

_ADDRESS_PATTERN = re.compile(r"(?:[A-Za-z0-9_][A-Za-z0-9_.-]*|\[[0-9A-Fa-f:.]+\]):([0-9]{1,5})")


@dataclass(frozen=True)
class WorkerSpec:
    host: str
    """The control address, `name:port`, which also identifies the worker."""
    data_address: str
    max_operators: int | None = None
    """The maximum number of operators of one query on this worker. None means unlimited."""
    downstream: tuple[str, ...] = ()
    """The hosts to which this worker may send data."""
    config: Mapping[str, str] = field(default_factory=dict)
    """The settings of this worker, by dotted key."""


@dataclass(frozen=True)
class Topology:
    """The workers by host. Their downstream links form a directed acyclic graph."""

    workers: Mapping[str, WorkerSpec]
    source_hosts: tuple[str, ...]
    """The hosts on which sources may be placed. The first is the default if a source has no HOST option."""
    sink_hosts: tuple[str, ...]
    """The hosts on which sinks may be placed. The first is the default if a sink has no HOST option."""

    def resolve_overrides(self, overrides: Overrides) -> dict[str, str]:
        """Returns `overrides`, plus each query-wide setting that is set only in the `config` of a worker.

        The result is used for planning and sent to all workers, so that placement cannot change the output of
        a query. Raises error 1000 if two workers have different values for such a setting.
        """
        resolved = merge_settings(overrides)
        first_settings: dict[str, tuple[str, object]] = {}
        for host, spec in self.workers.items():
            config = merge_settings(spec.config)
            for key, value in Settings.parse(config).get_query_wide_values().items() if config else ():
                if key not in config or (key in resolved and key not in first_settings):
                    continue
                first_host, first_value = first_settings.setdefault(key, (host, value))
                if value != first_value:
                    raise make_option_error(
                        f"{key} is {resolved[key]} on {first_host} and {config[key]} on {host}, but a query "
                        "needs one value; make them equal, or give the setting to the client"
                    )
                resolved[key] = config[key]
        return resolved

    def with_worker(self, spec: WorkerSpec) -> Topology:
        """Returns a copy of this topology with the worker `spec` added.

        A link in `spec.downstream` takes effect once its target has been added. Raises error 2301 for a
        duplicate host or a cycle.
        """
        if spec.host in self.workers:
            raise NesError(Code.InvalidTopology, f'the worker "{spec.host}" is declared twice')
        workers = {**self.workers, spec.host: spec}
        if cycle := _find_cycle(workers):
            raise NesError(Code.InvalidTopology, _format_cycle_error(cycle))
        return Topology(workers, self.source_hosts or (spec.host,), self.sink_hosts or (spec.host,))


def load_topology(name_or_path: str | Path) -> Topology:
    """Loads a topology. `name_or_path` is a file path or the name of a shipped topology.

    Raises error 2301 if the content is invalid.
    """
    document = replace(
        load_yaml_file(find_config_file(name_or_path, "topologies"), Code.InvalidTopology), name="a topology"
    )
    fields = document.get_fields(required=("workers", "allow_source_placement", "allow_sink_placement"))
    workers = _read_workers(fields["workers"])
    return Topology(
        workers,
        _read_placement(fields["allow_source_placement"], workers),
        _read_placement(fields["allow_sink_placement"], workers),
    )


def _read_workers(node: YamlNode) -> dict[str, WorkerSpec]:
    worker_fields = [
        replace(item, name="this worker").get_fields(
            ("host", "data_address"), ("max_operators", "downstream", "config")
        )
        for item in node.get_items()
    ]
    if not worker_fields:
        raise node.make_error("a topology needs at least one worker")
    _check_addresses([fields[key] for fields in worker_fields for key in ("host", "data_address")])
    by_host = {fields["host"].get_text(): fields for fields in worker_fields}
    workers = {host: _read_worker(fields, by_host) for host, fields in by_host.items()}
    if cycle := _find_cycle(workers):
        raise by_host[cycle[0]]["downstream"].make_error(_format_cycle_error(cycle))
    return workers


def _read_worker(fields: Mapping[str, YamlNode], hosts: Collection[str]) -> WorkerSpec:
    config = read_settings(fields["config"]) if "config" in fields else {}
    return WorkerSpec(
        host=fields["host"].get_text(),
        data_address=fields["data_address"].get_text(),
        max_operators=_read_capacity(fields["max_operators"]) if "max_operators" in fields else None,
        downstream=_read_hosts(fields["downstream"], hosts) if "downstream" in fields else (),
        config={key: text for key, text in config.items() if key not in ADDRESS_KEYS},
    )


def is_address(text: str) -> bool:
    match = _ADDRESS_PATTERN.fullmatch(text)
    return match is not None and 0 < int(match[1]) < 1 << 16


def _check_addresses(addresses: list[YamlNode]) -> None:
    first_nodes: dict[str, YamlNode] = {}
    for node in addresses:
        text = node.get_text()
        if not is_address(text):
            raise node.make_error(f'{node.name} must be "name:port" with a port of 1 to 65535, not {text!r}')
        if (first := first_nodes.setdefault(text, node)) is not node:
            raise node.make_error(
                f'the address "{text}" is already the {first.name} in line {first.location.line}'
            )


def _read_capacity(node: YamlNode) -> int:
    if not re.fullmatch("[0-9]{1,18}", node.get_text()):
        raise node.make_error(f"max_operators must be a whole number of at least 0, not {node.get_text()!r}")
    return int(node.get_text())


def _read_hosts(node: YamlNode, hosts: Collection[str]) -> tuple[str, ...]:
    for item in node.get_items():
        if item.get_text() not in hosts:
            raise item.make_error(
                f'no worker has the host "{item.get_text()}"{format_suggestion(item.get_text(), hosts)}'
            )
    return tuple(dict.fromkeys(item.get_text() for item in node.get_items()))


def _read_placement(node: YamlNode, hosts: Collection[str]) -> tuple[str, ...]:
    if not node.get_items():
        raise node.make_error(f"{node.name} needs at least one host")
    return _read_hosts(node, hosts)


def _find_cycle(workers: Mapping[str, WorkerSpec]) -> list[str]:
    """Returns the hosts on a cycle of downstream links in `workers`, or an empty list if there is none.

    The first host is repeated at the end.
    """
    try:
        graphlib.TopologicalSorter({host: spec.downstream for host, spec in workers.items()}).prepare()
    except graphlib.CycleError as error:
        return list(reversed(error.args[1]))
    return []


def _format_cycle_error(cycle: list[str]) -> str:
    return f"the downstream links form a cycle: {' -> '.join(cycle)}"
