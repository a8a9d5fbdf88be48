"""Client leases. When a lease expires, the worker fails the client's queries and deletes its files."""

from __future__ import annotations

import logging
import shutil
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from nes_core.errors import Code, NesError, format_value_for_error
from nes_worker.server.scratch import ScratchSpace

log = logging.getLogger(__name__)

_MIN_LEASE_TIMEOUT_SECONDS = 2.0
"""The minimum lease timeout, which is four times the interval at which clients renew their leases."""


@dataclass
class _Lease:
    scratch_directory: Path
    timeout: float
    renewal_time: float = 0.0


class LeaseManager:
    def __init__(
        self,
        scratch_space: ScratchSpace,
        lease_timeout: float,
        fail_queries: Callable[[NesError, str], object],
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        """Creates a manager whose leases expire `lease_timeout` seconds after their last renewal.

        The timeout is at least `_MIN_LEASE_TIMEOUT_SECONDS`. `fail_queries(error, client_id)` is called for
        each released client. `clock` returns the current time in seconds.
        """
        self._scratch_space = scratch_space
        self._default_timeout = max(lease_timeout, _MIN_LEASE_TIMEOUT_SECONDS)
        self._fail_queries = fail_queries
        self._clock = clock
        self._lock = threading.Lock()
        self._leases: dict[str, _Lease] = {}

    def renew_lease(self, client_id: str, min_timeout: float = 0) -> Path:
        """Creates or renews the lease of `client_id`, and returns the client's scratch directory.

        Permanently raises the lease's timeout to at least `min_timeout` seconds.
        """
        with self._lock:
            if client_id not in self._leases:
                directory = self._scratch_space.create_client_directory()
                self._leases[client_id] = _Lease(directory, self._default_timeout)
            lease = self._leases[client_id]
            lease.timeout = max(lease.timeout, min_timeout)
            lease.renewal_time = self._clock()
            return lease.scratch_directory

    def resolve_file(self, client_id: str, name: str) -> Path:
        """Renews the lease of `client_id`, and returns the path of `name` in its scratch directory."""
        if name in ("", ".", "..") or {"/", "\0"} & set(name):
            message = f"{format_value_for_error(name)} is not the name of a scratch file"
            raise NesError(Code.InvalidConfigParameter, message)
        return self.renew_lease(client_id) / name

    def get_scratch_directory(self, client_id: str) -> Path | None:
        lease = self._leases.get(client_id)
        return lease.scratch_directory if lease else None

    def release_client(self, client_id: str, error: NesError) -> None:
        """Fails the queries of `client_id` with `error`, and deletes its lease and its scratch directory."""
        with self._lock:
            lease = self._leases.pop(client_id, None)
        self._fail_queries(error, client_id)
        if lease:
            shutil.rmtree(lease.scratch_directory, ignore_errors=True)

    def sweep_leases(self) -> None:
        """Releases each client whose lease has expired.

        If sink output has exceeded `ScratchSpace.limit_bytes`, also releases the client with the largest
        scratch directory.
        """
        with self._lock:
            leases = dict(self._leases)
        usage = self._scratch_space.measure_usage()
        is_over_limit = sum(usage.values()) > self._scratch_space.limit_bytes
        evicted_directory = max(usage, key=usage.__getitem__) if is_over_limit else None
        for client_id, lease in leases.items():
            if lease.scratch_directory == evicted_directory:
                error = self._scratch_space.make_limit_error()
            elif self._clock() - lease.renewal_time > lease.timeout:
                message = f"the client has not renewed its lease for {lease.timeout:g} s"
                error = NesError(Code.DistributedFailure, message)
            else:
                continue
            log.warning("releasing client %s: %s", client_id, error.message)
            self.release_client(client_id, error)
