"""A vectorized copy for kernels whose buffers are padded."""

from __future__ import annotations

from nes_worker.kernels.intrinsics import copy_32_bytes
from nes_worker.kernels.jit import ByteArray, MutByteArray, inline


@inline
def copy_bytes(output: MutByteArray, offset: int, data: ByteArray, start: int, stop: int) -> int:
    """Copies `data[start:stop]` to `output` at `offset`, and returns the end offset in `output`.

    Both `data` and `output` need 32 bytes of padding, because the copy may overrun each range by that much.
    """
    copy_32_bytes(output, offset, data, start)
    copied_bytes = 32
    while copied_bytes < stop - start:
        copy_32_bytes(output, offset + copied_bytes, data, start + copied_bytes)
        copied_bytes += 32
    return offset + stop - start
