"""Loads an ONNX model, and validates its tensors against the declared columns.

The coordinator loads a model to validate it at planning time, and a worker loads it to run inference.
"""

from __future__ import annotations

import math
import os
import tempfile
from dataclasses import dataclass
from typing import Any

from nes_core.errors import Code, NesError
from nes_core.plan import Model
from nes_core.types import DataType, Schema


@dataclass(frozen=True)
class OnnxSession:
    session: Any
    input_name: str
    row_shape: tuple[int, ...]
    """The shape of the input tensor for one row, with 1 for each dynamic dimension."""
    has_batch_dimension: bool


def open_onnx_session(model: Model) -> OnnxSession:
    session = _create_inference_session(model)
    input_tensor = _get_single_tensor(model, "input", session.get_inputs())
    output_tensor = _get_single_tensor(model, "output", session.get_outputs())
    row_shape = _get_row_shape(input_tensor)
    _check_columns(model, "INPUT", model.inputs, math.prod(row_shape))
    # With a dynamic output dimension, the output size is known only after inference.
    is_output_size_known = output_tensor.shape and all(
        isinstance(size, int) for size in output_tensor.shape[1:]
    )
    _check_columns(
        model,
        "OUTPUT",
        model.outputs,
        math.prod(_get_row_shape(output_tensor)) if is_output_size_known else None,
    )
    return OnnxSession(
        session,
        input_tensor.name,
        row_shape,
        bool(input_tensor.shape) and not isinstance(input_tensor.shape[0], int),
    )


def is_raw_tensor(columns: Schema) -> bool:
    """Returns whether `columns` is a single VARSIZED column, which contains the raw bytes of a tensor.

    Otherwise each column is one element of the tensor.
    """
    return [column.type for column in columns] == [DataType.VARSIZED]


def make_model_error(name: str, reason: str) -> NesError:
    return NesError(Code.CannotLoadModel, f'cannot load the model "{name}": {reason}')


def _create_inference_session(model: Model) -> Any:
    # The import stores a device id and starts to upload telemetry, before an API call could disable that.
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    try:
        import onnxruntime
    except ImportError:
        raise make_model_error(
            model.name, "onnxruntime is missing; run: pip install 'nestream[onnx]'"
        ) from None
    options = onnxruntime.SessionOptions()
    # The worker's compute threads already process blocks in parallel.
    options.intra_op_num_threads = options.inter_op_num_threads = 1
    options.log_severity_level = 4
    # A model may refer to external weight files. An empty base directory denies it the worker's files.
    with tempfile.TemporaryDirectory() as empty_directory:
        options.add_session_config_entry(
            "session.model_external_initializers_file_folder_path", empty_directory
        )
        try:
            return onnxruntime.InferenceSession(
                model.onnx_bytes, options, providers=["CPUExecutionProvider"], enable_fallback=False
            )
        except Exception as error:  # onnxruntime's errors share no base class
            raise make_model_error(
                model.name, f"it is not a valid, self-contained ONNX file: {error}"
            ) from None


def _get_single_tensor(model: Model, direction: str, tensors: list[Any]) -> Any:
    tensor_types = [tensor.type for tensor in tensors]
    if tensor_types != ["tensor(float)"]:
        actual_types = ", ".join(tensor_types) or "nothing"
        raise make_model_error(
            model.name, f"its {direction} must be one float32 tensor, but is {actual_types}"
        )
    return tensors[0]


def _get_row_shape(tensor: Any) -> tuple[int, ...]:
    return tuple(size if isinstance(size, int) else 1 for size in tensor.shape)


def _check_columns(model: Model, clause: str, columns: Schema, size: int | None) -> None:
    if size == 0:
        raise make_model_error(model.name, f"its {clause} tensor is empty")
    if is_raw_tensor(columns):
        return
    if any(column.type is not DataType.FLOAT32 for column in columns):
        raise make_model_error(model.name, f"{clause} must list FLOAT32 columns, or a single VARSIZED column")
    if size not in (None, len(columns)):
        raise make_model_error(
            model.name, f"{clause} lists {len(columns)} columns for a tensor of {size} values"
        )
