"""Defaults shared by the command line and the pytest plugin. This module must stay cheap to import."""

DEFAULT_TOPOLOGY = "two-node.yaml"

DEFAULT_TIMEOUT = 120.0
"""The default timeout of a test case, in seconds.

It allows for kernel compilation during the first query after an installation.
"""

DEFAULT_SERVE_HOST = "127.0.0.1"

DRIVER_HOST_VARIABLE = "NES_SYSTEST_DRIVER_HOST"
"""The name of the environment variable with the driver's host name on the cluster's network.

The variable is set only in the driver container that `--docker` starts.
"""
