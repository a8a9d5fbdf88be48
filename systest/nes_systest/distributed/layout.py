"""Extracts the operator placement and the data routes between workers from a planned query."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

from nes_coordinator.explain.labels import format_label
from nes_coordinator.planner import PlannedQuery
from nes_coordinator.sql import parse_script
from nes_coordinator.sql.statements import Query
from nes_core.errors import Code, NesError, SourceLocation
from nes_core.plan import ExchangeSink, ExchangeSource
from nestream.session import Session


@dataclass(frozen=True)
class Layout:
    operators: dict[str, list[str]]
    """Maps each worker in the plan to the EXPLAIN names of its operators. The list is empty for a relay."""
    routes: set[tuple[str, str]]
    """The (sender, receiver) worker names of each exchange in the plan."""

    @staticmethod
    def from_script(session: Session, script: str, names_by_host: Mapping[str, str]) -> Layout:
        """Executes the declarations of `script` in `session`, and returns the layout of its final query.

        `names_by_host` maps host addresses to the worker names that the layout uses.
        """
        *declarations, query = parse_script(script, SourceLocation("<script>", 1, 1))
        if not isinstance(query, Query) or any(isinstance(statement, Query) for statement in declarations):
            raise NesError(Code.InvalidStatement, "expected declarations, and then one query")
        for declaration in declarations:
            session.execute(declaration)
        return _extract_layout(session.plan_query(query), names_by_host)

    def workers_of(self, operator: str) -> set[str]:
        return {name for name, operators in self.operators.items() if operator in operators}


def _extract_layout(planned: PlannedQuery, names_by_host: Mapping[str, str]) -> Layout:
    layout = Layout({}, set())
    for host, trees in planned.fragments.items():
        for node in (node for tree in trees for node in tree.iter_nodes()):
            operators = layout.operators.setdefault(names_by_host[host], [])
            if isinstance(node, ExchangeSink):
                layout.routes.add((names_by_host[host], names_by_host[node.host]))
            elif not isinstance(node, ExchangeSource):
                operators.append(format_label(node).partition("(")[0].strip())
    return layout
