"""Solves a placement problem under the capacities of the workers, as an integer linear program.

A binary variable states that a task runs on a host. Each edge of the plan is one unit of flow along the links
of the topology, from the producer's host to the consumer's host, and each link costs the producer's output
size. So a flow exists only if the consumer is downstream, and an optimal flow takes a shortest route.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping

import highspy

from nes_coordinator.placement.problem import PlacementProblem
from nes_core.errors import Code, NesError
from nes_core.limits import MAX_PLACEMENT_SECONDS

_SOLVER_OPTIONS: dict[str, bool | int | float] = {
    "output_flag": False,
    "threads": 1,
    "mip_rel_gap": 0.0,
    "time_limit": float(MAX_PLACEMENT_SECONDS),
    # On small programs, this heuristic takes many times longer than solving them.
    "mip_heuristic_run_feasibility_jump": False,
}


class _IntegerProgram:
    """Minimizes a linear cost over variables in the range [0, 1]."""

    def __init__(self) -> None:
        self._highs = highspy.Highs()
        for name, value in _SOLVER_OPTIONS.items():
            self._highs.setOptionValue(name, value)

    def add_variable(self, cost: float, *, is_binary: bool = False) -> int:
        """Adds a variable with the objective coefficient `cost`, and returns its index."""
        index: int = self._highs.getNumCol()
        self._highs.addCol(cost, 0, 1, 0, [], [])
        if is_binary:
            self._highs.changeColIntegrality(index, highspy.HighsVarType.kInteger)
        return index

    def add_constraint(self, minimum: int, coefficients: Mapping[int, int], maximum: int) -> None:
        """Adds the constraint `minimum` <= weighted sum <= `maximum`.

        `coefficients` maps the index of each variable in the sum to its weight.
        """
        self._highs.addRow(
            minimum, maximum, len(coefficients), list(coefficients), list(coefficients.values())
        )

    def find_solution(self) -> list[float] | None:
        """Returns the variable values of the best solution within the time limit, or None if infeasible.

        Raises `PlacementFailure` if the solver finds no solution in `MAX_PLACEMENT_SECONDS`.
        """
        self._highs.run()
        solution = self._highs.getSolution()
        if self._highs.getModelStatus() == highspy.HighsModelStatus.kInfeasible:
            return None
        if not solution.value_valid:
            message = f"no placement was found in {MAX_PLACEMENT_SECONDS} s; raise max_operators"
            raise NesError(Code.PlacementFailure, message)
        return list(solution.col_value)


def solve_with_capacities(problem: PlacementProblem) -> list[str] | None:
    """Returns the best host for each task of `problem`, or None if no assignment fits the capacities."""
    program = _IntegerProgram()
    host_variables = [
        {
            host: program.add_variable(problem.get_downstream_penalty(host), is_binary=True)
            for host in task.candidate_hosts
        }
        for task in problem.tasks
    ]
    slot_coefficients: dict[str, dict[int, int]] = defaultdict(dict)
    for task, variables in zip(problem.tasks, host_variables, strict=True):
        program.add_constraint(1, dict.fromkeys(variables.values(), 1), 1)
        for host, variable in variables.items():
            slot_coefficients[host][variable] = int(not task.is_pinned)
    for host, coefficients in slot_coefficients.items():
        if (capacity := problem.get_capacity(host)) is not None:
            program.add_constraint(0, coefficients, capacity)
    for producer, consumer in problem.iter_edges():
        output_size = problem.tasks[producer].output_size
        _add_flow_constraints(
            program, problem, output_size, host_variables[producer], host_variables[consumer]
        )

    values = program.find_solution()
    if values is None:
        return None
    return [
        next(host for host, variable in variables.items() if values[variable] > 0.5)
        for variables in host_variables
    ]


def _add_flow_constraints(
    program: _IntegerProgram,
    problem: PlacementProblem,
    link_cost: int,
    producer_variables: Mapping[str, int],
    consumer_variables: Mapping[str, int],
) -> None:
    """Constrains `program` to route one unit of flow from a producer's host to its consumer's host.

    Each link costs `link_cost`. `producer_variables` and `consumer_variables` map each candidate host to the
    index of its binary variable.
    """
    routing_table = problem.routing_table
    # For each host, the coefficients of its inflow minus its outflow.
    net_flows: dict[str, dict[int, int]] = {
        host: {}
        for origin in producer_variables
        for host in routing_table.get_hosts_between(origin, problem.sink_host)
    }
    for host, coefficients in net_flows.items():
        for target in routing_table.get_downstream_hosts(host):
            if target in net_flows:
                flow = program.add_variable(link_cost)
                coefficients[flow], net_flows[target][flow] = -1, 1
        if host in producer_variables:
            coefficients[producer_variables[host]] = 1
        if host in consumer_variables:
            coefficients[consumer_variables[host]] = -1
    for coefficients in net_flows.values():
        program.add_constraint(0, coefficients, 0)
