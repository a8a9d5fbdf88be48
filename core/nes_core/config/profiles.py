"""Loads profiles. A profile is only a YAML file of settings: no code checks which profile is active."""

from __future__ import annotations

from pathlib import Path

from nes_core.config.yaml_loader import find_config_file, load_settings_file


def load_profile(name_or_path: str | Path) -> dict[str, str]:
    """Returns the settings of a profile. `name_or_path` is a file path or the name of a shipped profile."""
    return load_settings_file(find_config_file(name_or_path, "profiles"))
