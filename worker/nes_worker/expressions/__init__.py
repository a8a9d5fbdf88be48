"""Vectorized evaluation of typed expressions over batches."""

from __future__ import annotations

from nes_core.config.settings import Settings
from nes_core.expressions import Expr
from nes_worker.expressions.compiler import Evaluator, ExpressionCompiler
from nes_worker.expressions.conversion import convert_numbers
from nes_worker.expressions.registry import FUNCTION_BUILDERS

__all__ = ["Evaluator", "compile_expression", "convert_numbers"]


def compile_expression(expr: Expr, settings: Settings) -> Evaluator:
    """Returns a thread-safe function that evaluates `expr` for each row of a batch."""
    return ExpressionCompiler(FUNCTION_BUILDERS, settings).compile_tree(expr)
