"""The interface between the engine and a connector.

A connector is an options dataclass. The planner only parses the options, and a worker also imports the
callable in their `runtime` attribute. Commands that run no query therefore import no client library.

A source opens one reader per split, such as a file or a partition. Connectors in other packages implement or
use the methods and attributes here, and raise `Interrupted`, so those names are stable.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence, Set
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Protocol, TypeAlias, runtime_checkable

from nes_core.connectors.formats import InputFormat, OutputFormat
from nes_core.options import option
from nes_core.types import Schema

if TYPE_CHECKING:
    import pyarrow as pa


class _BaseReader(Protocol):
    @property
    def live(self) -> bool:
        """Whether a read may block on an external system. A blocking reader runs on a dedicated thread."""

    def close(self) -> None:
        """Releases the reader and unblocks a pending read. Thread-safe and idempotent."""


class Reader(_BaseReader, Protocol):
    """Reads a byte stream, which the engine splits into records."""

    def read_into(self, buffer: memoryview) -> int:
        """Reads into the start of `buffer`, and returns the byte count, or 0 at the end of the stream.

        The bytes of one call become one block, so a blocking reader accumulates bytes for its flush interval.
        Raises `Interrupted` at a discontinuity.
        """


class Interrupted(Exception):
    """Signals a discontinuity in a byte stream, such as a reconnect or a file rotation.

    The query is not cancelled: the engine drops and counts the incomplete record, expects a new header, and
    continues reading.
    """


@runtime_checkable
class MessageReader(_BaseReader, Protocol):
    """Reads a stream of messages, each of which contains complete records."""

    def read_messages(self, size: int) -> Sequence[bytes]:
        """Returns the next messages, up to about `size` bytes in total. An empty result ends the stream."""


class RecordBatchLike(Protocol):
    """The subset of the `pyarrow.RecordBatch` interface that the engine uses."""

    @property
    def schema(self) -> pa.Schema: ...

    @property
    def num_rows(self) -> int: ...

    @property
    def nbytes(self) -> int: ...

    def column(self, index: int, /) -> pa.Array:
        """Returns the column at `index`.

        Called on compute threads, and only for the columns that the query uses, so an implementation should
        defer decoding to this method.
        """


@runtime_checkable
class BatchReader(_BaseReader, Protocol):
    """Reads Arrow batches, whose columns the engine matches by name and converts to the declared types."""

    def read_batch(self, size: int) -> RecordBatchLike | None:
        """Returns the next batch, or None at the end of the stream. `size` is its target size in bytes."""


SplitReader: TypeAlias = Reader | MessageReader | BatchReader
SplitReaders: TypeAlias = SplitReader | Mapping[str, SplitReader]
"""A single reader, or one reader per split name. Each split has its own watermark."""


@runtime_checkable
class Checkpointable(Protocol):
    """A reader or writer that can be restored from a checkpoint. See `RestoreContext`."""

    def position(self) -> Any:
        """Returns a JSON value that identifies all data that has been read, or written and flushed.

        Called on the reading or writing thread: before the first read, and after every read if checkpoints
        are enabled.
        """


@runtime_checkable
class OffsetCommitter(Checkpointable, Protocol):
    """A reader that acknowledges processed data to its external system."""

    def commit(self, position: Any) -> None:
        """Acknowledges all data up to `position`. Thread-safe, non-blocking, and valid after `close`."""


class Writer(Protocol):
    """The runtime of an open sink."""

    def encode(self, batch: pa.RecordBatch) -> Any:
        """Serializes `batch` for `write`. Called concurrently on compute threads, and must not block."""

    def write(self, encoded: Any) -> None:
        """Writes `encoded`, a result of `encode`. Called on one thread in stream order, and may block."""

    def close(self) -> None:
        """Flushes and releases the writer. Idempotent. Called on the writing thread, even after a failure."""


@runtime_checkable
class Flushable(Protocol):
    """A writer whose `write` may return before the rows are durable."""

    def flush(self) -> None:
        """Blocks until all written rows are durable or acknowledged. Called on the writing thread."""


@runtime_checkable
class InterruptibleWriter(Writer, Flushable, Protocol):
    """A writer whose methods may block indefinitely on an external system. Its constructor must not."""

    def interrupt(self) -> None:
        """Unblocks pending and future calls on this writer when the query is stopping. Thread-safe."""


@dataclass(frozen=True)
class RestoreContext:
    """The checkpoint state that a connector receives if its query has checkpoints enabled."""

    job: str
    """An identifier that is unique to this connector and stable across all attempts of the query."""
    positions: Mapping[str, Any] | None = None
    """The saved positions by split name, or None in the first attempt.

    The split name of a writer or a single reader is "". A connector whose input or output has changed since
    the checkpoint raises error 5100 and modifies nothing.
    """
    request_checkpoint: Callable[[], None] = lambda: None
    """Requests an early checkpoint, for a source that needs a `commit` to make progress. Thread-safe."""


@dataclass(frozen=True)
class Context:
    """The environment that a worker passes to a connector's runtime."""

    schema: Schema
    resolve_path: Callable[[str], Path]
    """Maps a path in a query to a local path. Raises if the worker's path policy denies the client access."""
    output_format: OutputFormat | None = None
    """The OUTPUT_FORMATTER options of a sink, or None for a source."""
    input_format: InputFormat = field(default_factory=InputFormat)
    """The INPUT_FORMATTER options, for a source."""
    count: Callable[[str, int], None] = lambda counter, amount: None
    """Adds `amount` to the query's metric `counter`, as in `count("reconnects", 1)`. Thread-safe."""
    resumption: RestoreContext | None = None
    """The checkpoint state of the connector, or None if the query has checkpoints disabled."""
    required_columns: Set[str] | None = None
    """The names of the columns that count towards a `BatchReader`'s batch size, or None for all.

    A batch must contain the other columns too.
    """
    is_embedded: bool = False
    """Whether the worker runs in the client's process, and so shares its standard input."""


@dataclass(frozen=True, kw_only=True)
class SourceOptions:
    """The base class of a source connector's SOURCE.* options."""

    runtime: ClassVar[str]
    """The `module:name` of a callable with the signature `(options, context) -> SplitReaders`."""

    max_inflight_buffers: int = option(0, minimum=0)
    """The maximum number of blocks in flight per reader, or 0 for the worker's default."""

    @property
    def live(self) -> bool:
        """Whether the source may be idle or unbounded."""
        return True

    @property
    def may_have_splits(self) -> bool:
        """Whether the source may open several splits. Their watermarks are then generated on its worker."""
        return True

    @property
    def path(self) -> str | None:
        """The input file, whose extension implies the format, or None if the source reads no file."""
        return None

    @classmethod
    def relocate(cls, options: Mapping[str, str], move: Callable[[str], str]) -> dict[str, str]:
        """Returns a copy of the unparsed `options` in which each input path is replaced by `move(path)`."""
        return dict(options)


@dataclass(frozen=True, kw_only=True)
class SinkOptions:
    """The base class of a sink connector's SINK.* options."""

    runtime: ClassVar[str]
    """The `module:name` of a callable with the signature `(options, context) -> Writer`."""

    @property
    def path(self) -> str | None:
        """The output file, or None if the sink writes no file."""
        return None
