"""Stores the published addresses of `nes cluster up` in a file, for clients without Docker access."""

from __future__ import annotations

import hashlib
import json
import os
import re
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from pathlib import Path

from nes_core.config.yaml_loader import find_config_file
from nes_core.errors import Code, NesError, SourceLocation
from nes_core.system.filesystem import write_text_atomically
from nes_core.system.state_directory import get_state_directory


def get_cluster_name(topology: str | Path) -> str:
    """Returns the Compose project name for the file `topology`, derived only from its resolved path."""
    path = find_config_file(topology, "topologies").resolve()
    words = re.findall("[a-z0-9]+", path.stem.lower()[:24])
    return "-".join(["nes", *words, hashlib.sha256(bytes(path)).hexdigest()[:6]])


@dataclass(frozen=True)
class ClusterRecord:
    addresses: Mapping[str, str] = field(default_factory=dict)
    """The loopback address that is published for each address of the topology."""
    gateway: str | None = None
    """The IP address at which the containers reach the host."""

    @staticmethod
    def load_for_topology(topology: str | Path) -> ClusterRecord:
        """Returns the record of the cluster that runs `topology`, or an empty record if none is running."""
        path = _get_record_path(get_cluster_name(topology))
        try:
            return ClusterRecord(**json.loads(path.read_bytes()))
        except (FileNotFoundError, NotADirectoryError):
            return ClusterRecord()
        except (OSError, ValueError, TypeError):
            message = 'cannot read the record of the cluster; "nes cluster up" or "down" replaces it'
            raise NesError(Code.CannotLoadConfig, message, SourceLocation(str(path))) from None

    def save_for_project(self, name: str, state_home: Path | None = None) -> None:
        """Atomically writes this record for the Compose project `name`.

        `state_home` is the base directory. None selects XDG_STATE_HOME.
        """
        path = _get_record_path(name, state_home)
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        write_text_atomically(path, json.dumps(asdict(self), indent=2), f".{os.getpid()}")


def delete_cluster_record(name: str) -> None:
    _get_record_path(name).unlink(missing_ok=True)


def _get_record_path(name: str, state_home: Path | None = None) -> Path:
    return get_state_directory(state_home) / "clusters" / f"{name}.json"
