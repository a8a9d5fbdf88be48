"""Encodes and decodes base64 with the standard alphabet, with padding and without line breaks."""

from __future__ import annotations

import string

import numpy as np

from nes_worker.kernels.jit import ByteArray, Int32Array, MutBoolArray, MutByteArray, MutInt32Array, kernel

_ALPHABET = np.frombuffer(
    f"{string.ascii_uppercase}{string.ascii_lowercase}{string.digits}+/".encode(), np.uint8
)
_SEXTET_BY_BYTE = np.full(256, -1, np.int64)
_SEXTET_BY_BYTE[_ALPHABET] = np.arange(64)
_PAD = ord("=")


@kernel
def encode_base64(
    offsets: Int32Array, data: ByteArray, output_offsets: MutInt32Array, output_data: MutByteArray
) -> None:
    output_offset = 0
    for row in range(len(offsets) - 1):
        end = offsets[row + 1]
        for offset in range(offsets[row], end, 3):
            group = 0
            for byte_index in range(3):
                group = group << 8 | (data[offset + byte_index] if offset + byte_index < end else 0)
            for sextet_index in range(4):
                output_data[output_offset + sextet_index] = (
                    _ALPHABET[group >> 18 - 6 * sextet_index & 63] if offset + sextet_index <= end else _PAD
                )
            output_offset += 4
        output_offsets[row + 1] = output_offset


@kernel
def decode_base64(
    offsets: Int32Array,
    data: ByteArray,
    output_offsets: MutInt32Array,
    output_data: MutByteArray,
    is_malformed: MutBoolArray,
) -> None:
    """Decodes each string in `offsets` and `data` into `output_offsets` and `output_data`.

    Sets `is_malformed[row]` to whether the string is invalid base64.
    """
    output_offset = 0
    for row in range(len(is_malformed)):
        start, end = offsets[row], offsets[row + 1]
        is_malformed[row] = (end - start) % 4 != 0
        if end > start and not is_malformed[row]:
            padding = 0 if data[end - 1] != _PAD else 1 if data[end - 2] != _PAD else 2
            combined_groups = 0
            for offset in range(start, end, 4):
                group = 0
                for sextet_index in range(offset, offset + 4):
                    group = group << 6 | (
                        _SEXTET_BY_BYTE[data[sextet_index]] if sextet_index < end - padding else 0
                    )
                # A byte outside the alphabet makes the group negative.
                combined_groups |= group
                for byte_index in range(3):
                    output_data[output_offset + byte_index] = group >> 16 - 8 * byte_index & 255
                output_offset += 3
            output_offset -= padding
            is_malformed[row] = combined_groups < 0
        output_offsets[row + 1] = output_offset
