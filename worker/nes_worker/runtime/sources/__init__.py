"""The pipeline sources through which data enters a fragment, and the wrappers that add timers to a source."""
