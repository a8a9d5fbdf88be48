"""Pre-aggregates a batch whose panes and keys have small ranges, without probing a hash table.

The group id of a row is its index in a dense array with one dimension for the pane and one for each key.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from nes_core.plan import Aggregate, AggregateMode
from nes_core.types import DataType
from nes_worker.arrow import NUMPY_TYPES, Mask, get_validity, get_values, to_arrow
from nes_worker.batch import Batch
from nes_worker.event_time import Timestamps
from nes_worker.kernels.accumulators import accumulate_states
from nes_worker.kernels.jit import Int64Array
from nes_worker.kernels.perfect_hash import add_key_dimension, assign_pane_indices
from nes_worker.kernels.window_assignment import find_min_max
from nes_worker.operators.aggregate.accumulators import Accumulators
from nes_worker.operators.aggregate.panes import PartialAggregates
from nes_worker.operators.aggregate.pre_aggregation import AdaptiveBypass
from nes_worker.state.hash_table import StringDictionary

_MIN_REDUCTION_FACTOR = 2
"""Perfect hash pre-aggregation is effective if it divides the row count by at least this factor."""
_INITIAL_DICTIONARY_CAPACITY = 1024


class PerfectHashPreAggregator:
    def __init__(self, node: Aggregate, accumulators: Accumulators) -> None:
        self._node = node
        self._accumulators = accumulators
        self._key_types = [node.input.schema[key].type for key in node.keys]
        self._is_applicable = (
            bool(node.calls)
            and node.mode is not AggregateMode.FINAL
            and node.window.size % node.window.slide == 0
            and all(data_type.is_integer or data_type.is_string for data_type in self._key_types)
        )
        self._bypass = AdaptiveBypass()

    def pre_aggregate(
        self, batch: Batch, timestamps: Timestamps, min_timestamp: int, max_timestamp: int
    ) -> PartialAggregates | None:
        """Returns one partial aggregate per pane and key of `batch`, whose event times are `timestamps`.

        Returns None if perfect hashing does not support the plan node, if `AdaptiveBypass` skips `batch`, or
        if the dense array would have more groups than `batch` has rows.
        """
        row_count = len(timestamps)
        if not (self._is_applicable and self._bypass.should_pre_aggregate(row_count)):
            return None
        pane_size = self._node.window.slide
        origin = min_timestamp - min_timestamp % pane_size
        keys = list(map(_encode_key, map(batch.column, self._node.keys), self._key_types))
        dimensions = [dimension for key in keys for dimension in key.dimensions]
        shape = [(max_timestamp - origin) // pane_size + 1, *(dimension.size for dimension in dimensions)]
        if (group_count := math.prod(shape)) > row_count:
            self._bypass.record_attempt(was_effective=False)
            return None
        group_ids = np.empty(row_count, np.uint32)
        assign_pane_indices(timestamps, origin, pane_size, group_ids)
        for dimension in dimensions:
            add_key_dimension(*dimension, group_ids)
        accumulator_steps, input_states = self._accumulators.prepare_inputs(batch)
        states = np.zeros((self._accumulators.state_column_count, group_count), np.int64)
        accumulate_states(accumulator_steps, group_ids, input_states, states)
        occupied_ids = np.flatnonzero(states[0])  # State column 0 counts rows.
        self._bypass.record_attempt(was_effective=len(occupied_ids) * _MIN_REDUCTION_FACTOR <= row_count)
        coordinates = iter(np.array(np.unravel_index(occupied_ids, shape)))
        pane_starts = origin + next(coordinates) * pane_size
        key_columns = [key.decode_column(coordinates) for key in keys]
        return PartialAggregates(
            pane_starts, key_columns, states.take(occupied_ids, axis=1), self._accumulators.merge_steps
        )


class _Dimension(NamedTuple):
    """One dimension of the dense array, in which the coordinate of row i is `values[i] - min_value`."""

    values: Int64Array
    min_value: int
    size: int


class _EncodedKey(NamedTuple):
    dimensions: Sequence[_Dimension]
    """One dimension for the integer bits or dictionary ids, and a second for validity if there are NULLs."""
    decode_values: Callable[[Int64Array, Mask | None], pa.Array]

    def decode_column(self, coordinates: Iterator[Int64Array]) -> pa.Array:
        """Consumes one array per dimension from `coordinates`, and returns the decoded key column."""
        return self.decode_values(
            next(coordinates), next(coordinates) == 1 if len(self.dimensions) > 1 else None
        )


def _encode_key(column: pa.Array, data_type: DataType) -> _EncodedKey:
    valid = get_validity(column)
    validity_dimensions = [] if valid is None else [_Dimension(valid.astype(np.int64), 0, 2)]
    if data_type.is_string:
        dictionary, ids = StringDictionary(_INITIAL_DICTIONARY_CAPACITY), np.empty(len(column), np.int64)
        dictionary.encode_strings(column, ids, insert=True)
        return _EncodedKey(
            [_Dimension(ids, 0, dictionary.entry_count), *validity_dimensions], dictionary.decode_ids
        )
    values = get_values(column).astype(np.int64, copy=False)
    minimum, maximum = find_min_max(values)
    return _EncodedKey(
        [_Dimension(values, minimum, maximum - minimum + 1), *validity_dimensions],
        lambda coordinates, valid: to_arrow((coordinates + minimum).astype(NUMPY_TYPES[data_type]), valid),
    )
