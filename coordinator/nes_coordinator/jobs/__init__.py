"""Jobs and their execution attempts. `JobManager` is the entry point."""
