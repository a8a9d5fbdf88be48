"""Serves the metrics of the running queries to Prometheus, and reads them only during a scrape."""

from __future__ import annotations

import logging
import socket
import ssl
import threading
from collections.abc import Iterator, Sequence
from pathlib import Path
from socketserver import ThreadingMixIn
from wsgiref.simple_server import WSGIRequestHandler, WSGIServer

from prometheus_client import CollectorRegistry, ProcessCollector, make_wsgi_app
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from nes_core.limits import MAX_EXPORTED_OPERATORS
from nes_core.metrics import COUNTERS, GAUGES, OperatorMetrics
from nes_worker.query import Query
from nes_worker.query_manager import QueryManager
from nes_worker.server.addresses import ListenAddress

log = logging.getLogger(__name__)

_LABEL_NAMES = ("query", "id", "operator")
_MAX_LABEL_LENGTH = 100


def serve_metrics(
    address: ListenAddress,
    query_manager: QueryManager,
    cert: Path | None,
    key: Path | None,
    client_ca: Path | None,
) -> None:
    """Serves the metrics of `query_manager` on `address` from a daemon thread.

    Uses TLS if `cert` and `key` are given. If `client_ca` is also given, clients must present a certificate
    signed by that CA.
    """
    collector_registry = CollectorRegistry()
    collector_registry.register(QueryCollector(query_manager))
    ProcessCollector(registry=collector_registry)
    address.check_bindable()
    server = _MetricsServer(address)
    server.set_app(make_wsgi_app(collector_registry))
    if cert:
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.load_cert_chain(cert, key)
        if client_ca:
            context.load_verify_locations(client_ca)
            context.verify_mode = ssl.CERT_REQUIRED
        # The handshake runs at the first read, in the connection's thread, so it cannot block `accept`.
        server.socket = context.wrap_socket(server.socket, server_side=True, do_handshake_on_connect=False)
    threading.Thread(target=server.serve_forever, name="nes-metrics", daemon=True).start()


class _MetricsServer(ThreadingMixIn, WSGIServer):
    daemon_threads = True

    def __init__(self, address: ListenAddress) -> None:
        host = address.socket_host or "0.0.0.0"
        self.address_family, *_, socket_address = socket.getaddrinfo(host, address.port)[0]
        super().__init__((str(socket_address[0]), address.port), _RequestHandler)

    def handle_error(self, request: object, client_address: object) -> None:
        log.debug("the metrics connection from %s failed", client_address, exc_info=True)


class _RequestHandler(WSGIRequestHandler):
    timeout = 30
    """The timeout in seconds after which an idle connection is closed, which frees its thread."""

    def log_message(self, format: str, *args: object) -> None:
        log.debug(format, *args)


class QueryCollector(Collector):
    """Exports the query counts of a `QueryManager`, and the operator metrics of its running queries."""

    def __init__(self, query_manager: QueryManager) -> None:
        self._query_manager = query_manager

    def collect(self) -> Iterator[Metric]:
        running_queries = self._query_manager.list_running_queries()
        yield GaugeMetricFamily("nes_queries_running", "Queries that have not ended.", len(running_queries))
        ended_family = CounterMetricFamily("nes_queries_ended", "Queries that have ended.", labels=["state"])
        for state, query_count in self._query_manager.count_final_states().items():
            ended_family.add_metric([state.name], query_count)
        yield ended_family
        yield from _collect_operator_families(running_queries)


def _collect_operator_families(queries: Sequence[Query]) -> Iterator[Metric]:
    families: dict[str, CounterMetricFamily | GaugeMetricFamily] = {
        name: family_class(f"nes_operator_{name.replace('_ms', '_seconds')}", help_text, labels=_LABEL_NAMES)
        for family_class, help_texts in ((CounterMetricFamily, COUNTERS), (GaugeMetricFamily, GAUGES))
        for name, help_text in help_texts.items()
    }
    operators = [(query.id, metrics) for query in queries for metrics in query.get_status().metrics]
    for query_id, metrics in operators[:MAX_EXPORTED_OPERATORS]:
        labels = _format_labels(query_id, metrics)
        for name, value in metrics.counters.items():
            if name in families:
                families[name].add_metric(labels, value / 1000 if name.endswith("_ms") else value)
    yield from families.values()
    omitted_count = max(len(operators) - MAX_EXPORTED_OPERATORS, 0)
    help_text = "Operators omitted to bound the size of this response."
    yield GaugeMetricFamily("nes_operators_omitted", help_text, omitted_count)


def _format_labels(query_id: str, metrics: OperatorMetrics) -> list[str]:
    # The unique part of a query id is its suffix.
    return [query_id[-_MAX_LABEL_LENGTH:], str(metrics.id), metrics.operator[:_MAX_LABEL_LENGTH]]
