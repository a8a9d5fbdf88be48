"""Test tools for Nestream: the `systest` and `modeltest` commands, the test kits and the pytest plugin."""
