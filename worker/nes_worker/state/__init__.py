"""The data structures that store operator state, and their snapshots for checkpoints."""

from __future__ import annotations

from typing import Any, TypeAlias

StateSnapshot: TypeAlias = dict[str, Any]
"""A tree of JSON values and Arrow record batches.

Its keys and column names belong to the checkpoint format, which later releases must still read.
"""
