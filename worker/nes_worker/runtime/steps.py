"""Pipeline steps: stateless functions on one `StreamElement`, which any compute thread may run."""

from __future__ import annotations

from collections.abc import Callable, Generator, Iterator

from nes_core.watermarks import NO_WATERMARK
from nes_worker.batch import Batch
from nes_worker.event_time import compute_watermark
from nes_worker.runtime.metrics import Counters
from nes_worker.runtime.pipeline import Step
from nes_worker.runtime.stream_element import StreamElement


def run_counted_step(step: Step, counters: Counters, element: StreamElement) -> Iterator[None] | None:
    """Runs `step` on `element`, and adds the row counts to `rows_in` and `rows_out` of `counters`.

    If `step` is suspendable, returns an iterator that runs it and then updates `counters`. Otherwise returns
    None.
    """
    input_row_count = 0 if element.batch is None else element.batch.num_rows
    if computation := step(element):
        return _run_and_count_rows(computation, counters, element, input_row_count)
    _count_rows(counters, element, input_row_count)
    return None


def _run_and_count_rows(
    computation: Iterator[None], counters: Counters, element: StreamElement, input_row_count: int
) -> Iterator[None]:
    yield from computation
    _count_rows(counters, element, input_row_count)


def _count_rows(counters: Counters, element: StreamElement, input_row_count: int) -> None:
    if element.batch is not None:
        counters.add("rows_out", element.batch.num_rows)
    # `rows_in` is updated last, or a concurrent status call could report these rows as dropped.
    counters.add("rows_in", input_row_count)


def transform_batch(function: Callable[[Batch], Batch], element: StreamElement) -> None:
    if element.batch is not None:
        batch = function(element.batch)
        element.batch = batch if batch.num_rows else None


def transform_batch_suspendably(
    function: Callable[[Batch], Generator[None, None, Batch]], element: StreamElement
) -> Iterator[None]:
    """Replaces `element.batch`, if any, with the return value of the generator `function(element.batch)`.

    Yields at each suspension point of `function`, which must not filter rows.
    """
    if element.batch is not None:
        element.batch = yield from function(element.batch)


def assign_watermark(time_column: str, element: StreamElement) -> None:
    """Sets `element.watermark` from `time_column`, or to `NO_WATERMARK` if `element` has no batch."""
    batch = element.batch
    element.watermark = NO_WATERMARK if batch is None else compute_watermark(batch.column(time_column))


def prepare_input(
    prepare_batch: Callable[[Batch, int], object], input_index: int, element: StreamElement
) -> None:
    """Sets `element.prepared` to `prepare_batch(element.batch, input_index)`, if `element` has a batch.

    Also sets `element.row_count`, and clears `element.batch`.
    """
    if (batch := element.batch) is not None:
        element.row_count = batch.num_rows
        element.prepared, element.batch = prepare_batch(batch, input_index), None
