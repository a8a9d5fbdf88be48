"""Defines `NesError`, the exception for every user-visible failure, and its stable error codes."""

from __future__ import annotations

import difflib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from enum import IntEnum

_MAX_VALUE_LENGTH = 80


class Code(IntEnum):
    """The error codes. Numbers and names match NebulaStream's, and a `.test` file may expect either."""

    InvalidConfigParameter = 1000
    CannotLoadConfig = 1001
    SLTUnexpectedToken = 1002
    InvalidQuerySyntax = 2000
    CannotDeserialize = 2002
    CannotInferSchema = 2003
    FieldNotFound = 2004
    FieldAlreadyExists = 2005
    DifferentFieldTypeExpected = 2006
    CannotInferStamp = 2007
    UnsupportedQuery = 2008
    InvalidIdentifier = 2009
    UnknownSourceType = 2017
    UnknownOperation = 2020
    InvalidStatement = 2029
    UnknownSourceName = 2030
    SourceAlreadyExists = 2031
    QueryCompilerError = 2032
    UnknownSinkName = 2033
    SinkAlreadyExists = 2034
    QueryAlreadyRegistered = 2035
    UnknownOutputFormatterType = 2036
    UnknownModelName = 2040
    ModelAlreadyExists = 2041
    CannotLoadModel = 2042
    PlacementFailure = 2300
    InvalidTopology = 2301
    UnknownWorker = 2302
    DistributedFailure = 2303
    BufferAllocationFailure = 3000
    CannotFormatMalformedStringValue = 3002
    CannotAllocateBuffer = 3003
    TuplesTooLargeForPipelineBufferSize = 3005
    InferenceRuntimeFailure = 3006
    ArithmeticalError = 3013
    WindowingError = 3014
    CannotFormatSourceData = 4000
    CannotOpenSource = 4002
    FormattingError = 4003
    CannotOpenSink = 4004
    QueryNotFound = 5000
    QueryStartFailed = 5002
    QueryStopFailed = 5003
    QueryStatusFailed = 5005
    CannotRestoreCheckpoint = 5100
    CannotWriteCheckpoint = 5101
    NotImplemented = 9003
    UnknownException = 9999
    TestException = 10000


@dataclass(frozen=True)
class SourceLocation:
    """A location in a user's file. `line` and `column` are 1-based; 0 means unknown."""

    file: str
    line: int = 0
    column: int = 0

    def __str__(self) -> str:
        return ":".join(str(part) for part in (self.file, self.line, self.column) if part)


class NesError(Exception):
    """An error with a stable `code`. All its fields are serialized from a worker to the client."""

    def __init__(
        self, code: Code, message: str, position: SourceLocation | None = None, worker: str | None = None
    ) -> None:
        super().__init__(code, message, position, worker)
        self.code = code
        self.message = message
        self.position = position
        self.worker = worker

    def __str__(self) -> str:
        location = f"{self.position}: " if self.position else ""
        worker = f" on {self.worker}" if self.worker else ""
        return f"{location}error {self.code.value} ({self.code.name}){worker}: {self.message}"

    def with_position(self, position: SourceLocation | None) -> NesError:
        """Returns a copy of this error with `position` set. An existing position takes precedence."""
        return NesError(self.code, self.message, self.position or position, self.worker)

    def with_worker(self, worker: str) -> NesError:
        """Returns a copy of this error with `worker` as its origin. An existing origin takes precedence."""
        return NesError(self.code, self.message, self.position, self.worker or worker)

    @staticmethod
    def from_exception(error: BaseException) -> NesError:
        """Returns `error` as a `NesError`. A `MemoryError` gets code 3003, and any other exception 9999."""
        if isinstance(error, NesError):
            return error
        if isinstance(error, MemoryError):
            return NesError(Code.CannotAllocateBuffer, "the machine is out of memory")
        return NesError(Code.UnknownException, f"internal error: {type(error).__name__}: {error}")


@contextmanager
def locate_errors(location: SourceLocation | None) -> Iterator[None]:
    """Sets `location` as the position of a `NesError` that the `with` block raises without a position."""
    try:
        yield
    except NesError as error:
        raise error.with_position(location) from error.__cause__


def find_closest_name(name: str, candidates: Iterable[str]) -> str | None:
    """Returns the case-insensitive closest match for `name` in `candidates`, or None if none is similar."""
    by_folded_name = {candidate.casefold(): candidate for candidate in candidates}
    matches = difflib.get_close_matches(name.casefold(), by_folded_name, n=1)
    return by_folded_name[matches[0]] if matches else None


def format_suggestion(name: str, candidates: Iterable[str]) -> str:
    """Returns a "did you mean" suffix with the closest match for `name` in `candidates`.

    Returns an empty string if no candidate is similar.
    """
    closest_name = find_closest_name(name, candidates)
    return "" if closest_name is None else f'; did you mean "{closest_name}"?'


def escape_unprintable(text: str) -> str:
    """Returns `text` with a backslash escape for each character that fails `str.isprintable`."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def format_value_for_error(value: str | bytes, *, quoted: bool = True) -> str:
    """Returns at most 80 characters or bytes of `value`, with unprintable characters escaped.

    The result is a Python string literal if `quoted`, and ends in "..." if `value` is longer.
    """
    prefix = value[:_MAX_VALUE_LENGTH]
    text = prefix.decode(errors="replace") if isinstance(prefix, bytes) else prefix
    escaped = repr(text) if quoted else escape_unprintable(text)
    return escaped + "..." * (len(value) > _MAX_VALUE_LENGTH)
