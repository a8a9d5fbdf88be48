"""Helpers that build and run queries over a Kafka or MQTT topic with the columns `ts` and `n`."""

from contextlib import contextmanager

from support.queries import iter_first_column, plan_sql

from nes_core.topology import load_topology
from nestream.cluster import Cluster

SELF_JOIN = """SELECT a.n FROM {0} AS a JOIN {0} AS b ON a.n = b.n WINDOW TUMBLING(a.ts, b.ts, SIZE 1 SEC)"""


def format_source_sql(connector, options):
    settings = ", ".join(f"'{value}' AS SOURCE.{key}" for key, value in options.items())
    return f"""{connector}({settings}, SCHEMA(ts UINT64 NOT NULL, n UINT64) AS "SOURCE"."SCHEMA")"""


@contextmanager
def stream_first_column(sql):
    topology = load_topology("single-node")
    with Cluster(topology, False) as cluster:
        yield iter_first_column(cluster.submit(plan_sql(sql, topology), {}, None))
