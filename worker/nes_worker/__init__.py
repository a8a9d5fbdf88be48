"""Runs plan fragments: the runtime, its operators and connectors, and the servers around them."""
