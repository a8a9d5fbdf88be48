"""Stores the snapshots of one worker as an Arrow IPC file.

The file has one row. Each column is a list of structs, and stores one record batch of a snapshot. The
schema's metadata contains the format version, and the snapshots as JSON with `{"$batch": column_name}` for
each batch.
"""

from __future__ import annotations

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import pyarrow as pa

from nes_core.errors import Code, NesError

FORMAT_VERSION = 1

_VERSION_KEY = b"nestream.format"
_SNAPSHOTS_KEY = b"nestream.states"
_BATCH_KEY = "$batch"


def write_snapshot_file(path: Path, snapshots: Mapping[str, Any]) -> None:
    """Writes `snapshots` to `path`. On an I/O error, deletes `path` and raises `CannotWriteCheckpoint`."""
    columns: dict[str, pa.Array] = {}

    def encode_batch(batch: pa.RecordBatch) -> dict[str, str]:
        column_name, offsets = str(len(columns)), pa.array([0, batch.num_rows], pa.int64())
        columns[column_name] = pa.LargeListArray.from_arrays(offsets, batch.to_struct_array())
        return {_BATCH_KEY: column_name}

    metadata = {
        _VERSION_KEY: str(FORMAT_VERSION),
        _SNAPSHOTS_KEY: json.dumps(snapshots, default=encode_batch),
    }
    row = pa.record_batch(columns).replace_schema_metadata(metadata)
    try:
        with pa.OSFile(str(path), "wb") as file, pa.ipc.new_file(file, row.schema) as writer:
            writer.write_batch(row)
    except OSError as error:
        path.unlink(missing_ok=True)
        raise NesError(Code.CannotWriteCheckpoint, f"cannot write the worker's state: {error}") from None


def read_snapshot_file(path: Path) -> dict[str, Any]:
    """Returns the snapshots in the file `path`, by state key.

    Raises `CannotRestoreCheckpoint` if the file is corrupt or its version is not `FORMAT_VERSION`.
    """

    def decode_batch(json_object: dict[str, Any]) -> Any:
        if _BATCH_KEY not in json_object:
            return json_object
        return pa.RecordBatch.from_struct_array(row.column(json_object[_BATCH_KEY]).flatten())

    try:
        with pa.OSFile(str(path)) as file:
            row = pa.ipc.open_file(file).get_batch(0)
        metadata = row.schema.metadata or {}
        if (version := int(metadata[_VERSION_KEY])) != FORMAT_VERSION:
            message = (
                f"the checkpoint has format {version}, and this worker reads {FORMAT_VERSION}; upgrade it"
            )
            raise NesError(Code.CannotRestoreCheckpoint, message)
        row.validate(full=True)
        return dict(json.loads(metadata[_SNAPSHOTS_KEY], object_hook=decode_batch))
    except (OSError, pa.ArrowException, LookupError, ValueError, TypeError) as error:
        raise NesError(Code.CannotRestoreCheckpoint, f"{path.name} is corrupt: {error}") from None
