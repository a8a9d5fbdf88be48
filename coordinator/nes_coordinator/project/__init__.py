"""Loads and compiles projects of SQL models: their files, macros and dependency graph."""
