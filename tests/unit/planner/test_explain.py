from dataclasses import replace

import pytest
from support.plans import make_expression, make_sink, make_source, make_topology

from nes_coordinator.explain import explain_query, mermaid_picture, terminal_picture
from nes_coordinator.planner import plan_query
from nes_core.config.settings import Settings
from nes_core.expression_formatting import format_expression
from nes_core.plan import Filter, Union

WORKERS = make_topology(edge=(1, "cloud", "spare"), spare=(None,), cloud=(None,))


def plan_filter_query(name="S"):
    source = make_source(name, "A")
    return plan_query(make_sink(Filter(source, make_expression(source, (">", "A", 0)))), WORKERS, Settings())


@pytest.mark.parametrize(
    ("term", "plain", "parenthesized"),
    [
        (("*", ("+", "A", 1), ("NEG", "A")), "A + 1 * -A", "(A + 1) * (-A)"),
        (("!=", ("ABS", ("-", "A", 1)), 2), "NOT(ABS(A - 1) = 2)", "NOT(ABS(A - 1) = 2)"),
        (
            ("OR", ("IN", "A", 1, 2), ("ISNULL", "A")),
            "A IN (1, 2) OR ISNULL(A)",
            "(A IN (1, 2)) OR ISNULL(A)",
        ),
        (("CASE", ("BETWEEN", "A", 1, 2), "A", 0), *["CASE WHEN A BETWEEN 1 AND 2 THEN A ELSE 0 END"] * 2),
    ],
)
def test_format_expression_parenthesizes_operands_on_request(term, plain, parenthesized):
    expression = make_expression(make_source("S", "A"), term)
    assert (format_expression(expression), format_expression(expression, parentheses=True)) == (
        plain,
        parenthesized,
    )


def test_visual_format_centers_operator_above_inputs():
    query = make_sink(Union(tuple(make_source(name, "A") for name in "XYZ")))
    assert explain_query(plan_query(query, WORKERS, Settings()), ["LOGICAL"], "VISUAL").splitlines()[1:] == [
        "           SINK(CLIENT)",
        "                │",
        "            UnionWith",
        "    ┌───────────┼───────────┐",
        "SOURCE(X)   SOURCE(Y)   SOURCE(Z)",
    ]


def test_explain_omits_connector_options():
    source = make_source("S", "A")
    secret = replace(source.configs[0], options={"SOURCE.FILE_PATH": "hunter2"})
    query = plan_query(make_sink(replace(source, configs=(secret,))), WORKERS, Settings())
    for format in ("TEXT", "VERBOSE", "VISUAL"):
        assert "hunter2" not in explain_query(query, format=format)


def test_terminal_diagram_shows_workers_and_links():
    assert terminal_picture(plan_filter_query(), WORKERS).splitlines() == [
        "┌─ edge, operators: 1 of 1 ─┐",
        "│ #0 to cloud               │",
        "│   SELECTION(A > 0)        │",
        "│     SOURCE(S)             │",
        "└───────────────────────────┘",
        "  ├──► cloud (#0)",
        "  └──► spare (unused)",
        "┌─ cloud, operators: 0 ─┐",
        "│ SINK(CLIENT)          │",
        "│   #0 from edge        │",
        "└───────────────────────┘",
        "┌─ spare, operators: 0 ─┐",
        "│ idle                  │",
        "└───────────────────────┘",
    ]


def test_mermaid_diagram_escapes_names():
    assert mermaid_picture(plan_filter_query('"<b>\n'), WORKERS).splitlines() == [
        "flowchart TB",
        '  subgraph w0["edge, operators: 1 of 1"]',
        '    send0["SINK(NETWORK)"]',
        '    n0["SELECTION(A #62; 0)"]',
        '    n1["SOURCE(#34;#60;b#62;#10;)"]',
        "    n1 --> n0",
        "    n0 --> send0",
        "  end",
        '  subgraph w1["cloud, operators: 0"]',
        '    n2["SINK(CLIENT)"]',
        '    receive0["SOURCE(NETWORK)"]',
        "    receive0 --> n2",
        "  end",
        '  subgraph w2["spare, operators: 0"]',
        '    w2idle["idle"]',
        "  end",
        "  send0 ==> receive0",
        "  w0 -.-> w2",
    ]
