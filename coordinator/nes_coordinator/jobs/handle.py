"""The handle through which a client observes and stops a job."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING

from nes_coordinator.jobs.job import Job
from nes_coordinator.jobs.status import QueryStatus
from nes_core.plan import Sink

if TYPE_CHECKING:
    import pyarrow as pa


class QueryHandle:
    """A client's handle to one job. It remains valid after `JobManager` removes the job or reuses `id`."""

    def __init__(self, job_id: str, plan: Sink, job: Job) -> None:
        self.id = job_id
        self.plan = plan
        self.schema = plan.schema
        self._job = job

    @property
    def has_results(self) -> bool:
        """Whether the query has no INTO clause, and so returns its rows through `iter_batches`.

        Such a query advances only as fast as `iter_batches` is consumed.
        """
        return self.plan.config is None

    @property
    def has_ended(self) -> bool:
        return self._job.has_ended

    def wait(self, timeout: float | None = None) -> bool:
        """Waits up to `timeout` seconds, or indefinitely if None, and returns whether the query has ended.

        Raises the query's first error if it has failed.
        """
        return self._job.wait(timeout)

    def stop(self) -> None:
        """Stops the query without firing its open windows, and blocks until it has ended."""
        self._job.stop()

    def status(self) -> QueryStatus:
        return self._job.get_status()

    def iter_batches(self) -> Iterator[pa.RecordBatch]:
        """Yields the result batches, then waits for the query to end, and raises its error if it failed."""
        yield from self._job.iter_batches()
        self.wait()
