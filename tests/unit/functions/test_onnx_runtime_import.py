"""Tests the import of ONNX Runtime. The tests do not require `onnxruntime` to be installed."""

import sys

import pytest
from support.workers import run_command

from nes_coordinator.model_loader import load_model
from nes_core.errors import NesError
from nes_core.types import Schema

CREATE_MODEL = "CREATE MODEL m ('model.onnx') INPUT (x FLOAT32) OUTPUT (y FLOAT32)"
RECORDING_MODULE = """
import os, pathlib
pathlib.Path("recorded").write_text(os.environ.get("ORT_DISABLE_TELEMETRY", "unset"))
raise ImportError
"""


@pytest.mark.parametrize("inherited_value", [None, "0"])
def test_telemetry_is_disabled_before_import(tmp_path, inherited_value):
    (tmp_path / "onnxruntime.py").write_text(RECORDING_MODULE)
    (tmp_path / "model.onnx").touch()
    variables = {"PYTHONPATH": tmp_path, "ORT_DISABLE_TELEMETRY": inherited_value}
    run_command("nestream", "run", "-c", CREATE_MODEL, cwd=tmp_path, **variables)
    assert (tmp_path / "recorded").read_text() == "1"


def test_error_for_missing_extra_names_install_command(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    (tmp_path / "model.onnx").touch()
    with pytest.raises(NesError, match=r"error 2042.*pip install 'nestream\[onnx\]'"):
        load_model("M", tmp_path / "model.onnx", Schema(()), Schema(()))
