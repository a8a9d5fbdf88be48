"""Classifies each timestamp of a split as accepted, late, an outlier, or pending further rows."""

from __future__ import annotations

from nes_worker.kernels.jit import Int64Array, MutByteArray, MutInt64Array, inline, kernel

ACCEPTED, LATE, OUTLIER, PENDING = range(4)


@inline
def _classify_time_jump(
    timestamps: Int64Array, row: int, max_timestamp: int, max_time_jump: int, confirmation_row_count: int
) -> int:
    """Returns the class of the forward jump from `max_timestamp` to `timestamps[row]`.

    The class is `OUTLIER` if one of the next `confirmation_row_count` non-negative timestamps is in
    [`max_timestamp - max_time_jump`, `timestamps[row] - max_time_jump`). Otherwise it is `ACCEPTED`, or
    `PENDING` if fewer non-negative timestamps follow.
    """
    for next_row in range(row + 1, len(timestamps)):
        if timestamps[next_row] >= 0:
            if max_timestamp - max_time_jump <= timestamps[next_row] < timestamps[row] - max_time_jump:
                return OUTLIER
            confirmation_row_count -= 1
            if not confirmation_row_count:
                return ACCEPTED
    return PENDING


@kernel
def classify_timestamps(
    timestamps: Int64Array,
    max_timestamp: int,
    confirmed_timestamp: int,
    max_time_jump: int,
    confirmation_row_count: int,
    is_end_of_input: bool,
    size: int,
    slide: int,
    allowed_lateness: int,
    row_classes: MutByteArray,
    reference_timestamps: MutInt64Array,
) -> tuple[int, int]:
    """Writes the class of each of `timestamps` to `row_classes`.

    A timestamp is a jump if it exceeds both `max_timestamp` and `confirmed_timestamp` by more than
    `max_time_jump`. It is late if its first window ended more than `allowed_lateness` before `max_timestamp`.
    A negative timestamp is accepted, so that the window operator reports it.

    For each row that is not accepted, `reference_timestamps` receives the `max_timestamp` before it. Returns
    the new `max_timestamp`, and the number of such rows.
    """
    unaccepted_count, has_pending_row = 0, False
    for row in range(len(timestamps)):
        timestamp, row_class = timestamps[row], ACCEPTED
        if timestamp >= 0:
            if has_pending_row:
                row_class = PENDING
            elif timestamp - max(max_timestamp, confirmed_timestamp) > max_time_jump:
                row_class = _classify_time_jump(
                    timestamps, row, max_timestamp, max_time_jump, confirmation_row_count
                )
                if row_class == PENDING and is_end_of_input:
                    row_class = ACCEPTED
                has_pending_row = row_class == PENDING
            elif (
                max_timestamp - timestamp > allowed_lateness
                and max((timestamp - size) // slide + 1, 0) * slide + size < max_timestamp - allowed_lateness
            ):
                row_class = LATE
        row_classes[row] = row_class
        if row_class == ACCEPTED:
            max_timestamp = max(max_timestamp, timestamp)
        else:
            reference_timestamps[row] = max_timestamp
            unaccepted_count += 1
    return max_timestamp, unaccepted_count
