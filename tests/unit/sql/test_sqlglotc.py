"""Simulates sqlglotc, which replaces sqlglot's modules with compiled ones."""

import os
import subprocess
import sys
from importlib.metadata import version

# Simulates both effects of sqlglotc: `tokenizer_core` is a .so file, and `Parser` cannot be subclassed.
RUN_WITH_COMPILED_PARSER = """
import importlib, sys
from sqlglot import parser, tokenizer_core, tokens

def reject_subclass(cls):
    raise TypeError("interpreted classes cannot inherit from compiled")

tokenizer_core.__file__ = "tokenizer_core.so"
assert importlib.reload(tokens).SQLGLOTC_INSTALLED
parser.Parser.__init_subclass__ = classmethod(reject_subclass)

from nestream.cli import main
sys.exit(main(["run", "-c", "SELECT 1 + 2 * 3 AS n"]))
"""


def run_query_with_sqlglotc(directory, sqlglotc_version):
    metadata_directory = directory / f"sqlglotc-{sqlglotc_version}.dist-info"
    metadata_directory.mkdir()
    (metadata_directory / "METADATA").write_text(f"Name: sqlglotc\nVersion: {sqlglotc_version}\n")
    command = [sys.executable, "-c", RUN_WITH_COMPILED_PARSER]
    environment = {**os.environ, "PYTHONPATH": str(directory)}
    return subprocess.run(command, env=environment, capture_output=True, text=True, check=False)


def test_error_for_outdated_sqlglotc_names_install_command(tmp_path):
    process = run_query_with_sqlglotc(tmp_path, "30.0.0")
    assert process.returncode != 0
    assert f"pip install sqlglotc=={version('sqlglot')}" in process.stderr


def test_query_runs_with_compiled_parser_of_matching_sqlglotc(tmp_path):
    process = run_query_with_sqlglotc(tmp_path, version("sqlglot"))
    assert (process.returncode, process.stdout) == (0, "N\n7\n"), process.stderr
