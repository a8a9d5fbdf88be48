"""Chooses the solver for a placement problem, and the best variant of a plan."""

from __future__ import annotations

from collections.abc import Iterable

from nes_coordinator.placement.dp_solver import solve_without_capacities
from nes_coordinator.placement.problem import Placement, PlacementProblem
from nes_coordinator.placement.routing import RoutingTable
from nes_core.errors import Code, NesError
from nes_core.plan import Sink
from nes_core.topology import Topology


def place_operators(variants: Iterable[Sink], topology: Topology, sink_host: str) -> Placement:
    """Returns the placement with the least traffic among `variants`, preferring the earlier variant in a tie.

    Raises `PlacementFailure` if no variant fits the capacities of `topology`.
    """
    routing_table = RoutingTable(topology)
    problems = [PlacementProblem.from_plan(plan, routing_table, sink_host) for plan in variants]
    placements = [Placement(problem, hosts) for problem in problems if (hosts := solve_placement(problem))]
    if not placements:
        raise _make_capacity_error(problems[0])
    return min(placements, key=lambda placement: placement.traffic)


def solve_placement(problem: PlacementProblem) -> list[str] | None:
    """Returns the optimal host for each task of `problem`, or None if no assignment is feasible."""
    if not all(task.candidate_hosts for task in problem.tasks):
        return None
    hosts = solve_without_capacities(problem)
    if problem.has_capacity_for(hosts):
        return hosts
    from nes_coordinator.placement.ilp_solver import solve_with_capacities  # HiGHS takes 0.1 s to import.

    return solve_with_capacities(problem)


def _make_capacity_error(problem: PlacementProblem) -> NesError:
    route_hosts = {
        host
        for task in problem.tasks
        if not task.inputs
        for host in problem.routing_table.get_hosts_between(task.candidate_hosts[0], problem.sink_host)
    }
    capacities = ", ".join(
        f"{host} has {'no limit' if spec.max_operators is None else spec.max_operators}"
        for host, spec in problem.routing_table.workers.items()
        if host in route_hosts
    )
    operator_count = sum(not task.is_pinned for task in problem.tasks)
    return NesError(
        Code.PlacementFailure,
        f"the workers between the sources and the sink lack the capacity for the query's {operator_count} "
        f"operator(s); raise max_operators ({capacities})",
    )
