"""The connector protocols, the connector registry, and the options of the built-in connectors."""
