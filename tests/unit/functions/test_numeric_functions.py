import itertools
import math
import operator
from decimal import ROUND_HALF_UP, Context, Decimal

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.expressions import (
    CHECKED_SETTINGS,
    INTEGER_TYPES,
    WRAPPING_SETTINGS,
    ColumnData,
    evaluate_call,
    generate_integers,
    generate_operands,
    list_boundary_integers,
    wrap_integer,
    zip_operand_values,
)

from nes_coordinator.functions import make_number_literal
from nes_core.errors import Code
from nes_core.expressions import Literal
from nes_core.types import DataType, get_common_type

OVERFLOW = Code.ArithmeticalError


def divide_truncating(left, right):
    return abs(left) // abs(right) * (-1 if (left < 0) != (right < 0) else 1)


ARITHMETIC = {
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    "/": divide_truncating,
    "%": lambda left, right: left - right * divide_truncating(left, right),
}
COMPARISONS = {
    "=": operator.eq,
    "!=": operator.ne,
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
}
overflow_settings = st.sampled_from([CHECKED_SETTINGS, WRAPPING_SETTINGS])
integer_operands = st.sampled_from(INTEGER_TYPES).flatmap(
    lambda data_type: generate_operands(data_type, generate_integers(data_type), 3)
)


def apply_overflow_mode(values, data_type, settings):
    results = [None if value is None else wrap_integer(value, data_type) for value in values]
    return results if settings is WRAPPING_SETTINGS or results == values else OVERFLOW


def compute_expected_values(name, left, right, settings):
    data_type = get_common_type(left.type, right.type)
    results = []
    for pair in zip_operand_values(left, right):
        if None in pair:
            results.append(None)
            continue
        first, second = (
            (wrap_integer(value, data_type) for value in pair) if settings is WRAPPING_SETTINGS else pair
        )
        if name in "/%" and second == 0:
            return OVERFLOW
        results.append((ARITHMETIC | COMPARISONS)[name](first, second))
    return results if name in COMPARISONS else apply_overflow_mode(results, data_type, settings)


@pytest.mark.parametrize("name", [*ARITHMETIC, "=", "<", ">="])
@given(left=integer_operands, right=integer_operands, settings=overflow_settings)
def test_integer_operators_match_python(name, left, right, settings):
    assert evaluate_call(name, left, right, settings=settings) == compute_expected_values(
        name, left, right, settings
    )


@pytest.mark.parametrize("name", ARITHMETIC)
@pytest.mark.parametrize("data_types", list(itertools.product([DataType.INT64, DataType.UINT64], repeat=2)))
def test_arithmetic_on_boundary_values_is_exact_or_overflows(name, data_types):
    for first, second in itertools.product(*map(list_boundary_integers, data_types)):
        left, right = ColumnData(data_types[0], [first]), ColumnData(data_types[1], [second])
        assert evaluate_call(name, left, right) == compute_expected_values(
            name, left, right, CHECKED_SETTINGS
        ), (
            first,
            second,
        )


@pytest.mark.parametrize("settings", [CHECKED_SETTINGS, WRAPPING_SETTINGS])
@pytest.mark.parametrize(
    "data_types",
    list(itertools.product([DataType.INT8, DataType.INT32, DataType.UINT32, DataType.UINT64], repeat=2)),
)
def test_literal_comparison_matches_column_comparison(data_types, settings):
    column = ColumnData(data_types[0], list_boundary_integers(data_types[0]))
    for name, value in itertools.product(COMPARISONS, list_boundary_integers(data_types[1])):
        literal = Literal(value, data_types[1])
        assert evaluate_call(name, literal, column, settings=settings) == compute_expected_values(
            name, literal, column, settings
        )


@pytest.mark.parametrize("data_type", [DataType.INT32, DataType.INT64])
def test_minimum_integer_divided_by_minus_one_overflows(data_type):
    minimum, minus_one = ColumnData(data_type, [data_type.value_range[0]]), ColumnData(data_type, [-1])
    assert evaluate_call("/", minimum, minus_one) == OVERFLOW
    assert evaluate_call("/", minimum, minus_one, settings=WRAPPING_SETTINGS) == minimum.values
    assert evaluate_call("%", minimum, minus_one) == [0]


@pytest.mark.parametrize("name", [*ARITHMETIC, "=", "<"])
@given(data=st.data(), data_type=st.sampled_from([DataType.FLOAT32, DataType.FLOAT64]))
def test_float_operators_match_numpy(name, data, data_type):
    left = data.draw(generate_operands(DataType.FLOAT32, st.floats(width=32), 2))
    right = data.draw(generate_operands(data_type, st.floats(width=data_type.bit_width), 2))
    function = (ARITHMETIC | COMPARISONS | {"/": np.divide, "%": np.fmod})[name]
    number, pairs = np.dtype(data_type.name.lower()).type, zip_operand_values(left, right)
    if name in "/%" and any(first is not None and second == 0 for first, second in pairs):
        assert evaluate_call(name, left, right) == OVERFLOW
        return
    with np.errstate(all="ignore"):
        expected = [None if None in pair else function(*map(number, pair)).item() for pair in pairs]
    assert repr(evaluate_call(name, left, right)) == repr(expected)


@given(operand=integer_operands, settings=overflow_settings)
def test_abs_and_negation_match_python(operand, settings):
    values = [value for (value,) in zip_operand_values(operand)]
    assert evaluate_call("ABS", operand, settings=settings) == apply_overflow_mode(
        [v and abs(v) for v in values], operand.type, settings
    )
    data_type = get_common_type(operand.type, DataType.INT64)
    assert evaluate_call("NEG", operand, settings=settings) == apply_overflow_mode(
        [v and -v for v in values], data_type, settings
    )


@given(operand=integer_operands, target=st.sampled_from(INTEGER_TYPES), settings=overflow_settings)
def test_integer_cast_follows_overflow_mode(operand, target, settings):
    values = [value for (value,) in zip_operand_values(operand)]
    assert evaluate_call(target, operand, settings=settings) == apply_overflow_mode(values, target, settings)


@pytest.mark.parametrize("source", [DataType.FLOAT32, DataType.FLOAT64])
@pytest.mark.parametrize("target", INTEGER_TYPES)
def test_float_to_integer_cast_truncates_and_checks_range(source, target):
    number = np.dtype(source.name.lower()).type
    boundaries = [number(end + step) for end in target.value_range for step in (-1, -0.5, 0, 0.5, 1)]
    for value in [*boundaries, *(np.nextafter(end, number(0)) for end in boundaries), number(-1e30)]:
        for settings in (CHECKED_SETTINGS, WRAPPING_SETTINGS):
            result = evaluate_call(
                target, ColumnData(source, [float(value), None], math.nan), settings=settings
            )
            assert result == apply_overflow_mode([int(value), None], target, settings), value
    assert (
        evaluate_call(target, ColumnData(source, [math.nan]))
        == evaluate_call(target, ColumnData(source, [math.inf]))
        == OVERFLOW
    )


def round_half_up(value, decimal_places):
    return Decimal(value).quantize(Decimal(1).scaleb(-decimal_places), ROUND_HALF_UP, Context(prec=1000))


@given(
    number=integer_operands,
    digits=generate_operands(DataType.INT8, st.integers(-21, 2), 3),
    settings=overflow_settings,
)
def test_round_of_integer_matches_decimal(number, digits, settings):
    expected = [
        None if None in row else int(round_half_up(*row)) for row in zip_operand_values(number, digits)
    ]
    assert evaluate_call("ROUND", number, digits, settings=settings) == apply_overflow_mode(
        expected, number.type, settings
    )


@given(st.floats(allow_nan=False, allow_infinity=False) | st.sampled_from([0.49999999999999994, 2.5, -0.5]))
def test_round_of_float_matches_decimal(value):
    assert evaluate_call("ROUND", ColumnData(DataType.FLOAT64, [value])) == [float(round_half_up(value, 0))]


@given(st.integers(-(10**6), 10**6), st.integers(-5, 5) | st.sampled_from([-400, 400]))
def test_round_of_float_matches_decimal_with_precision(sixteenths, decimal_places):
    value = sixteenths / 16
    result = evaluate_call(
        "ROUND", ColumnData(DataType.FLOAT64, [value]), ColumnData(DataType.INT16, [decimal_places])
    )
    assert result == [float(round_half_up(value, decimal_places))]


@given(
    operand=integer_operands,
    items=st.lists(
        integer_operands | st.integers(-3, 300).map(str).map(make_number_literal), min_size=1, max_size=20
    ),
    settings=overflow_settings,
)
def test_in_list_matches_disjunction_of_equalities(operand, items, settings):
    operand = ColumnData(operand.type, [value for (value,) in zip_operand_values(operand) * 3][:3])
    matches = zip(*(compute_expected_values("=", operand, item, settings) for item in items), strict=True)
    expected = [True if True in row else None if None in row else False for row in matches]
    assert evaluate_call("IN", operand, *items, settings=settings) == expected
