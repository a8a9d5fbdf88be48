import pytest
from support.queries import UNBOUNDED_SOURCE, TcpProducer, iter_first_column

from nes_core.errors import Code, NesError

LIMIT = {"worker.query_memory_limit_in_bytes": "2000000"}
FAST_SOURCE = UNBOUNDED_SOURCE.replace(
    "'NONE' AS", "'emit_rate 1000000' AS SOURCE.GENERATOR_RATE_CONFIG, 'NONE' AS"
)
NEVER_FIRES = "SIZE 1000 DAYS"
UNBOUNDED_STATE_QUERIES = {
    "keys": f"SELECT n, COUNT(*) FROM {FAST_SOURCE} GROUP BY n WINDOW TUMBLING(n, {NEVER_FIRES})",
    "median": f"SELECT MEDIAN(n) FROM {FAST_SOURCE} WINDOW TUMBLING(n, {NEVER_FIRES})",
    "join": f"SELECT l FROM (SELECT n AS l FROM {FAST_SOURCE}) JOIN (SELECT n AS r FROM {FAST_SOURCE}) "
    f"ON l = r WINDOW TUMBLING(l, r, {NEVER_FIRES})",
}


@pytest.mark.parametrize("state", UNBOUNDED_STATE_QUERIES)
def test_memory_limit_fails_only_query_that_exceeds_it(harness, state):
    with TcpProducer() as producer:
        other_query = harness.submit(
            f"SELECT SUM(n) FROM {producer.sql} WINDOW TUMBLING(n, SIZE 1 SEC)", LIMIT
        )
        producer.send([1, 2])
        with pytest.raises(NesError, match="query_memory_limit_in_bytes") as failure:
            harness.submit(f"{UNBOUNDED_STATE_QUERIES[state]} INTO Void()", LIMIT).wait()
        assert failure.value.code is Code.CannotAllocateBuffer
        producer.send([3])
        producer.close_connection()
        assert list(iter_first_column(other_query)) == [6]
