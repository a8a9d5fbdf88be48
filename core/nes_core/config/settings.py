"""The settings of the SQL dialect, the optimizer and the workers.

Settings are strings under dotted keys. Their layers (profile, topology, command line, test file) are merged
as plain dictionaries, sent with the query, and parsed into `Settings`.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field, fields, replace
from enum import Enum
from typing import TypeAlias

from nes_core.connectors.formats import INPUT_PREFIX, OUTPUT_PREFIX, InputFormat, OutputFormat
from nes_core.options import option, parse_option_value, parse_options

Overrides: TypeAlias = Mapping[str, str]

IntegerOverflow = Enum("IntegerOverflow", ["FAIL", "WRAP"])
SumType = Enum("SumType", ["WIDE", "INPUT"])
StringCast = Enum("StringCast", ["STRICT", "STRIP"])
LateRows = Enum("LateRows", ["FAIL", "DROP"])
JoinStrategy = Enum("JoinStrategy", ["OPTIMIZER_CHOOSES", "HASH_JOIN", "NESTED_LOOP_JOIN"])
Comparison = Enum("Comparison", ["STRICT", "LENIENT"])
_ExecutionMode = Enum("_ExecutionMode", ["COMPILER", "INTERPRETER"])
_DumpMode = Enum("_DumpMode", ["NONE", "CONSOLE", "FILE", "FILE_AND_CONSOLE"])

_EXECUTION_PREFIX = "worker.default_query_execution."
_OPTIMIZATION_PREFIX = "worker.default_query_optimization."
_QUEUE_SETTINGS = ("sender_queue_size", "max_pending_acks", "receiver_queue_size")

IGNORED_SETTINGS: dict[str, type] = {
    "enable_event_trace": bool,
    "worker.dump_graph": bool,
    "worker.dump_compilation_result": _DumpMode,
    "worker.number_of_buffers_in_global_buffer_manager": int,
    "worker.total_memory_in_bytes": int,
    "worker.unpooled_memory_fraction": float,
    "worker.query_engine.admission_queue_size": int,
    _EXECUTION_PREFIX + "execution_mode": _ExecutionMode,
    _EXECUTION_PREFIX + "page_size": int,
    _EXECUTION_PREFIX + "number_of_partitions": int,
    _EXECUTION_PREFIX + "number_of_records_per_key": int,
    _EXECUTION_PREFIX + "max_number_of_buckets": int,
    _EXECUTION_PREFIX + "slice_cache.enable_slice_cache": bool,
    _EXECUTION_PREFIX + "slice_cache.number_of_entries_slicecache": int,
    **{
        f"worker.network.{name}": int
        for name in (*_QUEUE_SETTINGS, "sender_io_threads", "receiver_io_threads")
    },
    **{
        f"{_OPTIMIZATION_PREFIX}network.{name}": int
        for name in (*_QUEUE_SETTINGS, "backpressure_upper_threshold", "backpressure_lower_threshold")
    },
}
"""The NebulaStream settings that have no effect on this engine. Their values are still validated."""


def _parse_names(text: str) -> frozenset[str]:
    return frozenset(text.replace(",", " ").split())


def _parse_optional_path(text: str) -> str | None:
    if "\0" in text:
        raise ValueError("expected the path of a file")
    return text or None


@dataclass(frozen=True)
class Settings:
    integer_overflow: IntegerOverflow = option(IntegerOverflow.FAIL, key="sql.integer_overflow")
    sum_type: SumType = option(SumType.WIDE, key="sql.sum_type")
    string_cast: StringCast = option(StringCast.STRICT, key="sql.string_cast")
    late_rows: LateRows = option(LateRows.FAIL, key="sql.late_rows")
    idle_timeout_ms: int | None = option(None, key="sql.idle_timeout_ms", minimum=1, maximum=1 << 40)
    """The time without input after which an unbounded source is marked idle. None disables the timeout.

    The watermark of an idle source advances with the watermarks of the other sources.
    """
    max_time_jump_ms: int | None = option(None, key="sql.max_time_jump_ms", minimum=1, maximum=1 << 60)
    time_jump_rows: int = option(3, key="sql.time_jump_rows", minimum=1, maximum=100)
    """The number of rows that must confirm a timestamp jump above `max_time_jump_ms`.

    The jump advances the watermark only after that confirmation.
    """
    dead_letter_file: str | None = option(None, key="sql.dead_letter_file", parse=_parse_optional_path)

    join_strategy: JoinStrategy = option(
        JoinStrategy.OPTIMIZER_CHOOSES, key=_OPTIMIZATION_PREFIX + "join_strategy"
    )
    disabled_rules: frozenset[str] = option(
        frozenset(), key=_OPTIMIZATION_PREFIX + "disabled_rules", parse=_parse_names
    )
    """The names of the optimizer rules to skip, or `all`."""

    thread_count: int | None = option(
        None, key="worker.query_engine.number_of_worker_threads", minimum=1, maximum=1024
    )
    """The number of compute threads. None means one per CPU core."""
    block_bytes: int = option(
        3 << 20, key=_EXECUTION_PREFIX + "operator_buffer_size", minimum=1, maximum=256 << 20
    )
    max_blocks_in_flight: int | None = option(None, key="worker.default_max_inflight_buffers", minimum=1)
    """The maximum number of blocks in one pipeline. None derives it from the number of compute threads."""
    max_unacknowledged_bytes: int = option(16 << 20, key="worker.network.max_unacknowledged_bytes", minimum=1)
    network_timeout_ms: int = option(15_000, key="worker.network.patience_ms", minimum=100, maximum=1 << 40)
    """The time that a link, a worker or a client may be unresponsive before its queries fail."""
    recovery_timeout_ms: int = option(600_000, key="recovery.timeout_ms", minimum=100, maximum=1 << 40)
    """The time that a query with checkpoints waits for unavailable workers."""
    checkpoint_timeout_ms: int = option(
        600_000, key="recovery.checkpoint_timeout_ms", minimum=100, maximum=1 << 40
    )
    """The maximum time for which checkpoints may fail repeatedly, or wait for a blocked sink."""
    query_memory_bytes: int = option(4 << 30, key="worker.query_memory_limit_in_bytes", minimum=1)
    """The maximum size of the window state of one fragment."""

    comparison: Comparison = option(Comparison.STRICT, key="systest.comparison")
    """How `systest` compares actual and expected rows. It has no effect on a query."""

    format_defaults: Mapping[str, str] = field(default_factory=dict, metadata={"derived": True})
    """INPUT_FORMATTER.* and OUTPUT_FORMATTER.* options for the sources and sinks that do not set them."""

    @property
    def needs_stateful_watermarks(self) -> bool:
        """Whether the watermark generator classifies each row against earlier rows, which requires state."""
        return bool(self.late_rows is LateRows.DROP or self.idle_timeout_ms or self.max_time_jump_ms)

    def get_query_wide_values(self) -> dict[str, object]:
        """Returns, by key, the settings that affect a query's result and must be equal on all its workers."""
        return {
            key: getattr(self, setting.name)
            for setting in fields(self)
            if (key := setting.metadata.get("key") or "").startswith("sql.") and key != "sql.dead_letter_file"
        }

    @staticmethod
    def parse(*layers: Overrides) -> Settings:
        """Merges and parses the setting dictionaries `layers`, of which later ones take precedence.

        Raises error 1000 for an unknown key or an invalid value.
        """
        engine_settings, format_options = {}, {}
        for key, text in merge_settings(*layers).items():
            if key.upper().startswith((INPUT_PREFIX, OUTPUT_PREFIX)):
                format_options[key.upper()] = text
            elif key in IGNORED_SETTINGS:
                parse_option_value(key, text, IGNORED_SETTINGS[key])
            else:
                engine_settings[key] = text
        parse_options(InputFormat, format_options, INPUT_PREFIX)
        parse_options(OutputFormat, format_options, OUTPUT_PREFIX)
        return replace(parse_options(Settings, engine_settings), format_defaults=format_options)


def merge_settings(*layers: Overrides) -> dict[str, str]:
    """Returns the entries of all `layers` in one dict with normalized keys. Later layers take precedence."""
    return {_normalize_key(key): text for layer in layers for key, text in layer.items()}


def _normalize_key(key: str) -> str:
    """Returns `key` in lower case, adding the `worker.` prefix where NebulaStream's manual omits it."""
    key = key.lower()
    return f"worker.{key}" if key.startswith(("default_query_", "query_engine.")) else key
