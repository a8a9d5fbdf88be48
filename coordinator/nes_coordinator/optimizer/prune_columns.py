from __future__ import annotations

from collections.abc import Set

from nes_core.config.settings import Settings
from nes_core.expressions import Column
from nes_core.plan import NamedExpression, Plan, Project


def prune_columns(plan: Plan, settings: Settings) -> Plan:
    """Removes unused computations and columns from `plan`.

    Unused columns are dropped above leaves, and below joins and unions.
    """
    return _prune_subplan(plan, set(plan.schema.names))


def _prune_subplan(node: Plan, required_columns: Set[str]) -> Plan:
    """Returns `node` with unused columns pruned, retaining at least its columns in `required_columns`."""
    output_columns = required_columns & set(node.schema.names)
    # A batch needs at least one column, even if only its row count matters.
    output_columns = output_columns or {min(node.schema, key=lambda field: field.type.bit_width).name}
    if not node.inputs:
        return _project_columns(node, output_columns)
    node = node.prune_outputs(output_columns)
    if isinstance(node, Project) and not node.input.inputs:
        return node  # The projection already drops the unused columns of the leaf.
    input_columns = node.get_required_columns(output_columns)
    if len(node.inputs) == 1:
        return node.with_inputs([_prune_subplan(node.inputs[0], input_columns)])
    # The branches of a union must have the same columns, and a join buffers all columns of its inputs.
    return node.with_inputs(
        [
            _project_columns(_prune_subplan(child, input_columns), input_columns & set(child.schema.names))
            for child in node.inputs
        ]
    )


def _project_columns(node: Plan, column_names: Set[str]) -> Plan:
    """Returns a plan with the rows of `node` and exactly the columns `column_names`."""
    if len(column_names) == len(node.schema):
        return node
    items = (NamedExpression(name, Column.from_field(node.schema[name])) for name in sorted(column_names))
    return Project(node, tuple(items))
