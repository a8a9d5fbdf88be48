"""Renders plans as the text of EXPLAIN, and as diagrams."""

from nes_coordinator.explain.diagrams import mermaid_picture, terminal_picture
from nes_coordinator.explain.stages import explain_query

__all__ = ["explain_query", "mermaid_picture", "terminal_picture"]
