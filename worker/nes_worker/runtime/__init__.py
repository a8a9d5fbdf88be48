"""Executes plan fragments as pipelines on a compute thread pool, with separate threads for blocking I/O."""
