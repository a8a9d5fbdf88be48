"""Builds small ONNX models. When run as a script, writes the model for `tests/systests/inference`."""

import sys

import numpy as np
import onnx
from onnx import helper, numpy_helper

WEIGHTS = np.array([[1, 1, 2], [1, -1, 0]], np.float32)
BIAS = np.array([0, 0, 0.5], np.float32)


def make_model(nodes, input_shape, output_shape, **constants):
    graph = helper.make_graph(
        nodes,
        "test",
        [helper.make_tensor_value_info("input", onnx.TensorProto.FLOAT, input_shape)],
        [helper.make_tensor_value_info("output", onnx.TensorProto.FLOAT, output_shape)],
        [numpy_helper.from_array(value, name) for name, value in constants.items()],
    )
    return helper.make_model(graph, ir_version=8, opset_imports=[helper.make_opsetid("", 17)])


def make_dense_model(leading_dimensions):
    """Returns an ONNX model that maps (x, y) to (x + y, x - y, 2x + 0.5).

    `leading_dimensions` precede the last dimension in the input shape and in the output shape.
    """
    nodes = [
        helper.make_node("MatMul", ["input", "weights"], ["product"]),
        helper.make_node("Add", ["product", "bias"], ["output"]),
    ]
    return make_model(nodes, [*leading_dimensions, 2], [*leading_dimensions, 3], weights=WEIGHTS, bias=BIAS)


if __name__ == "__main__":
    onnx.save(make_dense_model(["rows"]), sys.argv[1])
