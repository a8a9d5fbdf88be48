"""Tests the Nestream backend of `modeltest`, and `nes run PROJECT_DIR`, on copies of the example project."""

import random
import shutil
from pathlib import Path

import pytest
from support.workers import run_command, run_topology

from nes_coordinator.project.compiler import ParsedQuery
from nes_coordinator.project.loader import load_nestream_project
from nes_core.errors import NesError
from nes_core.types import DataType
from nes_systest.modeltest.nestream.backend import open_nestream_backend
from nes_systest.modeltest.nestream.rows import convert_value_losslessly
from nes_systest.modeltest.options import ModelTestOptions
from nes_systest.modeltest.parser import read_project_tests
from nes_systest.modeltest.runner import ModelTestRunner
from nes_systest.modeltest.selection import find_untested_models
from nes_systest.reporting.results import Status

EXAMPLE = Path(__file__).parents[2] / "examples" / "bikeshare"
RETURNS_MOCK = "__source__returns AS (SELECT 1 AS bike, 10 AS battery)"


@pytest.fixture
def root(tmp_path):
    ignored = shutil.ignore_patterns("target", "takings.csv")
    return shutil.copytree(EXAMPLE, tmp_path / "project", ignore=ignored)


def replace_in_file(path, old, new):
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new))


def run_modeltest(root, *arguments):
    return run_command("nes_systest.modeltest", *arguments, cwd=root)


def run_single_test(root, *ctes, header="", tolerance=0.0, topology=None):
    """Writes a test with `header` and `ctes` to `root`/tests/own.sql, runs it, and returns its result.

    The first CTE is on line 3. `tolerance` and `topology` are passed to `open_nestream_backend`.
    """
    (root / "tests/own.sql").write_text(f"TEST ({header});\nWITH\n" + ",\n".join(ctes) + "\nSELECT 1")
    project = load_nestream_project(root, {}, None)
    (parsed_test,) = (candidate for candidate in read_project_tests(project) if candidate.name == "own")
    with open_nestream_backend(project, topology=topology, remote=False, tolerance=tolerance) as backend:
        return ModelTestRunner(project, backend, ModelTestOptions(root)).run_test(parsed_test)


def assert_error(result, file, line, expected_message):
    assert result.status is Status.ERROR
    assert (Path(result.location.file).name, result.location.line) == (file, line)
    assert expected_message in str(result.failure)


def test_example_project_passes_and_sql_artifact_runs(root):
    process = run_modeltest(root)
    assert process.returncode == 0, process.stdout
    assert "5 passed, 0 failed" in process.stdout
    (script,) = (root / "target/run/tests/flat_batteries").iterdir()
    lines = run_command("nestream", "run", script).stdout.splitlines()
    assert sorted(lines) == sorted(["BIKE,BATTERY", "1,19", "3,"] * 2)


@pytest.fixture(scope="module")
def workers(tmp_path_factory):
    with run_topology("two-node", tmp_path_factory.mktemp("workers")) as topology:
        yield topology


def test_remote_workers_give_same_results(root, workers):
    flags = ("--clusterConfig", workers.file, "--remote")
    assert "5 passed, 0 failed" in run_modeltest(root, *flags).stdout
    process = run_modeltest(root, *flags, "--target", "holiday")
    assert process.returncode == 1
    assert "4 passed, 1 failed" in process.stdout


def test_nes_run_uses_worker_local_files_on_remote_workers(root, workers):
    source, sink = (
        workers.workers[name].working_directory for name in ("source-node:8080", "sink-node:8080")
    )
    shutil.move(root / "data", source)
    process = run_command("nestream", "run", root, "--topology", workers.file, "--remote")
    assert process.returncode == 0, process.stderr
    rows = sorted((sink / "takings.csv").read_text().splitlines()[1:])
    assert rows == ["0,harbour,2,565", "3600000,museum,1,175"]


def test_assertion_on_mock_warns_and_model_is_untested(root):
    assertion = '__assert__none AS (SELECT hour FROM __ref("rides") WHERE hour > 0)'
    result = run_single_test(
        root, "spare AS (SELECT 1 AS n)", "__ref__rides AS (SELECT 0 AS hour)", assertion
    )
    assert result.note.startswith("nothing reads the helper spare; no model runs")
    (root / "tests/rides.sql").unlink()
    project = load_nestream_project(root, {}, None)
    assert find_untested_models(read_project_tests(project), project) == ["public_unlocks", "rides"]


def test_discovery_ignores_extension_case_and_skips_hidden_directories(root):
    shutil.copytree(root / "tests", root / "tests/.ipynb_checkpoints")
    (root / "tests/fares.sql").rename(root / "tests/FARES.SQL")
    parsed_tests = read_project_tests(load_nestream_project(root, {}, None))
    assert [parsed_test.path.name for parsed_test in parsed_tests] == [
        "FARES.SQL",
        *["rides.sql"] * 2,
        *["stations.sql"] * 2,
    ]


@pytest.mark.parametrize(("flags", "cents"), [((), (565, 175)), (("--target", "holiday"), (465, 75))])
def test_nes_run_deploys_models_with_sink(root, flags, cents):
    process = run_command("nestream", "run", root.name, *flags, cwd=root.parent)
    assert (process.returncode, process.stdout) == (0, "2,park,\n"), process.stderr
    rows = sorted((root / "takings.csv").read_text().splitlines()[1:])
    assert rows == [f"0,harbour,2,{cents[0]}", f"3600000,museum,1,{cents[1]}"]


@pytest.mark.parametrize(
    ("old", "new", "expected_message"),
    [
        ("SUM(cents)", "SUM(cent)", "hourly_takings.sql:3:"),
        ("sink takings", "sink taking", 'did you mean "TAKINGS"'),
        ("COUNT(*) AS rides, ", "", '"RIDES" is missing'),
    ],
)
def test_nes_run_deploys_nothing_if_model_is_invalid(root, old, new, expected_message):
    replace_in_file(root / "pipelines/stations/hourly_takings.sql", old, new)
    process = run_command("nestream", "run", root)
    assert (process.returncode, process.stdout) == (1, "")
    assert expected_message in process.stderr


def test_models_with_same_output_file_are_rejected(root):
    shutil.copy(root / "pipelines/stations/hourly_takings.sql", root / "pipelines/stations/duplicate.sql")
    assert 'also writes "takings.csv"' in run_command("nestream", "run", root).stderr
    assert not (root / "takings.csv").exists()


@pytest.mark.parametrize(
    ("expected", "should_pass"),
    [
        *((f"SELECT {value} AS battery", True) for value in ("10", "10.0", "'10'")),
        *((f"SELECT {value} AS battery", False) for value in ("11", "10.9", "266", "'ten'", "NULL")),
        ("SELECT 5 + 5 AS battery", True),
        ("SELECT 10 AS battery WHERE FALSE", False),
        ("SELECT 10 AS battery UNION ALL SELECT 10 AS battery", False),
    ],
)
def test_expected_rows_match_only_after_lossless_conversion(root, expected, should_pass):
    result = run_single_test(root, RETURNS_MOCK, f"__expected__flat_batteries AS ({expected})")
    assert result.status is (Status.PASSED if should_pass else Status.FAILED), result.failure


@pytest.mark.parametrize(("limit", "status"), [(10, Status.PASSED), (9, Status.FAILED)])
def test_assertion_fails_if_it_returns_rows(root, limit, status):
    assertion = f'__assert__low AS (SELECT * FROM __ref("flat_batteries") WHERE battery > {limit})'
    assert run_single_test(root, RETURNS_MOCK, assertion).status is status


@pytest.mark.parametrize(
    ("actual", "expected", "tolerance", "status"),
    [
        ("1 AS x", "1.0 AS x", 0, Status.PASSED),
        ("1 AS x", "'1' AS x", 0, Status.ERROR),
        ("1 AS x", "1 AS y", 0, Status.ERROR),
        ("'NULL' AS x", "NULL AS x", 0, Status.FAILED),
        ("0.1 + 0.2 AS x", "0.3 AS x", 0, Status.FAILED),
        ("0.1 + 0.2 AS x", "0.3 AS x", 1e-9, Status.PASSED),
        ("9007199254740992.0 AS x", "9007199254740993 AS x", 0, Status.FAILED),
    ],
)
def test_macro_mode_compares_columns_types_and_values(root, actual, expected, tolerance, status):
    ctes = f"__macro_actual__ AS (SELECT {actual})", f"__macro_expected__ AS (SELECT {expected})"
    assert run_single_test(root, *ctes, header="mode macro", tolerance=tolerance).status is status


@pytest.mark.parametrize(
    ("columns", "expected_message"),
    [
        ("1 AS bike", 'lacks columns that the model "flat_batteries" reads: BATTERY UINT8'),
        ("1 AS battery", "reads: BIKE UINT32 NOT NULL"),
        ("1 AS bike, 1 AS batery", 'did you mean "BATTERY"'),
        ("1 AS bike, 266 AS battery", "266, which does not fit BATTERY UINT8"),
        ("1 AS bike, 10 + 0.9 AS battery", "10.9, which does not fit"),
        ("NULL AS bike, 1 AS battery", "NULL, which does not fit BIKE"),
        ("1 AS bike, 1 + AS battery", "2000"),
        ("* FROM returns", "read directly"),
    ],
)
def test_invalid_mock_error_reports_mock_line_number(root, columns, expected_message):
    mock = f"__source__returns AS (SELECT {columns})"
    result = run_single_test(root, mock, "__expected__flat_batteries AS (SELECT 1 AS bike)")
    assert_error(result, "own.sql", 3, expected_message)


def test_error_after_macro_expansion_has_location_in_model(root):
    replace_in_file(root / "macros/fares.py", " + 59999)", "\\n\\n + 59999)")
    replace_in_file(root / "pipelines/rides/rides.sql", "u.bike = r.bike", "u.bike = r.bikes")
    mock, expected = "__ref__rides AS (SELECT 0 AS hour)", "__expected__hourly_takings AS (SELECT 0 AS hour)"
    result = run_single_test(root, mock, expected)
    assert_error(result, "rides.sql", 7, 'unknown column "BIKES"')
    assert (
        result.location.column
        == (root / "pipelines/rides/rides.sql").read_text().split("\n")[6].index("bikes") + 1
    )


@pytest.mark.parametrize("topology", [None, "two-node"])
def test_mock_accepts_out_of_order_timestamps(root, topology):
    replace_in_file(root / "nestream.toml", "[vars]", '[settings]\nsql.late_rows = "DROP"\n[vars]')
    hours = random.Random(1).sample(range(0, 3_600_000 * 2000, 3_600_000), 2000)
    rows = f"SELECT * FROM (VALUES {', '.join(f'({hour})' for hour in hours)}) AS t(hour)"
    mock = "__ref__rides AS (SELECT hour, 'park' AS origin FROM hours)"
    expected = "__expected__hourly_takings AS (SELECT hour, 1 AS rides FROM hours)"
    assert (
        run_single_test(root, f"hours AS ({rows})", mock, expected, topology=topology).status is Status.PASSED
    )


def test_unreachable_models_are_not_parsed(root, monkeypatch):
    parsed_files, parse = set(), ParsedQuery.parse
    monkeypatch.setattr(ParsedQuery, "parse", lambda sql: parsed_files.add(Path(sql.file).name) or parse(sql))
    assert (
        run_single_test(root, RETURNS_MOCK, "__expected__flat_batteries AS (SELECT 1 AS bike)").status
        is Status.PASSED
    )
    assert parsed_files == {"own.sql", "flat_batteries.sql"}


@pytest.mark.parametrize(
    ("file", "old", "new", "expected_message"),
    [
        ("nestream.toml", "[vars]", "[settings]\nsql.late_row = 1\n[vars]", "nestream.toml: error 1000"),
        ("nestream.toml", "name =", "default_target = 'holidy'\nname =", 'did you mean "holiday"'),
        ("sources/docks.sql", "battery UINT8", "battery UINT9", "docks.sql:8:"),
        ("sinks/reports.sql", "TYPE Print;", "TYPE Print; SELECT 1", "only CREATE"),
    ],
)
def test_invalid_project_is_rejected(root, file, old, new, expected_message):
    replace_in_file(root / file, old, new)
    with pytest.raises(NesError) as raised:
        load_nestream_project(root, {}, None)
    assert expected_message in str(raised.value)


@pytest.mark.parametrize(
    ("value", "data_type", "expected"),
    [
        (0.5, DataType.FLOAT32, 0.5),
        (0.1, DataType.FLOAT32, 0.10000000149011612),
        (0.1000000001, DataType.FLOAT32, None),
        (16777217, DataType.FLOAT32, None),
        (1e300, DataType.FLOAT32, None),
        (b"-inf", DataType.FLOAT64, float("-inf")),
        (float("nan"), DataType.INT8, None),
        (-1, DataType.UINT64, None),
        (2, DataType.BOOLEAN, None),
        (b"true", DataType.BOOLEAN, True),
        (5, DataType.VARSIZED, b"5"),
        (b"ab", DataType.CHAR, None),
    ],
)
def test_value_converts_only_if_lossless(value, data_type, expected):
    assert convert_value_losslessly(value, data_type) == expected
