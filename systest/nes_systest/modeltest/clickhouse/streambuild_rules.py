"""Applies StreamBuild's validation rules, so that no test passes on a model that StreamBuild rejects."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping

from nes_coordinator.project.graph import Model, Project
from nes_coordinator.project.text import SqlText, TokenKind, iter_levels
from nes_core.errors import Code, NesError, format_suggestion
from nes_systest.modeltest.clickhouse.select_list import split_set_operands

TABLE_KEYS = (
    "engine",
    "order_by",
    "partition_by",
    "ttl",
    "retention",
    "settings",
    "execution_settings",
    "replay_anchor",
    "replay_on_change",
    "bounded_replay_fallback",
)
MODEL_KEYS = ("kind", "description", "columns", "audits", "relation_name", *TABLE_KEYS)

_NON_TABLE_PREFIXES = ("ARRAY", "DISTINCT", "FILL", ".", "AS")
"""The tokens after which FROM or JOIN does not introduce a table, as in ARRAY JOIN and IS DISTINCT FROM."""


def check_model(model: Model, columns: Collection[str]) -> None:
    _check_header(model)
    _check_query(model)
    for key in ("order_by", "partition_by", "ttl"):
        value = model.header.get(key) or []
        for expression in value if isinstance(value, list) else [value]:
            for name in _find_leading_columns(
                SqlText(str(expression), model.sql.tokenizer_class, model.sql.file)
            ):
                if name not in columns:
                    hint = format_suggestion(name, columns)
                    raise _make_model_error(
                        model, f'{key} names "{name}", which is not an output column{hint}'
                    )


def check_graph(
    project: Project, modes: Mapping[str, str], allowed_references: Collection[tuple[str, str]] | None
) -> None:
    """Raises `NesError` if a reference between the models of `project` violates a StreamBuild rule.

    `modes` maps each pipeline name to its mode. `allowed_references` contains the permitted (upstream,
    downstream) pipeline pairs, or is None to permit all pairs.
    """
    driving_sources = {name: name for name in project.sources}
    pipeline_sources: dict[str, str] = {}
    for name in project.find_dependencies(project.models):
        if not (model := project.models.get(name)):
            continue
        for input_model in filter(None, map(project.models.get, model.inputs)):
            pair = input_model.pipeline, model.pipeline
            if _is_view(input_model):
                raise _make_model_error(model, f'"{input_model.name}" is a view, which no model may read')
            if {modes.get(pipeline) for pipeline in pair} == {"direct", "virtual"}:
                raise _make_model_error(
                    model, f'reading "{input_model.name}" joins a direct and a virtual pipeline'
                )
            if allowed_references is not None and pair[0] != pair[1] and pair not in allowed_references:
                raise _make_model_error(
                    model, f"allowed_cross_pipeline_references lacks {pair[0]} to {pair[1]}"
                )
        if not _is_view(model):
            driving_sources[name] = driving_source = driving_sources[_get_driving_input(model)]
            if (other := pipeline_sources.setdefault(model.pipeline, driving_source)) != driving_source:
                raise _make_model_error(
                    model, f'its pipeline is driven by two sources, "{other}" and "{driving_source}"'
                )


def _is_view(model: Model) -> bool:
    return model.header.get("kind") == "view"


def _get_driving_input(model: Model) -> str:
    driving_inputs = sorted({reference.name for reference in model.references if not reference.ref_type})
    if len(driving_inputs) != 1:
        input_list = ", ".join(driving_inputs) or "none"
        raise _make_model_error(
            model, f"a table needs one driving input, and a ref_type on all others; found {input_list}"
        )
    return driving_inputs[0]


def _check_header(model: Model) -> None:
    if (kind := model.header.get("kind", "table")) not in ("table", "view"):
        raise _make_model_error(model, f'kind must be table or view, got "{kind}"')
    if model.header.get("ttl") and model.header.get("retention"):
        raise _make_model_error(model, "a model cannot have both ttl and retention")
    if _is_view(model):
        if keys := [key for key in model.header if key in TABLE_KEYS]:
            raise _make_model_error(model, f"a view cannot have {keys[0]}")
        if any(reference.ref_type for reference in model.references):
            raise _make_model_error(model, "a view cannot use ref_type")


def _check_query(model: Model) -> None:
    sql = model.sql
    if other_branches := split_set_operands(sql.nodes)[1:]:
        raise sql.make_error(
            "a model must be one SELECT; put UNION, EXCEPT or INTERSECT in a CTE", other_branches[0][0].start
        )
    queries = [level for level in iter_levels(sql.nodes) if any(node.keyword == "SELECT" for node in level)]
    triples = [triple for level in queries for triple in zip(level, level[1:], level[2:], strict=False)]
    # A name followed by "(" or "AS (" is a table function, such as __ref, or a CTE.
    relations = {
        name.token.name
        for name, *after in triples
        if [node.keyword for node in after] == ["AS", "("] or after[0].keyword == "("
    }
    relations |= {level[-2].token.name for level in queries if level[1:] and level[-1].keyword == "("}
    for before, word, table in triples:
        if word.keyword == "PREWHERE" and not _is_view(model):
            raise sql.make_error("a table model cannot use PREWHERE", word.start)
        is_table_reference = word.keyword in ("FROM", "JOIN") and before.keyword not in _NON_TABLE_PREFIXES
        if (
            is_table_reference
            and table.token.kind in (TokenKind.WORD, TokenKind.QUOTED_IDENTIFIER)
            and table.token.name not in relations
        ):
            message = f'"{table.token.name}" is a physical table; use __ref() or __source()'
            raise sql.make_error(message, table.start, Code.UnknownSourceName)


def _find_leading_columns(expression: SqlText) -> Iterator[str]:
    """Yields the column names at the start of `expression` or of a function argument in `expression`.

    Identifiers at other positions are skipped, since they may be TTL keywords.
    """
    for level in iter_levels(expression.nodes):
        keywords = [",", *(node.keyword for node in level), ""]
        for before, node, after in zip(keywords, level, keywords[2:], strict=False):
            is_name = node.token.text.isidentifier() or node.token.kind is TokenKind.QUOTED_IDENTIFIER
            if (
                is_name
                and before == ","
                and after in (",", "+", "")
                and node.keyword not in ("NULL", "TRUE", "FALSE")
            ):
                yield node.token.name


def _make_model_error(model: Model, message: str) -> NesError:
    return NesError(Code.InvalidStatement, message, model.location)
