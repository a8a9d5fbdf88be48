from pathlib import Path

import pytest

from nes_compose.cluster import ComposeCluster
from nes_compose.records import get_cluster_name
from nes_core.topology import load_topology

ROOT = Path(__file__).parents[2]
SOURCE, SINK = "source-node:8080", "sink-node:8080"

pytestmark = pytest.mark.timeout(900)


@pytest.fixture
def topology(run_command, tmp_path):
    """Yields the path of a temporary copy of `two-node.yaml`, and removes its cluster on teardown.

    The cluster name is derived from the path, so no other cluster is affected.
    """
    path = tmp_path / "two-node.yaml"
    path.write_text((ROOT / "configs" / "topologies" / "two-node.yaml").read_text())
    yield path
    run_command("nes", "cluster", "down", path)


def test_host_clients_connect_to_running_cluster(run_command, engine, tmp_path, topology):
    shared = tmp_path / "costs $HOME: 5"
    shared.mkdir()
    (shared / "in.csv").write_text("a,b\n1,x\n2,y\n")
    query = f"SELECT * FROM '{shared}/in.csv' WHERE a > 1"

    def run_query():
        return run_command("nes", "run", "-", "--remote", "--topology", topology.name, stdin=query).stdout

    started = run_command("nes", "cluster", "up", topology.name, "--share", shared).stdout
    assert started.count(" healthy ") == 2
    assert run_query() == "a,b\n2,y\n"
    run_command(
        "systest", "--clusterConfig", topology, "--remote", "-t", ROOT / "tests/systests/sources/Tcp.test"
    )
    assert f"{SINK} | " in run_command("nes", "cluster", "logs", topology).stdout

    cluster = ComposeCluster(engine, load_topology(topology), get_cluster_name(topology))
    sink = cluster.container(SINK)
    assert sink.exec_run(["python", "-c", "import os; print(os.getuid())"]).output.strip() != b"0"
    assert {each[0]["HostIp"] for each in sink.ports.values()} == {"127.0.0.1"}

    cluster.container(SOURCE).stop()
    assert f"not healthy: {SOURCE}\n" in run_command("nes", "cluster", "status", topology, status=1).stderr
    cluster.disconnect(SINK)
    assert cluster.network.containers == []
    cluster.reconnect(SINK)
    assert run_command("nes", "cluster", "up", topology, "--share", shared).stdout == started
    assert cluster.container(SINK).id == sink.id
    assert run_query() == "a,b\n2,y\n"

    run_command("nes", "cluster", "down", topology)
    assert [cluster.state(host) for host in (SOURCE, SINK)] == ["absent", "absent"]
    assert engine.networks.list([cluster.name]) == []
    assert list((tmp_path / "state").rglob("*.json")) == []
