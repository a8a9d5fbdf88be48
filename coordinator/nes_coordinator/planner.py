"""The planning entry point: binds a query, optimizes it, and places its operators on workers."""

from __future__ import annotations

import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from nes_coordinator.binder import bind
from nes_coordinator.catalog import Catalog
from nes_coordinator.optimizer import optimize_plan
from nes_coordinator.optimizer.derive_watermark_delay import StatisticsBySource, derive_watermark_delay
from nes_coordinator.placement import create_fragments, place_operators
from nes_coordinator.sql.statements import Query
from nes_core.config.settings import LateRows, Settings
from nes_core.connectors.file import QUERY_INPUTS_KEY, FileBackedSink
from nes_core.connectors.registry import parse_sink_options, parse_source_options
from nes_core.errors import Code, NesError
from nes_core.plan import ConnectorConfig, Plan, Sink, Source
from nes_core.system import stdin
from nes_core.system.recursion import raised_recursion_limit
from nes_core.topology import Topology


@dataclass(frozen=True)
class PlanningOptions:
    """Optional inputs and hooks for `plan_query`, which applies them in field order."""

    base_directory: Path | None = None
    """The base directory for relative paths in `FROM 'file'`, or None for the working directory."""
    validate_plan: Callable[[Sink], None] | None = None
    """A hook that receives the bound plan, and raises `NesError` to reject it."""
    table_statistics: StatisticsBySource | None = None
    """The statistics of bounded tables, for `derive_watermark_delay`. None skips that rule."""
    rewrite_plan: Callable[[Sink], Sink] | None = None
    """A hook that receives the logical plan, and returns the plan to optimize."""


@dataclass(frozen=True)
class PlannedQuery:
    bound: Sink
    """The plan as the binder produced it, before any rewrite."""
    logical: Sink
    """`bound` after the rewrites that `PlanningOptions` request."""
    pinned: Sink
    """The optimizer's input: `logical` with the source hosts and sink options resolved."""
    optimized: Sink
    hosts: Sequence[str]
    """The host of each node of `optimized`, in post-order."""
    sink_host: str
    fragments: Mapping[str, tuple[Plan, ...]]
    """The fragments of each worker, sorted by host. The root of each is an `ExchangeSink` or the `Sink`."""


@raised_recursion_limit
def plan_query(
    query: Query | Sink,
    topology: Topology,
    settings: Settings,
    catalog: Catalog | None = None,
    options: PlanningOptions | None = None,
) -> PlannedQuery:
    """Plans `query` for `topology`, and validates the options of its sources and sink.

    A `Query` is first bound against `catalog`, or an empty catalog if None. A `Sink` is already bound.
    """
    options = options or PlanningOptions()
    if isinstance(query, Sink):
        bound = query
    else:
        bound = bind(query, Catalog() if catalog is None else catalog, settings, options.base_directory)
    logical = _apply_options(bound, settings, options)
    pinned = _pin_connectors(logical, topology)
    sink_host = _resolve_host(logical.config, topology.sink_hosts)
    placement = place_operators(optimize_plan(pinned, settings), topology, sink_host)
    fragments = create_fragments(placement)
    return PlannedQuery(bound, logical, pinned, placement.problem.plan, placement.hosts, sink_host, fragments)


def _apply_options(plan: Sink, settings: Settings, options: PlanningOptions) -> Sink:
    if options.validate_plan:
        options.validate_plan(plan)
    if options.table_statistics is not None and settings.late_rows is not LateRows.DROP:
        plan = derive_watermark_delay(plan, options.table_statistics)
    return options.rewrite_plan(plan) if options.rewrite_plan else plan


def _pin_connectors(logical: Sink, topology: Topology) -> Sink:
    """Returns `logical` with a host of `topology` per source, and the input paths in a file sink's config."""
    pinned = logical.with_inputs([logical.input.transform_up(lambda node: _pin_source(node, topology))])
    input_paths = _collect_input_paths(logical)
    if logical.config and isinstance(parse_sink_options(logical.config), FileBackedSink) and input_paths:
        # Only the sink's worker can check whether its path and an input path resolve to the same file.
        options = {**logical.config.options, QUERY_INPUTS_KEY: json.dumps(input_paths)}
        pinned = replace(pinned, config=replace(logical.config, options=options))
    return pinned


def _collect_input_paths(query: Sink) -> list[str]:
    paths: list[str] = []

    def record_path(path: str) -> str:
        paths.append(path)
        return path

    for config in (each for node in query.iter_nodes() if isinstance(node, Source) for each in node.configs):
        options = parse_source_options(config)
        options.relocate(config.options, record_path)
        if options.path == stdin.PATH:
            if stdin.PATH in paths:
                message = "a query can read standard input only once; save it to a file first"
                raise NesError(Code.UnsupportedQuery, message, config.location)
            record_path(stdin.PATH)
    return list(dict.fromkeys(paths))


def _pin_source(node: Plan, topology: Topology) -> Plan:
    if not isinstance(node, Source):
        return node
    configs = (replace(config, host=_resolve_host(config, topology.source_hosts)) for config in node.configs)
    return replace(node, configs=tuple(configs))


def _resolve_host(config: ConnectorConfig | None, default_hosts: Sequence[str]) -> str:
    if config and config.host is not None:
        return config.host
    if not default_hosts:
        raise NesError(Code.PlacementFailure, "there is no worker to run the query")
    return default_hosts[0]
