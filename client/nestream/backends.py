"""Creates the `WorkerBackend`, which the coordinator cannot do because it does not import `nes_worker`."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from nes_coordinator.cluster.backend import WorkerBackend
    from nes_proto.credentials import Credentials


def create_worker_backend(
    remote: bool,
    credentials: Credentials | None,
    addresses: Mapping[str, str] | None,
    startup_timeout_seconds: float | None,
) -> WorkerBackend:
    """Returns `RemoteWorkers` if `remote` is true, and otherwise `EmbeddedWorkers`.

    `credentials`, `addresses` and `startup_timeout_seconds` apply only to `RemoteWorkers`, which documents
    them.
    """
    # Imported on demand, because embedded workers need no gRPC and remote workers need no kernels.
    if remote:
        from nes_coordinator.cluster.remote_workers import RemoteWorkers

        return RemoteWorkers(credentials, addresses or {}, startup_timeout_seconds)
    from nestream.embedded import EmbeddedWorkers

    return EmbeddedWorkers()
