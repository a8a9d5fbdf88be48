"""Closes a connector at random offsets, and reopens it from its last checkpoint.

Each attempt continues past its checkpoint before it is closed, to simulate a crash.
"""

from __future__ import annotations

import json
import random
import time
import uuid
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from itertools import pairwise
from typing import Any

import pyarrow as pa

from nes_core.connectors.protocols import (
    Checkpointable,
    Flushable,
    OffsetCommitter,
    RestoreContext,
    SinkOptions,
    SourceOptions,
    SplitReader,
    Writer,
)
from nes_core.connectors.registry import open_connector
from nes_core.errors import Code, NesError
from nes_systest.connectors.drivers import (
    create_context,
    make_sink_options,
    make_source_options,
    read_records,
)
from nes_systest.connectors.records import DeliveryTracker, Tally, batch
from nes_systest.connectors.rigs import Rig, SinkRig, SourceRig
from nes_systest.connectors.watchdog import ConnectorFault, assert_condition, run_in_thread, wait_for_result

_RECORD_COUNT = 900
"""The number of records per check, which is below Mosquitto's default queue limit of 1,000 per client."""
_ATTEMPT_COUNT = 4
_POLL_SECONDS = 0.01
_MAX_READ_BYTES = 1500


def resumes_reading(rig: SourceRig, seed: int = 0) -> None:
    """Checks that the source of `rig` loses no record when restored from checkpoints.

    Duplicates are allowed only if `rig.may_repeat`. `seed` selects the checkpoint offsets. A source without a
    `position` method passes. If `rig.resumes` is false, the source must reject checkpoints.
    """
    if not rig.resumes:
        _assert_rejects_checkpoints(make_source_options(rig.connector, rig.options()))
    else:
        _run_with_timeout(rig, _SourceResumeCheck(rig, random.Random(seed)).run_check)


def resumes_writing(rig: SinkRig, seed: int = 0) -> None:
    """Checks that the sink of `rig` loses no record when restored from checkpoints.

    `seed` selects the checkpoint offsets. A sink with a `position` method must roll back the records after
    the checkpoint; other sinks may duplicate them. If `rig.resumes` is false, the sink must reject
    checkpoints.
    """
    if not rig.resumes:
        _assert_rejects_checkpoints(make_sink_options(rig.connector, rig.options()))
    else:
        _run_with_timeout(rig, partial(_check_sink_resume, rig, random.Random(seed)))


def _run_with_timeout(rig: Rig, check: Callable[[], None]) -> None:
    wait_for_result(
        run_in_thread(check), "resuming (or waiting for a record that it lost)", rig.patience_seconds
    )


def _assert_rejects_checkpoints(options: SourceOptions | SinkOptions) -> None:
    try:
        open_connector(options, create_context(options, RestoreContext("refused")))
    except NesError as error:
        assert_condition(
            error.code is Code.InvalidConfigParameter, f"rejecting checkpoints should be error 1000: {error}"
        )
    else:
        raise ConnectorFault(f"{type(options).__name__} cannot resume, but accepts checkpoints")


def _round_trip_through_json(positions: Mapping[str, Any]) -> dict[str, Any]:
    return dict(json.loads(json.dumps(positions)))


class _SourceResumeCheck:
    def __init__(self, rig: SourceRig, rng: random.Random) -> None:
        self._rig = rig
        self._random = rng
        self._tracker = DeliveryTracker()
        self._restore_context = RestoreContext(uuid.uuid4().hex)
        self._incomplete_lines: dict[str, bytes] = {}

    def run_check(self) -> None:
        rig, tracker = self._rig, self._tracker
        if not rig.live:
            rig.send(tracker.allocate_numbers(_RECORD_COUNT))
        with self._open_readers() as readers:
            if not all(isinstance(reader, Checkpointable) for reader in readers.values()):
                return
            self._take_checkpoint(readers)
        if rig.live:
            rig.send(tracker.allocate_numbers(_RECORD_COUNT))
        for _ in range(_ATTEMPT_COUNT):
            with self._open_readers() as readers:
                # A read without input blocks forever, so these attempts read only half of the records.
                for name, reader in readers.items():
                    if tracker.get_counts().lost > _RECORD_COUNT // 2:
                        tracker.track_records(self._read_random_block(name, reader, len(readers)) or b"")
                        self._take_checkpoint(readers)
                checkpointed_lines = dict(self._incomplete_lines)
                if tracker.get_counts().lost > _RECORD_COUNT // 2 or not rig.live:
                    self._read_random_block(*self._random.choice(list(readers.items())), len(readers))
                self._incomplete_lines = checkpointed_lines
        self._read_remaining_records()
        counts = tracker.get_counts()
        expected_counts = Tally(counts.sent, repeated=counts.repeated if rig.may_repeat else 0)
        assert_condition(counts == expected_counts, f"after resuming: {counts}")

    def _read_remaining_records(self) -> None:
        def drain_split(name: str, reader: SplitReader) -> None:
            while (records := self._read_random_block(name, reader, 1)) is not None:
                self._tracker.track_records(records)
                if isinstance(reader, OffsetCommitter):
                    reader.commit(reader.position())
                if self._rig.live and not self._tracker.get_counts().lost:
                    for open_reader in readers.values():
                        open_reader.close()

        with self._open_readers() as readers:
            if self._tracker.get_counts().lost or not self._rig.live:
                for future in [run_in_thread(partial(drain_split, *split)) for split in readers.items()]:
                    future.result()

    @contextmanager
    def _open_readers(self) -> Iterator[Mapping[str, Any]]:
        options = make_source_options(self._rig.connector, self._rig.options())
        opened = open_connector(options, create_context(options, self._restore_context))
        readers = opened if isinstance(opened, Mapping) else {"": opened}
        with ExitStack() as exit_stack:
            for reader in readers.values():
                exit_stack.callback(reader.close)
            yield readers

    def _take_checkpoint(self, readers: Mapping[str, Any]) -> None:
        positions = _round_trip_through_json({name: reader.position() for name, reader in readers.items()})
        self._restore_context = replace(self._restore_context, positions=positions)
        for name, reader in readers.items():
            if isinstance(reader, OffsetCommitter):
                reader.commit(positions[name])

    def _read_random_block(
        self, name: str, reader: SplitReader, split_count: int
    ) -> bytes | pa.RecordBatch | None:
        """Reads from `reader` of the split `name`. Returns the complete records, or None at end of input.

        The read size is random, and at most `_MAX_READ_BYTES // split_count` bytes.
        """
        size = self._random.randint(1, _MAX_READ_BYTES // split_count)
        records, self._incomplete_lines[name] = read_records(
            reader, size, self._incomplete_lines.get(name, b"")
        )
        return records


def _check_sink_resume(rig: SinkRig, rng: random.Random) -> None:
    tracker, restore_context = DeliveryTracker(), RestoreContext(uuid.uuid4().hex)
    checkpoint_offsets = sorted(rng.sample(tracker.allocate_numbers(_RECORD_COUNT), _ATTEMPT_COUNT - 1))
    options = make_sink_options(rig.connector, rig.options())
    for start, checkpoint_offset in pairwise([0, *checkpoint_offsets, _RECORD_COUNT]):
        writer: Writer = open_connector(options, create_context(options, restore_context))
        try:
            writer.write(writer.encode(batch(range(start, checkpoint_offset))))
            if isinstance(writer, Flushable):
                writer.flush()
            position = writer.position() if isinstance(writer, Checkpointable) else None
            restore_context = replace(restore_context, positions=_round_trip_through_json({"": position}))
            if checkpoint_offset < _RECORD_COUNT:
                crash_offset = rng.randint(checkpoint_offset + 1, _RECORD_COUNT)
                writer.write(writer.encode(batch(range(checkpoint_offset, crash_offset))))
        finally:
            writer.close()
    deadline = time.monotonic() + rig.patience_seconds / 2
    while True:
        for records in rig.received():
            tracker.track_records(records)
        # The last records may still be in flight from the service to the rig.
        if not (rig.live and position is None and tracker.get_counts().lost) or time.monotonic() > deadline:
            break
        time.sleep(_POLL_SECONDS)
    counts = tracker.get_counts()
    expected_counts = Tally(
        counts.sent, _RECORD_COUNT * rig.discards, counts.repeated if position is None else 0
    )
    assert_condition(counts == expected_counts, f"after resuming: {counts}")
