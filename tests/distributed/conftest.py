import pytest
from support.queries import plan_sql
from support.workers import CREDENTIALS, run_topology

from nes_core.topology import load_topology
from nestream.cluster import Cluster


@pytest.fixture(scope="session")
def two_nodes(tmp_path_factory):
    """Yields a cluster of two worker processes, shared by the tests that do not kill a worker."""
    with run_topology("two-node", tmp_path_factory.mktemp("two-nodes")) as cluster:
        yield cluster


class TwoNodeHarness:
    def __init__(self, topology, remote):
        self.topology = topology
        self.source, self.sink = topology.source_hosts[0], topology.sink_hosts[0]
        self.cluster = Cluster(topology, remote, credentials=CREDENTIALS)

    def submit(self, sql, overrides=None, query_id=None):
        return self.cluster.submit(plan_sql(sql, self.topology), overrides or {}, query_id)


@pytest.fixture(params=["embedded", "remote"])
def harness(request):
    remote = request.param == "remote"
    harness = TwoNodeHarness(
        request.getfixturevalue("two_nodes").topology if remote else load_topology("two-node"), remote
    )
    with harness.cluster:
        yield harness
