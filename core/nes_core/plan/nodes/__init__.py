"""The plan nodes, one class per operator."""
