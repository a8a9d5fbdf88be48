"""String functions. They count UTF-8 characters, and preserve bytes that are not valid UTF-8."""

from __future__ import annotations

from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from nes_core.errors import Code, NesError
from nes_core.expressions import Call, Literal
from nes_core.types import DataType
from nes_worker.arrow import (
    NumpyArray,
    check_string_bytes,
    get_string_buffers,
    get_string_bytes,
    get_validity,
    get_values,
    make_string_array,
    to_arrow,
)
from nes_worker.batch import Batch
from nes_worker.expressions.compiler import (
    Evaluator,
    ExpressionCompiler,
    FunctionBuilder,
    wrap_array_function,
)
from nes_worker.expressions.operands import (
    allocate_string_buffers,
    broadcast_operand,
    combine_validity,
    find_first_row,
    format_row_value,
    get_operand_buffers,
)
from nes_worker.kernels import base64
from nes_worker.kernels import strings as kernels

_BINARY, _STRING = pa.binary(), pa.string()
_EMPTY_SEPARATOR = pa.scalar(b"", _BINARY)
_NO_ESCAPE = -1
_MAX_POSITION = 1 << 61


def count_octets(strings: pa.Array) -> pa.Array:
    return pc.binary_length(strings).cast(pa.uint64(), safe=False)


def count_characters(strings: pa.Array) -> pa.Array:
    return pc.utf8_length(strings.view(_STRING)).cast(pa.uint64(), safe=False)


def build_concat(call: Call, compiler: ExpressionCompiler) -> Evaluator:
    operands = compiler.compile_operands(call.args)

    def evaluate_batch(batch: Batch) -> pa.Array:
        arguments = [operand(batch) for operand in operands]
        repeat_counts = [batch.num_rows if isinstance(argument, pa.Scalar) else 1 for argument in arguments]
        check_string_bytes(
            sum(
                repeat_count * get_string_bytes(get_operand_buffers(argument)[0])
                for repeat_count, argument in zip(repeat_counts, arguments, strict=True)
            )
        )
        return pc.binary_join_element_wise(*arguments, _EMPTY_SEPARATOR)

    return evaluate_batch


def make_case_conversion_builder(name: str) -> FunctionBuilder:
    """Returns the builder of the case conversion `name`, which is "lower" or "upper".

    In a string that is not valid UTF-8, only ASCII letters are converted.
    """
    ascii_kernel, utf8_kernel = pc.get_function(f"ascii_{name}"), pc.get_function(f"utf8_{name}")

    def convert_case(strings: pa.Array) -> pa.Array:
        offsets, data = get_string_buffers(strings)
        ascii_result = ascii_kernel.call([strings.view(_STRING)]).view(_BINARY)
        if data[offsets[0] : offsets[-1]].max(initial=0) < 0x80:
            return ascii_result
        is_utf8 = np.empty(len(strings), np.bool_)
        kernels.validate_utf8(offsets, data, is_utf8)
        valid = get_validity(strings)
        utf8_strings = make_string_array(offsets, data, is_utf8 if valid is None else is_utf8 & valid)
        return pc.coalesce(utf8_kernel.call([utf8_strings.view(_STRING)]).view(_BINARY), ascii_result)

    return wrap_array_function(convert_case)


def make_trim_builder(*, left: bool, right: bool) -> FunctionBuilder:
    def build_evaluator(call: Call, compiler: ExpressionCompiler) -> Evaluator:
        evaluate_strings = compiler.compile_array(call.args[0])
        evaluate_characters = compiler.compile_operand((*call.args, Literal(b" ", DataType.VARSIZED))[1])

        def evaluate_batch(batch: Batch) -> pa.Array:
            strings, character_sets = evaluate_strings(batch), evaluate_characters(batch)
            offsets, data = get_string_buffers(strings)
            result = allocate_string_buffers(len(strings), get_string_bytes(offsets))
            kernels.trim_strings(offsets, data, *get_operand_buffers(character_sets), left, right, *result)
            return make_string_array(*result, combine_validity(len(strings), strings, character_sets))

        return evaluate_batch

    return build_evaluator


def build_substring(call: Call, compiler: ExpressionCompiler) -> Evaluator:
    evaluate_strings = compiler.compile_array(call.args[0])
    default_length = Literal(_MAX_POSITION, DataType.INT64)
    evaluate_position, evaluate_length = (
        compiler.compile_operand(arg) for arg in (*call.args, default_length)[1:3]
    )

    def evaluate_batch(batch: Batch) -> pa.Array:
        strings = evaluate_strings(batch)
        positions = evaluate_position(batch)
        lengths = evaluate_length(batch)
        offsets, data = get_string_buffers(strings)
        result = allocate_string_buffers(len(strings), get_string_bytes(offsets))
        kernels.extract_substrings(
            offsets, data, _clamp_positions(positions), _clamp_positions(lengths), *result
        )
        return make_string_array(*result, combine_validity(len(strings), strings, positions, lengths))

    return evaluate_batch


def _clamp_positions(integers: pa.Array | pa.Scalar) -> NumpyArray:
    """Returns `integers` as int64, clamped to ±`_MAX_POSITION` so that position + length cannot overflow."""
    values = get_values(broadcast_operand(integers, 1))
    return np.clip(values, -_MAX_POSITION, _MAX_POSITION).astype(np.int64, copy=False)


def build_like(call: Call, compiler: ExpressionCompiler) -> Evaluator:
    evaluate_strings = compiler.compile_array(call.args[0])
    evaluate_pattern = compiler.compile_operand(call.args[1])
    match call.args[2:]:
        case [Literal(bytes(character))] if character:
            escape = character[0]
        case _:
            escape = _NO_ESCAPE

    def evaluate_batch(batch: Batch) -> pa.Array:
        strings, patterns = evaluate_strings(batch), evaluate_pattern(batch)
        matches = np.empty(len(strings), np.bool_)
        kernels.match_like_pattern(
            *get_string_buffers(strings), *get_operand_buffers(patterns), escape, matches
        )
        return to_arrow(matches, combine_validity(len(strings), strings, patterns))

    return evaluate_batch


def build_ilike(call: Call, compiler: ExpressionCompiler) -> Evaluator:
    lowercase_args = tuple(
        compiler.fold_constants(Call("LOWER", (arg,), arg.type, arg.nullable)) for arg in call.args
    )
    return build_like(replace(call, args=lowercase_args), compiler)


def encode_base64_strings(strings: pa.Array) -> pa.Array:
    offsets, data = get_string_buffers(strings)
    result = allocate_string_buffers(len(strings), (get_string_bytes(offsets) + 2 * len(strings)) // 3 * 4)
    base64.encode_base64(offsets, data, *result)
    return make_string_array(*result, get_validity(strings))


def decode_base64_strings(strings: pa.Array) -> pa.Array:
    offsets, data = get_string_buffers(strings)
    result = allocate_string_buffers(len(strings), get_string_bytes(offsets) // 4 * 3)
    is_malformed, valid = np.empty(len(strings), np.bool_), get_validity(strings)
    base64.decode_base64(offsets, data, *result, is_malformed)
    if (row := find_first_row(is_malformed, valid)) is not None:
        raise NesError(
            Code.FormattingError, f"{format_row_value(strings, row)} is not standard, padded base64"
        )
    return make_string_array(*result, valid)
