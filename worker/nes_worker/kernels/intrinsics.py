"""Machine operations that Numba lacks, as portable LLVM instructions. Only kernels can call them.

A word is a little-endian int64. With NUMBA_BOUNDSCHECK=1, the loads and stores also check their bounds.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numba
from llvmlite import ir
from numba.core import cgutils
from numba.extending import intrinsic

_BIT, _BYTE, _INT32, _WORD, _INT128 = (ir.IntType(bits) for bits in (1, 8, 32, 64, 128))
_BYTES_64 = ir.VectorType(_BYTE, 64)
_BYTES_32 = ir.VectorType(_BYTE, 32)
_WORD_TYPE = numba.int64

CodeGenerator = Callable[..., Any]


def _make_unary_intrinsic(result_type: Any, operand_type: Any, generate_code: CodeGenerator) -> Any:
    def resolve_signature(typing_context: Any, value: Any) -> Any:
        return result_type(operand_type), lambda context, builder, signature, args: generate_code(
            builder, *args
        )

    return intrinsic(resolve_signature)


def _make_binary_intrinsic(result_type: Any, generate_code: CodeGenerator) -> Any:
    def resolve_signature(typing_context: Any, left: Any, right: Any) -> Any:
        return result_type(_WORD_TYPE, _WORD_TYPE), lambda context, builder, signature, args: generate_code(
            builder, *args
        )

    return intrinsic(resolve_signature)


def _multiply_high(builder: Any, left: Any, right: Any) -> Any:
    product = builder.mul(builder.zext(left, _INT128), builder.zext(right, _INT128))
    return builder.trunc(builder.lshr(product, _INT128(64)), _WORD)


to_int64: Callable[[Any], int] = _make_unary_intrinsic(_WORD_TYPE, _WORD_TYPE, lambda b, word: word)
"""Converts any integer or boolean to int64. Numba's `int` preserves an unsigned type, which propagates."""

to_unsigned_index: Callable[[Any], int] = _make_unary_intrinsic(
    numba.uint64, _WORD_TYPE, lambda b, word: word
)
"""Converts a non-negative index to uint64, so that Numba omits its wraparound check for negative indices."""

trailing_zeros: Callable[[int], int] = _make_unary_intrinsic(
    _WORD_TYPE, _WORD_TYPE, lambda b, word: b.cttz(word, _BIT(0))
)
leading_zeros: Callable[[int], int] = _make_unary_intrinsic(
    _WORD_TYPE, _WORD_TYPE, lambda b, word: b.ctlz(word, _BIT(0))
)
count_ones: Callable[[int], int] = _make_unary_intrinsic(
    _WORD_TYPE, _WORD_TYPE, lambda b, word: b.ctpop(word)
)
float_to_bits: Callable[[float], int] = _make_unary_intrinsic(
    _WORD_TYPE, numba.float64, lambda b, x: b.bitcast(x, _WORD)
)
bits_to_float: Callable[[int], float] = _make_unary_intrinsic(
    numba.float64, _WORD_TYPE, lambda b, word: b.bitcast(word, ir.DoubleType())
)

# The following four intrinsics interpret their operands as unsigned.
logical_shift_right: Callable[[int, int], int] = _make_binary_intrinsic(
    _WORD_TYPE, lambda b, word, count: b.lshr(word, count)
)
unsigned_less_than: Callable[[int, int], bool] = _make_binary_intrinsic(
    numba.boolean, lambda b, x, y: b.icmp_unsigned("<", x, y)
)
unsigned_divide: Callable[[int, int], int] = _make_binary_intrinsic(_WORD_TYPE, lambda b, x, y: b.udiv(x, y))
multiply_high: Callable[[int, int], int] = _make_binary_intrinsic(_WORD_TYPE, _multiply_high)

# Numba's own + and - let LLVM assume that they never overflow.
wrapping_add: Callable[[int, int], int] = _make_binary_intrinsic(_WORD_TYPE, lambda b, x, y: b.add(x, y))
wrapping_subtract: Callable[[int, int], int] = _make_binary_intrinsic(_WORD_TYPE, lambda b, x, y: b.sub(x, y))
wrapping_multiply: Callable[[int, int], int] = _make_binary_intrinsic(_WORD_TYPE, lambda b, x, y: b.mul(x, y))


def _get_element_pointer(
    context: Any, builder: Any, array_type: Any, array: Any, offset: Any, pointee_type: Any, size: int
) -> Any:
    """Emits LLVM instructions for a `pointee_type` pointer to `array[offset]`, and returns the pointer.

    With NUMBA_BOUNDSCHECK=1, also emits a bounds check for `size` elements, unless `size` is 0.
    """
    view = context.make_array(array_type)(context, builder, array)
    if numba.config.BOUNDSCHECK and size:
        for index in (offset, builder.add(offset, _WORD(size - 1))):
            cgutils.do_boundscheck(context, builder, index, view.nitems)
    return builder.bitcast(builder.gep(view.data, [offset]), pointee_type.as_pointer())


def _load_word(typing_context: Any, data: Any, offset: Any) -> Any:
    def generate_code(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.load(_get_element_pointer(context, builder, data, args[0], args[1], _WORD, 8), align=1)

    return _WORD_TYPE(data, _WORD_TYPE), generate_code


def _store_word(typing_context: Any, data: Any, offset: Any, word: Any) -> Any:
    def generate_code(context: Any, builder: Any, signature: Any, args: Any) -> None:
        builder.store(
            args[2], _get_element_pointer(context, builder, data, args[0], args[1], _WORD, 8), align=1
        )

    return numba.void(data, _WORD_TYPE, _WORD_TYPE), generate_code


def _copy_32_bytes(typing_context: Any, target: Any, target_offset: Any, source: Any, offset: Any) -> Any:
    def generate_code(context: Any, builder: Any, signature: Any, args: Any) -> None:
        vector = builder.load(
            _get_element_pointer(context, builder, source, args[2], args[3], _BYTES_32, 32), align=1
        )
        builder.store(
            vector, _get_element_pointer(context, builder, target, args[0], args[1], _BYTES_32, 32), align=1
        )

    return numba.void(target, _WORD_TYPE, source, _WORD_TYPE), generate_code


def _make_comparison_intrinsic(comparison: str) -> Any:
    def resolve_signature(typing_context: Any, data: Any, offset: Any, byte: Any) -> Any:
        def generate_code(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            vector = builder.load(
                _get_element_pointer(context, builder, data, args[0], args[1], _BYTES_64, 64), align=1
            )
            first = builder.insert_element(_BYTES_64(ir.Undefined), builder.trunc(args[2], _BYTE), _INT32(0))
            broadcast = builder.shuffle_vector(first, first, ir.VectorType(_INT32, 64)(None))
            return builder.bitcast(builder.icmp_unsigned(comparison, vector, broadcast), _WORD)

        return _WORD_TYPE(data, _WORD_TYPE, _WORD_TYPE), generate_code

    return intrinsic(resolve_signature)


def _prefetch_element(typing_context: Any, array: Any, offset: Any) -> Any:
    def generate_code(context: Any, builder: Any, signature: Any, args: Any) -> None:
        address = _get_element_pointer(context, builder, array, args[0], args[1], _BYTE, 0)
        function_type = ir.FunctionType(ir.VoidType(), [address.type, _INT32, _INT32, _INT32])
        function = cgutils.get_or_insert_function(builder.module, function_type, "llvm.prefetch.p0")
        builder.call(function, [address, _INT32(0), _INT32(3), _INT32(1)])

    return numba.void(array, _WORD_TYPE), generate_code


def _allocate_tile(typing_context: Any) -> Any:
    array_type = numba.types.Array(_WORD_TYPE, 1, "C")

    def generate_code(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        array = context.make_array(array_type)(context, builder)
        stack_buffer = cgutils.alloca_once(builder, _WORD, TILE_SIZE)
        stack_buffer.align = 64
        context.populate_array(
            array, data=stack_buffer, shape=[_WORD(TILE_SIZE)], strides=[_WORD(8)], itemsize=8, meminfo=None
        )
        return array._getvalue()

    return array_type(), generate_code


TILE_SIZE = 256
"""The number of rows per tile in a kernel with loop tiling. A tile's data fits in the L1 cache."""

allocate_tile: Callable[[], Any] = intrinsic(_allocate_tile)
"""`allocate_tile()` returns an uninitialized array of `TILE_SIZE` words on the kernel's stack."""

load_word: Callable[[Any, int], int] = intrinsic(_load_word)
"""`load_word(data, offset)` returns the eight bytes at `data[offset]` as a word."""

store_word: Callable[[Any, int, int], None] = intrinsic(_store_word)
"""`store_word(data, offset, word)` writes the eight bytes of `word` at `data[offset]`."""

copy_32_bytes: Callable[[Any, int, Any, int], None] = intrinsic(_copy_32_bytes)
"""`copy_32_bytes(target, target_offset, source, offset)` copies 32 bytes from `source` to `target`."""

equal_mask_64: Callable[[Any, int, int], int] = _make_comparison_intrinsic("==")
"""`equal_mask_64(data, offset, byte)` returns a mask whose bit i is `data[offset + i] == byte`."""

less_than_mask_64: Callable[[Any, int, int], int] = _make_comparison_intrinsic("<")
"""`less_than_mask_64(data, offset, byte)` returns a mask whose bit i is `data[offset + i] < byte`."""

prefetch: Callable[[Any, int], None] = intrinsic(_prefetch_element)
"""`prefetch(array, offset)` prefetches element `offset` of the flattened `array`. Any `offset` is safe."""
