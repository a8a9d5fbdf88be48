"""The version of the installed distribution."""

from __future__ import annotations


def get_version() -> str:
    # A local import, because it takes longer than all the other imports of `--help` together.
    from importlib.metadata import version

    return version("nestream")
