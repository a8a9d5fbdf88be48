"""The input and the result of the placement solvers."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from nes_coordinator.placement.routing import RoutingTable
from nes_core.errors import Code, NesError, SourceLocation, format_suggestion
from nes_core.plan import AssignWatermark, Partitioning, Plan, Sink, Source, iter_uses


@dataclass(frozen=True)
class Task:
    """One use of a plan node, which needs a host. The tasks of a shared subplan have the same `node`."""

    node: Plan
    inputs: tuple[int, ...]
    """The indices of the tasks whose output this task consumes."""
    output_size: int
    """The estimated output size, which is meaningful only relative to that of other tasks."""
    candidate_hosts: tuple[str, ...]
    """The hosts between the task's sources and the sink that could run it, ignoring other tasks."""
    is_pinned: bool
    """Whether the task is a leaf, the sink, or bound to its source's host. A pinned task uses no slot."""


@dataclass(frozen=True)
class PlacementProblem:
    """The tasks of `plan` and the topology. A solution is a list with one host per task."""

    plan: Sink
    tasks: Sequence[Task]
    """The tasks in post-order, so the index of a task is its operator id, and the sink is last."""
    routing_table: RoutingTable
    sink_host: str

    @staticmethod
    def from_plan(plan: Sink, routing_table: RoutingTable, sink_host: str) -> PlacementProblem:
        """Creates the placement problem for `plan`, with its sink on `sink_host`.

        Raises `PlacementFailure` if a source or the sink has a host that is not in `routing_table`, or if a
        source has no route to the sink.
        """
        _require_known_host(sink_host, routing_table, plan.config.location if plan.config else None)
        return PlacementProblem(plan, _create_tasks(plan, routing_table, sink_host), routing_table, sink_host)

    def get_capacity(self, host: str) -> int | None:
        return self.routing_table.workers[host].max_operators

    def iter_edges(self) -> Iterator[tuple[int, int]]:
        """Yields the indices (producer, consumer) of each pair of connected tasks."""
        return ((producer, consumer) for consumer, task in enumerate(self.tasks) for producer in task.inputs)

    def get_downstream_penalty(self, host: str) -> float:
        """Returns the tie-breaking cost of a task on `host`, which is higher nearer to the sink.

        The sum over all tasks is less than one unit of traffic.
        """
        worker_count = len(self.routing_table.workers)
        hop_count = self.routing_table.count_hops(host, self.sink_host)
        return (worker_count - hop_count) / (worker_count * len(self.tasks) + 1)

    def has_capacity_for(self, hosts: Sequence[str]) -> bool:
        """Returns whether the solution `hosts` satisfies the `max_operators` limit of every worker."""
        used_slots = Counter(host for task, host in zip(self.tasks, hosts, strict=True) if not task.is_pinned)
        return all(
            (capacity := self.get_capacity(host)) is None or slot_count <= capacity
            for host, slot_count in used_slots.items()
        )


@dataclass(frozen=True)
class Placement:
    problem: PlacementProblem
    hosts: Sequence[str]
    """The host of each task of `problem`."""

    @property
    def traffic(self) -> int:
        return sum(
            self.problem.tasks[producer].output_size
            * self.problem.routing_table.count_hops(self.hosts[producer], self.hosts[consumer])
            for producer, consumer in self.problem.iter_edges()
        )


def _create_tasks(plan: Sink, routing_table: RoutingTable, sink_host: str) -> list[Task]:
    tasks: list[Task] = []
    # For each task, the hosts that its output can pass on a route to the sink.
    route_hosts: list[list[str]] = []
    for index, (node, inputs) in enumerate(iter_uses(plan)):
        if inputs:
            common_hosts = set(route_hosts[inputs[0]]).intersection(
                *(route_hosts[producer] for producer in inputs)
            )
            route_hosts.append([host for host in route_hosts[inputs[0]] if host in common_hosts])
            with_capacity = [
                host for host in route_hosts[index] if routing_table.workers[host].max_operators != 0
            ]
            candidate_hosts = [sink_host] if node is plan else with_capacity
        else:
            candidate_hosts = [_get_leaf_host(node, routing_table, sink_host)]
            route_hosts.append(routing_table.get_hosts_between(candidate_hosts[0], sink_host))
        output_size = node.estimate_output_size(sum(tasks[producer].output_size for producer in inputs))
        tasks.append(Task(node, inputs, output_size, tuple(candidate_hosts), not inputs or node is plan))
        # A channel merges the splits into one stream, in which the fastest split would make the rows of the
        # others late. So the watermarks are assigned on the host of the source.
        if isinstance(node, AssignWatermark) and node.partitioning is Partitioning.BY_SPLIT:
            _pin_chain_to_leaf(tasks)
    return tasks


def _pin_chain_to_leaf(tasks: list[Task]) -> None:
    """Pins the chain of single-input tasks at the end of `tasks` to the host of the leaf below it."""
    leaf_index = len(tasks) - 1
    while tasks[leaf_index].inputs:
        leaf_index -= 1
    leaf_hosts = tasks[leaf_index].candidate_hosts
    tasks[leaf_index:] = [
        replace(task, candidate_hosts=leaf_hosts, is_pinned=True) for task in tasks[leaf_index:]
    ]


def _get_leaf_host(leaf: Plan, routing_table: RoutingTable, sink_host: str) -> str:
    """Returns the connector host of `leaf`, or `sink_host` if `leaf` is not a `Source`.

    Raises `PlacementFailure` if the host is not in `routing_table` or has no route to `sink_host`.
    """
    if not isinstance(leaf, Source):
        return sink_host
    (config,) = leaf.configs
    assert config.host is not None
    _require_known_host(config.host, routing_table, config.location)
    if not routing_table.has_route(config.host, sink_host):
        raise NesError(
            Code.PlacementFailure,
            f"no downstream links lead from the source {leaf.name or config.connector} "
            f"on {config.host} to the sink on {sink_host}",
            config.location,
        )
    return config.host


def _require_known_host(host: str, routing_table: RoutingTable, location: SourceLocation | None) -> None:
    if host not in routing_table.workers:
        hint = (
            format_suggestion(host, routing_table.workers) or f"; it has {', '.join(routing_table.workers)}"
        )
        raise NesError(Code.PlacementFailure, f'the topology has no worker "{host}"{hint}', location)
