"""The per-user directory for state that persists between commands."""

from __future__ import annotations

import os
from pathlib import Path


def get_state_directory(state_home: Path | None = None) -> Path:
    """Returns the `nestream` directory under `state_home`, which defaults to XDG_STATE_HOME."""
    return Path(state_home or os.environ.get("XDG_STATE_HOME") or Path.home() / ".local/state", "nestream")
