"""Places a plan for a restart. Tasks with checkpointed state must remain on their previous workers."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import assert_never

from nes_coordinator.placement.problem import Placement, PlacementProblem, Task
from nes_coordinator.placement.routing import RoutingTable
from nes_coordinator.placement.solver import solve_placement
from nes_core.errors import NesError
from nes_core.plan import Plan, Sink, Statefulness
from nes_core.topology import Topology


def place_with_existing_state(
    plan: Sink,
    hosts: Sequence[str],
    topology: Topology,
    sink_host: str,
    lost_hosts: Collection[str],
    needs_stateful_watermarks: bool,
) -> Placement | None:
    """Returns a placement of `plan` with each task on its previous host in `hosts`, or None if infeasible.

    Only a stateless task moves, and only if its previous host is in `lost_hosts` or no longer in `topology`.
    Watermark assigners count as stateful if `needs_stateful_watermarks`.
    """
    workers = {host: spec for host, spec in topology.workers.items() if host not in lost_hosts}
    routing_table = RoutingTable(replace(topology, workers=workers))
    try:
        problem = PlacementProblem.from_plan(plan, routing_table, sink_host)
    except NesError:
        return None
    tasks: list[Task] = []
    for task, previous_host in zip(problem.tasks, hosts, strict=True):
        can_move = previous_host not in workers and not _has_state(task.node, needs_stateful_watermarks)
        # An older checkpoint may have the watermark assigner of a source with splits on a downstream host.
        is_pinned_to_source = task.is_pinned and task.inputs and task.node is not plan
        keeps_host = is_pinned_to_source and previous_host in workers
        candidate_hosts = tuple(
            host
            for host in ((previous_host,) if keeps_host else task.candidate_hosts)
            if can_move or host == previous_host
            if all(_has_route_from_producer(tasks[producer], host, routing_table) for producer in task.inputs)
        )
        tasks.append(replace(task, candidate_hosts=candidate_hosts))
    problem = replace(problem, tasks=tasks)
    solution = solve_placement(problem)
    return Placement(problem, solution) if solution else None


def _has_state(node: Plan, needs_stateful_watermarks: bool) -> bool:
    match node.statefulness:
        case Statefulness.STATELESS:
            return False
        case Statefulness.STATEFUL:
            return True
        case Statefulness.SETTINGS_DEPENDENT:
            return needs_stateful_watermarks
        case _:
            assert_never(node.statefulness)


def _has_route_from_producer(producer: Task, target: str, routing_table: RoutingTable) -> bool:
    return any(routing_table.has_route(origin, target) for origin in producer.candidate_hosts)
