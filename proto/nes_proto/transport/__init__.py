"""Channels between workers, and to the client: one protocol, carried in memory or over Arrow Flight."""
