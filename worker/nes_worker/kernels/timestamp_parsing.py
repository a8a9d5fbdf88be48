"""Parses ISO 8601 (`2024-02-29T12:00:00.123+01:00`) and HTTP (`Thu, 29 Feb 2024 12:00:00 GMT`) times.

A helper that computes milliseconds returns `_INVALID` for malformed input. Any sum that includes `_INVALID`
is negative, so one final check detects both malformed input and times before 1970.
"""

from __future__ import annotations

import numpy as np

from nes_worker.kernels.jit import ByteArray, Int32Array, MutInt64Array, inline, kernel


def _to_byte_array(text: str) -> ByteArray:
    return np.frombuffer(text.encode(), np.uint8)


_INVALID = -(1 << 56)
_WILDCARD = ord("?")
_DATE_PATTERN = _to_byte_array("????-??-??")
_TIME_PATTERN = _to_byte_array("??:??:??")
_UTC_OFFSET_PATTERN = _to_byte_array("???:??")
_HTTP_DATE_PATTERN = _to_byte_array("???, ?? ??? ???? ??:??:?? GMT")
_MONTHS = _to_byte_array("JanFebMarAprMayJunJulAugSepOctNovDec")
_WEEKDAYS_FROM_1970 = _to_byte_array("ThuFriSatSunMonTueWed")
_DAYS_BEFORE_MONTH = np.cumsum([0, 31, 28, 31, 30, 31, 30, 31, 31, 30, 31, 30, 31])
_DAYS_BEFORE_1970 = 719_162
_DAY_MS = 86_400_000
_ZERO, _SPACE, _POINT, _PLUS, _MINUS, _T, _Z, _COMMA = b"0 .+-TZ,"


@inline
def _is_pattern_match(data: ByteArray, offset: int, pattern: ByteArray) -> bool:
    is_match = True
    for index in range(len(pattern)):
        is_match &= pattern[index] == _WILDCARD or pattern[index] == data[offset + index]
    return is_match


@inline
def _is_digit(byte: int) -> bool:
    return _ZERO <= byte <= _ZERO + 9


@inline
def _parse_digits(data: ByteArray, offset: int, digit_count: int, max_value: int) -> int:
    """Returns the value of the `digit_count` decimal digits at `data[offset]`.

    Returns -1 if a byte is not a digit or the value exceeds `max_value`.
    """
    value = 0
    for index in range(offset, offset + digit_count):
        if not _is_digit(data[index]):
            return -1
        value = value * 10 + data[index] - _ZERO
    return value if value <= max_value else -1


@inline
def _find_name_index(data: ByteArray, offset: int, names: ByteArray) -> int:
    for name_offset in range(0, len(names), 3):
        if (
            data[offset] == names[name_offset]
            and data[offset + 1] == names[name_offset + 1]
            and data[offset + 2] == names[name_offset + 2]
        ):
            return name_offset // 3
    return -1


@inline
def _convert_date_to_epoch_ms(year: int, month: int, day: int) -> int:
    if min(year, month, day) < 1:
        return _INVALID
    is_leap_year = year % 4 == 0 and (year % 100 != 0 or year % 400 == 0)
    day_of_year = _DAYS_BEFORE_MONTH[month - 1] + (is_leap_year and month > 2) + day
    if day_of_year > _DAYS_BEFORE_MONTH[month] + (is_leap_year and month >= 2):
        return _INVALID
    elapsed_years = year - 1
    days = (
        elapsed_years * 365
        + elapsed_years // 4
        - elapsed_years // 100
        + elapsed_years // 400
        + day_of_year
        - 1
    )
    return int(days - _DAYS_BEFORE_1970) * _DAY_MS


@inline
def _parse_time_of_day(data: ByteArray, offset: int) -> int:
    hour = _parse_digits(data, offset, 2, 23)
    minute = _parse_digits(data, offset + 3, 2, 59)
    second = _parse_digits(data, offset + 6, 2, 59)
    if min(hour, minute, second) < 0 or not _is_pattern_match(data, offset, _TIME_PATTERN):
        return _INVALID
    return ((hour * 60 + minute) * 60 + second) * 1000


@inline
def _parse_utc_correction(data: ByteArray, offset: int, end: int) -> int:
    if offset == end or (offset + 1 == end and data[offset] == _Z):
        return 0
    if offset + len(_UTC_OFFSET_PATTERN) != end or not _is_pattern_match(data, offset, _UTC_OFFSET_PATTERN):
        return _INVALID
    hours, minutes = _parse_digits(data, offset + 1, 2, 23), _parse_digits(data, offset + 4, 2, 59)
    sign = -1 if data[offset] == _PLUS else 1 if data[offset] == _MINUS else 0
    return _INVALID if min(hours, minutes) < 0 or sign == 0 else sign * (hours * 60 + minutes) * 60_000


@inline
def _parse_iso_timestamp(data: ByteArray, offset: int, end: int) -> int:
    if (
        end - offset < 19
        or not _is_pattern_match(data, offset, _DATE_PATTERN)
        or (data[offset + 10] != _T and data[offset + 10] != _SPACE)
    ):
        return _INVALID
    timestamp = _convert_date_to_epoch_ms(
        _parse_digits(data, offset, 4, 9999),
        _parse_digits(data, offset + 5, 2, 12),
        _parse_digits(data, offset + 8, 2, 31),
    )
    timestamp += _parse_time_of_day(data, offset + 11)
    offset += 19
    if offset + 1 < end and data[offset] == _POINT and _is_digit(data[offset + 1]):
        offset, unit = offset + 1, 100
        while offset < end and _is_digit(data[offset]):
            timestamp += (data[offset] - _ZERO) * unit
            offset, unit = offset + 1, unit // 10
    return timestamp + _parse_utc_correction(data, offset, end)


@inline
def _parse_http_date(data: ByteArray, offset: int) -> int:
    month = _find_name_index(data, offset + 8, _MONTHS) + 1
    date_ms = _convert_date_to_epoch_ms(
        _parse_digits(data, offset + 12, 4, 9999), month, _parse_digits(data, offset + 5, 2, 31)
    )
    if (
        not _is_pattern_match(data, offset, _HTTP_DATE_PATTERN)
        or _find_name_index(data, offset, _WEEKDAYS_FROM_1970) != date_ms // _DAY_MS % 7
    ):
        return _INVALID
    return date_ms + _parse_time_of_day(data, offset + 17)


@inline
def _is_space(byte: int) -> bool:
    return byte == _SPACE or 9 <= byte <= 13


@kernel
def parse_timestamps(offsets: Int32Array, data: ByteArray, timestamps: MutInt64Array) -> None:
    """Parses each string in `offsets` and `data` into `timestamps`, as milliseconds since the Unix epoch.

    A malformed string or a time before 1970 gives a negative number.
    """
    for row in range(len(timestamps)):
        start, end = offsets[row], offsets[row + 1]
        while start < end and _is_space(data[start]):
            start += 1
        while start < end and _is_space(data[end - 1]):
            end -= 1
        is_http = end - start == len(_HTTP_DATE_PATTERN) and data[start + 3] == _COMMA
        timestamps[row] = _parse_http_date(data, start) if is_http else _parse_iso_timestamp(data, start, end)
