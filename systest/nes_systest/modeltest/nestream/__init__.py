"""The `modeltest` backend for Nestream projects."""
