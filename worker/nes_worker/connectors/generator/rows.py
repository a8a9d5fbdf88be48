"""Generates the rows of the Generator source. The values depend on the seed, but not on the batch sizes."""

from __future__ import annotations

import math
import secrets
import string
from collections import deque
from collections.abc import Iterator
from fractions import Fraction
from functools import cached_property
from typing import Any, assert_never

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray
from xxhash import xxh3_64_intdigest

from nes_core.connectors.generator import (
    BinomialField,
    GeneratedField,
    GeneratorSource,
    NormalField,
    RandomStringField,
    SequenceField,
    WordListField,
)
from nes_core.connectors.protocols import Context
from nes_core.options import make_option_error
from nes_core.system.globs import make_read_error
from nes_core.types import Field, Schema
from nes_worker.arrow import NUMPY_TYPES, NumpyArray, make_string_array, to_arrow
from nes_worker.batch import take_values
from nes_worker.connectors.restore import make_restore_error
from nes_worker.kernels.random_offsets import assign_random_offsets

_ALPHABET = np.frombuffer(f"{string.ascii_uppercase}{string.ascii_lowercase}{string.digits}+/".encode(), "u1")
_MAX_NUMBER_BYTES = 20


class RowGenerator:
    def __init__(self, options: GeneratorSource, context: Context) -> None:
        seed = secrets.randbits(32) if options.seed is None else options.seed
        self._fields = options.fields
        self._word_lists = {
            field.path: _read_word_list(field.path, context)
            for field in self._fields
            if isinstance(field, WordListField)
        }
        self._field_generators = [np.random.default_rng([seed, index]) for index in range(len(self._fields))]
        self._random_stream = _RandomStream(
            seed, [field for field in self._fields if isinstance(field, WordListField | RandomStringField)]
        )
        self.schema = Schema.from_fields(
            Field(str(index), field.type) for index, field in enumerate(self._fields)
        )
        self.max_row_bytes = sum(map(self._estimate_field_bytes, self._fields))
        """The approximate maximum size of a row as CSV."""
        self.generated_row_count = 0

    def generate_batch(self, row_count: int) -> pa.RecordBatch:
        random_values, row_offsets = self._random_stream.take_values(row_count)
        columns = []
        for field, generator in zip(self._fields, self._field_generators, strict=True):
            match field:
                case WordListField(path):
                    words = self._word_lists[path]
                    word_indices = random_values[next(row_offsets)].astype(np.int64) % len(words)
                    columns.append(take_values(words, word_indices))
                case RandomStringField():
                    columns.append(_generate_random_strings(field, random_values, next(row_offsets)))
                case SequenceField() | NormalField() | BinomialField():
                    values = _generate_numbers(field, generator, self.generated_row_count, row_count)
                    columns.append(to_arrow(values.astype(NUMPY_TYPES[field.type])))
                case _:
                    assert_never(field)
        self.generated_row_count += row_count
        return pa.RecordBatch.from_arrays(columns, names=self.schema.names)

    def snapshot_state(self) -> dict[str, Any]:
        return {
            "made": self.generated_row_count,
            "distributions": [generator.bit_generator.state for generator in self._field_generators],
            "draws": self._random_stream.snapshot_state(),
            "words": self._word_list_digests,
        }

    def restore_state(self, state: dict[str, Any]) -> None:
        """Restores `state`, a result of `snapshot_state`, whose generator states override the seed."""
        for path, digest in self._word_list_digests.items():
            if state["words"].get(path) != digest:
                raise make_restore_error(f"the word list {path}", "has changed since the checkpoint")
        self.generated_row_count = state["made"]
        for generator, generator_state in zip(self._field_generators, state["distributions"], strict=True):
            generator.bit_generator.state = generator_state
        self._random_stream.restore_state(state["draws"])

    @cached_property
    def _word_list_digests(self) -> dict[str, int]:
        return {
            path: xxh3_64_intdigest(b"\n".join(words.to_pylist())) for path, words in self._word_lists.items()
        }

    def _estimate_field_bytes(self, field: GeneratedField) -> int:
        match field:
            case WordListField(path):
                return max(map(len, self._word_lists[path].to_pylist())) + 1
            case RandomStringField():
                return field.max_length + 1
            case SequenceField() | NormalField() | BinomialField():
                return _MAX_NUMBER_BYTES
            case _:
                assert_never(field)


class _RandomStream:
    """The raw output of one MT19937 generator, which the string fields consume in row-major order."""

    def __init__(self, seed: int, fields: list[WordListField | RandomStringField]) -> None:
        lengths = [
            (field.min_length, field.max_length) if isinstance(field, RandomStringField) else (0, 0)
            for field in fields
        ]
        self._min_lengths = np.array([min_length for min_length, _ in lengths], np.int64)
        self._length_counts = np.array(
            [max_length - min_length + 1 for min_length, max_length in lengths], np.int64
        )
        self._max_values_per_row = sum(1 + max_length for _, max_length in lengths)
        self._generator = np.random.RandomState(seed)
        self._unused_values = np.empty(0, np.uint32)
        self._generated_count = 0
        self._saved_states: deque[tuple[int, dict[str, Any]]] = deque()
        """Pairs of the generated value count and the MT19937 state, recorded by `snapshot_state`.

        The first pair is at or before the start of `_unused_values`.
        """

    def snapshot_state(self) -> dict[str, Any] | None:
        """Returns an MT19937 state and the number of values consumed since, or None without string fields.

        The unused values are not stored, because they may take megabytes.
        """
        if not self._max_values_per_row:
            return None
        saved_states, used_count = self._saved_states, self._generated_count - len(self._unused_values)
        if not saved_states or saved_states[-1][0] < self._generated_count:
            state = self._generator.get_state(legacy=False)["state"]
            saved_states.append((self._generated_count, {"key": state["key"].tolist(), "pos": state["pos"]}))
        while len(saved_states) > 1 and saved_states[1][0] <= used_count:
            saved_states.popleft()
        return {"twister": saved_states[0][1], "used": used_count - saved_states[0][0]}

    def restore_state(self, state: dict[str, Any] | None) -> None:
        if state:
            self._generator.set_state({"bit_generator": "MT19937", "state": state["twister"]})
            self._generate_values(state["used"])

    def _generate_values(self, count: int) -> NDArray[np.uint32]:
        self._generated_count += count
        return self._generator.randint(1 << 32, size=count, dtype=np.uint32)

    def take_values(self, row_count: int) -> tuple[NDArray[np.uint32], Iterator[NDArray[np.int64]]]:
        """Consumes the random values for `row_count` rows.

        Returns the values, and an iterator that yields, per field, the index of each row's first value.
        """
        missing_count = max(row_count * self._max_values_per_row - len(self._unused_values), 0)
        random_values = np.concatenate([self._unused_values, self._generate_values(missing_count)])
        row_offsets = np.empty((len(self._min_lengths), row_count), np.int64)
        if self._max_values_per_row:
            used_count = assign_random_offsets(
                random_values, self._min_lengths, self._length_counts, row_offsets
            )
            self._unused_values = random_values[used_count:]
        return random_values, iter(row_offsets)


def _read_word_list(path: str, context: Context) -> pa.Array:
    try:
        text = context.resolve_path(path).read_text(encoding="utf-8-sig")
    except OSError as error:
        raise make_read_error(path, error) from None
    except UnicodeDecodeError:
        raise make_option_error(f"the word list {path} is not UTF-8 text") from None
    words = [line for line in text.split("\n") if line]
    if not words:
        raise make_option_error(f"the word list {path} is empty")
    return pa.array(words, pa.binary())


def _generate_random_strings(
    field: RandomStringField, random_values: NDArray[np.uint32], row_offsets: NDArray[np.int64]
) -> pa.Array:
    lengths = field.min_length + random_values[row_offsets] % (field.max_length - field.min_length + 1)
    offsets = np.zeros(len(row_offsets) + 1, np.int32)
    np.cumsum(lengths, out=offsets[1:])
    value_indices = np.repeat(row_offsets + 1 - offsets[:-1], lengths) + np.arange(offsets[-1])
    return make_string_array(offsets, _ALPHABET[random_values[value_indices] % len(_ALPHABET)])


def _generate_numbers(
    field: SequenceField | NormalField | BinomialField,
    generator: np.random.Generator,
    first_row_index: int,
    row_count: int,
) -> NumpyArray:
    match field:
        case NormalField():
            return generator.normal(field.mean, field.standard_deviation, row_count)
        case BinomialField():
            return generator.binomial(field.trial_count, field.probability, row_count)
        case SequenceField():
            return _compute_sequence(field, first_row_index, first_row_index + row_count)
        case _:
            assert_never(field)


def _compute_sequence(field: SequenceField, start_index: int, end_index: int) -> NumpyArray:
    """Returns the values of `field` for the rows from `start_index` up to, but excluding, `end_index`."""
    last_step = end_index if field.step_count is None else min(field.step_count, end_index)
    steps = np.minimum(np.arange(start_index, end_index, dtype=np.uint64), last_step)
    if field.type.is_float:
        return _compute_float_sequence(field, steps)
    return _compute_integer_sequence(field, steps, last_step)


def _compute_integer_sequence(field: SequenceField, steps: NumpyArray, last_step: int) -> NumpyArray:
    values = steps * np.uint64(int(field.step)) + np.uint64(int(field.start) % (1 << 64))
    maximum = field.type.value_range[1]
    if field.start + last_step * field.step > maximum:
        values[steps == last_step] = maximum
    return values


def _compute_float_sequence(field: SequenceField, steps: NumpyArray) -> NumpyArray:
    """Returns `field.start + steps * field.step`.

    Uses scaled integers if they are exact in a float, so that 3 steps of 0.1 give 0.3.
    """
    scale = math.lcm(field.start.denominator, field.step.denominator)
    if max(abs(field.start), abs(field.end), field.step, Fraction(1)) * scale >= 1 << 53:
        scale = 1
    return (float(field.start * scale) + steps * float(field.step * scale)) / scale
