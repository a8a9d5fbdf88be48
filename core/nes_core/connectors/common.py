"""Constants, option parsers and base classes that the built-in connectors share."""

from __future__ import annotations

from dataclasses import dataclass

from nes_core.connectors.formats import Format, infer_format, parse_format
from nes_core.connectors.protocols import SinkOptions
from nes_core.errors import Code
from nes_core.options import make_option_error, option

DAY_MS = 86_400_000
DEFAULT_FLUSH_INTERVAL_MS = 2.0
"""The default time for which a blocking reader accumulates a block after its first byte arrives."""


def parse_path(text: str) -> str:
    if not text or "\0" in text:
        raise ValueError("expected the path of a file")
    return text


@dataclass(frozen=True, kw_only=True)
class FormattedSink(SinkOptions):
    """The options of a sink that serializes rows in `output_format`."""

    output_format: Format | None = option(
        None, parse=lambda text: parse_format(text, Code.UnknownOutputFormatterType)
    )

    # Accepted for compatibility with NebulaStream, which also ignores these three options.
    add_timestamp: bool = False
    backpressure_upper_threshold: int = 1000
    backpressure_lower_threshold: int = 200

    def __post_init__(self) -> None:
        if self.output_format is Format.PARQUET and not self.path:
            raise make_option_error("only a File sink writes PARQUET")

    @property
    def format(self) -> Format:
        return self.output_format or infer_format(self.path)
