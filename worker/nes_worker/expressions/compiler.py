"""Compiles an expression tree into a tree of closures, so that a batch costs one call per node.

A function's `FunctionBuilder` runs once per query. It selects the kernels for the call's types and constants,
and has the `ExpressionCompiler` compile its operands as arrays or scalars.

The value in a NULL slot is undefined. Code that reads raw values must not fail on it.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TypeAlias, assert_never

import pyarrow as pa
import pyarrow.compute as pc

from nes_core.config.settings import IntegerOverflow, Settings
from nes_core.errors import Code, NesError
from nes_core.expressions import Call, Column, Expr, Literal, iter_subexpressions
from nes_core.types import DataType
from nes_worker.arrow import ARROW_TYPES, check_string_bytes
from nes_worker.batch import Batch, LazyBatch
from nes_worker.expressions.conversion import convert_numbers

Evaluator: TypeAlias = Callable[[Batch], pa.Array]
FunctionBuilder: TypeAlias = Callable[[Call, "ExpressionCompiler"], Evaluator]
Operand: TypeAlias = Callable[[Batch], pa.Array | pa.Scalar]

_SINGLE_ROW_BATCH = LazyBatch(1)


@dataclass(frozen=True)
class ExpressionCompiler:
    builders: Mapping[str, FunctionBuilder]
    settings: Settings
    _evaluator_cache: dict[int, tuple[Call, Evaluator]] = field(default_factory=dict)
    """Maps `id(call)` to the call and its evaluator. Storing the call prevents reuse of its id."""

    def compile_tree(self, expr: Expr) -> Evaluator:
        folded = self.fold_constants(expr)
        # Compile bottom-up. Recursion would overflow Python's stack for a sum of 200 terms.
        for node in reversed(list(iter_subexpressions(folded))):
            if isinstance(node, Call):
                self.compile_array(node)
        return self.compile_array(folded)

    @property
    def wraps_on_overflow(self) -> bool:
        return self.settings.integer_overflow is IntegerOverflow.WRAP

    def compile_array(self, expr: Expr, data_type: DataType | None = None) -> Evaluator:
        """Returns an evaluator of `expr`, with an unchecked numeric conversion to `data_type` if given."""
        match expr:
            case Literal():
                return _broadcast_scalar(to_arrow_scalar(expr, data_type))
            case _ if data_type not in (None, expr.type):
                evaluate, source, target = self.compile_array(expr), expr.type, data_type or expr.type
                return lambda batch: convert_numbers(evaluate(batch), source, target)
            case Column(name):
                return lambda batch: batch.column(name)
            case Call(function):
                if function not in self.builders:
                    raise NesError(
                        Code.UnknownOperation, f"this worker does not have the function {function}"
                    )
                if id(expr) not in self._evaluator_cache:
                    self._evaluator_cache[id(expr)] = expr, self.builders[function](expr, self)
                return self._evaluator_cache[id(expr)][1]
            case _:
                assert_never(expr)

    def compile_operand(self, expr: Expr, data_type: DataType | None = None) -> Operand:
        """Returns an evaluator of `expr` that produces a scalar for a literal, and otherwise an array.

        Numbers are converted to `data_type` without range checks, unless `data_type` is None.
        """
        if isinstance(expr, Literal):
            scalar = to_arrow_scalar(expr, data_type)
            return lambda batch: scalar
        return self.compile_array(expr, data_type)

    def compile_operands(self, exprs: Sequence[Expr], data_type: DataType | None = None) -> list[Operand]:
        """Returns the `compile_operand` result for each of `exprs`, of which at least one produces an array.

        An Arrow function of these operands therefore returns an array, even if all `exprs` are literals.
        """
        if all(isinstance(expr, Literal) for expr in exprs):
            return [
                self.compile_array(exprs[0], data_type),
                *(self.compile_operand(expr, data_type) for expr in exprs[1:]),
            ]
        return [self.compile_operand(expr, data_type) for expr in exprs]

    def fold_constants(self, expr: Expr) -> Expr:
        """Returns `expr` with each call on constant arguments replaced by a literal.

        A call that raises `NesError` is not folded, because the query may never evaluate it.
        """
        if not isinstance(expr, Call):
            return expr
        call = replace(expr, args=tuple(map(self.fold_constants, expr.args)))
        if not all(isinstance(arg, Literal) for arg in call.args):
            return call
        try:
            return Literal(self.compile_array(call)(_SINGLE_ROW_BATCH)[0].as_py(), call.type)
        except NesError:
            return call


def to_arrow_scalar(literal: Literal, data_type: DataType | None = None) -> pa.Scalar:
    array = pa.array([literal.value], ARROW_TYPES[literal.type])
    return convert_numbers(array, literal.type, data_type or literal.type)[0]


def wrap_arrow_function(name: str, operand_type: DataType | None = None) -> FunctionBuilder:
    """Returns a builder that applies the Arrow function `name` to a call's arguments.

    The arguments are first converted to `operand_type`, unless `operand_type` is None.
    """

    def build_evaluator(call: Call, compiler: ExpressionCompiler) -> Evaluator:
        function, operands = pc.get_function(name), compiler.compile_operands(call.args, operand_type)
        return lambda batch: function.call([operand(batch) for operand in operands])

    return build_evaluator


def wrap_array_function(function: Callable[[pa.Array], pa.Array]) -> FunctionBuilder:
    """Returns a builder that applies `function` to the array of a call's only argument."""

    def build_evaluator(call: Call, compiler: ExpressionCompiler) -> Evaluator:
        argument = compiler.compile_array(call.args[0])
        return lambda batch: function(argument(batch))

    return build_evaluator


def bind_arguments(
    call: Call, compiler: ExpressionCompiler, build_body: Callable[[Sequence[Expr]], Evaluator]
) -> Evaluator:
    """Returns an evaluator that computes each argument of `call` once per batch, and then runs a body.

    `build_body` builds the body from one placeholder expression per argument. Referencing a placeholder
    several times does not reevaluate the argument.
    """
    evaluators, placeholders = {}, list(call.args)
    for index, arg in enumerate(call.args):
        if not isinstance(arg, Literal):
            evaluators[str(index)] = compiler.compile_array(arg)
            placeholders[index] = Column(str(index), arg.type, arg.nullable)
    evaluate_body = build_body(placeholders)

    def evaluate_batch(batch: Batch) -> pa.Array:
        arguments = LazyBatch(batch.num_rows)
        for name, evaluator in evaluators.items():
            arguments.cached_columns[name] = evaluator(batch)
        return evaluate_body(arguments)

    return evaluate_batch


def rewrite_function(rewrite: Callable[..., Expr]) -> FunctionBuilder:
    """Returns a builder for a function that `rewrite` expands into an expression over its arguments."""
    return lambda call, compiler: bind_arguments(
        call, compiler, lambda args: compiler.compile_array(rewrite(*args))
    )


def make_predicate(function: str, *args: Expr) -> Call:
    return Call(function, args, DataType.BOOLEAN, nullable=True)


def _broadcast_scalar(scalar: pa.Scalar) -> Evaluator:
    cached_array = pa.repeat(scalar, 1)
    string_bytes = len(scalar.as_py()) if isinstance(scalar.as_py(), bytes) else 0

    def evaluate_batch(batch: Batch) -> pa.Array:
        nonlocal cached_array
        array = cached_array  # Read once, because another thread may replace `cached_array`.
        if len(array) < batch.num_rows:
            check_string_bytes(string_bytes * batch.num_rows)
            array = cached_array = pa.repeat(scalar, batch.num_rows)
        return array.slice(0, batch.num_rows)

    return evaluate_batch
