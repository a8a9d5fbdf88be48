from __future__ import annotations

from dataclasses import replace

from nes_core.config.settings import Settings
from nes_core.plan import Plan, Source, Union


def expand_sources(plan: Plan, settings: Settings) -> Plan:
    """Replaces each source in `plan` that has several physical sources by the union of those sources."""
    return plan.transform_up(_expand_source)


def _expand_source(node: Plan) -> Plan:
    if isinstance(node, Source) and len(node.configs) > 1:
        return Union(tuple(replace(node, configs=(config,)) for config in node.configs))
    return node
