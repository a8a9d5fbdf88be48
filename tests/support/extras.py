"""Pytest markers that skip tests of optional dependencies, which some Python versions cannot install."""

from importlib.util import find_spec

import pytest

requires_onnx_runtime = pytest.mark.skipif(
    not find_spec("onnxruntime"), reason="onnxruntime is not installed"
)
