import socket
import ssl
import urllib.request
from types import SimpleNamespace

import pytest
from prometheus_client.parser import text_string_to_metric_families
from support.certificates import issue_certificate
from support.queries import UNBOUNDED_SOURCE, TcpProducer, format_file_source, iter_first_column, plan_sql
from support.workers import CREDENTIALS, find_free_addresses, run_worker, wait_until

from nes_coordinator.diagnosis import OperatorGraph, why_no_output
from nes_core.control import State, WorkerStatus
from nes_core.metrics import COUNTERS, GAUGES, OperatorMetrics
from nes_worker.server.prometheus import QueryCollector
from nestream.cluster import Cluster


def get_operator_metrics(query, kind):
    (found,) = (each for each in OperatorGraph(query.status()).operators if each.metrics.kind == kind)
    assert found.metrics.counters.keys() <= {*COUNTERS, *GAUGES}
    return found


def wait_for_diagnosis(query, *words):
    wait_until(lambda: any(all(word in reason for word in words) for reason in why_no_output(query.status())))


def share_csv_source(harness, tmp_path, text):
    (tmp_path / "in.csv").write_text(text)
    return format_file_source(harness.cluster.share_file(harness.source, tmp_path / "in.csv"))


def test_every_operator_reports_row_and_byte_counts(harness, tmp_path):
    source = share_csv_source(harness, tmp_path, "1\n2\noops\n3\n").replace(
        "(", "('SKIP' AS INPUT_FORMATTER.ON_ERROR, ", 1
    )
    query = harness.submit(f"SELECT n * 2 AS m FROM {source} WHERE n > 1")
    assert list(iter_first_column(query)) == [4, 6]
    source, selection = get_operator_metrics(query, "SOURCE"), get_operator_metrics(query, "SELECTION")
    assert (source["bytes_in"], source["rows_out"], source["skipped_records"]) == (11, 3, 1)
    assert [selection[name] for name in ("rows_in", "rows_out", "bytes_in", "bytes_out")] == [3, 2, 24, 16]
    for kind in "PROJECTION", "SEND", "RECEIVE", "RESULTS":
        assert (
            get_operator_metrics(query, kind)["rows_in"] == get_operator_metrics(query, kind)["rows_out"] == 2
        )
        assert get_operator_metrics(query, kind)["bytes_out"] >= 16
    assert {type(each.operator) for metrics in query.status().metrics.values() for each in metrics} == {str}


@pytest.mark.parametrize("aggregate", ["SUM(n)", "MEDIAN(n)"])
def test_diagnosis_names_source_with_lowest_watermark_across_workers(harness, aggregate):
    with TcpProducer() as first, TcpProducer() as second:
        query = harness.submit(
            f"SELECT {aggregate} FROM (SELECT n FROM\n{first.sql} UNION ALL SELECT n FROM\n{second.sql})"
            " WINDOW TUMBLING(n, SIZE 10 MS)"
        )
        first.send([1, 25])
        wait_for_diagnosis(query, "reaches 10; there is none yet", "q.sql:3:1), which has received nothing")
        second.send([5])
        wait_for_diagnosis(
            query, "reaches 10; it is at 4", f"determined by SOURCE(TCP) on {harness.source}", "q.sql:3:1"
        )
        second.send([99])
        wait_for_diagnosis(query, "it is at 24", "q.sql:2:1")
        graph = OperatorGraph(query.status())
        assert graph.sink.host == harness.sink != graph.find_watermark_origin(graph.sink).host
        assert any(each["state_bytes"] and each["open_windows"] for each in graph.operators)


def test_diagnosis_names_filter_that_drops_all_rows(harness):
    with TcpProducer() as producer:
        query = harness.submit(f"SELECT n FROM {producer.sql} WHERE n > 5")
        wait_for_diagnosis(query, "SOURCE(TCP)", "has received nothing")
        producer.send([1, 2])
        wait_for_diagnosis(query, "SELECTION", "has dropped all of its 2 rows")
        producer.send([6])
        assert next(iter_first_column(query)) == 6
        assert not any("SELECTION" in reason for reason in why_no_output(query.status()))


def test_diagnosis_names_stream_without_record_delimiter(harness):
    with TcpProducer() as producer:
        source = producer.sql.replace("(", "('|' AS INPUT_FORMATTER.TUPLE_DELIMITER, ", 1)
        query = harness.submit(f"SELECT n FROM {source}")
        producer.send([1, 2])
        wait_for_diagnosis(query, "has received 4 bytes, but no complete record")


def test_diagnosis_reports_backpressure_from_client(harness, monkeypatch):
    monkeypatch.setattr("nes_coordinator.diagnosis.MIN_REPORTED_WAIT_MS", 50)
    query = harness.submit(
        f"SELECT n FROM {UNBOUNDED_SOURCE}", {"worker.network.max_unacknowledged_bytes": "1"}
    )
    wait_for_diagnosis(query, "RESULTS", "for the client to read")
    assert get_operator_metrics(query, "RESULTS")["backpressure_ms"] >= 50
    query.stop()
    assert why_no_output(query.status()) == ["the query was stopped, which fires no open window"]


def test_diagnosis_names_late_rows_and_join_without_matches(harness, tmp_path):
    source = share_csv_source(harness, tmp_path, "1\n50\n2\n")
    query = harness.submit(
        f"SELECT a FROM (SELECT n AS a FROM {source}) JOIN (SELECT n AS b FROM {source}) ON a = b + 100"
        " WINDOW TUMBLING(a, b, SIZE 10 MS)",
        {"sql.late_rows": "DROP"},
    )
    assert list(iter_first_column(query)) == []
    finished, join, *late = why_no_output(query.status())
    assert "finished" in finished and "no matching rows" in join
    assert len(late) == 2 and all("dropped 1 late row" in reason for reason in late)


def scrape_metrics(url, context=None):
    direct = urllib.request.ProxyHandler({}), urllib.request.HTTPSHandler(context=context)
    with urllib.request.build_opener(*direct).open(url, timeout=60) as page:
        families = text_string_to_metric_families(page.read().decode())
        return [sample for family in families for sample in family.samples]


def test_prometheus_exports_running_queries_with_escaped_names(tmp_path):
    (address,) = find_free_addresses(1)
    name = 'a"} 1\nforged{b="\\'

    def find_samples(metric, **labels):
        samples = scrape_metrics(f"http://{address}/metrics")
        assert not any(sample.name == "forged" for sample in samples)
        return [each for each in samples if each.name == metric and labels.items() <= each.labels.items()]

    with (
        run_worker(tmp_path, [f"--metrics={address}"]) as worker,
        Cluster(worker.topology, True, credentials=CREDENTIALS) as cluster,
        TcpProducer() as producer,
    ):
        query = cluster.submit(plan_sql(f"SELECT n FROM {producer.sql}", worker.topology), {}, name)
        producer.send([7])
        assert next(iter_first_column(query)) == 7
        (rows,) = find_samples("nes_operator_rows_out_total", operator="SOURCE(TCP)")
        assert rows.value == 1 and rows.labels["query"].startswith(name)
        query.stop()
        query = cluster.submit(plan_sql(f"SELECT * FROM {UNBOUNDED_SOURCE} INTO Void()", worker.topology), {})
        wait_until(lambda: [each.value for each in find_samples("nes_operator_opened")] == [1])
        query.stop()
        assert not find_samples("nes_operator_rows_out_total")
        assert find_samples("nes_queries_ended_total", state="STOPPED")[0].value == 2
    assert "forged" in worker.log and "\nforged" not in worker.log


def test_prometheus_exports_only_built_in_connector_counters():
    built_in_counters = ["reconnects", "rotations", "truncations", "unfinished_records"]
    source = OperatorMetrics("SOURCE(X)", dict.fromkeys([*built_in_counters, "of a plugin"], 3))
    query = SimpleNamespace(id="q", get_status=lambda: WorkerStatus(State.RUNNING, None, (source,)))
    query_manager = SimpleNamespace(list_running_queries=lambda: [query], count_final_states=dict)
    families = QueryCollector(query_manager).collect()
    names = {sample.name for family in families for sample in family.samples if sample.value == 3}
    assert names == {f"nes_operator_{name}_total" for name in built_in_counters}


def test_metrics_endpoint_requires_client_certificate_under_mutual_tls(tmp_path):
    (address,) = find_free_addresses(1)
    cert, key = issue_certificate(tmp_path, "member", "-addext", "subjectAltName=IP:127.0.0.1")
    flags = [f"--metrics={address}", "--tls-ca", cert, "--tls-cert", cert, "--tls-key", key, "--tls-mutual"]
    context = ssl.create_default_context(cafile=cert)
    with run_worker(tmp_path, flags):
        for url in f"http://{address}", f"https://{address}":
            with pytest.raises(OSError):
                scrape_metrics(url, context)
        context.load_cert_chain(cert, key)
        assert "nes_queries_running" in [
            sample.name for sample in scrape_metrics(f"https://{address}", context)
        ]


def test_idle_tls_connection_does_not_block_scrapes(tmp_path):
    (address,) = find_free_addresses(1)
    cert, key = issue_certificate(tmp_path, "worker", "-addext", "subjectAltName=IP:127.0.0.1")
    with (
        run_worker(tmp_path, [f"--metrics={address}", "--tls-cert", cert, "--tls-key", key]) as worker,
        socket.create_connection(tuple(address.split(":"))) as idle_connection,
    ):
        context = ssl.create_default_context(cafile=cert)
        assert "nes_queries_running" in [
            sample.name for sample in scrape_metrics(f"https://{address}", context)
        ]
        # A successful handshake proves that the scrape did not wait for `idle_connection` to time out.
        context.wrap_socket(idle_connection, server_hostname="127.0.0.1").close()
    assert "Traceback" not in worker.log
