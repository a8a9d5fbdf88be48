"""Benchmarks of Nestream against other engines and client libraries. Run them with `make bench`."""
