"""The Generator source, which produces synthetic rows."""
