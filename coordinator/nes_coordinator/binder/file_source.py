"""Binds `FROM 'file'` to a File source whose schema is inferred from the start of a local file."""

from __future__ import annotations

import csv
import gzip
import io
import json
import re
import zlib
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import zip_longest
from pathlib import Path
from typing import NamedTuple

from nes_coordinator.binder.schema_inference import (
    infer_csv_type,
    infer_json_type,
    infer_type_from_arrow,
    is_data_value,
    make_inference_hint,
)
from nes_coordinator.binder.scope import BoundRelation, Scope
from nes_coordinator.sql import ast
from nes_core.connectors.file import find_input_files
from nes_core.connectors.formats import (
    EXACT_INTEGERS_KEY,
    Compression,
    Format,
    infer_compression,
    infer_format,
    strip_compression_suffix,
)
from nes_core.errors import Code, NesError, SourceLocation, format_value_for_error
from nes_core.plan import ConnectorConfig, Source
from nes_core.system import stdin
from nes_core.types import DataType, Field, Schema

SAMPLE_BYTES = 1 << 20

_DECLARE_HINT = "declare it with File(... AS SOURCE.FILE_PATH, SCHEMA(...) AS SOURCE.SCHEMA)"


class _InferredColumn(NamedTuple):
    field: Field
    inference_hint: str = ""


def bind_file(node: ast.File, base_dir: Path | None) -> BoundRelation:
    """Binds `node` to a File source, inferring the schema from the first non-empty matching file.

    A relative `node.path` resolves against `base_dir`, or against the working directory if that is None.
    """
    if node.path == stdin.PATH:
        path, sample_path = node.path, Path(node.path)
        sample = _decode_complete_lines(*stdin.peek_bytes(SAMPLE_BYTES))
        file_format = Format.JSON if sample.lstrip().startswith("{") else Format.CSV
    else:
        path = str(Path(node.path) if base_dir is None else base_dir / node.path)
        files = [Path(file) for file in find_input_files(path)]
        sample_path = next((file for file in files if file.is_file() and file.stat().st_size), files[0])
        file_format = infer_format(str(sample_path))
        sample = _read_sample(sample_path)
    options = {"SOURCE.FILE_PATH": path, "INPUT_FORMATTER.TYPE": file_format.name}
    if file_format is Format.PARQUET:
        columns = _infer_parquet_columns(sample_path)
    elif file_format is Format.JSON:
        columns = _infer_json_columns(sample, sample_path)
    else:
        delimiter = "\t" if strip_compression_suffix(str(sample_path)).suffix.lower() == ".tsv" else ","
        columns = _infer_csv_columns(sample, delimiter, sample_path)
        # The schema was inferred under these rules, so the data is read under them in every profile.
        options |= {"INPUT_FORMATTER.FIELD_DELIMITER": delimiter, "INPUT_FORMATTER.QUOTES": "RFC4180"}
    if not columns:
        raise _make_inference_error(sample_path, f"it has no columns; {_DECLARE_HINT}")
    if any(column.field.type.is_float for column in columns):
        options[EXACT_INTEGERS_KEY] = "TRUE"
    config = ConnectorConfig("FILE", options, location=node.location)
    source = Source(Schema.from_fields(column.field for column in columns), None, (config,))
    pairs = zip(
        BoundRelation.from_plan(source, strip_compression_suffix(node.path).stem).scope, columns, strict=True
    )
    return BoundRelation(
        source,
        Scope(replace(scope_column, inference_hint=column.inference_hint) for scope_column, column in pairs),
    )


def _read_sample(path: Path) -> str:
    """Returns the complete lines in the first `SAMPLE_BYTES` of `path`, after decompression."""
    try:
        if path.exists() and not path.is_file():
            raise _make_inference_error(
                path, f"it is not a regular file; {_DECLARE_HINT}", Code.InvalidConfigParameter
            )
        with gzip.open(path) if infer_compression(str(path)) is Compression.GZIP else path.open("rb") as file:
            data = file.read(SAMPLE_BYTES)
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise _make_inference_error(path, f"it is not a valid gzip file: {error}") from None
    except (OSError, ValueError) as error:
        reason = getattr(error, "strerror", error)
        raise NesError(Code.InvalidConfigParameter, f'cannot read "{path}": {reason}') from None
    return _decode_complete_lines(data, len(data) < SAMPLE_BYTES)


def _decode_complete_lines(data: bytes, is_end_of_file: bool) -> str:
    return (data if is_end_of_file else data[: data.rfind(b"\n") + 1]).decode("utf-8-sig", errors="replace")


def _infer_parquet_columns(path: Path) -> list[_InferredColumn]:
    """Returns the columns of the Parquet file `path`, except nested ones, which have no `DataType`."""
    # Imported on demand, because no other planning step needs Arrow.
    import pyarrow as pa
    import pyarrow.parquet as pq

    try:
        with pa.OSFile(str(path)) as file:
            columns = [column for column in pq.read_schema(file) if not pa.types.is_nested(column.type)]
    except (pa.ArrowException, OSError) as error:
        raise _make_inference_error(path, f"it is not a valid Parquet file: {error}") from None
    _reject_duplicate_names(path, [column.name for column in columns], "it")
    return [_InferredColumn(Field(column.name, infer_type_from_arrow(column.type))) for column in columns]


def _infer_csv_columns(sample: str, delimiter: str, path: Path) -> list[_InferredColumn]:
    reader = csv.reader(io.StringIO(sample, newline=""), delimiter=delimiter)
    try:
        numbered_rows = [(reader.line_num, row) for row in reader if row]
    except csv.Error as error:
        raise _make_inference_error(path, f"{error}; {_DECLARE_HINT}") from None
    if not numbered_rows:
        return []
    line_numbers, rows = zip(*numbered_rows, strict=True)
    first_row = [field.strip() for field in rows[0]]
    if any("\0" in field or "\ufffd" in field for field in first_row):
        raise _make_inference_error(path, "its first line is not UTF-8 text")
    if len(first_row) == 1 and re.search("[;\t|]", first_row[0]):
        raise _make_inference_error(
            path, f"it is not separated by commas; {_DECLARE_HINT} and set INPUT_FORMATTER.FIELD_DELIMITER"
        )
    has_header = not any(map(is_data_value, first_row))
    names = first_row if has_header else [f"COL{index}" for index in range(len(first_row))]
    _reject_duplicate_names(path, names, "its first line")
    columns = zip_longest(*rows[has_header:], [""] * len(names), fillvalue="")
    return [
        _make_column(
            name,
            infer_csv_type(fields),
            path,
            zip(line_numbers[has_header:], fields, strict=False),
            is_json=False,
        )
        for name, fields in zip(names, columns, strict=False)
    ]


def _infer_json_columns(sample: str, path: Path) -> list[_InferredColumn]:
    names: dict[str, str] = {}
    values: dict[str, dict[int, object]] = {}
    for line_number, line in enumerate(sample.split("\n"), 1):
        for key, value in _parse_json_object(line, SourceLocation(str(path), line_number)).items():
            # Keys match columns in any letter case.
            values.setdefault(names.setdefault(key.upper(), key), {})[line_number] = value
    return [
        _make_column(
            name, infer_json_type(values_by_line.values()), path, values_by_line.items(), is_json=True
        )
        for name, values_by_line in values.items()
    ]


def _make_column(
    name: str, data_type: DataType, path: Path, values: Iterable[tuple[int, object]], is_json: bool
) -> _InferredColumn:
    return _InferredColumn(
        Field(name, data_type),
        make_inference_hint(name, str(path), values, is_json) if data_type.is_string else "",
    )


def _parse_json_object(line: str, location: SourceLocation) -> dict[str, object]:
    try:
        record = json.loads(line) if line.strip() else {}
    except (ValueError, RecursionError):
        record = None
    if not isinstance(record, dict):
        raise NesError(Code.CannotFormatSourceData, "expected one JSON object on each line", location)
    return record


def _reject_duplicate_names(path: Path, names: Sequence[str], subject: str) -> None:
    """Raises if two of `names` from the file `path` are equal, ignoring case.

    `subject` describes the origin of `names` in the error message, such as "its first line".
    """
    counts = Counter(name.upper() for name in names)
    for name in names:
        if counts[name.upper()] > 1:
            reason = f"{subject} repeats the column name {format_value_for_error(name)}; {_DECLARE_HINT}"
            raise _make_inference_error(path, reason, Code.FieldAlreadyExists)


def _make_inference_error(path: Path, reason: str, code: Code = Code.CannotFormatSourceData) -> NesError:
    return NesError(code, f'cannot infer the schema of "{path}": {reason}')
