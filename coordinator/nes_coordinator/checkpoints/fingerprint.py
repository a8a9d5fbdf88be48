"""Computes the fingerprint of a query, which prevents other queries from restoring its checkpoints.

The fingerprint is a digest of the user input that determines the result: the tokens of the query, the
declarations that it uses, and the settings. A release that plans the query differently therefore computes the
same digest. Every rule in this module is part of checkpoint format 1.
"""

from __future__ import annotations

import hashlib
import json
import re
from collections.abc import Iterable, Iterator
from enum import Enum

from nes_coordinator.sql.source_text import SpanKind
from nes_core.config.settings import Settings
from nes_core.connectors.formats import EXACT_INTEGERS_KEY
from nes_core.connectors.registry import SINK_PREFIX, SOURCE_PREFIX, get_declared_secret_keys
from nes_core.plan import ConnectorConfig, Infer, Sink, Source
from nes_core.system.secrets import mask_options
from nes_core.types import Schema

_UNQUOTED_WORD = re.compile(r"\d[\w.]*|\w+|\S")
"""Matches one format 1 token: a number with its suffix, a word, or one operator character."""


def compute_fingerprint(logical_plan: Sink, worker_settings: Iterable[Settings]) -> str:
    settings = {json.dumps(_describe_settings(each), sort_keys=True) for each in worker_settings}
    description = [
        _tokenize_query(logical_plan.query_text),
        [*_describe_declarations(logical_plan)],
        sorted(settings),
    ]
    return hashlib.sha256(json.dumps(description, sort_keys=True).encode()).hexdigest()


def _tokenize_query(query_text: str) -> list[str]:
    """Returns the tokens of `query_text`, with unquoted ones in upper case.

    Omits the value in `value AS PREFIX.KEY`, which may be a secret. `_describe_declarations` covers options.
    """
    # Imported here so that commands which parse no SQL do not load sqlglot.
    from nes_coordinator.sql.tokenizer import BaseTokenizer

    words: list[str] = []
    for kind, start, end in BaseTokenizer().scan_spans(query_text):
        text = query_text[start:end]
        words += map(str.upper, _UNQUOTED_WORD.findall(text)) if kind is SpanKind.UNQUOTED else [text]
    return [word for index, word in enumerate(words) if words[index + 1 : index + 4 : 2] != ["AS", "."]]


def _describe_declarations(sink: Sink) -> Iterator[object]:
    if sink.config:
        # The binder chooses the columns of an inline sink.
        yield (
            _describe_schema(sink.columns) if sink.name else None,
            _describe_config(sink.config, SINK_PREFIX),
        )
    for node in sink.iter_nodes():
        if isinstance(node, Source):
            yield (
                _describe_schema(node.columns),
                [_describe_config(each, SOURCE_PREFIX) for each in node.configs],
            )
        elif isinstance(node, Infer):
            digest = hashlib.sha256(node.model.onnx_bytes).hexdigest()
            yield _describe_schema(node.model.inputs), _describe_schema(node.model.outputs), digest


def _describe_schema(schema: Schema) -> object:
    return [(column.name, column.type.name, column.nullable) for column in schema]


def _describe_config(config: ConnectorConfig, prefix: str) -> object:
    """Returns the connector name and the options of `config`, with secrets masked.

    Secrets may change between runs, and could be brute-forced from a digest. `prefix` is `SOURCE_PREFIX` or
    `SINK_PREFIX`.
    """
    # Schema inference adds this option, and earlier releases did not.
    options = {key: value for key, value in config.options.items() if key != EXACT_INTEGERS_KEY}
    return config.connector, mask_options(options, get_declared_secret_keys(config, prefix))


def _describe_settings(settings: Settings) -> dict[str, object]:
    """Returns the non-default query-wide values of `settings`, and its `format_defaults`.

    Defaults are omitted so that a setting added in a later release does not change the fingerprint.
    """
    defaults = Settings().get_query_wide_values()
    changed = {
        key: value.name if isinstance(value, Enum) else value
        for key, value in settings.get_query_wide_values().items()
        if value != defaults[key]
    }
    return {**changed, **settings.format_defaults}
