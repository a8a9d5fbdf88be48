"""The typing rules of aggregate functions."""

from __future__ import annotations

from typing import assert_never

from nes_core.config.settings import Settings, SumType
from nes_core.errors import Code, NesError
from nes_core.plan import AggregateCall, AggregateFunction
from nes_core.types import DataType, Field

AGGREGATES = {
    **{
        function.name: function
        for function in AggregateFunction
        if function is not AggregateFunction.COUNT_DISTINCT
    },
    "STDDEV_SAMP": AggregateFunction.STDDEV,
    "VAR_SAMP": AggregateFunction.VARIANCE,
}
_MIN_AND_MAX = (AggregateFunction.MIN, AggregateFunction.MAX)
_SAMPLE_STATISTICS = (AggregateFunction.STDDEV, AggregateFunction.VARIANCE)


def is_aggregate(name: str) -> bool:
    return name.upper() in AGGREGATES


def bind_aggregate(
    name: str, argument: Field | None, result_name: str, settings: Settings, is_distinct: bool = False
) -> AggregateCall:
    """Returns the typed call of the aggregate `name`, with the output column `result_name`.

    `argument` is None for `*`.
    """
    name = name.upper()
    function = AGGREGATES[name]
    if argument is None:
        if function is not AggregateFunction.COUNT or is_distinct:
            raise NesError(Code.InvalidQuerySyntax, f"{name} needs a value here: only COUNT(*) takes *")
        return AggregateCall(function, None, Field(result_name, DataType.UINT64, nullable=False))
    if function is AggregateFunction.COUNT:
        count_function = AggregateFunction.COUNT_DISTINCT if is_distinct else function
        return AggregateCall(count_function, argument, Field(result_name, DataType.UINT64, nullable=False))
    if is_distinct and function not in _MIN_AND_MAX:
        raise NesError(Code.UnsupportedQuery, f"{name}(DISTINCT ...) is not supported")
    if not argument.type.is_numeric:
        hint = "; convert it with CAST(... AS FLOAT64)" if argument.type is DataType.VARSIZED else ""
        raise NesError(Code.CannotInferStamp, f"{name} needs a number, not {argument.type}{hint}")
    nullable = argument.nullable or function in _SAMPLE_STATISTICS
    result = Field(result_name, _infer_result_type(function, argument.type, settings), nullable)
    return AggregateCall(function, argument, result)


def _infer_result_type(function: AggregateFunction, argument_type: DataType, settings: Settings) -> DataType:
    match function:
        case AggregateFunction.COUNT | AggregateFunction.COUNT_DISTINCT:
            return DataType.UINT64
        case AggregateFunction.MIN | AggregateFunction.MAX:
            return argument_type
        case AggregateFunction.SUM:
            if settings.sum_type is SumType.INPUT:
                return argument_type
            if argument_type.is_integer:
                return DataType.INT64 if argument_type.is_signed else DataType.UINT64
            return DataType.FLOAT64
        case (
            AggregateFunction.AVG
            | AggregateFunction.MEDIAN
            | AggregateFunction.STDDEV
            | AggregateFunction.STDDEV_POP
            | AggregateFunction.VARIANCE
            | AggregateFunction.VAR_POP
        ):
            return DataType.FLOAT64
    assert_never(function)
