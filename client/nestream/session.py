"""A coordinator session that runs in the client's process."""

from __future__ import annotations

from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from nes_coordinator.catalog import Catalog
from nes_coordinator.jobs.manager import CheckpointOptions
from nes_coordinator.session import SqlSession
from nes_core.topology import Topology
from nestream.backends import create_worker_backend

if TYPE_CHECKING:
    from nes_proto.credentials import Credentials

_DEFAULT_CHECKPOINT_INTERVAL_SECONDS = 5.0


class Session(SqlSession):
    """A `SqlSession` on embedded workers or, if `remote` is true, on running `nes-worker` processes."""

    def __init__(
        self,
        topology: Topology | None = None,
        *,
        remote: bool = False,
        overrides: Mapping[str, str] | None = None,
        credentials: Credentials | None = None,
        addresses: Mapping[str, str] | None = None,
        checkpoint_dir: Path | None = None,
        checkpoint_interval: float = _DEFAULT_CHECKPOINT_INTERVAL_SECONDS,
        catalog: Catalog | None = None,
    ) -> None:
        """Creates a session on `topology`, or on one worker if it is None, with the settings `overrides`.

        If `checkpoint_dir` is set, jobs write a checkpoint there every `checkpoint_interval` seconds, recover
        from failures, and resume from an earlier session's checkpoints. `credentials` and `addresses` are
        passed to `RemoteWorkers`.
        """
        super().__init__(
            partial(create_worker_backend, remote, credentials, addresses),
            topology,
            overrides,
            CheckpointOptions(checkpoint_dir.absolute(), checkpoint_interval) if checkpoint_dir else None,
            catalog,
        )
