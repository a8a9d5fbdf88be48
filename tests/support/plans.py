"""Factories for the plans and topologies of planner tests."""

from dataclasses import replace

from nes_coordinator import functions
from nes_coordinator.explain.labels import format_label
from nes_coordinator.explain.trees import render_indented
from nes_core.config.settings import Settings
from nes_core.expressions import Column
from nes_core.plan import Aggregate, AssignWatermark, ConnectorConfig, NamedExpression, Project, Sink, Source
from nes_core.topology import Topology, WorkerSpec
from nes_core.types import DataType, Field, Schema
from nes_core.windows import Window


def make_source(name, columns, hosts=(None,)):
    """Returns a File source called `name`, with one physical source on each of `hosts`.

    `columns` is a space-separated list of names of nullable INT64 columns. A host of None leaves the physical
    source unpinned.
    """
    schema = Schema.from_fields(Field(column, DataType.INT64) for column in columns.split())
    configs = (
        ConnectorConfig("FILE", {"SOURCE.FILE_PATH": f"{name}{i}"}, host) for i, host in enumerate(hosts)
    )
    return Source(schema, name, tuple(configs))


def make_tcp_source(columns):
    """Returns an unbounded TCP source, for planning only, with the space-separated INT64 `columns`."""
    config = ConnectorConfig("TCP", {"SOURCE.SOCKET_HOST": "localhost", "SOURCE.SOCKET_PORT": "1"})
    return replace(make_source("S", columns), configs=(config,))


def make_expression(plan, term):
    """Returns `term` bound against `plan.schema`.

    `term` is a column name, an integer literal, or a tuple `(function_name, *argument_terms)`.
    """
    if isinstance(term, str):
        return Column.from_field(plan.schema[term])
    if isinstance(term, int):
        return functions.make_number_literal(str(term))
    return functions.bind_call(term[0], [make_expression(plan, arg) for arg in term[1:]], Settings())


def make_projection(plan, **items):
    return Project(
        plan, tuple(NamedExpression(name, make_expression(plan, term)) for name, term in items.items())
    )


def make_aggregate(plan, function="SUM"):
    """Returns a node that computes `function(A) AS X` over `plan`, in one-second windows of the column T."""
    window = Window(1000, 1000)
    call = functions.bind_aggregate(function, plan.schema["A"], "X", Settings())
    return Aggregate(AssignWatermark(plan, "T", window), window, "T", (), (call,))


def make_sink(plan):
    return Sink(plan, plan.schema, None, None)


def make_topology(**workers):
    """Returns a topology of `workers`, each given as `host=(capacity, *downstream_hosts)`.

    A capacity of None is unlimited. The first host is the source host, and the last host is the sink host.
    """
    specs = {
        host: WorkerSpec(host, f"{host}-data", capacity, tuple(downstream_hosts))
        for host, (capacity, *downstream_hosts) in workers.items()
    }
    source_host, sink_host = next(iter(specs)), next(reversed(specs))
    return Topology(specs, (source_host,), (sink_host,))


def format_plan_lines(plan):
    return list(render_indented(plan, format_label))
