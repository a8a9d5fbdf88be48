"""Decides which worker runs each operator.

Sources and the sink are pinned to their hosts. If a source may have splits, the operators up to its watermark
assigner are pinned to its host too. Every other operator uses one slot of its worker's `max_operators`, and
runs on the host of its inputs or downstream of it. Intermediate workers relay rows without using a slot.

Among the feasible assignments, placement chooses the one with the least traffic: the sum, over the edges of
the plan, of the estimated output size times the number of links crossed. Ties are broken towards upstream.

A shared subplan is placed once per consumer, so its uses may run on different workers. The uses that are
assigned to one fragment are executed once.

Without capacities, dynamic programming finds the optimum (`dp_solver`). Only if that solution overloads a
worker is an integer program solved (`ilp_solver`).
"""

from nes_coordinator.placement.fragments import create_fragments
from nes_coordinator.placement.problem import Placement
from nes_coordinator.placement.solver import place_operators

__all__ = ["Placement", "create_fragments", "place_operators"]
