"""Options of the Generator source, and the parser of GENERATOR_SCHEMA."""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from enum import Enum
from fractions import Fraction
from typing import ClassVar, TypeAlias

from nes_core.connectors.common import DAY_MS
from nes_core.connectors.protocols import SourceOptions
from nes_core.limits import MAX_RECORD_BYTES
from nes_core.options import make_option_error, option
from nes_core.types import DataType

StopWhen = Enum("StopWhen", ["ALL", "ONE", "NONE"])
RateType = Enum("RateType", ["FIXED", "SINUS"])

_FIELD_PATTERN = re.compile(r'(?:"[^"]*"|[^,\n])+')
_RATE_KEYS = {RateType.FIXED: {"emit_rate"}, RateType.SINUS: {"amplitude", "frequency"}}
_USAGE = {
    "SEQUENCE": "type start end step",
    "WORDLIST": "path",
    "RANDOMSTR": "min max",
    "NORMAL_DISTRIBUTION": "type a b",
}


@dataclass(frozen=True)
class SequenceField:
    """A generated column that increases from `start` by `step`, and repeats its first value >= `end`."""

    type: DataType
    start: Fraction
    end: Fraction
    step: Fraction

    @property
    def step_count(self) -> int | None:
        """The number of steps to reach `end`, or None if it is never reached because `step` is 0."""
        if self.start >= self.end:
            return 0
        return math.ceil((self.end - self.start) / self.step) if self.step else None


@dataclass(frozen=True)
class WordListField:
    type: ClassVar[DataType] = DataType.VARSIZED
    path: str


@dataclass(frozen=True)
class RandomStringField:
    type: ClassVar[DataType] = DataType.VARSIZED
    min_length: int
    max_length: int


@dataclass(frozen=True)
class NormalField:
    type: DataType
    mean: float
    standard_deviation: float


@dataclass(frozen=True)
class BinomialField:
    type: DataType
    trial_count: int
    probability: float


GeneratedField: TypeAlias = SequenceField | WordListField | RandomStringField | NormalField | BinomialField


def _parse_fields(text: str) -> tuple[GeneratedField, ...]:
    fields = tuple(_parse_field(field.strip()) for field in _FIELD_PATTERN.findall(text) if field.strip())
    if not fields:
        raise ValueError("expected at least one field")
    return fields


def _parse_field(text: str) -> GeneratedField:
    if (path := _parse_word_list_path(text)) is not None:
        return WordListField(path)
    keyword, *tokens = text.split()
    match keyword.upper(), tokens:
        case "SEQUENCE", [type_name, start, end, step]:
            return _parse_sequence(_parse_numeric_type(type_name), start, end, step)
        case "RANDOMSTR", [min_length, max_length]:
            return _create_random_string_field(
                int(_parse_number(min_length, DataType.INT64)), int(_parse_number(max_length, DataType.INT64))
            )
        case "NORMAL_DISTRIBUTION", [type_name, first_parameter, second_parameter]:
            data_type = _parse_numeric_type(type_name)
            parse_distribution = _parse_normal if data_type.is_float else _parse_binomial
            return parse_distribution(data_type, first_parameter, second_parameter)
        case field_name, _ if field_name in _USAGE:
            raise ValueError(f"expected {field_name} {_USAGE[field_name]}")
    raise ValueError(f"{keyword} is not one of {', '.join(_USAGE)}")


def _parse_word_list_path(field: str) -> str | None:
    match = re.fullmatch(r'WORDLIST\s+"?(.+?)"?', field.strip(), re.IGNORECASE | re.DOTALL)
    return match[1] if match else None


def _parse_sequence(data_type: DataType, start: str, end: str, step: str) -> SequenceField:
    sequence = SequenceField(
        data_type,
        _parse_number(start, data_type),
        _parse_number(end, data_type),
        _parse_number(step, data_type),
    )
    if sequence.step < 0:
        raise ValueError(f"the step of a SEQUENCE cannot be negative, got {step}")
    return sequence


def _create_random_string_field(min_length: int, max_length: int) -> RandomStringField:
    if not 0 < min_length <= max_length <= MAX_RECORD_BYTES:
        raise ValueError(
            f"RANDOMSTR requires 0 < min <= max <= {MAX_RECORD_BYTES}, got {min_length} and {max_length}"
        )
    return RandomStringField(min_length, max_length)


def _parse_normal(data_type: DataType, mean: str, standard_deviation: str) -> NormalField:
    field = NormalField(
        data_type,
        float(_parse_number(mean, data_type)),
        float(_parse_number(standard_deviation, DataType.FLOAT64)),
    )
    if field.standard_deviation < 0:
        raise ValueError(f"the standard deviation cannot be negative, got {standard_deviation}")
    return field


def _parse_binomial(data_type: DataType, trial_count: str, probability: str) -> BinomialField:
    field = BinomialField(
        data_type,
        int(_parse_number(trial_count, data_type)),
        float(_parse_number(probability, DataType.FLOAT64)),
    )
    if not (0 <= field.trial_count <= DataType.INT64.value_range[1] and 0 <= field.probability <= 1):
        raise ValueError(
            "an integer NORMAL_DISTRIBUTION requires a trial count and a probability, "
            f"got {trial_count} and {probability}"
        )
    return field


def _parse_numeric_type(token: str) -> DataType:
    data_type = DataType.__members__.get(token.upper())
    if data_type is None or not data_type.is_numeric:
        raise ValueError(f"{token} is not a numeric type")
    return data_type


def _parse_number(token: str, data_type: DataType) -> Fraction:
    """Parses `token`, a value of `data_type`, as an exact fraction, so that ten steps of 0.1 sum to 1."""
    try:
        number = Fraction(int(token) if data_type.is_integer else repr(float(token)))
    except ValueError:
        raise ValueError(f"{token} is not a valid {data_type}") from None
    if data_type.is_integer and not data_type.value_range[0] <= number <= data_type.value_range[1]:
        raise ValueError(f"{token} does not fit {data_type}")
    return number


def _parse_rate(text: str) -> tuple[tuple[str, float], ...]:
    tokens = text.lower().replace(",", " ").split()
    try:
        pairs = tuple((key, float(value)) for key, value in zip(tokens[::2], tokens[1::2], strict=True))
    except ValueError:
        raise ValueError("expected 'emit_rate R' or 'amplitude A, frequency F'") from None
    if not all(0 < value <= 1e15 for _, value in pairs):
        raise ValueError("expected numbers above 0 and up to 1e15")
    return pairs


@dataclass(frozen=True, kw_only=True)
class GeneratorSource(SourceOptions):
    runtime = "nes_worker.connectors.generator.source:GeneratorReader"
    may_have_splits = False

    fields: tuple[GeneratedField, ...] = option(key="GENERATOR_SCHEMA", parse=_parse_fields)
    stop_when: StopWhen = option(key="STOP_GENERATOR_WHEN_SEQUENCE_FINISHES")
    seed: int | None = option(None, minimum=0, maximum=(1 << 32) - 1)
    max_runtime_ms: int = option(-1, minimum=-1, maximum=1 << 62)
    flush_interval_ms: float = option(10.0, minimum=0, maximum=DAY_MS)
    rate_type: RateType = option(RateType.FIXED, key="GENERATOR_RATE_TYPE")
    rate: tuple[tuple[str, float], ...] = option(
        (("emit_rate", 1000.0),), key="GENERATOR_RATE_CONFIG", parse=_parse_rate
    )
    """The (name, value) parameters of the rate: `emit_rate`, or `amplitude` and `frequency`.

    `emit_rate` and `amplitude` are in rows per second, and `frequency` is in radians per second.
    """

    def __post_init__(self) -> None:
        expected_keys = sorted(_RATE_KEYS[self.rate_type])
        if sorted(key for key, _ in self.rate) != expected_keys:
            key_names = " and ".join(expected_keys)
            raise make_option_error(
                f"a {self.rate_type.name} rate requires {key_names} in SOURCE.GENERATOR_RATE_CONFIG"
            )

    @property
    def row_count(self) -> int | None:
        """The total number of rows, or None if no sequence ends the source under `stop_when`."""
        step_counts = [field.step_count for field in self.fields if isinstance(field, SequenceField)]
        row_counts = [max(count, 1) for count in step_counts if count is not None]
        if self.stop_when is StopWhen.ONE:
            return min(row_counts, default=None)
        if self.stop_when is StopWhen.ALL and len(row_counts) == len(step_counts):
            return max(row_counts, default=0)
        return None

    @classmethod
    def relocate(cls, options: Mapping[str, str], move: Callable[[str], str]) -> dict[str, str]:
        def rewrite_field(field: re.Match[str]) -> str:
            path = _parse_word_list_path(field[0])
            return field[0] if path is None else f'WORDLIST "{move(path)}"'

        return {
            key: _FIELD_PATTERN.sub(rewrite_field, text) if key == "SOURCE.GENERATOR_SCHEMA" else text
            for key, text in options.items()
        }
