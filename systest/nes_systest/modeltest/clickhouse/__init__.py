"""The `modeltest` backend for StreamBuild projects, whose models are ClickHouse SQL."""
