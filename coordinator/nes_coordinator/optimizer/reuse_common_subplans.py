from __future__ import annotations

import dataclasses
from collections import Counter, defaultdict
from collections.abc import Hashable, Mapping
from dataclasses import replace
from typing import Any, assert_never

from nes_core.connectors.registry import parse_source_options
from nes_core.expressions import Call, Column, Expr, Literal, iter_subexpressions
from nes_core.plan import Plan, Sink, Source, assign_operator_ids, merge_duplicates


def reuse_common_subplans(query: Sink) -> Sink:
    """Returns `query` with operator ids, and with equal subplans merged if their root `can_be_shared`.

    Sources that read the same input also get a `reader_group_id`, whether or not they are merged.
    """
    tree = assign_operator_ids(query)
    if sum(not node.inputs for node in tree.iter_nodes()) < 2:
        return tree
    tree = _assign_reader_groups(tree)
    class_ids = _find_equivalence_classes(tree)
    class_sizes = Counter(class_ids.values())
    duplicated = {node: class_id for node, class_id in class_ids.items() if class_sizes[class_id] > 1}
    return merge_duplicates(
        tree, {node: class_id for node, class_id in duplicated.items() if node.can_be_shared}
    )


def _assign_reader_groups(tree: Sink) -> Sink:
    sources_by_input: defaultdict[Hashable, list[Source]] = defaultdict(list)
    for node in tree.iter_nodes():
        if isinstance(node, Source):
            sources_by_input[_make_input_key(node)].append(node)
    grouped_sources: dict[Plan, Plan] = {
        source: replace(source, reader_group_id=sources[0].operator_id)
        for sources in sources_by_input.values()
        if len(sources) > 1
        for source in sources
    }
    return tree.with_inputs([tree.input.transform_up(lambda node: grouped_sources.get(node, node))])


def _make_input_key(source: Source) -> Hashable:
    """Returns a key that is equal for sources that read the same input as `source`.

    Two declarations of a connection open separate connections, so their keys differ. The key of a source with
    a path ignores its name and location, because one path always denotes the same file or pipe.
    """
    (config,) = source.configs
    if parse_source_options(config).path:
        source = replace(source, name=None, configs=(replace(config, location=None),))
    return _make_fields_key(source, {})


def _find_equivalence_classes(tree: Plan) -> dict[Plan, int]:
    """Returns an id for each node of `tree`. Two nodes have the same id if their subplans are equal."""
    class_ids: dict[Plan, int] = {}
    class_ids_by_key: dict[Hashable, int] = {}
    # Reverse pre-order visits the inputs of a node before the node.
    for node in reversed(list(tree.iter_nodes())):
        class_ids[node] = class_ids_by_key.setdefault(
            _make_fields_key(node, class_ids), len(class_ids_by_key)
        )
    return class_ids


def _make_fields_key(instance: Any, class_ids: Mapping[Plan, int]) -> Hashable:
    """Returns a hashable key of the type and the compared fields of the dataclass `instance`.

    Plan nodes in the fields are represented by their ids in `class_ids`.
    """
    values = (getattr(instance, field.name) for field in dataclasses.fields(instance) if field.compare)
    return type(instance), *(_make_value_key(value, class_ids) for value in values)


def _make_value_key(value: object, class_ids: Mapping[Plan, int]) -> Hashable:
    if isinstance(value, Plan):
        return class_ids[value]
    if isinstance(value, Column | Literal | Call):
        return tuple(map(_make_term_key, iter_subexpressions(value)))
    if isinstance(value, tuple):
        return tuple(_make_value_key(element, class_ids) for element in value)
    if isinstance(value, Mapping):
        return frozenset(value.items())
    return _make_fields_key(value, class_ids) if dataclasses.is_dataclass(value) else value


def _make_term_key(expr: Expr) -> Hashable:
    """Returns a hashable key for the root node of `expr`, excluding its arguments."""
    match expr:
        case Column():
            return expr
        case Literal(int(value) | float(value), data_type) if data_type.is_float:
            # As floats, 0.0 would equal -0.0, and NaN would not equal itself.
            return float(value).hex(), data_type
        case Literal():
            return expr
        case Call():
            return expr.function, len(expr.args), expr.type, expr.nullable
        case _:
            assert_never(expr)
