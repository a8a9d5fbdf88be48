"""Runs test cases on a cluster of embedded or remote workers.

A query is planned with the driver's local paths. Once placement has assigned each source and sink to a
worker, the input files are uploaded and a result path is allocated there, so no shared file system is needed.
"""

from __future__ import annotations

import logging
import time
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

from nes_coordinator.catalog import Catalog
from nes_coordinator.explain import explain_query
from nes_coordinator.jobs.handle import QueryHandle
from nes_coordinator.planner import PlannedQuery, PlanningOptions, plan_query
from nes_coordinator.sql import parse_statement
from nes_coordinator.sql.statements import (
    CreateLogicalSource,
    CreateModel,
    CreatePhysicalSource,
    CreateSink,
    Explain,
    Query,
    Statement,
)
from nes_core.config.settings import Settings, merge_settings
from nes_core.connectors.formats import OutputFormat
from nes_core.connectors.registry import parse_source_options
from nes_core.errors import Code, NesError
from nes_core.plan import Plan, Sink, Source, Union
from nes_core.topology import Topology
from nes_systest.driver import connector_configs
from nes_systest.driver.attachments import AttachmentProvider
from nes_systest.driver.deadline_executor import DeadlineExecutor
from nes_systest.driver.engine import QueryOutput
from nes_systest.driver.records import Definition, Script, SqlStatement
from nestream.cluster import Cluster

log = logging.getLogger(__name__)


@contextmanager
def open_engine(
    topology: Topology,
    settings: Mapping[str, str],
    remote: bool,
    addresses: Mapping[str, str],
    serve_host: str,
    working_dir: Path | None,
) -> Iterator[ClusterEngine]:
    """Yields an engine that runs queries on `topology`, with `settings` as overrides.

    The workers are embedded unless `remote`, in which case `addresses` maps hosts to reachable addresses.
    Workers connect to the driver's TCP test servers at `serve_host`. Inline data is written under
    `working_dir`, or a temporary directory if that is None.
    """
    with ExitStack() as stack:
        directory = working_dir or Path(stack.enter_context(TemporaryDirectory(prefix="systest-")))
        attachments = AttachmentProvider(directory.resolve() / "sources", serve_host, stack)
        cluster = stack.enter_context(Cluster(topology, remote=remote, addresses=addresses))
        yield ClusterEngine(cluster, topology, settings, attachments, remote=remote)


class ClusterEngine:
    def __init__(
        self,
        cluster: Cluster,
        topology: Topology,
        settings: Mapping[str, str],
        attachments: AttachmentProvider,
        *,
        remote: bool,
    ) -> None:
        self._remote = remote
        self.topology = topology
        self.settings = settings
        self._cluster = cluster
        self._attachments = attachments
        self.executor = DeadlineExecutor()

    def load_script(self, script: Script) -> _ClusterSession:
        catalog = Catalog()
        sink_lines: dict[str, int] = {}
        for definition in script.definitions:
            sql = definition.sql
            with _locate_errors(sql):
                statement = self._resolve_definition(
                    parse_statement(sql.text, sql.location), definition, script
                )
                catalog.apply_statement(statement, allow_duplicate=definition.attachment is not None)
            if isinstance(statement, CreateSink):
                sink_lines.setdefault(statement.name, sql.location.line)
        return _ClusterSession(self, catalog, sink_lines, script.data_dir)

    def interrupt_queries(self) -> None:
        self.executor.interrupt()

    def execute_plan(
        self, planned: PlannedQuery, settings: Mapping[str, str], deadline: float | None
    ) -> QueryOutput:
        host, sink = planned.sink_host, planned.logical
        result_path = (
            self._cluster.allocate_output_path(host, "result.csv")
            if connector_configs.has_result_file(sink.config)
            else None
        )
        staged = self.executor.call_with_deadline(
            partial(self._stage_fragments, planned, result_path), deadline
        )
        start_time = time.perf_counter()
        query = self.executor.call_with_deadline(
            partial(self._cluster.submit, staged, settings), deadline, QueryHandle.stop
        )
        try:
            self.executor.call_with_deadline(query.wait, deadline)
        except BaseException:
            query.stop()
            raise
        seconds = time.perf_counter() - start_time
        if result_path is None:
            return QueryOutput(sink.schema, None, seconds, _list_input_files(sink))
        schema, lines = connector_configs.read_result(sink, self._cluster.fetch_file(host, result_path))
        parsed_settings = Settings.parse(settings)
        options = sink.config.options if sink.config else {}
        null_text = OutputFormat.parse(options, parsed_settings.format_defaults).null_text
        return QueryOutput(
            schema, lines, seconds, _list_input_files(sink), null_text, parsed_settings.comparison
        )

    def _resolve_definition(self, statement: Statement, definition: Definition, script: Script) -> Statement:
        attachment = definition.attachment
        match statement:
            case CreatePhysicalSource(config=endpoint) if attachment:
                return replace(statement, config=self._attachments.attach_data(endpoint, attachment, script))
            case _ if attachment:
                message = "ATTACH must follow a CREATE PHYSICAL SOURCE"
                raise NesError(Code.SLTUnexpectedToken, message, attachment.location)
            case CreatePhysicalSource(config=endpoint):
                # As in NebulaStream, a FILE_PATH of a named source is relative to the working directory.
                directory = Path.cwd() if endpoint.connector == "FILE" else script.data_dir
                return replace(statement, config=connector_configs.resolve_input_paths(endpoint, directory))
            case CreateSink(config=endpoint):
                return replace(statement, config=connector_configs.reset_named_sink_options(endpoint))
            case CreateModel(path=path):
                return replace(statement, path=str(script.data_dir / path))
            case CreateLogicalSource():
                return statement
        raise NesError(Code.UnsupportedQuery, "a test takes its workers from --clusterConfig")

    def _stage_fragments(self, planned: PlannedQuery, result_path: str | None) -> PlannedQuery:
        fragments = {
            worker: tuple(tree.transform_up(partial(self._stage_node, worker, result_path)) for tree in trees)
            for worker, trees in planned.fragments.items()
        }
        return replace(planned, fragments=fragments)

    def _stage_node(self, host: str, result_path: str | None, node: Plan) -> Plan:
        """Returns `node` with its file paths rewritten for the worker `host`.

        The input files of a source are shared with `host`. A sink writes to `result_path`, unless that is
        None.
        """

        def share_file(path: str) -> str:
            return self._cluster.share_file(host, Path(path))

        if isinstance(node, Source):
            (config,) = node.configs
            # An uploaded file is renamed, so a glob pattern is expanded before the upload.
            file_connectors = connector_configs.expand_file_pattern(config) if self._remote else [config]
            sources = tuple(
                replace(node, configs=(connector_configs.rewrite_input_paths(each, share_file),))
                for each in file_connectors
            )
            return Union(sources) if len(sources) > 1 else sources[0]
        if isinstance(node, Sink) and node.config and result_path:
            options = {**node.config.options, connector_configs.RESULT_PATH_OPTION: result_path}
            return replace(node, config=replace(node.config, options=options))
        return node


@dataclass(frozen=True)
class _ClusterSession:
    engine: ClusterEngine
    catalog: Catalog
    sink_lines: Mapping[str, int]
    data_dir: Path

    def run_query(
        self, query: SqlStatement, settings: Mapping[str, str], deadline: float | None
    ) -> QueryOutput:
        with _locate_errors(query):
            overrides = self._resolve_overrides(settings)
            statement = parse_statement(query.text, query.location)
            if not isinstance(statement, Query):
                raise NesError(Code.InvalidStatement, "expected a query")
            planned = self.engine.executor.call_with_deadline(
                partial(self._plan_query, statement, query, overrides), deadline
            )
            log.debug("%s: deploying on %s", query.location, ", ".join(planned.fragments))
            return self.engine.execute_plan(planned, overrides, deadline)

    def explain_query(self, query: SqlStatement, settings: Mapping[str, str], deadline: float | None) -> str:
        with _locate_errors(query):
            statement = parse_statement(query.text, query.location)
            if not isinstance(statement, Explain):
                raise NesError(Code.InvalidStatement, "expected EXPLAIN")
            plan = partial(self._plan_query, statement.query, query, self._resolve_overrides(settings))
            planned = self.engine.executor.call_with_deadline(plan, deadline)
            return explain_query(planned, statement.stages, statement.format)

    def _resolve_overrides(self, settings: Mapping[str, str]) -> dict[str, str]:
        return self.engine.topology.resolve_overrides(merge_settings(self.engine.settings, settings))

    def _plan_query(
        self, statement: Query, query: SqlStatement, overrides: Mapping[str, str]
    ) -> PlannedQuery:
        options = PlanningOptions(
            base_directory=self.data_dir,
            validate_plan=partial(self._check_sink_is_declared, query.location.line),
            rewrite_plan=lambda plan: connector_configs.configure_query_connectors(plan, self.data_dir),
        )
        return plan_query(statement, self.engine.topology, Settings.parse(overrides), self.catalog, options)

    def _check_sink_is_declared(self, query_line: int, plan: Sink) -> None:
        if (line := self.sink_lines.get(plan.name or "", 0)) > query_line:
            message = f'the sink "{plan.name}" must be created before this query, and not on line {line}'
            raise NesError(Code.UnknownSinkName, message)


@contextmanager
def _locate_errors(sql: SqlStatement) -> Iterator[None]:
    """Converts any exception except `TimeoutError` to a `NesError` with the source location of `sql`."""
    try:
        yield
    except TimeoutError:
        raise
    except Exception as error:
        log.debug("%s failed", sql.location, exc_info=True)
        raise NesError.from_exception(error).with_position(sql.location) from error


def _list_input_files(query: Sink) -> tuple[Path, ...]:
    sources = (each for node in query.iter_nodes() if isinstance(node, Source) for each in node.configs)
    file_connectors = (
        connector for source in sources for connector in connector_configs.expand_file_pattern(source)
    )
    return tuple(
        Path(path) for connector in file_connectors if (path := parse_source_options(connector).path)
    )
