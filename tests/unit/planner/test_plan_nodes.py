"""Tests the traversals of a plan, and the derivation of each node property."""

import sys
from dataclasses import dataclass, replace

import pytest
from support.plans import make_aggregate, make_expression, make_projection, make_source, make_tcp_source

from nes_core import plan as p
from nes_core.expressions import Literal, collect_column_names
from nes_core.types import DataType, make_unique_name
from nes_core.windows import Window

WINDOW = Window(10, 10)
FILE_SOURCE = make_source("S", "A B T")
GLOB_SOURCE = replace(FILE_SOURCE, configs=(p.ConnectorConfig("FILE", {"SOURCE.FILE_PATH": "*.csv"}),))
ASSIGNER = p.AssignWatermark(FILE_SOURCE, "T", WINDOW)
AGGREGATE = make_aggregate(FILE_SOURCE)
PARTIAL_AGGREGATE = replace(AGGREGATE, mode=p.AggregateMode.PARTIAL)
JOIN = p.Join(
    ASSIGNER, make_source("R", "X Y U"), p.JoinKind.LEFT, Literal(True, DataType.BOOLEAN), WINDOW, "T", "U"
)


def make_column_b_filter(plan):
    return p.Filter(plan, make_expression(plan, (">", "B", 0)))


def test_iter_nodes_yields_shared_node_once():
    shared = p.Limit(FILE_SOURCE, 1)
    root = p.Union((shared, p.Limit(shared, 2)))
    assert list(root.iter_nodes()) == [root, shared, FILE_SOURCE, root.branches[1]]


def test_transform_up_rewrites_shared_node_once_and_preserves_sharing():
    shared, visited = p.Limit(FILE_SOURCE, 1), []

    def rename_source(node):
        visited.append(node)
        return replace(node, name="NEW") if node is FILE_SOURCE else node

    first_use, second_use = p.Union((shared, shared)).transform_up(rename_source).branches
    assert first_use is second_use
    assert (first_use.input.name, len(visited)) == ("NEW", 3)


def test_traversals_and_properties_support_plan_deeper_than_recursion_limit():
    plan, depth = make_tcp_source("A"), sys.getrecursionlimit()
    for _ in range(depth):
        plan = p.Limit(plan, 1)
    assert p.assign_operator_ids(plan.transform_up(replace)).operator_id == depth
    assert plan.boundedness is p.Boundedness.UNBOUNDED


def test_shared_node_gets_one_postorder_id_per_use():
    shared = p.Limit(FILE_SOURCE, 1)
    tree = p.assign_operator_ids(p.Union((shared, shared)))
    assert [node.operator_id for node in tree.iter_nodes()] == [4, 1, 0, 3, 2]


@pytest.mark.parametrize(
    ("plan", "expected"),
    [
        (FILE_SOURCE, None),
        (p.Limit(make_column_b_filter(ASSIGNER), 1), "T"),
        (make_projection(ASSIGNER, RENAMED="T"), "RENAMED"),
        (make_projection(ASSIGNER, T=("+", "T", 1)), None),
        (p.AssignIngestionTime(ASSIGNER, WINDOW), p.INGESTION_TIME.name),
        (p.Union((ASSIGNER, ASSIGNER)), "T"),
        (p.Union((ASSIGNER, FILE_SOURCE)), None),
        (AGGREGATE, "START"),
        (PARTIAL_AGGREGATE, "T"),
        (JOIN, "START"),
    ],
)
def test_event_time_column_derivation(plan, expected):
    assert plan.event_time_column == expected


def test_window_watermarks_require_window_operator_on_every_path():
    windowed = make_projection(AGGREGATE, A="X")
    assert p.Union((windowed, windowed)).has_window_watermarks
    assert not p.Union((windowed, make_source("S", "A"))).has_window_watermarks


def test_boundedness_is_unbounded_if_any_source_is():
    assert JOIN.boundedness is p.Boundedness.BOUNDED
    assert replace(JOIN, right=make_tcp_source("X U")).boundedness is p.Boundedness.UNBOUNDED


def test_changelog_mode_propagates_from_updating_input():
    @dataclass(frozen=True, eq=False)
    class UpdatingLimit(p.Limit):
        changelog_mode = p.ChangelogMode.UPDATING

    assert JOIN.changelog_mode is p.ChangelogMode.INSERT_ONLY
    assert replace(JOIN, left=UpdatingLimit(ASSIGNER, 1)).changelog_mode is p.ChangelogMode.UPDATING


@pytest.mark.parametrize(
    ("plan", "expected"),
    [
        (FILE_SOURCE, p.Partitioning.SINGLE),
        (p.AssignWatermark(make_column_b_filter(GLOB_SOURCE), "T", WINDOW), p.Partitioning.BY_SPLIT),
        (make_column_b_filter(p.Union((FILE_SOURCE, GLOB_SOURCE))), p.Partitioning.BY_BRANCH),
        (p.Limit(GLOB_SOURCE, 1), p.Partitioning.SINGLE),
    ],
)
def test_partitioning_derivation(plan, expected):
    assert plan.partitioning is expected


def test_partial_aggregates_propagate_through_union_until_final_aggregate():
    union = p.Union((PARTIAL_AGGREGATE, PARTIAL_AGGREGATE))
    assert p.ExchangeSink(union, 0, "a:1", "a:2").has_partial_aggregates
    assert not replace(AGGREGATE, input=union, mode=p.AggregateMode.FINAL).has_partial_aggregates


@pytest.mark.parametrize(
    ("plan", "output_columns", "expected"),
    [
        (make_column_b_filter(FILE_SOURCE), {"A"}, [{"A", "B"}]),
        (make_projection(FILE_SOURCE, A="B", C="T"), {"A"}, [{"B"}]),
        (AGGREGATE, {"START"}, [{"T"}]),
        (AGGREGATE, {"X"}, [{"A", "T"}]),
        (PARTIAL_AGGREGATE, {"T"}, [{"A", "T"}]),
        (JOIN, {"Y"}, [{"T"}, {"Y", "U"}]),
        (
            p.Union((make_projection(FILE_SOURCE, C="A"), make_projection(FILE_SOURCE, C="B"))),
            {"C"},
            [{"A", "B"}],
        ),
    ],
)
def test_find_source_columns_returns_required_columns(plan, output_columns, expected):
    assert [columns for _, columns in p.find_source_columns(plan, output_columns)] == expected


def test_join_expressions_include_time_columns():
    assert collect_column_names(*JOIN.expressions) == {"T", "U"}


def test_make_unique_name_appends_underscores():
    assert [make_unique_name(name, {"T", "T_"}) for name in "TU"] == ["T__", "U"]
