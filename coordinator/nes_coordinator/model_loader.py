"""Loads the ONNX file of a CREATE MODEL statement."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path

from nes_core.errors import Code, NesError
from nes_core.limits import MAX_MODEL_BYTES
from nes_core.onnx_model import make_model_error, open_onnx_session
from nes_core.plan import Model
from nes_core.types import Schema


def load_model(name: str, path: str | Path, inputs: Schema, outputs: Schema) -> Model:
    """Loads the ONNX file `path` as the model `name`, and validates it against `inputs` and `outputs`.

    All input and output columns of the returned model are NOT NULL.
    """
    try:
        with Path(path).open("rb") as file:
            onnx_bytes = file.read(MAX_MODEL_BYTES + 1)
    except (OSError, ValueError) as error:
        reason = getattr(error, "strerror", error)
        raise NesError(Code.InvalidStatement, f'cannot read the model file "{path}": {reason}') from None
    if len(onnx_bytes) > MAX_MODEL_BYTES:
        raise make_model_error(name, f'"{path}" is larger than the limit of {MAX_MODEL_BYTES >> 20} MiB')
    model = Model(name, onnx_bytes, _make_non_nullable(inputs), _make_non_nullable(outputs))
    open_onnx_session(model)
    return model


def _make_non_nullable(columns: Schema) -> Schema:
    return Schema.from_fields(replace(column, nullable=False) for column in columns)
