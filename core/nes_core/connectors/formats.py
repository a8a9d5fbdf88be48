"""Options of the input and output formats."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from enum import Enum
from pathlib import PurePath

from nes_core.errors import Code, NesError, format_value_for_error
from nes_core.options import make_option_error, option, parse_options

INPUT_PREFIX = "INPUT_FORMATTER."
OUTPUT_PREFIX = "OUTPUT_FORMATTER."
EXACT_INTEGERS_KEY = INPUT_PREFIX + "EXACT_INTEGERS"

Format = Enum("Format", ["CSV", "JSON", "PARQUET"])
Compression = Enum("Compression", ["NONE", "GZIP"])
Quotes = Enum("Quotes", ["RFC4180", "KEEP"])
OnError = Enum("OnError", ["FAIL", "SKIP", "NULL"])
Header = Enum("Header", ["NAMES", "TYPED", "NONE"])

_EXTENSIONS = {
    ".json": Format.JSON,
    ".jsonl": Format.JSON,
    ".ndjson": Format.JSON,
    ".parquet": Format.PARQUET,
}
_ESCAPES = {"n": "\n", "r": "\r", "t": "\t", "0": "\0"}


def infer_format(path: str | None) -> Format:
    """Returns the format that the extension of `path` implies, or CSV by default."""
    return _EXTENSIONS.get(strip_compression_suffix(path or "").suffix.lower(), Format.CSV)


def infer_compression(path: str) -> Compression:
    return Compression.GZIP if path.lower().endswith(".gz") else Compression.NONE


def strip_compression_suffix(path: str) -> PurePath:
    """Returns `path` without a final `.gz`."""
    return PurePath(path.removesuffix(path[-3:]) if infer_compression(path) is Compression.GZIP else path)


def parse_format(text: str, code: Code) -> Format:
    if text.upper() not in Format.__members__:
        raise NesError(code, f"unknown format {text!r}: expected one of {', '.join(Format.__members__)}")
    return Format[text.upper()]


def _parse_delimiter(text: str) -> bytes:
    if not text:
        raise ValueError("a delimiter cannot be empty")
    return re.sub(r"\\(.)", lambda match: _ESCAPES.get(match[1], match[1]), text).encode()


def _parse_delimiter_byte(text: str) -> bytes:
    delimiter = _parse_delimiter(text)
    if len(delimiter) != 1 or delimiter == b'"':
        raise ValueError("expected one byte other than a double quote")
    return delimiter


@dataclass(frozen=True)
class InputFormat:
    type: Format = option(Format.CSV, parse=lambda text: parse_format(text, Code.UnknownSourceType))
    field_delimiter: bytes = option(b",", parse=_parse_delimiter_byte)
    tuple_delimiter: bytes = option(b"\n", parse=_parse_delimiter_byte)
    allow_commas_in_strings: bool = True
    quotes: Quotes = Quotes.RFC4180
    on_error: OnError = OnError.FAIL
    exact_integers: bool = False
    """Whether to reject an integer that a float column cannot represent exactly. Set by schema inference."""

    def __post_init__(self) -> None:
        if self.field_delimiter == self.tuple_delimiter:
            delimiter = format_value_for_error(self.field_delimiter)
            raise make_option_error(f"FIELD_DELIMITER and TUPLE_DELIMITER must differ; both are {delimiter}")

    @staticmethod
    def parse(options: Mapping[str, str], defaults: Mapping[str, str], path: str | None) -> InputFormat:
        """Parses the INPUT_FORMATTER keys of `options`, which override `defaults`.

        `path` is the input file, or None if the source reads no file. Without a TYPE option, the extension of
        `path` selects the format.
        """
        values = {**defaults, **options}
        parsed = parse_options(InputFormat, values, INPUT_PREFIX)
        if parsed.type is Format.PARQUET and path is None:
            raise make_option_error("only a File source reads PARQUET")
        return parsed if INPUT_PREFIX + "TYPE" in values else replace(parsed, type=infer_format(path))


@dataclass(frozen=True)
class OutputFormat:
    field_delimiter: bytes = option(b",", parse=_parse_delimiter)
    tuple_delimiter: bytes = option(b"\n", parse=_parse_delimiter)
    quote_strings: bool | None = None
    """Whether to quote strings: all if True, none if False, and only where required if None."""
    null_text: str = ""
    float_decimals: int | None = option(None, minimum=1, maximum=17)
    """The number of decimal places of a float, or None for its shortest round-trip representation."""
    header: Header = Header.NAMES

    @staticmethod
    def parse(options: Mapping[str, str], defaults: Mapping[str, str]) -> OutputFormat:
        return parse_options(OutputFormat, {**defaults, **options}, OUTPUT_PREFIX)
