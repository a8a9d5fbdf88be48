"""The base classes of plan nodes.

A node declares all properties that the optimizer, placement, EXPLAIN and validation require, so that none of
them enumerates node classes. The defaults are conservative: the node is stateful, no filter or watermark
assigner is pushed below it, and it is never shared.

A dataclass field with `compare=False` does not affect the rows that the node produces. It is not sent to
workers, and is ignored in the search for common subplans.
"""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence, Set
from dataclasses import dataclass, field, replace
from itertools import chain
from operator import attrgetter
from typing import ClassVar, Self

from nes_core.caching import cached_property
from nes_core.expression_formatting import format_expression
from nes_core.expressions import Column, Expr, collect_column_names
from nes_core.plan.properties import Boundedness, ChangelogMode, Partitioning, Statefulness
from nes_core.plan.validation import require_well_formed, validate_expressions
from nes_core.traversal import iter_postorder, iter_preorder
from nes_core.types import Schema

__all__ = ["NO_OPERATOR_ID", "LabelStyle", "LeafNode", "Plan", "UnaryNode"]

NO_OPERATOR_ID = -1
_ESTIMATED_ROWS_PER_SOURCE = 100

get_inputs: Callable[[Plan], tuple[Plan, ...]] = attrgetter("inputs")


@dataclass(frozen=True)
class LabelStyle:
    """The variant of a node's label that EXPLAIN requests."""

    is_logical: bool = False
    """Whether the label is for the LOGICAL stage, in which some operators have another name."""
    is_verbose: bool = False
    """Whether the label is for the VERBOSE format, which parenthesizes operands."""

    def format_expression(self, expr: Expr) -> str:
        return format_expression(expr, parentheses=self.is_verbose)


# Not an `ABC`, whose `isinstance` check is a Python call. mypy enforces the abstract members without it.
@dataclass(frozen=True, eq=False)
class Plan:
    """A plan node, and the subplan of which it is the root. Nodes are immutable and compared by identity."""

    operator_id: int = field(default=NO_OPERATOR_ID, kw_only=True, compare=False)
    """The post-order index of the node in the optimized plan, with a shared subplan counted once per use.

    It is the same in every attempt of a job, and checkpoints store state under it. An exchange node has the
    id of the node whose output it transfers.
    """
    duplicate_ids: tuple[int, ...] = field(default=(), kw_only=True, compare=False)
    """The operator ids of the duplicates merged into this node: one for each consumer after the first."""

    statefulness: ClassVar[Statefulness] = Statefulness.STATEFUL
    is_row_wise: ClassVar[bool] = False
    """Whether the node has one input, and computes each output row from one input row alone."""
    preserves_rows: ClassVar[bool] = False
    """Whether the node is row-wise and produces exactly one output row per input row."""

    # Structure

    @property
    @abstractmethod
    def schema(self) -> Schema:
        """The output columns. Consumers reference them by name."""
        raise NotImplementedError

    @property
    @abstractmethod
    def inputs(self) -> tuple[Plan, ...]:
        raise NotImplementedError

    @abstractmethod
    def with_inputs(self, inputs: Sequence[Plan]) -> Self:
        """Returns this node with `inputs` in place of its current inputs."""
        raise NotImplementedError

    def iter_nodes(self) -> Iterator[Plan]:
        """Yields the nodes of this subplan in pre-order. A node with several consumers is yielded once."""
        return iter_preorder(self, get_inputs, distinct=True)

    def transform_up(self, rule: Callable[[Plan], Plan]) -> Plan:
        """Returns this subplan with each node replaced by `rule(node)`, inputs first.

        `rule` is called once for a node with several consumers, and all consumers share the result.
        """
        replacements: dict[Plan, Plan] = {}
        for node in iter_postorder(self, get_inputs, distinct=True):
            inputs = tuple(map(replacements.__getitem__, node.inputs))
            replacements[node] = rule(node if inputs == node.inputs else node.with_inputs(inputs))
        return replacements[self]

    def with_ids(self, operator_id: int, duplicate_ids: tuple[int, ...] = ()) -> Self:
        """Returns a copy of this node with `operator_id` and `duplicate_ids` replaced.

        Cached properties are copied, because they do not depend on the ids.
        """
        node = object.__new__(type(self))
        vars(node).update(vars(self), operator_id=operator_id, duplicate_ids=duplicate_ids)
        return node

    # Common subplans

    @property
    def can_be_shared(self) -> bool:
        """Whether duplicates of this subplan may be merged into one subplan with several consumers."""
        return False

    @property
    def is_shared(self) -> bool:
        return bool(self.duplicate_ids)

    @property
    def use_ids(self) -> tuple[int, ...]:
        """`operator_id` followed by `duplicate_ids`: one id per consumer, in depth-first order."""
        return self.operator_id, *self.duplicate_ids

    @property
    def reuse_id(self) -> int | None:
        """The key under which a worker shares this node's output within a fragment, or None if unshared."""
        return self.operator_id if self.is_shared else None

    # Properties of the output

    @cached_property
    def event_time_column(self) -> str | None:
        """The output column that the watermarks refer to, or None if there is no such column."""
        input_columns = set(self._get_input_properties("event_time_column"))
        passthrough = self.passthrough_columns.items()
        return next((name for name, column in passthrough if input_columns == {column.name}), None)

    @cached_property
    def has_window_watermarks(self) -> bool:
        """Whether every path from this node to a leaf contains a window operator, which emits watermarks."""
        return bool(self.inputs) and all(self._get_input_properties("has_window_watermarks"))

    @cached_property
    def boundedness(self) -> Boundedness:
        is_unbounded = Boundedness.UNBOUNDED in self._get_input_properties("boundedness")
        return Boundedness.UNBOUNDED if is_unbounded else Boundedness.BOUNDED

    @cached_property
    def changelog_mode(self) -> ChangelogMode:
        is_updating = ChangelogMode.UPDATING in self._get_input_properties("changelog_mode")
        return ChangelogMode.UPDATING if is_updating else ChangelogMode.INSERT_ONLY

    @cached_property
    def partitioning(self) -> Partitioning:
        """The division of the output into streams: that of the input if `is_row_wise`, and else SINGLE."""
        return self.inputs[0].partitioning if self.is_row_wise else Partitioning.SINGLE

    @cached_property
    def has_partial_aggregates(self) -> bool:
        """Whether the output has accumulator columns in addition to those of `schema`."""
        return False

    def _get_input_properties(self, property_name: str) -> list[object]:
        """Returns the value of the cached property `property_name` for each input.

        The cache is filled from the leaves up, so that a deep plan does not exceed the recursion limit.
        """

        def get_uncached_inputs(node: Plan) -> list[Plan]:
            return [child for child in node.inputs if property_name not in vars(child)]

        for node in iter_postorder(self, get_uncached_inputs, distinct=True):
            if node is not self:
                getattr(node, property_name)
        return [getattr(child, property_name) for child in self.inputs]

    # Expressions and columns

    @property
    @abstractmethod
    def expressions(self) -> tuple[Expr, ...]:
        """All expressions that the node evaluates on input rows, including references to key columns."""
        raise NotImplementedError

    @property
    def passthrough_columns(self) -> Mapping[str, Column]:
        """The input column of each output column that is an unmodified copy, by output name.

        The mapping may omit such columns.
        """
        return {}

    def get_required_columns(self, output_columns: Set[str]) -> Set[str]:
        """Returns the names of the input columns that determine the output rows and their `output_columns`.

        The result covers all inputs, and may contain names that no input has.
        """
        return output_columns | collect_column_names(*self.expressions)

    def prune_outputs(self, output_columns: Set[str]) -> Self:
        """Returns this node without the computations that none of `output_columns` depends on."""
        return self

    def get_filterable_columns(self, input_index: int) -> Collection[str]:
        """Returns the output columns that a filter may reference to be pushed down to input `input_index`."""
        return self.passthrough_columns if self.is_row_wise else ()

    def rewrite_predicate(self, predicate: Expr) -> Expr:
        """Returns `predicate`, which references only filterable columns, in terms of the input columns."""
        return predicate

    # Placement, EXPLAIN and validation

    def estimate_output_size(self, input_size: int) -> int:
        """Returns a heuristic estimate of the output size, in the relative unit of `input_size`.

        `input_size` is the total size of all inputs. For a node with inputs, the estimate never exceeds it,
        so placement moves an operator upstream if capacity allows.
        """
        return input_size

    @abstractmethod
    def format_label(self, style: LabelStyle) -> str:
        """Returns the node's line in EXPLAIN, formatted in `style`.

        The line must contain no connector option, because options may be secret.
        """
        raise NotImplementedError

    def format_details(self, style: LabelStyle) -> list[str]:
        """Returns the `name: value` entries that the VERBOSE format adds to the label."""
        return []

    def validate(self) -> None:
        """Raises error 2002 if this node is malformed. Its inputs must have been validated."""
        self._validate_fields()
        if expressions := self.expressions:
            schemas = [child.schema for child in self.inputs]
            input_schema = schemas[0] if len(schemas) == 1 else Schema.from_fields(chain(*schemas))
            validate_expressions(expressions, input_schema)
        require_well_formed(self.schema, f"the operator {type(self).__name__} has no columns")

    def _validate_fields(self) -> None:
        """Raises error 2002 if the fields of a subclass are invalid.

        An override must check every precondition of `schema` and `expressions`.
        """


@dataclass(frozen=True, eq=False)
class LeafNode(Plan):
    """A node without inputs, which declares its output `columns`."""

    columns: Schema

    @cached_property
    def schema(self) -> Schema:
        return self.columns

    @cached_property
    def inputs(self) -> tuple[Plan, ...]:
        return ()

    def with_inputs(self, inputs: Sequence[Plan]) -> Self:
        return self

    @property
    def expressions(self) -> tuple[Expr, ...]:
        return ()

    def estimate_output_size(self, input_size: int) -> int:
        return _ESTIMATED_ROWS_PER_SOURCE * self.schema.byte_width


@dataclass(frozen=True, eq=False)
class UnaryNode(Plan):
    """A node with one input. By default, its output has the columns of that input."""

    input: Plan

    @cached_property
    def schema(self) -> Schema:
        return self.input.schema

    @cached_property
    def inputs(self) -> tuple[Plan, ...]:
        return (self.input,)

    def with_inputs(self, inputs: Sequence[Plan]) -> Self:
        return replace(self, input=inputs[0])

    @property
    def passthrough_columns(self) -> Mapping[str, Column]:
        """The input columns that `schema` also contains, by name.

        A subclass that computes a column under the name of an input column must override this property.
        """
        return {
            column.name: Column.from_field(column)
            for column in self.input.schema
            if column.name in self.schema
        }
