from pathlib import Path

import pytest
from support.counting_query import SINK, SOURCE, CountingQuery

from nes_compose.image import Image
from nes_systest.distributed import ContainerCluster, wait_until

pytestmark = pytest.mark.timeout(900)


def test_output_is_exactly_once_after_network_partition_and_kill(image, tmp_path):
    """Runs both fault scenarios on one cluster, because container startup is slower than either scenario."""
    built = Image(image["NES_BASE_IMAGE"], Path(image["NES_WHEELS"]))
    with ContainerCluster("two-node", tmp_path, image=built) as cluster:
        query = CountingQuery(cluster, rate=2000, name="partitioned")
        with cluster.run(query.sql, "--set=worker.network.patience_ms=60000") as run:
            query.wait_for_rows(50, run)
            cluster.partition(SINK)
            wait_until(lambda: "reconnecting" in cluster.log(SOURCE))
            assert len(query.read_rows()) < len(query.expected)
            cluster.heal(SINK)
            assert run.wait() == 0, run.log
        assert query.read_rows() == query.expected

        query = CountingQuery(cluster, rate=2000, name="killed")
        with cluster.run(query.sql, "--checkpoint-dir", tmp_path / "d", "--checkpoint-interval=50ms") as run:
            query.wait_for_rows(100, run)
            cluster.kill(SINK)
            assert len(query.read_rows()) < len(query.expected)
            cluster.restart(SINK)
            assert run.wait() == 0, run.log
            assert "resumes from checkpoint" in run.log
        assert query.read_rows() == query.expected
