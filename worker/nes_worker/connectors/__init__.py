"""The runtimes of the built-in sources and sinks. Their options are in `nes_core.connectors`."""
