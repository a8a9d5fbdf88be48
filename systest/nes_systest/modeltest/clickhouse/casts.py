"""Builds ClickHouse conditions that detect a lossy cast, such as from 266 to the UInt8 value 10.

The type of an expected value is known only at execution time, so the conditions compare its string form.
"""

from __future__ import annotations

import re

from nes_coordinator.project.text import SqlText, TokenTree, split_nodes
from nes_systest.modeltest.clickhouse.dialect import ClickHouseTokenizer


def build_cast(original: str, type_name: str) -> str:
    # The float nearest to 0.29 is slightly smaller, so a direct cast would truncate it to the decimal 0.28.
    is_decimal = re.match(r"(Nullable\(\s*)?Decimal", type_name, re.IGNORECASE)
    return f"CAST({f'toString({original})' if is_decimal else original} AS {type_name})"


def build_lossy_cast_condition(original: str, cast: str, type_name: str) -> str | None:
    """Returns a SQL condition that is true if the expression `cast` differs in value from `original`.

    The condition is otherwise false or NULL. Returns None if a cast to `type_name` is never lossy.
    """
    return _build_loss_condition(original, cast, list(SqlText(type_name, ClickHouseTokenizer, "").nodes))


def _build_loss_condition(original: str, cast: str, type_nodes: list[TokenTree]) -> str | None:
    arguments = split_nodes(type_nodes[-1].children, ",")
    # Read the type name from the end, since a tuple element may start with a field name.
    name = type_nodes[-2 if type_nodes[-1].keyword == "(" else -1].keyword
    text = f"toString({original})"
    is_underflow = f"{cast} = 0 AND toFloat64OrNull({text}) != 0"
    if name == "NULLABLE":
        # A string that does not parse is cast to NULL.
        condition = _build_loss_condition(original, cast, arguments[0])
        return f"if(isNull({cast}), isNotNull({original}), {condition or 0})"
    if name in ("LOWCARDINALITY", "SIMPLEAGGREGATEFUNCTION"):
        return _build_loss_condition(original, cast, arguments[-1])
    if name in ("ARRAY", "MAP", "TUPLE"):
        condition = " OR ".join(filter(None, _build_element_loss_conditions(name, original, cast, arguments)))
        text_differs = f"{_build_number_list(original)} != {_build_number_list(cast)}"
        return (
            f"if(toTypeName({original}) ILIKE '{name}%', {condition}, {text_differs})" if condition else None
        )
    if name in ("BOOL", "BOOLEAN"):
        return f"toFloat64OrNull({text}) NOT IN (0, 1)"
    if re.fullmatch(r"U?INT\d*|(TINY|SMALL|BIG)INT|INTEGER|DECIMAL\d*|NUMERIC", name):
        # Compare as Decimal256 for precision, and as Float64 for values outside its range.
        decimal_differs = f"toDecimal256OrNull({text}, 36) != toDecimal256OrNull(toString({cast}), 36)"
        float_differs = f"toFloat64OrNull({text}) != toFloat64OrNull(toString({cast}))"
        has_fractional_seconds = f"match({text}, ':[0-9][0-9][.]0*[1-9]')"
        return f"(coalesce({decimal_differs}, {float_differs}, {has_fractional_seconds}) OR {is_underflow})"
    if re.fullmatch(r"B?FLOAT\d*|DOUBLE|REAL", name):
        # A fraction such as 0.1 denotes the nearest float, but an integer must be preserved exactly.
        integer_value = f"toInt256OrNull({text})"
        is_preserved = f"{integer_value} = accurateCastOrNull({cast}, 'Int256') OR {text} = toString({cast})"
        return f"if(isInfinite({cast}), {text} NOT ILIKE '%inf%', NOT ({is_preserved}) OR {is_underflow})"
    if name.startswith("ENUM") or name == "IPV4":
        return f"{_build_numeric_value(original)} != {'toUInt32' if name == 'IPV4' else 'toInt16'}({cast})"
    if name in ("DATE", "DATE32"):
        is_preserved = f"match({text}, concat('^', toString({cast}), '([ T][0:.]*(Z|[-+].*)?)?$'))"
        # A numeric value is either days since the epoch, or the Unix time of a midnight.
        counts = (f"toInt64({cast})", f"toInt64(toDateTime64({cast}, 0))")
        count_differs = " AND ".join(f"{_build_numeric_value(original)} != {count}" for count in counts)
        return (
            f"(match({text}, '^[0-9]{{4}}-[0-9][0-9]-[0-9][0-9]') AND NOT {is_preserved} OR {count_differs})"
        )
    if name in ("DATETIME", "DATETIME64"):
        precision = "0" if name == "DATETIME" else arguments[0][0].keyword if arguments else "3"
        # A time zone shifts the date by at most one day; a larger shift means an out-of-range value.
        day = f"toDate32OrNull(extract({text}, '^[0-9]{{4}}-[0-9][0-9]-[0-9][0-9]'))"
        is_out_of_range = f"abs(dateDiff('day', {day}, toDate32({cast}))) > 1"
        has_excess_precision = f"match({text}, '[.][0-9]{{{precision}}}0*[1-9][0-9]*(Z|[-+].*)?$')"
        has_field_overflow = f"match({text}, '[ T](2[4-9]|[3-9][0-9]):|:[6-9][0-9]')"
        seconds_differ = f"abs({_build_numeric_value(original)} - toFloat64({cast})) >= 1"
        return f"({has_excess_precision} OR {is_out_of_range} OR {has_field_overflow} OR {seconds_differ})"
    return None


def _build_numeric_value(original: str) -> str:
    """Returns a SQL expression that converts `original` to Float64, or to NULL for a non-numeric type.

    Strings and enums convert to NULL, since their digits may denote a date or an enum member.
    """
    return f"toFloat64OrNull(if(match(toTypeName({original}), 'String|Enum'), '', toString({original})))"


def _build_number_list(value: str) -> str:
    numbers = f"extractAll(ifNull(toString({value}), ''), '-?[0-9][0-9.]*(?:e[-+]?[0-9]+)?')"
    return f"arrayMap(toFloat64OrZero, {numbers})"


def _build_element_loss_conditions(
    name: str, original: str, cast: str, element_types: list[list[TokenTree]]
) -> list[str | None]:
    if name == "TUPLE":
        return [
            _build_loss_condition(
                f"tupleElement({original}, {element_number})",
                f"tupleElement({cast}, {element_number})",
                type_nodes,
            )
            for element_number, type_nodes in enumerate(element_types, 1)
        ]
    conditions: list[str | None] = []
    for accessor, type_nodes in zip(
        ("mapKeys", "mapValues") if name == "MAP" else ("",), element_types, strict=False
    ):
        original_element, cast_element = f"__written{type_nodes[0].start}", f"__cast{type_nodes[0].start}"
        if element_condition := _build_loss_condition(original_element, cast_element, type_nodes):
            predicate = f"({original_element}, {cast_element}) -> ifNull({element_condition}, 0)"
            conditions.append(f"arrayExists({predicate}, {accessor}({original}), {accessor}({cast}))")
    return conditions
