"""Parquet input and output. The File connector owns the files."""
