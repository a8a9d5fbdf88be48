"""Decodes source input into batches, and encodes batches for sinks. It imports no connector."""
