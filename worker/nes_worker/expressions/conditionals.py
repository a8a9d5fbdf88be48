"""Implements AND, OR, CASE and COALESCE, with short-circuit error semantics.

An operand must not fail on a row whose result the preceding operands determine, so `b != 0 AND a / b > 1` is
safe. Selecting the undecided rows costs more than evaluating most operands. Each operand is therefore
evaluated on whole batches until its first error, and afterwards only on the undecided rows. An error on an
undecided row fails the query.
"""

from __future__ import annotations

from collections.abc import Callable

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from nes_core.errors import NesError
from nes_core.expressions import Call, Expr, Literal
from nes_worker.arrow import Mask, get_validity, get_values, to_arrow
from nes_worker.batch import Batch, SelectedBatch
from nes_worker.expressions.compiler import Evaluator, ExpressionCompiler, FunctionBuilder, make_predicate

_GuardedOperand = Callable[[Batch, Callable[[], Mask]], pa.Array | pa.Scalar]
"""A function that evaluates an operand, given a batch and a callback that returns a row selection mask.

The result is undefined for the unselected rows.
"""


def make_connective_builder(arrow_name: str, short_circuit_value: bool) -> FunctionBuilder:
    """Returns a builder for three-valued AND or OR, computed by the Arrow function `arrow_name`.

    `short_circuit_value` is the operand value that determines the result: False for AND, True for OR.
    """

    def build_evaluator(call: Call, compiler: ExpressionCompiler) -> Evaluator:
        combine = pc.get_function(arrow_name)
        first = compiler.compile_array(call.args[0])
        remaining_operands = [_compile_guarded_operand(arg, compiler) for arg in call.args[1:]]

        def evaluate_batch(batch: Batch) -> pa.Array:
            def get_undecided_mask() -> Mask:
                return ~_match_boolean(result, short_circuit_value)

            result = first(batch)
            for operand in remaining_operands:
                result = combine.call([result, operand(batch, get_undecided_mask)])
            return result

        return evaluate_batch

    return build_evaluator


def build_case(call: Call, compiler: ExpressionCompiler) -> Evaluator:
    conditions = [_compile_guarded_operand(arg, compiler) for arg in call.args[:-1:2]]
    *values, else_value = (
        _compile_guarded_operand(arg, compiler) for arg in (*call.args[1::2], call.args[-1])
    )

    def evaluate_batch(batch: Batch) -> pa.Array:
        unmatched_mask = np.ones(batch.num_rows, np.bool_)
        masks, branches = [], []
        for condition, value in zip(conditions, values, strict=True):
            branch_mask = unmatched_mask & _match_boolean(condition(batch, unmatched_mask.view), True)
            masks.append(to_arrow(branch_mask))
            branches.append(value(batch, branch_mask.view))
            unmatched_mask ^= branch_mask
        branches.append(else_value(batch, unmatched_mask.view))
        if len(masks) == 1:
            return pc.if_else(*masks, *branches)
        return pc.case_when(pc.make_struct(*masks), *branches)

    return evaluate_batch


def build_coalesce(call: Call, compiler: ExpressionCompiler) -> Evaluator:
    first = compiler.compile_array(call.args[0])
    remaining_operands = [_compile_guarded_operand(arg, compiler) for arg in call.args[1:]]

    def evaluate_batch(batch: Batch) -> pa.Array:
        def get_null_mask() -> Mask:
            return get_values(result.is_null())

        result = first(batch)
        for operand in remaining_operands:
            if not result.null_count:
                break
            result = pc.coalesce(result, operand(batch, get_null_mask))
        return result

    return evaluate_batch


def rewrite_null_if(value: Expr, null_marker: Expr) -> Expr:
    return Call(
        "CASE", (make_predicate("=", value, null_marker), Literal(None, value.type), value), value.type, True
    )


def _match_boolean(booleans: pa.Array | pa.Scalar, expected: bool) -> Mask:
    """Returns a mask of the non-NULL `booleans` that equal `expected`. A scalar gives a mask of length 1."""
    if isinstance(booleans, pa.Scalar):
        return np.array([booleans.as_py() is expected])
    matches, valid = get_values(booleans) if expected else ~get_values(booleans), get_validity(booleans)
    return matches if valid is None else matches & valid


def _compile_guarded_operand(expr: Expr, compiler: ExpressionCompiler) -> _GuardedOperand:
    operand = compiler.compile_operand(expr)
    has_failed = False

    def evaluate_batch(batch: Batch, get_selection_mask: Callable[[], Mask]) -> pa.Array | pa.Scalar:
        nonlocal has_failed
        if not has_failed:
            try:
                return operand(batch)
            except NesError:
                has_failed = True
        mask = get_selection_mask()
        indices = np.flatnonzero(mask)
        result_indices = np.zeros(batch.num_rows, np.int32)
        result_indices[indices] = np.arange(len(indices), dtype=np.int32)
        return operand(SelectedBatch(batch, indices)).take(to_arrow(result_indices, mask))

    return evaluate_batch
