"""Runs queries on a cluster of real workers, and injects faults. See docs/distributed-tests.md."""

from nes_systest.distributed.cluster import ClusterUnderTest, ScriptRun
from nes_systest.distributed.containers import ContainerCluster
from nes_systest.distributed.layout import Layout
from nes_systest.distributed.poison_pills import failing_where, with_malformed_record
from nes_systest.distributed.polling import wait_until
from nes_systest.distributed.processes import ProcessCluster, WorkerProcess, find_free_addresses

__all__ = [
    "ClusterUnderTest",
    "ContainerCluster",
    "Layout",
    "ProcessCluster",
    "ScriptRun",
    "WorkerProcess",
    "failing_where",
    "find_free_addresses",
    "wait_until",
    "with_malformed_record",
]
