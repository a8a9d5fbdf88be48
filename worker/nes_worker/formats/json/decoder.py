"""The JSON Lines decoder.

The fast path is Arrow's strict reader, which matches keys case-sensitively and fails a whole block for one
malformed line. Its result is used only if it provably equals that of the slow path. Otherwise the block is
split recursively, until a sub-block is small enough for `RecordParser`, which defines the rules and the
errors.
"""

from __future__ import annotations

import json
import re
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from itertools import pairwise

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.json
from numpy.typing import NDArray

from nes_core.connectors.formats import InputFormat
from nes_core.types import DataType, Field, Schema
from nes_worker.arrow import ARROW_TYPES, get_values, make_string_array
from nes_worker.batch import Batch, LazyBatch, RecordOrigin
from nes_worker.formats.base import Block, DecodeErrorReporter
from nes_worker.formats.exact_integers import find_large_floats
from nes_worker.formats.json.record_parser import KeyMatcher, RecordParser
from nes_worker.kernels.json_lines import count_objects

_MAX_SLOW_PATH_LINES = 64
_SPLIT_FACTOR = 16
_LINE_FEED = ord("\n")
_ONE = pa.scalar(1, pa.int32())
_TYPED_HEADER = re.compile(rb"[^{\n]*:(IS|NOT)_NULLABLE\r?\n")
_ESCAPED_KEY = r'\\[u/][^"]*"\s*:'


class _JsonBatch(LazyBatch):
    def __init__(
        self, batch: pa.RecordBatch, find_origins: Callable[[NDArray[np.int64]], list[RecordOrigin]]
    ) -> None:
        super().__init__(batch.num_rows)
        self._batch = batch
        self._find_origins = find_origins

    def compute_column(self, name: str) -> pa.Array:
        return self._batch.column(name)

    def get_record_origins(self, indices: NDArray[np.int64]) -> list[RecordOrigin]:
        return self._find_origins(indices)


class JsonDecoder:
    def __init__(
        self,
        declared_schema: Schema,
        options: InputFormat,
        source_name: str,
        error_reporter: DecodeErrorReporter,
    ) -> None:
        self._schema = declared_schema
        self._delimiter = options.tuple_delimiter
        self._key_matcher = KeyMatcher(declared_schema)
        self._record_parser = RecordParser(
            declared_schema, self._key_matcher, options, source_name, error_reporter
        )
        self._has_other_keys = False
        self._exact_columns = [
            field.name for field in declared_schema if field.type.is_float and options.exact_integers
        ]

    def read_header(self, block: Block) -> Block:
        text = block.data[block.start : block.stop].tobytes()
        if header := _TYPED_HEADER.match(text):
            block = replace(block, start=block.start + header.end(), first_line=block.first_line + 1)
            text = text[header.end() :]
        self._key_matcher.set_preferred_keys(text.lstrip().partition(self._delimiter)[0])
        return block

    def snapshot_state(self) -> dict[str, str]:
        return {name: key_variants[0] for name, key_variants in self._key_matcher.key_variants.items()}

    def restore_state(self, state: dict[str, str]) -> None:
        self._key_matcher.key_variants = {name: (preferred,) for name, preferred in state.items()}

    def decode(self, block: Block) -> Batch:
        skipped_lines: set[int] = set()
        batches = self._decode_lines(block, skipped_lines)
        batch = batches[0] if len(batches) == 1 else pa.concat_batches(batches)
        return _JsonBatch(batch, partial(self._find_record_origins, block, skipped_lines))

    def _find_record_origins(
        self, block: Block, skipped_lines: set[int], indices: NDArray[np.int64]
    ) -> list[RecordOrigin]:
        lines = enumerate(
            block.data[block.start : block.stop].tobytes().split(self._delimiter), block.first_line
        )
        numbered_lines = [
            (line_number, line)
            for line_number, line in lines
            if line_number not in skipped_lines and line.strip(b" \t\r\n")
        ]
        return [
            self._record_parser.create_record_origin(*numbered_lines[index]) for index in indices.tolist()
        ]

    def _decode_lines(self, block: Block, skipped_lines: set[int]) -> list[pa.RecordBatch]:
        """Returns the rows of `block` as batches, and adds the skipped line numbers to `skipped_lines`."""
        if (batch := self._read_with_arrow(block)) is not None:
            return [batch]
        text = block.data[block.start : block.stop]
        line_offsets = np.append(0, np.flatnonzero(text == self._delimiter[0]) + 1) + block.start
        if (line_count := len(line_offsets) - 1) <= _MAX_SLOW_PATH_LINES:
            batch, malformed_lines = self._record_parser.parse_lines(
                text.tobytes().split(self._delimiter), block.first_line
            )
            skipped_lines |= malformed_lines
            return [batch]
        batches = []
        sub_block_lines = max(_MAX_SLOW_PATH_LINES, -(-line_count // _SPLIT_FACTOR))
        for first, last in pairwise([*range(0, line_count, sub_block_lines), line_count]):
            start, stop, line = int(line_offsets[first]), int(line_offsets[last]), block.first_line + first
            sub_block = replace(block, start=start, stop=stop, first_line=line, line_count=last - first)
            batches += self._decode_lines(sub_block, skipped_lines)
        return batches

    def _read_with_arrow(self, block: Block) -> pa.RecordBatch | None:
        """Parses `block` with Arrow's JSON reader, and returns the rows.

        Returns None if parsing fails, or if the result may differ from the result of `RecordParser`.
        """
        object_count = count_objects(block.data, block.start, block.stop, self._delimiter[0])
        if not object_count:
            return None
        text = block.data[block.start : block.stop]
        if self._delimiter[0] != _LINE_FEED:
            text = np.where(text == self._delimiter[0], _LINE_FEED, text)
        key_variants = self._key_matcher.key_variants
        key_schema = pa.schema(
            (key, ARROW_TYPES[field.type]) for field in self._schema for key in key_variants[field.name]
        )
        # If the block parses with undeclared keys forbidden, it contains no unknown case variant.
        table = None if self._has_other_keys else _read_table(text, key_schema, other_keys="error")
        if may_contain_other_keys := table is None:
            table = _read_table(text, key_schema, other_keys="ignore")
        if table is None or table.num_rows != object_count:
            return None
        if may_contain_other_keys:
            self._has_other_keys = True
        columns = {name: _coalesce_columns(table, keys) for name, keys in key_variants.items()}
        if not all(_is_valid_column(columns[field.name], field) for field in self._schema):
            return None
        if any(_may_contain_rounded_integer(text, name, columns[name]) for name in self._exact_columns):
            return None
        keys_with_nulls = [key_variants[name] for name, column in columns.items() if column.null_count]
        if (
            may_contain_other_keys
            and keys_with_nulls
            and _may_contain_unknown_variants(text, keys_with_nulls)
        ):
            return None
        return pa.RecordBatch.from_pydict(columns)


def _read_table(text: NDArray[np.uint8], key_schema: pa.Schema, other_keys: str) -> pa.Table | None:
    try:
        return pyarrow.json.read_json(
            pa.BufferReader(pa.py_buffer(text)),
            pyarrow.json.ReadOptions(use_threads=False, block_size=len(text) + 1),
            pyarrow.json.ParseOptions(explicit_schema=key_schema, unexpected_field_behavior=other_keys),
        )
    except pa.ArrowInvalid:
        return None


def _coalesce_columns(table: pa.Table, key_variants: tuple[str, ...]) -> pa.Array:
    arrays = [table.column(key).chunk(0) for key in key_variants]
    return pc.coalesce(*arrays) if len(arrays) > 1 else arrays[0]


def _is_valid_column(column: pa.Array, field: Field) -> bool:
    """Returns whether `column` meets the constraints of `field` that its Arrow type does not enforce."""
    if column.null_count and not field.nullable:
        return False
    if field.type is DataType.CHAR:
        return not pc.any(pc.not_equal(pc.binary_length(column), _ONE)).as_py()
    return field.type is not DataType.FLOAT32 or not pc.any(pc.is_inf(column)).as_py()


def _may_contain_unknown_variants(text: NDArray[np.uint8], keys: list[tuple[str, ...]]) -> bool:
    """Returns whether `text` may contain a JSON key that is an unknown case variant of one of `keys`.

    Each element of `keys` lists the known case variants of one key.
    """
    patterns = [pattern for key_variants in keys for pattern in _build_unknown_variant_patterns(key_variants)]
    return _contains_pattern(text, "|".join([_ESCAPED_KEY, *(rf'"{variant}"\s*:' for variant in patterns)]))


def _may_contain_rounded_integer(text: NDArray[np.uint8], name: str, column: pa.Array) -> bool:
    """Returns whether the float `column`, parsed from key `name` in `text`, may have a rounded integer."""
    if not len(find_large_floats(get_values(column))):
        return False
    key = re.escape(json.dumps(name, ensure_ascii=False))
    return _contains_pattern(text, rf"(?:(?i:{key})\s*:|{_ESCAPED_KEY})\s*-?\d{{8,}}\s*[,}}]")


def _contains_pattern(text: NDArray[np.uint8], pattern: str) -> bool:
    single_value = make_string_array(np.array([0, len(text)], np.int32), text).view(pa.string())
    return bool(pc.match_substring_regex(single_value, pattern)[0].as_py())


def _build_unknown_variant_patterns(known_variants: tuple[str, ...]) -> list[str]:
    """Returns regexes that together match every case variant of a key except `known_variants`.

    Each regex matches a prefix of a known variant, then one letter in a case that no known variant with that
    prefix has, then the remaining letters in any case.
    """
    patterns = []
    for key in known_variants:
        for index, letter in enumerate(key):
            prefix = key[:index] + letter.swapcase()
            if not any(other.startswith(prefix) for other in known_variants):
                patterns.append(f"{re.escape(prefix)}(?i:{re.escape(key[index + 1 :])})")
    return patterns
