"""Runs the examples of the README, and of the documentation pages that no other test module covers."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
from support.extras import requires_onnx_runtime
from support.streambuild import run_modeltest, write_project

from nes_coordinator.functions import scalars
from nes_core.config.settings import Settings
from nes_core.config.yaml_loader import load_settings_file
from nes_core.topology import load_topology
from nes_worker.expressions import registry
from nestream.cli import main

ROOT = Path(__file__).parents[2]


def read_code_blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", (ROOT / page).read_text(), re.DOTALL | re.MULTILINE)


def run_shell(commands, **variables):
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    environment = {**os.environ, "PATH": path, **variables}
    command = ["bash", "-e", "-o", "pipefail", "-c", commands]
    return subprocess.run(command, env=environment, stdout=subprocess.PIPE, text=True, check=True).stdout


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def run_sql(capfd):
    def run_sql(sql, *flags):
        Path("example.sql").write_text(sql)
        assert not main(["run", "example.sql", *flags])
        return capfd.readouterr().out

    return run_sql


def test_readme_example_prints_documented_output():
    commands, expected_output = re.fullmatch(
        r"(.*\$ [^\n]*\n)(.*)", read_code_blocks("README.md", "console")[1], re.DOTALL
    ).groups()
    assert run_shell(re.sub(r"^\$ ", "", commands, flags=re.MULTILINE)) == expected_output


def test_architecture_example_writes_expected_rows(run_sql):
    Path("meters.csv").write_text("1,5,a,0\n1,7,b,1000\n2,0,c,2000\n")
    run_sql(read_code_blocks("docs/architecture.md", "sql")[0], "--topology", "two-node")
    assert Path("peaks.csv").read_text() == "METER,PEAK\n1,7\n"


def test_explain_example_prints_documented_plan(run_sql):
    Path("meters.csv").touch()
    output = run_sql(read_code_blocks("docs/explain.md", "sql")[1], "--topology", "two-node")
    assert output.strip() == read_code_blocks("docs/explain.md", "text")[0].strip()


def test_file_connector_example_writes_expected_rows(run_sql):
    Path("readings.csv").write_text("1,0.5\n2,0.95\n")
    run_sql(read_code_blocks("docs/connectors.md", "sql")[0])
    assert Path("alerts.jsonl").read_text() == '{"TS":2,"LEVEL":0.95}\n'


def test_generator_example_emits_sequence(run_sql):
    rows = run_sql(read_code_blocks("docs/connectors.md", "sql")[1]).splitlines()[1:]
    assert [row.partition(",")[0] for row in rows] == list("01234")


@pytest.mark.parametrize("connector", ["kafka", "mqtt", "tcp"])
def test_network_connector_example_can_be_planned(run_sql, connector):
    (sql,) = read_code_blocks(f"docs/{connector}.md", "sql")
    explain_sql = re.sub("^SELECT", "EXPLAIN FORMAT TEXT SELECT", sql, flags=re.MULTILINE)
    assert f"SINK({connector.upper()})" in run_sql(explain_sql)


@requires_onnx_runtime
def test_inference_example_returns_expected_rows(run_sql):
    Path("dense.onnx").symlink_to(ROOT / "tests/systests/inference/testdata/dense.onnx")
    Path("points.csv").write_text("1,1,2\n2,5,-1\n")
    points = """
        CREATE LOGICAL SOURCE points(id INT32, x FLOAT32 NOT NULL, y FLOAT32 NOT NULL);
        CREATE PHYSICAL SOURCE FOR points TYPE File SET('points.csv' AS SOURCE.FILE_PATH);
    """
    assert run_sql(points + read_code_blocks("docs/functions.md", "sql")[0]) == "ID,R\n2,10.5\n"


def test_topology_example_loads():
    Path("plant.yaml").write_text(read_code_blocks("docs/topologies.md", "yaml")[0])
    topology = load_topology("plant.yaml")
    assert (*topology.source_hosts, *topology.sink_hosts) == ("edge:8080", "server:8080")


def test_settings_example_parses():
    Path("profile.yaml").write_text(read_code_blocks("docs/settings.md", "yaml")[0])
    settings = Settings.parse(load_settings_file("profile.yaml"))
    assert settings.disabled_rules == {"push_filters", "prune_columns"}


def test_function_extension_example_is_callable(run_sql, monkeypatch):
    typing_rule, builder, _ = read_code_blocks("docs/extending.md", "python")
    for module, entries, entry in (
        (scalars, scalars.TYPING_RULES, typing_rule),
        (registry, registry.FUNCTION_BUILDERS, builder),
    ):
        monkeypatch.setitem(entries, "SIN", eval(f"{{{entry}}}", vars(module))["SIN"])
    assert run_sql("SELECT ROUND(SIN(x), 3) AS y FROM (VALUES (1)) AS t(x)") == "Y\n0.841\n"


def test_connector_extension_example_is_discovered_and_read(tmp_path):
    Path("greeting.py").write_text(read_code_blocks("docs/extending.md", "python")[2])
    (entry_points,) = read_code_blocks("docs/extending.md", "toml")
    metadata = Path("greeting-1.dist-info")
    metadata.mkdir()
    (metadata / "METADATA").write_text("Name: greeting\nVersion: 1\n")
    (metadata / "entry_points.txt").write_text(re.sub(r'project\.entry-points\.|"', "", entry_points))
    Path("greet.sql").write_text("SELECT * FROM Greeting(SCHEMA(word VARSIZED) AS SOURCE.SCHEMA)")
    assert run_shell("nes run greet.sql", PYTHONPATH=str(tmp_path)) == "WORD\nhello\n"


def test_modeltest_examples_pass(tmp_path):
    model_test, macro_test = read_code_blocks("docs/modeltest.md", "sql")
    files = {
        "streambuild_project.toml": 'name = "shop"\ndefault_target = "dev"\n[targets.dev.vars]\ntax = 1.25',
        "macros/tax.py": read_code_blocks("docs/modeltest.md", "python")[0],
        "pipelines/pl__in/orders.sql": 'MODEL ();\nSELECT n::Int64 AS n FROM __source("till")',
        "pipelines/pl__in/order_items.sql": """MODEL ();
            SELECT order_id::String AS order_id, (quantity * unit_price)::Float64 AS line_total
            FROM __ref("orders")""",
        "tests/totals.sql": model_test,
        "tests/tax.sql": macro_test,
    }
    assert "Results: 2 passed, 0 failed" in run_modeltest(write_project(tmp_path, files)).stdout
