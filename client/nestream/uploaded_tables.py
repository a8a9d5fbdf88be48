"""Uploads registered tables to a remote worker, and deletes each copy once no query can read it."""

from __future__ import annotations

import tempfile
from collections.abc import Container
from itertools import filterfalse
from pathlib import Path

from nes_core.plan import ConnectorConfig, Source
from nestream.session import Session
from nestream.tables import BoundedTable

_PATH_KEY = "SOURCE.FILE_PATH"


class UploadedTables:
    def __init__(self, session: Session) -> None:
        self._session = session
        self._hosts: dict[ConnectorConfig, str] = {}

    def upload_table(self, table: BoundedTable) -> ConnectorConfig:
        host = self._session.topology.source_hosts[0]
        with tempfile.TemporaryDirectory(prefix="nestream-") as directory:
            table.write_parquet(file := Path(directory, "table.parquet"))
            path = self._session.get_cluster().share_file(host, file)
        config = ConnectorConfig("FILE", {_PATH_KEY: path}, host)
        self._hosts[config] = host
        return config

    def release_unused_files(self, declared_connectors: Container[ConnectorConfig]) -> None:
        """Deletes each uploaded file whose connector is neither in `declared_connectors` nor being read."""
        undeclared_connectors = [config for config in self._hosts if config not in declared_connectors]
        for config in filterfalse(self._has_running_reader, undeclared_connectors):
            self._session.get_cluster().release_file(self._hosts.pop(config), config.options[_PATH_KEY])

    def _has_running_reader(self, config: ConnectorConfig) -> bool:
        return any(
            not query.has_ended
            for query in self._session.job_manager.list_jobs()
            if any(isinstance(node, Source) and config in node.configs for node in query.plan.iter_nodes())
        )
