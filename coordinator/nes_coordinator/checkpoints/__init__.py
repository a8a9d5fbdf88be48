"""Stores the checkpoints of a job, together with its optimized plan and query fingerprint."""
