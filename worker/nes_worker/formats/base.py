"""The interfaces of input decoding.

A reader thread calls a `DecodeTaskReader`, which reads one split sequentially and returns a `DecodeTask` for
each block or batch. Compute threads run these tasks in parallel. For CSV and JSON, a task passes one `Block`
to the `Decoder` of the format.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, Protocol, TypeAlias

import numpy as np
from numpy.typing import NDArray

from nes_worker.batch import Batch, DeadLetter

PADDING = 64
"""The number of extra bytes on each side of a block, so that kernels may load 64-bit words past its ends."""

CARRIAGE_RETURN_HINT = (
    r"; if lines end in a bare carriage return, set '\r' AS INPUT_FORMATTER.TUPLE_DELIMITER"
)

DecodeTask: TypeAlias = Callable[[], Batch | None]
"""A function that decodes one batch of a split on any thread, or returns None if there was no record."""


@dataclass(frozen=True, slots=True)
class Block:
    """A byte range of complete records, without a byte-order mark. It ends with a record delimiter."""

    data: NDArray[np.uint8]
    start: int
    stop: int
    """The end offset of the records `data[start:stop]`, which have at least `PADDING` bytes on each side."""
    first_line: int
    """The 1-based line number of `data[start]` in the split."""
    line_count: int
    """An upper bound on the number of records."""
    delimiter_count: int
    """An upper bound on the number of field and record delimiters."""
    delimiter_bitmap: NDArray[np.int64]
    """One bit for each byte of `data[bitmap_offset:]`, which is set for field and record delimiters."""
    bitmap_offset: int


class DecodeErrorReporter(Protocol):
    """Receives the counters and the dead letters of input decoding. Implementations are thread-safe."""

    def add(self, counter: str, amount: int) -> None:
        """Adds `amount` to the counter named `counter`.

        The names are `bytes_in`, `skipped_records`, `nulled_values` and `unfinished_records`.
        """

    def write_dead_letters(self, dead_letters: Iterable[DeadLetter]) -> None:
        """Writes `dead_letters` to the dead-letter file, or leaves them unconsumed if there is no file."""


class Decoder(Protocol):
    """Decodes the blocks of one split of a text format."""

    def read_header(self, block: Block) -> Block:
        """Parses the header of the split's first `block`, if any, and returns `block` without the header.

        This method is called before the first `decode`.
        """

    def snapshot_state(self) -> Any:
        """Returns the state that `read_header` derived, as a JSON value."""

    def restore_state(self, state: Any) -> None:
        """Restores `state`, a result of `snapshot_state`. This call replaces the call of `read_header`."""

    def decode(self, block: Block) -> Batch:
        """Returns the rows of `block`. Compute threads call this method concurrently.

        Malformed input raises `NesError` either in this call or when the affected column is first read.
        """


class DecodeTaskReader(Protocol):
    """Divides one split into tasks that can be decoded in parallel."""

    def read_task(self, size: int) -> DecodeTask | None:
        """Reads about `size` bytes and returns the task that decodes them, or None at end of input."""

    def snapshot_state(self) -> Any:
        """Returns the unconsumed buffered bytes and the decoder's state, as a JSON value."""

    def restore_state(self, state: Any) -> None:
        """Restores `state`, a result of `snapshot_state`, before the first `read_task`.

        The split must be positioned at the offset that it had when the snapshot was created.
        """
