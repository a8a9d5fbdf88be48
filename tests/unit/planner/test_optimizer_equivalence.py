"""Checks with a naive reference interpreter that planning preserves the rows of random plans."""

import operator
from collections import Counter, defaultdict
from dataclasses import replace
from random import Random

from hypothesis import example, given, settings
from hypothesis import strategies as st
from support.plans import make_expression, make_projection, make_sink, make_source, make_topology

from nes_coordinator import functions
from nes_coordinator.optimizer import OPTIONAL_RULE_NAMES
from nes_coordinator.planner import plan_query
from nes_core import plan as p
from nes_core.config.settings import Settings
from nes_core.expressions import Column, Literal, split_conjuncts
from nes_core.windows import Window

WINDOW = Window(4, 4)
TOPOLOGY = make_topology(a=(None, "z"), b=(None, "z"), z=(None,))
NULL_PROPAGATING_FUNCTIONS = {
    "=": operator.eq,
    "!=": operator.ne,
    "<": operator.lt,
    "+": operator.add,
    "/": operator.floordiv,
}


def evaluate_expression(expr, row):
    if isinstance(expr, Column):
        return row[expr.name]
    if isinstance(expr, Literal):
        return expr.value
    if expr.function == "CASE":
        return evaluate_expression(expr.args[1 if evaluate_expression(expr.args[0], row) else 2], row)
    args = []
    for arg in expr.args:
        args.append(evaluate_expression(arg, row))
        if expr.function == "AND" and args[-1] is False:
            return False
    if expr.function == "AND":
        return None if None in args else True
    if expr.function == "COALESCE":
        return next((arg for arg in args if arg is not None), None)
    if expr.function == "ISNULL":
        return args[0] is None
    return None if None in args else NULL_PROPAGATING_FUNCTIONS[expr.function](*args)


def satisfies_predicate(predicate, row):
    return all(evaluate_expression(condition, row) for condition in split_conjuncts(predicate))


def get_window_bounds(time):
    return {"START": time // 4 * 4, "END": time // 4 * 4 + 4}


def execute_aggregate(node, rows):
    groups = defaultdict(list)
    for row in rows:
        groups[(get_window_bounds(row[node.time_column])["START"], *(row[key] for key in node.keys))].append(
            row
        )
    for (start, *keys), group_rows in groups.items():
        sums = {
            call.result.name: sum(row[call.argument.name] or 0 for row in group_rows) for call in node.calls
        }
        yield get_window_bounds(start) | dict(zip(node.keys, keys, strict=True)) | sums


def execute_join(node, left_rows, right_rows):
    keys = [
        [[evaluate_expression(pair[side], row) for pair in node.keys] for row in rows]
        for side, rows in enumerate((left_rows, right_rows))
    ]
    pairs = [
        (i, j)
        for i, left in enumerate(left_rows)
        for j, right in enumerate(right_rows)
        if get_window_bounds(left[node.left_time_column]) == get_window_bounds(right[node.right_time_column])
        and keys[0][i] == keys[1][j]
        and satisfies_predicate(node.predicate, left | right)
    ]
    nulls = dict.fromkeys(node.schema.names)
    yield from (
        left_rows[i] | right_rows[j] | get_window_bounds(left_rows[i][node.left_time_column])
        for i, j in pairs
    )
    sides = (
        (node.kind.is_left_preserved, left_rows, node.left_time_column),
        (node.kind.is_right_preserved, right_rows, node.right_time_column),
    )
    for side, (is_preserved, rows, time) in enumerate(sides):
        unmatched_rows = (row for index, row in enumerate(rows) if all(pair[side] != index for pair in pairs))
        yield from (nulls | row | get_window_bounds(row[time]) for row in unmatched_rows if is_preserved)


def execute_plan(node, exchange_sinks):
    inputs = [execute_plan(child, exchange_sinks) for child in node.inputs]
    match node:
        case p.Source():
            generators = (Random(config.options["SOURCE.FILE_PATH"]) for config in node.configs)
            return [
                {
                    name: generator.randrange(8) if name[0] == "T" else generator.choice([0, 1, 2, None])
                    for name in node.schema.names
                }
                for generator in generators
                for _ in range(6)
            ]
        case p.ExchangeSource():
            return execute_plan(exchange_sinks[node.channel_id], exchange_sinks)
        case p.Filter():
            return [row for row in inputs[0] if satisfies_predicate(node.predicate, row)]
        case p.Project():
            return [
                {item.name: evaluate_expression(item.expr, row) for item in node.items} for row in inputs[0]
            ]
        case p.Union():
            assert len({frozenset(branch.schema.names) for branch in node.branches}) == 1
            return [row for rows in inputs for row in rows]
        case p.Limit():
            return inputs[0][: node.row_count]
        case p.Aggregate() if node.mode is not p.AggregateMode.PARTIAL:
            return list(execute_aggregate(node, inputs[0]))
        case p.Join():
            return list(execute_join(node, *inputs))
    return inputs[0]


def count_result_rows(root, exchange_sinks=None):
    return Counter(
        tuple(row[name] for name in root.schema.names) for row in execute_plan(root, exchange_sinks)
    )


class PlanGenerator:
    """Generates random plans, each with the time column T and the value columns A and B."""

    def __init__(self, random):
        self.random = random

    def generate_condition(self, names):
        x, y = self.random.choice(names), self.random.choice(names)
        guarded_division = ("AND", ("!=", x, 0), ("=", ("/", 2, x), y))
        indirectly_guarded_division = ("AND", ("=", x, y), ("!=", y, 0), ("<", ("/", 2, x), 3))
        return self.random.choice(
            [("=", x, y), ("<", x, 2), ("ISNULL", x), guarded_division, indirectly_guarded_division]
        )

    def generate_filter(self, plan, names):
        return p.Filter(
            plan,
            make_expression(plan, ("AND", self.generate_condition(names), self.generate_condition(names))),
        )

    def add_watermarks(self, plan, time):
        return p.AssignWatermark(plan, time, WINDOW)

    def generate_plan(self, depth):
        if not depth:
            return make_source(
                f"S{self.random.randrange(9)}", "A B T", self.random.choice(["a", "ab", "aab"])
            )
        node_generators = [
            self.add_filter,
            self.add_projection,
            self.add_guarded_division,
            self.add_union,
            self.add_limit,
            self.add_aggregate,
            self.add_join,
        ]
        return self.random.choice(node_generators)(self.generate_plan(depth - 1), depth - 1)

    def add_filter(self, plan, depth):
        return self.generate_filter(plan, "ABT")

    def add_projection(self, plan, depth):
        terms = ["A", "B", ("+", "A", "B")]
        choose = self.random.choice
        return make_projection(plan, T=choose(["T", ("+", "T", 1)]), B=choose(terms), A=choose(terms))

    def add_guarded_division(self, plan, depth):
        return make_projection(
            p.Filter(plan, make_expression(plan, ("!=", "A", 0))), A=("/", 2, "A"), B="B", T="T"
        )

    def add_union(self, plan, depth):
        return p.Union((plan, self.random.choice([plan, self.generate_plan(depth)])))

    def add_limit(self, plan, depth):
        # The row order, on which a limit depends, is deterministic only without a window operator below.
        return (
            plan
            if any(isinstance(node, p.AssignWatermark) for node in plan.iter_nodes())
            else p.Limit(plan, 4)
        )

    def add_aggregate(self, plan, depth):
        call = functions.bind_aggregate("SUM", plan.schema["B"], "S", Settings())
        sums = p.Aggregate(self.add_watermarks(plan, "T"), WINDOW, "T", ("A",), (call,))
        return make_projection(sums, A="A", B="S", T="START")

    def add_join(self, plan, depth):
        left = self.add_watermarks(plan, "T")
        right = self.add_watermarks(make_projection(self.generate_plan(depth), X="A", Y="B", TT="T"), "TT")
        pairs = p.Join(left, right, self.random.choice(list(p.JoinKind)), None, WINDOW, "T", "TT")
        pairs = replace(pairs, predicate=self.generate_filter(pairs, "ABXY").predicate)
        if self.random.random() < 0.5:
            pairs = self.generate_filter(pairs, "ABXY")
        return make_projection(pairs, A="A", B=self.random.choice("XY"), T="START")


def count_assigner_input_rows(plan):
    """Returns the sorted input row counts of the watermark assigners in `plan`, one per use of a node."""
    return sorted(
        len(execute_plan(node, None)) for node, _ in p.iter_uses(plan) if isinstance(node, p.AssignWatermark)
    )


def plan_with_disabled_rules(query, disabled):
    return plan_query(query, TOPOLOGY, Settings(disabled_rules=frozenset(disabled)))


@settings(max_examples=settings.default.max_examples * 3)
@given(
    st.integers(),
    st.integers(1, 4),
    st.just(()) | st.sets(st.sampled_from(OPTIONAL_RULE_NAMES)),
    st.sampled_from(["A", "BT", "ABT"]),
)
@example(193917, 4, (), "A")
def test_rules_preserve_rows_and_division_guards(seed, depth, disabled, output):
    query = make_sink(
        make_projection(PlanGenerator(Random(seed)).generate_plan(depth), **{name: name for name in output})
    )
    planned = plan_with_disabled_rules(query, disabled)

    roots = [tree for trees in planned.fragments.values() for tree in trees]
    exchange_sinks = {root.channel_id: root for root in roots if isinstance(root, p.ExchangeSink)}
    (root,) = (root for root in roots if isinstance(root, p.Sink))
    assert count_result_rows(root, exchange_sinks) == count_result_rows(query)


@given(st.integers(), st.integers(1, 4))
def test_optional_rules_preserve_watermark_assigner_inputs(seed, depth):
    query = make_sink(PlanGenerator(Random(seed)).generate_plan(depth))
    with_rules, without_rules = (
        plan_with_disabled_rules(query, disabled).optimized for disabled in ((), ["all"])
    )
    assert count_assigner_input_rows(with_rules) == count_assigner_input_rows(without_rules)
