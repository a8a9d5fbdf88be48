"""A small StreamBuild project, and helpers that write the project to disk and run `modeltest`."""

from xml.etree import ElementTree

from support.workers import run_command

SHOP_PROJECT = {
    "streambuild_project.toml": """name = "shop"
default_target = "dev"
[vars]
tax = 2
[targets.dev]
database = "shop"
[targets.abroad.vars]
tax = 3
""",
    "sources/shop.yml": "sources:\n  - {name: till, kind: kafka, topic: 'till.${tax}'}\n",
    "macros/money.py": """from streambuild.compiler.macros.models import MacroContext
def taxed(ctx: MacroContext, column): return f"({column} * {ctx.variables['tax']})"
def series(count): return list(range(count))
def rows(values, name="n"): return " UNION ALL ".join(f"SELECT {value!r} AS {name}" for value in values)
""",
    "pipelines/pl__in/sales.sql": 'MODEL (order_by [n]);\nSELECT n::Int64 AS n FROM __source("till");',
    "pipelines/pl__in/gross.sql": 'MODEL ();\nSELECT @taxed("n")::Int64 AS n FROM __ref(sales) s FINAL',
    "pipelines/pl__out/total.sql": "MODEL (kind view);\nSELECT sum(n)::Int64 AS n FROM __ref('gross') -- end",
}


def write_project(directory, files):
    for name, text in {**SHOP_PROJECT, **files}.items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_text(text)
    return directory


def format_test(name, *ctes, mode="model"):
    return f'TEST (name "{name}", mode {mode});\nWITH ' + ",\n".join(ctes) + "\nSELECT 1\n\n"


def run_modeltest(directory, *arguments, **variables):
    return run_command("nes_systest.modeltest", *arguments, cwd=directory, **variables)


def read_junit_results(junit_path):
    """Maps each test name in `junit_path` to its status (`pass`, `failure` or `error`) and failure text."""
    cases = ElementTree.parse(junit_path).iter("testcase")
    return {case.get("name"): (case[0].tag, case[0].text) if len(case) else ("pass", "") for case in cases}
