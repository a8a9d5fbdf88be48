from contextlib import suppress

import psutil
from support.queries import TcpProducer, format_file_source, plan_sql
from support.workers import CREDENTIALS, run_worker, wait_until

from nes_core.control import State
from nes_core.errors import NesError
from nes_worker.query_manager import MAX_RETAINED_QUERIES
from nestream.cluster import Cluster


def test_thousand_queries_leak_no_threads_descriptors_or_memory(tmp_path):
    with run_worker(tmp_path) as worker, Cluster(worker.topology, True, credentials=CREDENTIALS) as cluster:
        (worker.working_directory / "good.csv").write_text("1\n25\n")
        (worker.working_directory / "bad.csv").write_text("1\noops\n")
        process = psutil.Process(worker.process.pid)

        def plan_sum_query(source):
            sql = f"SELECT SUM(n) FROM {source} WHERE n > 0 WINDOW TUMBLING(n, SIZE 10 MS) INTO Void()"
            return plan_sql(sql, worker.topology)

        plans_by_final_state = {
            State.FINISHED: plan_sum_query(format_file_source("good.csv")),
            State.FAILED: plan_sum_query(format_file_source("bad.csv")),
        }

        def run_queries(count):
            for _ in range(0, count, 3):
                for state, plan in plans_by_final_state.items():
                    query = cluster.submit(plan, {})
                    with suppress(NesError):
                        query.wait()
                    assert query.status().state is state
                with TcpProducer() as producer:
                    query = cluster.submit(plan_sum_query(producer.sql), {})
                    producer.send([1])
                    query.stop()
                    assert query.status().state is State.STOPPED
            return process.num_threads(), process.num_fds(), process.memory_info().rss

        threads, descriptors, memory = before = run_queries(MAX_RETAINED_QUERIES + 10)
        print("threads, descriptors, bytes:", before, "then", run_queries(1000))
        # gRPC's pools grow with the peak call concurrency. A leak would add hundreds to either count.
        wait_until(lambda: process.num_threads() <= threads + 8 and process.num_fds() <= descriptors + 2)
        assert process.memory_info().rss < memory + (8 << 20)
