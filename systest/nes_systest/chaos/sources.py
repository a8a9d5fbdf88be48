"""Generates the declarations and input files of the physical sources in a chaos scenario."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from random import Random

from nes_systest.distributed import with_malformed_record

ROW_COUNT = 1500
STEP_MS = 8
"""The event-time interval between rows of one source. Each source has a distinct `offset` < `STEP_MS`."""
_ROWS_PER_SECOND = 2500
_UNTHROTTLED_ROWS_PER_SECOND = 10**8


@dataclass(frozen=True)
class Source:
    stream: str
    worker: str
    offset: int
    seed: int
    is_generator: bool
    """True for a rate-limited Generator source, false for a File source."""
    is_out_of_order: bool = False

    def build_declaration(self, directory: Path, host: str, is_throttled: bool) -> str:
        if self.is_generator:
            rate = _ROWS_PER_SECOND if is_throttled else _UNTHROTTLED_ROWS_PER_SECOND
            fields = f"SEQUENCE UINT64 {self.offset} {ROW_COUNT * STEP_MS} {STEP_MS}, RANDOMSTR 1 1"
            options = {
                "GENERATOR_SCHEMA": f"{fields}, NORMAL_DISTRIBUTION INT64 40 0.5",
                "STOP_GENERATOR_WHEN_SEQUENCE_FINISHES": "ONE",
                "SEED": str(self.seed),
                "GENERATOR_RATE_CONFIG": f"emit_rate {rate}",
            }
        else:
            options = {"FILE_PATH": str(self._get_path(directory))}
        items = ", ".join(
            f"{quote_string(value)} AS SOURCE.{key}" for key, value in (options | {"HOST": host}).items()
        )
        connector = "Generator" if self.is_generator else "File"
        return f"CREATE PHYSICAL SOURCE FOR {self.stream} TYPE {connector} SET ({items});"

    def write_file(self, directory: Path, malformed_row: int | None = None) -> None:
        if self.is_generator:
            return
        random = Random(self.seed)
        times = list(range(self.offset, ROW_COUNT * STEP_MS, STEP_MS))
        if self.is_out_of_order:
            times[::2], times[1::2] = times[1::2], times[::2]
        lines = [f"{time},{random.choice('abcdefghijklmnop')},{random.randint(12, 28)}" for time in times]
        if malformed_row is not None:
            lines = with_malformed_record(lines, malformed_row)
        self._get_path(directory).write_text("\n".join(lines) + "\n", encoding="utf-8")

    def _get_path(self, directory: Path) -> Path:
        return directory / f"{self.stream}-{self.offset}.csv"


def quote_string(text: str) -> str:
    return "'" + text.replace("'", "''") + "'"
