import itertools
import subprocess
import sys
from collections import Counter
from random import Random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.plans import (
    format_plan_lines,
    make_aggregate,
    make_expression,
    make_projection,
    make_sink,
    make_source,
    make_tcp_source,
    make_topology,
)

from nes_coordinator.placement import place_operators
from nes_coordinator.planner import plan_query
from nes_core import plan as p
from nes_core.config.settings import Settings
from nes_core.errors import Code, NesError


def make_positive_filter(plan):
    return p.Filter(plan, make_expression(plan, (">", "A", 0)))


def get_labels_by_host(plan, workers):
    fragments = plan_query(make_sink(plan), workers, Settings()).fragments
    return {
        host: [line.strip() for subplan in roots for line in format_plan_lines(subplan)]
        for host, roots in fragments.items()
    }


def get_placement_error(plan, workers):
    with pytest.raises(NesError) as raised:
        get_labels_by_host(plan, workers)
    assert raised.value.code is Code.PlacementFailure
    return raised.value.message


def generate_placement_problem(random):
    hosts = "abcd"[: random.randint(2, 4)]
    workers = {
        host: (random.choice([0, 1, 1, 2]), *(later for later in hosts[index + 1 :] if random.random() < 0.8))
        for index, host in enumerate(hosts[:-1])
    }
    unary_factories = [
        make_positive_filter,
        lambda plan: p.Limit(plan, 1),
        lambda plan: make_projection(plan, A="T", T="A"),
    ]

    def generate_subplan(operator_count):
        if not operator_count:
            return make_source("S", "A T", [random.choice(hosts[:-1])])
        if random.random() < (0.7 if operator_count > 2 else 0.1):
            left = random.randrange(operator_count)
            return p.Union((generate_subplan(left), generate_subplan(operator_count - 1 - left)))
        return random.choice(unary_factories)(generate_subplan(operator_count - 1))

    return make_sink(generate_subplan(random.randint(1, 5))), make_topology(
        **workers, **{hosts[-1]: (random.choice([2, 4, None]),)}
    )


def compute_reference_traffic(root, host_of, workers):
    """Returns the network traffic of the plan `root` under `host_of`, which maps each node to its host.

    Traffic is estimated output size times hop count. Returns infinity if `host_of` exceeds a capacity in
    `workers` or needs a route that does not exist.
    """

    def count_hops(origin, target):
        route_lengths = (1 + count_hops(link, target) for link in workers[origin].downstream)
        return 0 if origin == target else min(route_lengths, default=float("inf"))

    def estimate_size(node):
        return node.estimate_output_size(sum(map(estimate_size, node.inputs)))

    load = Counter(host_of[node] for node in root.input.iter_nodes() if node.inputs)
    if any(
        spec.max_operators is not None and load[host] > spec.max_operators for host, spec in workers.items()
    ):
        return float("inf")
    return sum(
        estimate_size(child) * count_hops(host_of[child], host_of[node])
        for node in root.iter_nodes()
        for child in node.inputs
    )


@settings(max_examples=settings.default.max_examples * 3)
@given(st.integers())
def test_placement_matches_exhaustive_search_optimum(seed):
    root, workers = generate_placement_problem(Random(seed))
    pinned = {node: node.configs[0].host for node in root.iter_nodes() if not node.inputs} | {
        root: workers.sink_hosts[0]
    }
    unpinned_nodes = [node for node in root.iter_nodes() if node not in pinned]
    minimum_traffic = min(
        compute_reference_traffic(
            root, pinned | dict(zip(unpinned_nodes, hosts, strict=True)), workers.workers
        )
        for hosts in itertools.product(workers.workers, repeat=len(unpinned_nodes))
    )
    if minimum_traffic == float("inf"):
        with pytest.raises(NesError, match="error 2300"):
            place_operators([root], workers, pinned[root])
        return
    placement = place_operators([root], workers, pinned[root])
    host_of = {task.node: host for task, host in zip(placement.problem.tasks, placement.hosts, strict=True)}
    assert pinned.items() <= host_of.items()
    assert compute_reference_traffic(root, host_of, workers.workers) == minimum_traffic
    assert place_operators([root], workers, pinned[root]).hosts == placement.hosts


def test_operators_are_placed_upstream_within_capacity():
    plan = make_projection(make_positive_filter(make_source("S", "A T")), A="T", T="A")
    assert get_labels_by_host(plan, make_topology(a=(1, "b"), b=(1, "c"), c=(None,))) == {
        "a": ["SINK(NETWORK)", "SELECTION(A > 0)", "SOURCE(S)"],
        "b": ["SINK(NETWORK)", "PROJECTION(fields: [T as A, A as T])", "SOURCE(NETWORK)"],
        "c": ["SINK(CLIENT)", "SOURCE(NETWORK)"],
    }


def test_worker_without_capacity_relays_with_one_channel_per_link():
    fragments = plan_query(
        make_sink(make_positive_filter(make_tcp_source("A"))),
        make_topology(a=(0, "b"), b=(0, "c"), c=(1,)),
        Settings(),
    ).fragments
    (first,), (relay,), (last,) = fragments.values()
    exchange_source = last.input.input
    assert (first.host, first.data_address, relay.host) == ("b", "b-data", "c")
    assert (relay.input.channel_id, relay.input.host, relay.input.is_unbounded) == (
        first.channel_id,
        "a",
        True,
    )
    assert (exchange_source.channel_id, exchange_source.host, exchange_source.is_unbounded) == (
        relay.channel_id,
        "b",
        True,
    )
    assert first.channel_id != relay.channel_id


def test_shared_subquery_consumes_capacity_per_use():
    shared = make_positive_filter(make_source("S", "A"))
    assert "3 operator(s)" in get_placement_error(p.Union((shared, shared)), make_topology(a=(2,)))


def test_sources_on_several_workers_send_partial_aggregates():
    fragments = get_labels_by_host(
        make_aggregate(make_source("S", "A T", "ab")), make_topology(a=(2, "z"), b=(2, "z"), z=(None,))
    )
    assert fragments["a"][:2] == fragments["b"][:2] == ["SINK(NETWORK)", "PARTIAL WINDOW AGG(X as Sum())"]
    assert fragments["z"][1] == "MERGE WINDOW AGG(X as Sum())"


@pytest.mark.parametrize(
    ("function", "edge", "server"),
    [
        pytest.param("MEDIAN", None, None, id="holistic"),
        pytest.param("SUM", 1, None, id="partial aggregates save no traffic"),
        pytest.param("SUM", 1, 2, id="only a single phase fits"),
    ],
)
def test_aggregate_remains_single_phase(function, edge, server):
    fragments = get_labels_by_host(
        make_aggregate(make_source("S", "A T", "ab"), function),
        make_topology(a=(edge, "z"), b=(edge, "z"), z=(server,)),
    )
    assert fragments["z"][1] == f"WINDOW AGG(X as {function.title()}())"


def test_placement_error_message_includes_cause():
    plan = make_positive_filter(make_source("S", "A"))
    assert 'no worker "edge"' in get_placement_error(
        make_source("S", "A", ["edge"]), make_topology(a=(None,))
    )
    assert "from the source S on a to the sink on b" in get_placement_error(
        plan, make_topology(a=(1,), b=(1, "a"))
    )
    assert "(a has 0, b has 0)" in get_placement_error(
        plan, make_topology(a=(0, "b"), off_route=(9, "b"), b=(0,))
    )


def test_ilp_solver_is_not_imported_when_capacity_suffices():
    script = """
import sys
from nes_coordinator.planner import plan_query
from nes_core import plan, topology, types
from nes_core.config import settings
values = plan.Values(types.Schema((types.Field("A", types.DataType.INT8),)), ())
query = plan.Sink(plan.Limit(values, 1), values.schema, None, None)
plan_query(query, topology.load_topology("eight-node"), settings.Settings())
sys.exit("highspy" in sys.modules)
"""
    subprocess.run([sys.executable, "-c", script], check=True)
