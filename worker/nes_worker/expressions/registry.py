"""Maps scalar function names to builders. `nes_coordinator.functions.scalars` derives the result types."""

from __future__ import annotations

from nes_core.types import DataType
from nes_worker.expressions import arithmetic, casts, comparison, conditionals, rounding, strings, timestamps
from nes_worker.expressions.compiler import (
    FunctionBuilder,
    rewrite_function,
    wrap_array_function,
    wrap_arrow_function,
)

FUNCTION_BUILDERS: dict[str, FunctionBuilder] = {
    "CAST": casts.build_cast,
    **dict.fromkeys(("+", "-", "*", "/", "%"), arithmetic.build_arithmetic),
    "NEG": arithmetic.build_negation,
    **dict.fromkeys(("=", "!=", "<", "<=", ">", ">="), comparison.build_comparison),
    "BETWEEN": rewrite_function(comparison.rewrite_between),
    "IN": comparison.build_in_list,
    "IS_DISTINCT_FROM": rewrite_function(comparison.rewrite_is_distinct_from),
    "ISNULL": wrap_arrow_function("is_null"),
    "ISNAN": wrap_arrow_function("is_nan"),
    "AND": conditionals.make_connective_builder("and_kleene", short_circuit_value=False),
    "OR": conditionals.make_connective_builder("or_kleene", short_circuit_value=True),
    "NOT": wrap_arrow_function("invert"),
    "CASE": conditionals.build_case,
    "COALESCE": conditionals.build_coalesce,
    "NULLIF": rewrite_function(conditionals.rewrite_null_if),
    "ABS": rounding.build_abs,
    "CEIL": rounding.make_rounding_builder("ceil"),
    "FLOOR": rounding.make_rounding_builder("floor"),
    "ROUND": rounding.build_round,
    "SQRT": wrap_arrow_function("sqrt", DataType.FLOAT64),
    "EXP": wrap_arrow_function("exp", DataType.FLOAT64),
    "LN": wrap_arrow_function("ln", DataType.FLOAT64),
    "LOG10": wrap_arrow_function("log10", DataType.FLOAT64),
    "POW": wrap_arrow_function("power", DataType.FLOAT64),
    "CONCAT": strings.build_concat,
    "OCTET_LENGTH": wrap_array_function(strings.count_octets),
    "CHAR_LENGTH": wrap_array_function(strings.count_characters),
    "LOWER": strings.make_case_conversion_builder("lower"),
    "UPPER": strings.make_case_conversion_builder("upper"),
    "TRIM": strings.make_trim_builder(left=True, right=True),
    "LTRIM": strings.make_trim_builder(left=True, right=False),
    "RTRIM": strings.make_trim_builder(left=False, right=True),
    "SUBSTRING": strings.build_substring,
    "LIKE": strings.build_like,
    "ILIKE": strings.build_ilike,
    "TO_BASE64": wrap_array_function(strings.encode_base64_strings),
    "FROM_BASE64": wrap_array_function(strings.decode_base64_strings),
    "CASTFROMUNIXTS": wrap_array_function(timestamps.format_unix_timestamps),
    "CASTTOUNIXTS": wrap_array_function(timestamps.parse_unix_timestamps),
    "YEAR_OF": timestamps.make_calendar_field_builder("year"),
    "MONTH_OF": timestamps.make_calendar_field_builder("month"),
    "DAY_OF": timestamps.make_calendar_field_builder("day"),
}
