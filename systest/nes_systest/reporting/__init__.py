"""Test results and their output formats, shared by `systest`, `modeltest` and the pytest plugin."""
