"""Implements `systest --chaos`: runs random queries on random clusters with injected faults.

See docs/distributed-tests.md.
"""
