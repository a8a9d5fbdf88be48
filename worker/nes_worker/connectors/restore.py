"""Functions that connectors share to restore from a checkpoint."""

from __future__ import annotations

from typing import Any

from nes_core.connectors.protocols import Context
from nes_core.errors import Code, NesError
from nes_core.options import make_option_error


def get_saved_position(context: Context, split_name: str = "") -> Any:
    """Returns the position of `split_name` in the checkpoint that `context` restores, or None if it has none.

    The default `split_name` is that of a writer or a single reader.
    """
    return (context.resumption.positions or {}).get(split_name) if context.resumption else None


def make_restore_error(name: str, change: str) -> NesError:
    """Returns error 5100 for the input or output `name`. `change` is a verb phrase, such as "is missing"."""
    return NesError(Code.CannotRestoreCheckpoint, f"cannot resume: {name} {change}")


def make_not_restorable_error(operation: str, hint: str) -> NesError:
    """Returns error 1000 for an `operation` that is incompatible with checkpoints.

    `operation` is a verb phrase, and `hint` describes an alternative.
    """
    return make_option_error(f"a query with checkpoints cannot {operation}; {hint}")
