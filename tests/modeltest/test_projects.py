"""Tests project loading and test selection for StreamBuild projects, without an engine."""

from pathlib import Path

import pytest
from support.streambuild import SHOP_PROJECT, format_test, write_project

from nes_coordinator.project.header import read_header
from nes_coordinator.project.text import SqlText
from nes_coordinator.project.variables import Variables
from nes_core.errors import NesError
from nes_systest.modeltest.clickhouse.dialect import ClickHouseTokenizer
from nes_systest.modeltest.clickhouse.select_list import get_declared_types, get_output_names
from nes_systest.modeltest.clickhouse.streambuild import load_streambuild_project
from nes_systest.modeltest.parser import read_project_tests
from nes_systest.modeltest.selection import select_tests

EXTRA_MODEL, PROJECT_FILE = "pipelines/pl__in/extra.sql", "streambuild_project.toml"
SELECT = "SELECT n::Int8 AS n FROM"


def make_sql(text):
    return SqlText(text, ClickHouseTokenizer, "file")


def test_header_parses_all_value_forms():
    text = r"""MODEL (a 1,, b -2.5 c [x, 'it\'s',], d (e null), f g (h true), a "\n);"); rest"""
    header, rest = read_header(make_sql(text), "MODEL", "abcdf")
    assert header == {"a": "n);", "b": -2.5, "c": ["x", "it's"], "d": {"e": None}, "f": {"g": {"h": True}}}
    assert rest.text == " rest"


@pytest.mark.parametrize(
    ("entries", "message"),
    [
        ("a: 1);", 'write "a value"'),
        ("a {});", "expected a value"),
        ("a);", "expected a value"),
        ("'a' 1);", "without quotes"),
        ("a it's);", "cannot contain a quote"),
        ("a 'x);", "never closed"),
        ("a [1", "never closed"),
        ("a 1)", 'expected ";"'),
        ("a " + "[" * 5000, "at most 50 levels deep"),
    ],
    ids=lambda text: text[:20],
)
def test_invalid_header_is_rejected(entries, message):
    with pytest.raises(NesError, match=message):
        read_header(make_sql(f"MODEL ({entries}"), "MODEL", "a")


@pytest.mark.parametrize(
    ("item", "type_name"),
    [
        ("t.a[1]::Enum8('a, ::'=1)", "Enum8('a, ::'=1)"),
        ("-1.5::Float32", "Float32"),
        ("a::Int8::String", "String"),
        ("limit::Int8", "Int8"),
        ("mod(a, 2)::Int8", "Int8"),
        ("CASE WHEN a > 1 AND b THEN 1 END::UInt8", "UInt8"),
        ("sum(a) OVER (ORDER BY b)::Int64", "Int64"),
        ("cast(a + 1 as Tuple(a String))", "Tuple(a String)"),
        ("a", None),
        ("toUInt8(a)", None),
        ("CAST(a, 'UInt8')", None),
        ("a + 1::UInt8", None),
        ("a::UInt8 + 1", None),
        ("NOT a::Bool", None),
    ],
)
def test_column_type_is_read_from_outermost_cast(item, type_name):
    query = make_sql(f"WITH c AS (SELECT 1) SELECT DISTINCT {item} AS x FROM c")
    if type_name:
        assert get_declared_types(query) == {"x": type_name}
    else:
        with pytest.raises(NesError, match="write each column as"):
            get_declared_types(query)


@pytest.mark.parametrize(
    ("query", "names"),
    [
        ("SELECT t.a, 1 b, f(x) AS `c d`, 2 AS limit FROM t", ["a", "b", "c d", "limit"]),
        ("(SELECT 1 AS a) UNION ALL (SELECT 2)", ["a"]),
        ("SELECT h.*, 1 AS c FROM h WHERE 1", ["a", "b", "c"]),
        ("SELECT * EXCEPT (a) FROM h", ["b"]),
        ("WITH h AS (SELECT 1 AS z) SELECT * FROM (SELECT * FROM h)", ["z"]),
    ],
)
def test_output_names_are_derived_from_select_list(query, names):
    assert get_output_names(make_sql(query), {"h": make_sql("SELECT 1 AS a, 2 AS b")}) == names


def test_variables_are_resolved_lazily(monkeypatch):
    monkeypatch.delenv("UNSET", raising=False)
    variables = Variables({"a": 1, "b": "${a}", "c": "x${b}", "d": "${ENV:UNSET}"}, {"a": 2})
    assert (variables["b"], variables["c"]) == (2, "x2")
    with pytest.raises(NesError, match="UNSET is not set"):
        variables["d"]


def test_variable_precedence_is_flag_then_local_file_then_target(tmp_path):
    write_project(tmp_path, {"streambuild_local.toml": 'target = "abroad"\n[targets.dev.vars]\ntax = 5'})
    choices = [({}, None), ({}, "dev"), ({"tax": 9}, "dev")]
    assert [load_streambuild_project(tmp_path, *args).variables["tax"] for args in choices] == [3, 5, 9]


def test_naming_macro_generates_source_name(tmp_path):
    files = {
        PROJECT_FILE: SHOP_PROJECT[PROJECT_FILE] + '[defaults.sources.kafka]\nnaming_macro = "last"',
        "macros/names.py": "def last(topic): return topic.split('.')[-1]",
        "macros/_skipped/names.py": "raise SystemExit",
        "sources/more.yml": "sources: [{kind: kafka, topic: shop.returns}]",
    }
    assert load_streambuild_project(write_project(tmp_path, files), {}, None).sources == {"till", "returns"}


@pytest.mark.parametrize(
    ("file", "text", "message"),
    [
        (EXTRA_MODEL, f"MODEL ();\n{SELECT} __ref(sale)", 'extra.sql:2:26: .*did you mean "sales"'),
        (EXTRA_MODEL, f"MODEL (); {SELECT} __ref(extra)", "cycle: extra -> extra"),
        (EXTRA_MODEL, f"MODEL (); {SELECT} __ref(sales) JOIN db.t USING n", "physical table"),
        (EXTRA_MODEL, f"MODEL (); {SELECT} __ref(sales); SELECT 1", "exactly one query"),
        (EXTRA_MODEL, f"MODEL (); {SELECT} __ref(sales) UNION ALL SELECT 1", "in a CTE"),
        (EXTRA_MODEL, f"MODEL (); {SELECT} __ref(sales) PREWHERE n", "PREWHERE"),
        (EXTRA_MODEL, f"MODEL (); {SELECT} __ref(sales), __ref(gross)", "one driving input"),
        (EXTRA_MODEL, f"MODEL (); {SELECT} __ref(sales, ref_type='x')", "expected __ref"),
        (EXTRA_MODEL, f"MODEL (); {SELECT} __ref(total)", "is a view"),
        (EXTRA_MODEL, f"MODEL (order_by ['f(m)']); {SELECT} __ref(sales)", 'order_by names "m"'),
        (EXTRA_MODEL, f"MODEL (orderby [n]); {SELECT} __ref(sales)", 'did you mean "order_by"'),
        ("pipelines/pl__out/sales.sql", "", "also defined"),
        ("pipelines/other/extra.sql", f"MODEL (); {SELECT} __ref(sales)", 'must begin with "pl__"'),
        ("macros/more.py", "def taxed(): pass", "defined twice"),
        ("macros/more.py", "\ndef (", "more.py:2: .*SyntaxError"),
        ("sources/more.yml", "sources: [{name: till, kind: kafka}]", "declared twice"),
        ("sources/more.yml", "sources: [{name: '${x}', kind: kafka}]", "more.yml: .*unknown variable"),
        (PROJECT_FILE, "nmae = 1", 'did you mean "name"'),
        (PROJECT_FILE, "[vars]\ntax = '${tax}'", "cycle"),
        (
            PROJECT_FILE,
            SHOP_PROJECT[PROJECT_FILE] + '[dependencies]\nmodel_reference_scope = "pipeline"',
            "pl__in to pl__out",
        ),
    ],
)
def test_invalid_project_error_describes_cause(tmp_path, file, text, message):
    with pytest.raises(NesError, match=message):
        load_streambuild_project(write_project(tmp_path, {file: text}), {}, None)


def test_model_validation_has_no_false_positives(tmp_path):
    model = """MODEL (order_by ["(n, toDate(t))"], ttl "t + INTERVAL 1 DAY DELETE");
        WITH both AS (SELECT n FROM __ref(sales) UNION ALL SELECT number FROM numbers(1))
        SELECT n::Int8 AS n, now()::DateTime AS t, extract(DAY FROM t)::Int8 AS day # @no() __ref(no)
        FROM both ARRAY JOIN list JOIN __ref(gross, ref_type='mutable') USING n
        WHERE n IS DISTINCT FROM day AND 'a@b(' != '__ref(no)'"""
    project = load_streambuild_project(write_project(tmp_path, {EXTRA_MODEL: model}), {}, None)
    assert project.models["extra"].inputs == ["sales", "gross"]


@pytest.fixture
def get_selected_names(tmp_path):
    files = {
        f"tests/{name}.sql": format_test(
            name, "__source__till AS (SELECT 1)", f"__expected__{name} AS (SELECT 1)"
        )
        for name in ("sales", "gross", "total")
    }
    project = load_streambuild_project(write_project(tmp_path, files), {}, None)

    def get_selected_names(selectors, paths=(), substrings=()):
        selected_tests = select_tests(
            read_project_tests(project), project, list(map(Path, paths)), selectors.split(), substrings
        )
        return " ".join(test.name for test in selected_tests)

    return get_selected_names


def test_selectors_paths_and_names_select_tests(get_selected_names):
    assert (
        get_selected_names("gross")
        == get_selected_names("model:gross")
        == get_selected_names("", substrings=["GRO"])
        == "gross"
    )
    assert (
        get_selected_names("+gross")
        == get_selected_names("pipeline:pl__in")
        == get_selected_names("pl__in")
        == "gross sales"
    )
    assert get_selected_names("gross+") == get_selected_names("gross", ["tests/total.sql"]) == "gross total"
    assert get_selected_names("+pipeline:pl__out") == get_selected_names("+gross+") == "gross sales total"


@pytest.mark.parametrize(
    "selector", ["+", "1+gross", "tag:x", "till", "gros", "pipeline:gross", "model:pl__in"]
)
def test_invalid_selector_is_rejected(get_selected_names, selector):
    with pytest.raises(NesError):
        get_selected_names(selector)


def test_names_must_be_unique_and_are_required_in_multi_test_files(tmp_path):
    body = "WITH h AS (SELECT 1) SELECT 1\n"
    files = {"tests/a.sql": f"TEST ();{body}", "tests/b.sql": f"TEST (name a);{body}TEST ();{body}"}
    parsed_tests = read_project_tests(load_streambuild_project(write_project(tmp_path, files), {}, None))
    assert parsed_tests[0].error is None
    assert 'is also named "a"' in parsed_tests[1].error.message
    assert (parsed_tests[2].error.position.line, "needs a name" in parsed_tests[2].error.message) == (2, True)
