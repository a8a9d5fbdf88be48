"""Opens the connector of a source node, and assigns its splits to readers.

Each split has its own reader and pipeline, and therefore its own watermark. The exception is a set of files
from which no watermark is derived: a single reader reads all of these files in order.
"""

from __future__ import annotations

from collections.abc import Mapping

from nes_core.connectors.formats import InputFormat
from nes_core.connectors.protocols import Context
from nes_core.connectors.registry import open_connector, parse_source_options
from nes_core.errors import Code, NesError, locate_errors
from nes_core.plan import Source
from nes_core.types import Schema
from nes_worker.formats.decode_tasks import create_task_reader
from nes_worker.runtime.metrics import Counters, WaitTimer
from nes_worker.runtime.sources.read_budget import ReadBudget
from nes_worker.runtime.sources.reader import SourceReader
from nes_worker.runtime.sources.splits import OpenSplit, create_restore_context
from nes_worker.runtime.stream_element import StreamElement
from nes_worker.runtime.task_context import TaskContext

_COUNTER_NAMES = "rows_out", "bytes_in", "skipped_records", "nulled_values"


class ConnectorSource:
    """The open connector of the source `node`. `readers` and `backpressure_timers` are parallel lists."""

    def __init__(self, node: Source, metric_name: str, task: TaskContext, credit: int) -> None:
        """Opens the connector of `node`, and restores its splits from the checkpoint, if there is one.

        `credit` is divided among the readers. `metric_name` identifies the source in dead letters.
        """
        settings = task.settings
        _check_row_width(node.schema, settings.block_bytes)
        (config,) = node.configs
        options = parse_source_options(config)
        write_dead_letters = task.create_dead_letter_callback(metric_name)
        self._counters = Counters(*_COUNTER_NAMES, write_dead_letters=write_dead_letters)
        input_format = InputFormat.parse(config.options, settings.format_defaults, options.path)
        state_handle = task.create_state_handle(node)
        snapshot = state_handle.take_restored_snapshot() if state_handle else None
        context = Context(
            node.schema,
            task.resolve_path,
            input_format=input_format,
            count=self._counters.add,
            resumption=create_restore_context(state_handle, snapshot) if state_handle else None,
            required_columns=node.required_columns,
            is_embedded=task.is_embedded,
        )
        with locate_errors(config.location):
            opened = open_connector(options, context)
        self._split_readers = opened if isinstance(opened, Mapping) else {"": opened}
        self.readers: list[SourceReader] = []
        try:
            splits = []
            for split_name, reader in self._split_readers.items():
                origin = split_name or options.path or node.name or config.connector
                task_reader = create_task_reader(reader, node.schema, input_format, origin, self._counters)
                splits.append(split := OpenSplit(split_name, reader, task_reader))
                split.restore_state(snapshot or {})
            has_reader_per_split = node.has_downstream_assigner or any(split.reader.live for split in splits)
            split_groups = [[split] for split in splits] if has_reader_per_split else [splits]
            default_credit = min(credit, max(credit // len(split_groups), task.thread_pool.thread_count))
            self.credit_per_reader = options.max_inflight_buffers or default_credit
            read_budget = ReadBudget(settings.block_bytes, len(split_groups), self.credit_per_reader)
            self.readers = [
                SourceReader(group, read_budget, config.location, state_handle) for group in split_groups
            ]
        except BaseException:
            self.close()
            raise
        self.backpressure_timers = [WaitTimer() for _ in self.readers]

    def decode_element(self, element: StreamElement) -> None:
        """Sets `element.batch` by running `element.decode_task`, as the first step of a pipeline."""
        if (decode_task := element.decode_task) is not None:
            batch = decode_task()
            row_count = 0 if batch is None else batch.num_rows
            element.decode_task, element.batch = None, batch if row_count else None
            self._counters.add("rows_out", row_count)

    def read_metrics(self) -> dict[str, int]:
        """Returns the source's counters, `ended`, and the maximum `idle_ms` of its open readers.

        The backpressure metrics are those of the reader with the minimum total backpressure time.
        """
        open_readers = [reader for reader in self.readers if not reader.has_ended]
        return {
            **self._counters.read_values(),
            "idle_ms": max((reader.idle_timer.read_times().current_ms for reader in open_readers), default=0),
            "ended": int(not open_readers),
            **min(self.backpressure_timers, key=WaitTimer.read_times).read_backpressure_metrics(),
        }

    def close(self) -> None:
        for reader in self.readers:
            reader.cancel()
        for split_reader in self._split_readers.values():
            split_reader.close()


def _check_row_width(schema: Schema, block_bytes: int) -> None:
    row_bytes = sum(field.type.bit_width // 8 + field.nullable for field in schema)
    if row_bytes > block_bytes:
        raise NesError(
            Code.TuplesTooLargeForPipelineBufferSize,
            f"a row takes {row_bytes} bytes, which is more than the operator_buffer_size of {block_bytes}",
        )
