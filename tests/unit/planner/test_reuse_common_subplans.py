"""Tests how common subplans appear in the optimized plan, the fragments, EXPLAIN and the saved plan."""

from dataclasses import replace

import pytest
from support.plans import make_aggregate, make_sink, make_source, make_tcp_source, make_topology

from nes_coordinator.checkpoints.saved_plan import deserialize_plan, serialize_plan
from nes_coordinator.explain import explain_query, mermaid_picture
from nes_coordinator.planner import plan_query
from nes_core import plan as p
from nes_core.config.settings import Settings
from nes_core.expressions import Call, Column, Literal
from nes_core.types import DataType
from nes_proto import plan_pb2

SINGLE_WORKER = make_topology(a=(None,))


def plan_union(*branches, topology=SINGLE_WORKER):
    return plan_query(make_sink(p.Union(branches)), topology, Settings())


def plan_duplicated_aggregate():
    return plan_union(make_aggregate(make_source("S", "A T")), make_aggregate(make_source("S", "A T")))


def test_equal_aggregates_are_merged_in_plan_and_fragment():
    planned = plan_duplicated_aggregate()
    for root in (planned.optimized, *planned.fragments["a"]):
        first_use, second_use = root.input.branches
        assert first_use is second_use
        assert (first_use.use_ids, first_use.reuse_id, root.operator_id) == ((2, 5), 2, 7)


@pytest.mark.parametrize(
    ("first", "second", "is_shared"), [(0.0, -0.0, False), (float("nan"), float("nan"), True)]
)
def test_float_literals_are_compared_by_representation(first, second, is_shared):
    def aggregate_filtered_source(value):
        source = make_source("S", "A T")
        operands = (Column.from_field(source.schema["A"]), Literal(value, DataType.FLOAT64))
        return make_aggregate(p.Filter(source, Call(">", operands, DataType.BOOLEAN, nullable=True)))

    union = plan_union(aggregate_filtered_source(first), aggregate_filtered_source(second)).optimized.input
    assert union.branches[0].is_shared == is_shared


def test_unbounded_source_is_shared():
    first_use, second_use = plan_union(make_tcp_source("A"), make_tcp_source("A")).optimized.input.branches
    assert first_use is second_use


def test_bounded_sources_with_same_path_share_reader_group_but_not_node():
    source = make_source("S", "A")
    branches = plan_union(make_source("R", "A"), source, replace(source, name="T")).optimized.input.branches
    assert [(node.use_ids, node.reuse_id) for node in branches] == [((0,), None), ((1,), 1), ((2,), 1)]


def test_common_subplan_is_not_shared_across_fragments():
    topology = make_topology(a=(0, "z"), z=(None,))
    planned = plan_union(make_tcp_source("A"), make_tcp_source("A"), topology=topology)
    assert planned.optimized.input.branches[0].is_shared
    assert [root.input.use_ids for root in planned.fragments["a"]] == [(0,), (1,)]
    assert [root.input.reuse_id for root in planned.fragments["a"]] == [None, None]


@pytest.mark.parametrize(
    ("source", "node_count"),
    [(make_tcp_source("A B C"), 1), (make_source("S", "A B C"), 2)],
    ids=["shared source", "reader group"],
)
def test_shared_reader_provides_columns_of_all_consumers(source, node_count):
    branches = (
        p.Project(source, (p.NamedExpression("X", Column.from_field(source.schema[name])),)) for name in "AB"
    )
    (root,) = plan_union(*branches).fragments["a"]
    unused_columns = [node.unused_columns for node in root.iter_nodes() if isinstance(node, p.Source)]
    assert unused_columns == [("C",)] * node_count


def test_explain_prints_shared_subplan_once():
    assert explain_query(plan_duplicated_aggregate(), ["OPTIMIZED"], "TEXT").splitlines()[1:] == [
        "SINK(CLIENT)",
        "  UnionWith",
        "    WINDOW AGG(X as Sum()) [reuse_id: 1]",
        "      WATERMARK_ASSIGNER(Event time)",
        "        SOURCE(S)",
        "    REUSED(reuse_id: 1)",
    ]


def test_mermaid_diagram_draws_shared_node_once_with_edge_per_consumer():
    diagram = mermaid_picture(plan_duplicated_aggregate(), SINGLE_WORKER)
    assert (diagram.count("WINDOW AGG"), diagram.count("n2 --> n1")) == (1, 2)


def test_plan_is_serialized_as_tree_and_deserialized_with_shared_nodes():
    planned = plan_duplicated_aggregate()
    saved = serialize_plan(planned.optimized, planned.pinned)
    operators = plan_pb2.Fragment.FromString(saved).operators
    assert [len(operator.ListFields()) for operator in operators] == [1] * len(planned.hosts)
    assert deserialize_plan(saved, planned.pinned).input.branches[1].use_ids == (2, 5)
