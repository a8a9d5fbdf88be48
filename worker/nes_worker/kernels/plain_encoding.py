"""Scans strings in Parquet's PLAIN encoding, where a four-byte length precedes each value."""

from __future__ import annotations

from nes_worker.kernels.intrinsics import to_int64
from nes_worker.kernels.jit import ByteArray, kernel


@kernel
def find_max_length(page: ByteArray) -> int:
    max_length = offset = 0
    while offset + 4 <= len(page):
        length = 0
        for index in range(4):
            length |= to_int64(page[offset + index]) << 8 * index
        max_length = max(max_length, length)
        offset += 4 + length
    return max_length
