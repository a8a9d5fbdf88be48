"""Completes keywords, functions, the catalog's names and columns, and paths inside a string."""

from __future__ import annotations

import re
from collections.abc import Iterator

from prompt_toolkit.completion import CompleteEvent, Completer, Completion, PathCompleter
from prompt_toolkit.document import Document

from nes_coordinator.catalog import Catalog
from nes_coordinator.functions.aggregates import AGGREGATES
from nes_coordinator.functions.scalars import ALIASES, TYPING_RULES
from nes_coordinator.sql.dialect import RESERVED_WORDS
from nes_coordinator.sql.statements import EXPLAIN_FORMATS, EXPLAIN_STAGES, ObjectType, Show
from nes_core.connectors.registry import BUILT_IN_SINKS, BUILT_IN_SOURCES
from nes_core.types import DataType

_KEYWORDS = """
    ADVANCE BETWEEN BY CAST CREATE DROP END EXPLAIN FOR FORMAT FULL GROUP INNER INPUT_FORMATTER JSON LEFT
    LIMIT MODEL MODELS MODEL_INFERENCE NAME OUTER OUTPUT_FORMATTER PHYSICAL QUERIES QUERY RIGHT SCHEMA SET
    SHOW SINK SINKS SIZE SLIDING SOURCE SOURCES START TUMBLING TYPE VERSION WATERMARK WINDOW WORKER
    WORKERS
"""
_BUILT_IN_NAMES = sorted(
    {*_KEYWORDS.split(), *RESERVED_WORDS, *EXPLAIN_STAGES, *EXPLAIN_FORMATS, *DataType.__members__}
    | {*AGGREGATES, *filter(str.isidentifier, [*TYPING_RULES, *ALIASES]), *BUILT_IN_SOURCES, *BUILT_IN_SINKS}
)
_COLUMN_NAME_PATTERN = re.compile(r"(?:^\(?|, )([^\s:,]+)")


class SqlCompleter(Completer):
    def __init__(self, catalog: Catalog) -> None:
        self._catalog = catalog

    def get_completions(self, document: Document, complete_event: CompleteEvent) -> Iterator[Completion]:
        before = document.text_before_cursor
        if before.count("'") % 2:
            yield from PathCompleter().get_completions(Document(before.rpartition("'")[2]), complete_event)
            return
        prefix = re.split(r"\W", before)[-1]
        for word in dict.fromkeys([*self._iter_catalog_names(), *_BUILT_IN_NAMES]):
            if word.upper().startswith(prefix.upper()):
                yield Completion(_format_completion(word, prefix), -len(prefix))

    def _iter_catalog_names(self) -> Iterator[str]:
        for subject in (ObjectType.LOGICAL_SOURCE, ObjectType.SINK, ObjectType.MODEL):
            for record in self._catalog.list_objects(Show(subject)):
                yield record["name"]
                yield from _COLUMN_NAME_PATTERN.findall(record.get("schema", ""))


def _format_completion(word: str, prefix: str) -> str:
    if not re.fullmatch("[A-Z_][A-Z0-9_]*", word):
        return f'"{word}"'
    return word.lower() if prefix.islower() else word
