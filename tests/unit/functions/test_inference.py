import numpy as np
import onnx
import pyarrow as pa
import pytest
from support.extras import requires_onnx_runtime
from support.onnx_models import BIAS, WEIGHTS, make_dense_model, make_model

import nestream
from nes_coordinator.model_loader import load_model
from nes_core import plan
from nes_core.config.settings import Settings
from nes_core.errors import Code, NesError
from nes_core.limits import MAX_MODEL_BYTES
from nes_core.types import DataType, Field, Schema
from nes_systest.distributed import wait_until
from nes_worker.operators.base import OperatorContext
from nes_worker.operators.inference import ModelInference

pytestmark = requires_onnx_runtime

RAW_IN, RAW_OUT = (Schema((Field(name, DataType.VARSIZED),)) for name in ("IN", "OUT"))


def make_float_schema(*names):
    return Schema.from_fields(Field(name, DataType.FLOAT32) for name in names)


XY, PQR = make_float_schema("X", "Y"), make_float_schema("P", "Q", "R")


@pytest.fixture
def load_test_model(tmp_path):
    def write_and_load_model(model, inputs=XY, outputs=PQR):
        path = tmp_path / "model.onnx"
        path.write_bytes(model if isinstance(model, bytes) else model.SerializeToString())
        return load_model("M", path, inputs, outputs)

    return write_and_load_model


def create_inference(model):
    inference = ModelInference(plan.Infer(plan.Values(model.inputs, ()), model), OperatorContext(Settings()))

    def append_outputs(batch):
        steps = inference.append_outputs(batch)
        try:
            while True:
                next(steps)
        except StopIteration as stop:
            return stop.value

    return append_outputs


def run_inference(inference, inputs, outputs):
    result = inference(pa.record_batch({"X": inputs[:, 0].copy(), "Y": inputs[:, 1].copy()}))
    return np.stack([result.column(name).to_numpy() for name in outputs.names], axis=1)


def generate_inputs(row_count):
    return np.random.default_rng(1).integers(-9, 9, (row_count, 2)).astype(np.float32)


def record_run_sizes(monkeypatch):
    run_model, sizes = ModelInference._run_model, []
    monkeypatch.setattr(
        ModelInference,
        "_run_model",
        lambda self, inputs: sizes.append(len(inputs)) or run_model(self, inputs),
    )
    return sizes


def assert_raises_code(code, message_pattern, action, *args):
    with pytest.raises(NesError, match=message_pattern) as exc_info:
        action(*args)
    assert exc_info.value.code is code


@pytest.mark.parametrize("leading_dimensions", [["rows"], [1], [], ["rows", 1]])
@pytest.mark.parametrize("row_count", [0, 1, 2500])
def test_inference_computes_outputs_per_row(load_test_model, leading_dimensions, row_count):
    inputs = generate_inputs(row_count)
    assert np.array_equal(
        run_inference(create_inference(load_test_model(make_dense_model(leading_dimensions))), inputs, PQR),
        inputs @ WEIGHTS + BIAS,
    )


def test_dynamic_batch_dimension_runs_rows_in_one_call(load_test_model, monkeypatch):
    inference, sizes = (
        create_inference(load_test_model(make_dense_model(["rows"]))),
        record_run_sizes(monkeypatch),
    )
    run_inference(inference, generate_inputs(1000), PQR)
    assert sizes == [1000]


def test_query_stop_interrupts_inference_within_batch(tmp_path, monkeypatch):
    row_count, sizes = 300_000, record_run_sizes(monkeypatch)
    onnx.save(make_dense_model([1]), path := tmp_path / "model.onnx")
    with nestream.connect() as connection:
        table = {name: np.zeros(row_count, np.float32) for name in "XY"}
        connection.register(
            "t", table, schema=pa.schema(pa.field(name, pa.float32(), False) for name in "XY")
        )
        columns = "INPUT (x FLOAT32, y FLOAT32) OUTPUT (p FLOAT32, q FLOAT32, r FLOAT32)"
        result = connection.sql(f"CREATE MODEL m ('{path}') {columns}; SELECT p FROM MODEL_INFERENCE(m, t)")
        wait_until(lambda: len(sizes) > 100)
        result.stop()
    assert len(sizes) < row_count


def test_model_with_cross_row_dependency_runs_per_row(load_test_model):
    softmax = onnx.helper.make_node("Softmax", ["input"], ["output"], axis=0)
    model = load_test_model(
        make_model([softmax], ["rows", 2], ["rows", 2]), outputs=make_float_schema("P", "Q")
    )
    assert run_inference(create_inference(model), generate_inputs(4), model.outputs).tolist() == [[1, 1]] * 4


def test_inference_reads_and_writes_raw_tensors(load_test_model):
    inference, inputs = (
        create_inference(load_test_model(make_dense_model(["rows"]), RAW_IN, RAW_OUT)),
        generate_inputs(3),
    )
    batch = pa.record_batch({"IN": [b"odd", *(row.tobytes() for row in inputs)]})
    expected = [row.tobytes() for row in inputs @ WEIGHTS + BIAS]
    assert inference(batch.slice(1)).column("OUT").to_pylist() == expected
    assert_raises_code(
        Code.InferenceRuntimeFailure, "holds 3 bytes, but its tensor takes 8", inference, batch
    )


def test_runtime_failure_error_names_model(load_test_model):
    nodes = [
        onnx.helper.make_node("Cast", ["input"], ["index"], to=onnx.TensorProto.INT64),
        onnx.helper.make_node("Gather", ["table", "index"], ["output"]),
    ]
    model = load_test_model(
        make_model(nodes, [1, 2], [1, 2], table=BIAS), outputs=make_float_schema("P", "Q")
    )
    out_of_range_inputs = np.array([[0, 99]], np.float32)
    assert_raises_code(
        Code.InferenceRuntimeFailure,
        '"M" failed',
        run_inference,
        create_inference(model),
        out_of_range_inputs,
        model.outputs,
    )


def test_invalid_model_is_rejected_with_reason(load_test_model):
    integer_schema = Schema((Field("X", DataType.INT32), Field("Y", DataType.INT32)))
    integer_output_model = make_model(
        [onnx.helper.make_node("Cast", ["input"], ["output"], to=onnx.TensorProto.INT64)], [2], [2]
    )
    integer_output_model.graph.output[0].type.tensor_type.elem_type = onnx.TensorProto.INT64
    for message_pattern, *arguments in [
        ("not a valid", b"hello"),
        ("not a valid", b""),
        ("larger than the limit", bytes(MAX_MODEL_BYTES + 1)),
        ("INPUT lists 3 columns for a tensor of 2", make_dense_model([1]), PQR),
        ("OUTPUT lists 2 columns for a tensor of 3", make_dense_model([1]), XY, XY),
        ("INPUT must list FLOAT32", make_dense_model([1]), integer_schema),
        (r"output must be one float32 tensor, but is tensor\(int64\)", integer_output_model),
    ]:
        assert_raises_code(Code.CannotLoadModel, message_pattern, load_test_model, *arguments)


def test_model_with_external_weights_is_rejected(load_test_model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    onnx.save(
        make_dense_model([1]), "split.onnx", save_as_external_data=True, location="weights", size_threshold=0
    )
    assert_raises_code(
        Code.CannotLoadModel, "self-contained", load_test_model, (tmp_path / "split.onnx").read_bytes()
    )
