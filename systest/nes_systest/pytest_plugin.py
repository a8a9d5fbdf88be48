"""The pytest plugin, which collects `.test` files and the tests of model projects.

Every pytest run in the environment imports this module, so the collectors are imported lazily.
"""

from __future__ import annotations

import json
from pathlib import Path

import pytest

from nes_systest.defaults import DEFAULT_TIMEOUT, DEFAULT_TOPOLOGY


def pytest_addoption(parser: pytest.Parser) -> None:
    add_option = parser.getgroup("systest", "Nestream's .test files").addoption
    add_option(
        "--systest-topology", default=DEFAULT_TOPOLOGY, metavar="FILE", help="as systest --clusterConfig"
    )
    add_option("--systest-remote", action="store_true", help="as systest --remote")
    add_option("--systest-profile", metavar="NAME", help="as systest --profile")
    add_option("--systest-data", type=Path, metavar="DIR", help="as systest --data")
    add_option(
        "--systest-timeout",
        type=float,
        default=DEFAULT_TIMEOUT,
        metavar="SECONDS",
        help="as systest --timeout",
    )
    add_option = parser.getgroup("modeltest", "tests of SQL models").addoption
    add_option("--modeltest-target", metavar="NAME", help="as modeltest --target")
    add_option("--modeltest-vars", type=json.loads, metavar="JSON", help="as modeltest --vars")
    add_option(
        "--modeltest-tolerance", type=float, default=0.0, metavar="FRACTION", help="as modeltest --tolerance"
    )


def pytest_collect_file(file_path: Path, parent: pytest.Collector) -> pytest.Collector | None:
    if file_path.suffix.lower() == ".sql":
        return _collect_model_tests(file_path, parent)
    if file_path.suffix.lower() != ".test":
        return None
    from nes_systest.driver.pytest_items import ScriptFile

    return ScriptFile.from_parent(parent, path=file_path)


def _collect_model_tests(path: Path, parent: pytest.Collector) -> pytest.Collector | None:
    from nes_systest.modeltest.project_files import get_project_file

    for root in (directory.parent for directory in path.parents if directory.name == "tests"):
        if get_project_file(root):
            from nes_systest.modeltest.pytest_items import ModelTestFile

            return ModelTestFile.from_parent(parent, path=path, project_root=root)
    return None
