"""Tests a source or sink connector against its real service, without the engine.

See docs/connector-tests.md.
"""

from nes_systest.connectors.contract import SINK_CONTRACT, SOURCE_CONTRACT
from nes_systest.connectors.records import SCHEMA, Tally, batch, lines
from nes_systest.connectors.rigs import Rig, SinkRig, SourceRig
from nes_systest.connectors.scenario import Scenario
from nes_systest.connectors.scripts import SCENARIOS, play
from nes_systest.connectors.watchdog import ConnectorFault

__all__ = [
    "SCENARIOS",
    "SCHEMA",
    "SINK_CONTRACT",
    "SOURCE_CONTRACT",
    "ConnectorFault",
    "Rig",
    "Scenario",
    "SinkRig",
    "SourceRig",
    "Tally",
    "batch",
    "lines",
    "play",
]
