"""Solves a placement problem by dynamic programming, ignoring the capacities of the workers."""

from __future__ import annotations

from nes_coordinator.placement.problem import PlacementProblem


def solve_without_capacities(problem: PlacementProblem) -> list[str]:
    """Returns the optimal host for each task of `problem`. Every task must have a candidate host."""
    tasks, routing_table = problem.tasks, problem.routing_table
    # For each task and candidate host, the minimum cost of the task's subtree if the task runs on that host.
    subtree_costs: list[dict[str, float]] = []

    def compute_delivery_costs(task_index: int, target: str) -> dict[str, float]:
        """Maps each host of task `task_index` to its subtree cost plus the transfer cost to `target`."""
        return {
            host: cost + tasks[task_index].output_size * routing_table.count_hops(host, target)
            for host, cost in subtree_costs[task_index].items()
            if routing_table.has_route(host, target)
        }

    for task in tasks:
        subtree_costs.append(
            {
                host: problem.get_downstream_penalty(host)
                + sum(min(compute_delivery_costs(producer, host).values()) for producer in task.inputs)
                for host in task.candidate_hosts
            }
        )

    hosts = [problem.sink_host] * len(tasks)
    for producer, consumer in reversed(list(problem.iter_edges())):
        delivery_costs = compute_delivery_costs(producer, hosts[consumer])
        hosts[producer] = min(delivery_costs, key=delivery_costs.__getitem__)
    return hosts
