"""JSON Lines input."""
