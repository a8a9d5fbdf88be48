"""The MODEL_INFERENCE operator, which evaluates an ONNX model for each row."""

from __future__ import annotations

import math
from collections.abc import Generator, Iterator

import numpy as np
import pyarrow as pa

from nes_core.errors import Code, NesError
from nes_core.onnx_model import is_raw_tensor, open_onnx_session
from nes_core.plan import Infer
from nes_worker.arrow import (
    NumpyArray,
    check_string_bytes,
    get_string_buffers,
    get_values,
    make_string_array,
    to_arrow,
)
from nes_worker.batch import Batch, ExtendedBatch
from nes_worker.operators.base import OperatorContext

_TENSOR_DTYPE = np.dtype("<f4")
_MAX_ROWS_PER_RUN = 1024
"""The row limit of one model run. It amortizes the call overhead and bounds the hidden layers' memory."""
_PROBE_ROW_COUNT = 5


class ModelInference:
    """Appends the outputs of `node.model` to batches. It is stateless and thread-safe."""

    def __init__(self, node: Infer, context: OperatorContext) -> None:
        self._model = node.model
        self._onnx = open_onnx_session(node.model)
        self._input_size = math.prod(self._onnx.row_shape)
        self._rows_per_run = _MAX_ROWS_PER_RUN if self._can_batch_rows() else 1

    def append_outputs(self, batch: Batch) -> Generator[None, None, Batch]:
        """Returns `batch` with the model's output columns. Yields after each run of the model."""
        results = []
        for result in self._iter_results(self._read_inputs(batch), self._rows_per_run):
            results.append(result)
            yield
        outputs = self._model.outputs
        tensor = self._concatenate_results(results) if results else np.empty((0, len(outputs)), _TENSOR_DTYPE)
        return ExtendedBatch(batch, dict(zip(outputs.names, self._convert_to_columns(tensor), strict=True)))

    def _can_batch_rows(self) -> bool:
        """Returns whether one model run on several random rows gives the same results as one run per row.

        A dynamic first dimension is insufficient, because a model may normalize or sum along that dimension.
        """
        if not self._onnx.has_batch_dimension:
            return False
        inputs = np.random.default_rng(0).standard_normal((_PROBE_ROW_COUNT, self._input_size), np.float32)
        try:
            batched, per_row = (
                self._concatenate_results(list(self._iter_results(inputs, rows_per_run)))
                for rows_per_run in (_PROBE_ROW_COUNT, 1)
            )
        except NesError:
            return False
        return batched.shape == per_row.shape and np.allclose(batched, per_row, 1e-3, 1e-6, equal_nan=True)

    def _read_inputs(self, batch: Batch) -> NumpyArray:
        """Returns a float32 matrix with the flattened input tensor of each row of `batch`."""
        inputs = self._model.inputs
        if not is_raw_tensor(inputs):
            return np.stack([get_values(batch.column(name)) for name in inputs.names], axis=1)
        offsets, data = get_string_buffers(batch.column(inputs.names[0]))
        sizes, expected_size = np.diff(offsets), self._input_size * _TENSOR_DTYPE.itemsize
        if (invalid_sizes := sizes[sizes != expected_size]).size:
            raise self._make_error(
                f'"{inputs.names[0]}" holds {invalid_sizes[0]} bytes, but its tensor takes {expected_size}'
            )
        tensors = data[offsets[0] : offsets[-1]].view(_TENSOR_DTYPE).reshape(batch.num_rows, self._input_size)
        return np.require(tensors, requirements="A")

    def _iter_results(self, inputs: NumpyArray, rows_per_run: int) -> Iterator[NumpyArray]:
        try:
            for start in range(0, len(inputs), rows_per_run):
                yield self._run_model(inputs[start : start + rows_per_run])
        except Exception as error:  # The exceptions of onnxruntime have no common base class.
            raise self._make_error(str(error)) from None

    def _concatenate_results(self, results: list[NumpyArray]) -> NumpyArray:
        try:
            return np.concatenate(results)
        except ValueError as error:
            raise self._make_error(f"its output size differs between rows: {error}") from None

    def _run_model(self, inputs: NumpyArray) -> NumpyArray:
        onnx = self._onnx
        shape = (len(inputs), *onnx.row_shape[1:]) if onnx.has_batch_dimension else onnx.row_shape
        result: NumpyArray = onnx.session.run(None, {onnx.input_name: inputs.reshape(shape)})[0]
        return result.reshape(len(inputs), -1)

    def _convert_to_columns(self, tensor: NumpyArray) -> list[pa.Array]:
        outputs, (row_count, output_size) = self._model.outputs, tensor.shape
        if is_raw_tensor(outputs):
            check_string_bytes(tensor.nbytes)
            offsets = np.arange(row_count + 1, dtype=np.int32) * (output_size * _TENSOR_DTYPE.itemsize)
            return [make_string_array(offsets, tensor.reshape(-1).view(np.uint8))]
        if output_size != len(outputs):
            raise self._make_error(
                f"it gave {output_size} values for a row, but OUTPUT lists {len(outputs)} columns"
            )
        return [to_arrow(column) for column in np.ascontiguousarray(tensor.T)]

    def _make_error(self, reason: str) -> NesError:
        return NesError(Code.InferenceRuntimeFailure, f'the model "{self._model.name}" failed: {reason}')
