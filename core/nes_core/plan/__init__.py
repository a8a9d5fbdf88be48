"""Query plans: DAGs of immutable nodes, from the bound plan down to the fragments that a worker runs.

`base` defines the node interface, `nodes` the operators, `properties` the values of the derived properties,
and `graph` the algorithms over a whole plan. This package re-exports the `__all__` of each module, so a new
node needs no entry here.
"""

# ruff: noqa: F403
from nes_core.connectors.config import ConnectorConfig as ConnectorConfig
from nes_core.plan.base import *
from nes_core.plan.graph import *
from nes_core.plan.nodes.event_time import *
from nes_core.plan.nodes.relational import *
from nes_core.plan.nodes.sinks import *
from nes_core.plan.nodes.sources import *
from nes_core.plan.nodes.windowed import *
from nes_core.plan.properties import *
