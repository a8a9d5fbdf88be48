"""Computes the interval of actual values that an expected float matches."""

from __future__ import annotations

from typing import NamedTuple

from nes_core.types import DataType

_MAX_RELATIVE_ERROR = 1e-5
"""The maximum of `abs(a - b) / (abs(a) + abs(b))` for matching floats, at any expected precision."""
_ROUNDING_ERROR = {DataType.FLOAT32: 1.2e-7, DataType.FLOAT64: 1e-14}
"""The relative rounding error tolerated per data type, since placement reorders the terms of a sum."""


class FloatField(NamedTuple):
    value: float
    text: str
    data_type: DataType


class Interval(NamedTuple):
    low: float
    high: float


def get_lenient_interval(expected: FloatField) -> Interval:
    ratio = (1 + _MAX_RELATIVE_ERROR) / (1 - _MAX_RELATIVE_ERROR)
    return Interval(*sorted((expected.value / ratio, expected.value * ratio)))


def get_strict_interval(expected: FloatField, is_rounded: bool) -> Interval:
    """Returns the interval of actual values that match `expected` in strict comparison.

    If `is_rounded`, it includes the values that round to `expected.text`, up to `_MAX_RELATIVE_ERROR`.
    """
    half_unit = _get_half_unit(expected.text)
    tolerance = (half_unit if is_rounded else 0) + abs(expected.value) * _ROUNDING_ERROR[expected.data_type]
    # Cap the tolerance, so that integers that differ in a digit of `expected.text` never match.
    tolerance = min(tolerance, max(half_unit, 0.5))
    low, high = get_lenient_interval(expected)
    return Interval(max(low, expected.value - tolerance), min(high, expected.value + tolerance))


def _get_half_unit(text: str) -> float:
    """Returns half a unit of the last digit of `text`: 0.005 for `1.25`, and 50 for `1.2e3`."""
    mantissa, _, exponent = text.lower().partition("e")
    zeros = "0" * len(mantissa.partition(".")[2])
    return float(f"0.{zeros}5e{exponent or 0}")
