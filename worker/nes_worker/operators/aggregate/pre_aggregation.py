"""Pre-aggregates a batch with a hash table, on the thread that decoded the batch."""

from __future__ import annotations

from collections.abc import Sequence

from nes_core.types import DataType
from nes_worker.operators.aggregate.accumulators import Accumulators
from nes_worker.operators.aggregate.panes import PaneTable, PartialAggregates

_MIN_BATCH_ROWS = 2048
"""The minimum row count of a batch for pre-aggregation."""
_MIN_REDUCTION_FACTOR = 8
"""Hash pre-aggregation is effective if it divides the row count by at least this factor."""
_MAX_BACKOFF_BATCHES = 256


class AdaptiveBypass:
    """Skips pre-aggregation with exponential backoff while it is ineffective.

    For keys of high cardinality, pre-aggregation only doubles the work. Threads update the counters without
    a lock; a race costs at most one unnecessary attempt.
    """

    def __init__(self) -> None:
        self._backoff_batches = self._batches_to_skip = 0

    def should_pre_aggregate(self, row_count: int) -> bool:
        """Returns whether to pre-aggregate a batch of `row_count` rows.

        Each batch of at least `_MIN_BATCH_ROWS` rows decrements the remaining backoff.
        """
        if row_count < _MIN_BATCH_ROWS:
            return False
        self._batches_to_skip -= 1
        return self._batches_to_skip < 0

    def record_attempt(self, *, was_effective: bool) -> None:
        backoff_batches = 0 if was_effective else min(4 * self._backoff_batches + 4, _MAX_BACKOFF_BATCHES)
        self._backoff_batches = self._batches_to_skip = backoff_batches


class HashPreAggregator:
    def __init__(self, key_types: Sequence[DataType], accumulators: Accumulators) -> None:
        self._key_types = key_types
        self._accumulators = accumulators
        self._bypass = AdaptiveBypass()

    def pre_aggregate(self, partials: PartialAggregates) -> PartialAggregates:
        """Returns `partials` merged by pane and key, or unchanged if `AdaptiveBypass` skips the batch."""
        if not self._bypass.should_pre_aggregate(len(partials)):
            return partials
        table = PaneTable(self._key_types, self._accumulators, expected_group_count=1024)
        table.merge_partials(partials)
        self._bypass.record_attempt(was_effective=len(table) * _MIN_REDUCTION_FACTOR <= len(partials))
        return table.read_all_groups()
