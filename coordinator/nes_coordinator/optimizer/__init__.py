"""Rewrites a bound plan into the plan that is executed.

No rule changes a query's result, and none evaluates an expression on a row that the query had filtered out
before that expression. A rule may prevent a failure, by not computing a value that nothing reads.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import TypeAlias

from nes_coordinator.optimizer.choose_join_keys import choose_join_keys
from nes_coordinator.optimizer.expand_sources import expand_sources
from nes_coordinator.optimizer.prune_columns import prune_columns
from nes_coordinator.optimizer.push_filters import push_filters
from nes_coordinator.optimizer.push_join_conditions import push_join_conditions
from nes_coordinator.optimizer.push_watermarks import push_watermarks
from nes_coordinator.optimizer.remove_redundant_projections import remove_redundant_projections
from nes_coordinator.optimizer.reuse_common_subplans import reuse_common_subplans
from nes_coordinator.optimizer.split_aggregates import split_aggregates
from nes_core.config.settings import Settings
from nes_core.errors import format_suggestion
from nes_core.options import make_option_error
from nes_core.plan import Plan, Sink

Rule: TypeAlias = Callable[[Plan, Settings], Plan]

RULES: tuple[Rule, ...] = (
    expand_sources,
    # Before any filter moves, so that the watermark assigners get the same rows whichever rules are enabled.
    push_watermarks,
    remove_redundant_projections,
    push_join_conditions,
    push_filters,
    # After the conditions have moved: a key that can fail is usable once its guard is below the join.
    choose_join_keys,
    # After the rules above, which would move or remove the projections that `prune_columns` adds.
    prune_columns,
)
REQUIRED_RULES = (expand_sources, push_watermarks, choose_join_keys)
OPTIONAL_RULE_NAMES = tuple(
    rule.__name__ for rule in (*RULES, split_aggregates) if rule not in REQUIRED_RULES
)
"""The values that the setting `disabled_rules` accepts, in addition to `all`."""


def optimize_plan(query: Sink, settings: Settings) -> Iterator[Sink]:
    """Yields the optimized plan of `query`, then each variant that may cause less network traffic.

    Placement chooses among the variants. All have operator ids, and their common subplans are shared.
    """
    disabled_names = _resolve_disabled_rules(settings)
    plan: Plan = query
    for rule in RULES:
        if rule.__name__ not in disabled_names:
            plan = rule(plan, settings)
    # Sharing comes last, because the other rules specialize a subplan for its consumer.
    yield reuse_common_subplans(query.with_inputs(plan.inputs))
    if split_aggregates.__name__ not in disabled_names:
        two_phase_plan = split_aggregates(plan, settings)
        if two_phase_plan is not plan:
            yield reuse_common_subplans(query.with_inputs(two_phase_plan.inputs))


def _resolve_disabled_rules(settings: Settings) -> set[str]:
    names = {name.lower() for name in settings.disabled_rules}
    for name in sorted(names - {"all", *OPTIONAL_RULE_NAMES}):
        hint = format_suggestion(name, OPTIONAL_RULE_NAMES)
        hint = hint or f"; expected all, or some of {', '.join(OPTIONAL_RULE_NAMES)}"
        raise make_option_error(f'disabled_rules: "{name}" is not an optional rule{hint}')
    return set(OPTIONAL_RULE_NAMES) if "all" in names else names
