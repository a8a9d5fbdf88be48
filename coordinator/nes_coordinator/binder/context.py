"""The state that the binder shares across one query, and helpers for errors and generated names."""

from __future__ import annotations

from collections.abc import Container, Iterator
from dataclasses import dataclass
from itertools import count, islice
from pathlib import Path

from nes_coordinator.catalog import Catalog
from nes_core.config.settings import Settings
from nes_core.errors import Code, NesError
from nes_core.expressions import Expr, iter_subexpressions
from nes_core.limits import MAX_QUERY_RELATIONS, MAX_QUERY_TERMS


@dataclass
class BindContext:
    """The binder's inputs, and counters that limit the size of the plan.

    WITH and CASE can make the plan size exponential in the length of the query text.
    """

    catalog: Catalog
    settings: Settings
    base_dir: Path | None
    relation_count: int = 0
    term_count: int = 0
    _exempt_relation_count: int = 0
    _exempt_term_count: int = 0

    def add_plan_size(self, relation_count: int = 0, term_count: int = 0) -> None:
        """Adds `relation_count` and `term_count` to the totals. Raises if a total exceeds its limit."""
        self.relation_count += relation_count
        self.term_count += term_count
        if self.relation_count - self._exempt_relation_count > MAX_QUERY_RELATIONS:
            raise make_limit_error("SELECTs, joins and sources", MAX_QUERY_RELATIONS)
        if self.term_count - self._exempt_term_count > MAX_QUERY_TERMS:
            raise make_limit_error("columns, literals and operators", MAX_QUERY_TERMS)

    def exempt_from_limits(self, relation_count: int, term_count: int) -> None:
        """Increases the size limits by `relation_count` and `term_count`.

        This compensates for a subplan that `add_plan_size` is about to count a second time.
        """
        self._exempt_relation_count += relation_count
        self._exempt_term_count += term_count

    def count_terms(self, expr: Expr) -> Expr:
        """Adds the node count of `expr` to `term_count`, and returns `expr`."""
        self.add_plan_size(term_count=sum(1 for _ in islice(iter_subexpressions(expr), MAX_QUERY_TERMS + 1)))
        return expr


def make_limit_error(counted_items: str, limit: int) -> NesError:
    return NesError(Code.UnsupportedQuery, f"the query has more {counted_items} than the limit of {limit}")


def make_numbered_name(name: str, *used_names: Container[str]) -> str:
    """Returns `name`, with a numeric suffix if it is in one of `used_names`."""
    return next(generate_numbered_names(name, *used_names))


def generate_numbered_names(name: str, *used_names: Container[str]) -> Iterator[str]:
    candidates = (f"{name}_{suffix}" if suffix else name for suffix in count())
    return (candidate for candidate in candidates if not any(candidate in names for names in used_names))
