import contextlib
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from nes_core.config.profiles import load_profile
from nes_core.config.settings import IGNORED_SETTINGS, IntegerOverflow, Settings
from nes_core.config.yaml_loader import load_settings_file
from nes_core.connectors.formats import INPUT_PREFIX, OUTPUT_PREFIX, InputFormat, OutputFormat
from nes_core.errors import Code, NesError
from nes_core.options import get_option_keys
from nes_core.topology import Topology, WorkerSpec, load_topology

ROOT = Path(__file__).parents[3]
TOPOLOGY = """\
workers:
  - host: edge:1
    data_address: edge:2
    max_operators: 2
    downstream: ["cloud:1"]
    config:
      worker:
        query_engine: {number_of_worker_threads: 3}
  - host: cloud:1
    data_address: cloud:2
allow_source_placement: ["edge:1"]
allow_sink_placement: ["cloud:1"]
"""


@pytest.fixture
def write_yaml(tmp_path):
    def write_file(text, encoding="utf-8"):
        (tmp_path / "file.yaml").write_bytes(text.encode(encoding))
        return tmp_path / "file.yaml"

    return write_file


@pytest.mark.parametrize(
    "text",
    [
        TOPOLOGY,
        "\ufeff" + TOPOLOGY,
        TOPOLOGY.replace("\n", "\r\n\r\n"),
        TOPOLOGY.rstrip(),
        "---\n" + TOPOLOGY,
    ],
    ids=["clean", "BOM", "CRLF", "no final newline", "document marker"],
)
def test_load_topology_accepts_bom_and_line_ending_variants(write_yaml, text):
    edge = WorkerSpec(
        "edge:1", "edge:2", 2, ("cloud:1",), {"worker.query_engine.number_of_worker_threads": "3"}
    )
    workers = {"edge:1": edge, "cloud:1": WorkerSpec("cloud:1", "cloud:2")}
    assert load_topology(write_yaml(text)) == Topology(workers, ("edge:1",), ("cloud:1",))


@pytest.mark.parametrize(
    ("old", "new", "code", "location", "message"),
    [
        ("max_operators", "max_operator", 2301, "4:5", 'did you mean "max_operators"'),
        ("operators: 2", "operators: -1", 2301, "4:20", "whole number"),
        ("    data_address: cloud:2\n", "", 2301, "9:5", 'lacks the key "data_address"'),
        ("host: cloud:1", "host: edge:1", 2301, "9:11", "already the host in line 2"),
        ("cloud:2", "cloud", 2301, "10:19", "name:port"),
        ("cloud:2", "cloud:70000", 2301, "10:19", "name:port"),
        ('stream: ["cloud:1"]', 'stream: ["clod:1"]', 2301, "5:18", 'did you mean "cloud:1"'),
        ('stream: ["cloud:1"]', "stream: cloud:1", 2301, "5:17", "must be a list"),
        ('stream: ["cloud:1"]', 'stream: ["edge:1"]', 2301, "5:17", "cycle: edge:1 -> edge:1"),
        ("cloud:2", 'cloud:2\n    downstream: ["edge:1"]', 2301, "5:17", "edge:1 -> cloud:1 -> edge:1"),
        ('["edge:1"]', "[]", 2301, "11:25", "at least one host"),
        ("threads: 3", "threads: many", 1000, "8:24", "whole number"),
        ("query_engine", "engine", 1000, "8:18", "unknown option"),
        ("    max_operators: 2\n", "    max_operators: 2\n" * 2, 1001, "5:5", "repeated"),
        ("    max_operators", "\tmax_operators", 1001, "4:1", "use spaces"),
        (TOPOLOGY, "", 2301, "1:1", 'lacks the key "workers"'),
    ],
)
def test_invalid_topology_error_has_location(write_yaml, old, new, code, location, message):
    path = write_yaml(TOPOLOGY.replace(old, new))
    with pytest.raises(NesError) as raised:
        load_topology(path)
    assert (raised.value.code, str(raised.value.position)) == (code, f"{path}:{location}")
    assert message in raised.value.message


@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-le"])
def test_utf16_topology_error_suggests_utf8(write_yaml, encoding):
    with pytest.raises(NesError, match="save it as UTF-8"):
        load_topology(write_yaml(TOPOLOGY, encoding))


@given(st.integers(0, len(TOPOLOGY)), st.integers(0, 30), st.text("-:[]{}&*!<>|?#\"'\n\t a1\0", max_size=4))
def test_corrupted_yaml_raises_only_nes_errors(tmp_path_factory, start, length, insertion):
    path = tmp_path_factory.getbasetemp() / "damaged.yaml"
    path.write_text(TOPOLOGY[:start] + insertion + TOPOLOGY[start + length :])
    for load in (load_topology, load_settings_file):
        with contextlib.suppress(NesError):
            load(path)


def test_workers_share_keys_through_yaml_anchor(write_yaml):
    text = TOPOLOGY.replace("- host: edge:1", "- &edge\n    host: edge:1")
    text = text.replace("- host: cloud:1", "- <<: *edge\n    downstream: []\n    host: cloud:1")
    edge, cloud = load_topology(write_yaml(text)).workers.values()
    assert (cloud.host, cloud.downstream, cloud.config) == ("cloud:1", (), edge.config)


def test_recursive_settings_are_rejected(write_yaml):
    with pytest.raises(NesError, match="unknown setting"):
        load_settings_file(write_yaml("worker: &w {worker: *w}"))


def test_settings_file_preserves_key_case_and_adds_prefix(write_yaml):
    path = write_yaml("OUTPUT_FORMATTER: {NULL_TEXT: NULL}\nworker:\ngrpc: :1")
    assert load_settings_file(path) == {"OUTPUT_FORMATTER.NULL_TEXT": "NULL", "grpc": ":1"}
    path = write_yaml("dump_graph: true\nworker: {default_query_optimization.disabled_rules: [a, b]}")
    assert load_settings_file(path, "worker.") == {
        "worker.dump_graph": "true",
        "worker.default_query_optimization.disabled_rules": "a,b",
    }


@pytest.mark.parametrize(
    ("name", "count"),
    [("single-node", 1), ("two-node.yaml", 2), ("two-node-localhost", 2), ("eight-node", 8)],
)
def test_shipped_topologies_are_found_by_name(name, count):
    assert len(load_topology(name).workers) == count


def test_local_file_but_not_directory_shadows_shipped_config(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("two-node.yaml").write_text(TOPOLOGY)
    Path("nebulastream").mkdir()
    assert load_topology("two-node.yaml").sink_hosts == ("cloud:1",)
    assert Settings.parse(load_profile("nebulastream")).integer_overflow is IntegerOverflow.WRAP
    with pytest.raises(NesError, match="the shipped topologies are eight-node, "):
        load_topology("nine-node")
    with pytest.raises(NesError, match="No such file"):
        load_topology("./single-node.yaml")


def test_with_worker_rejects_duplicate_host_and_cycle():
    single_worker_topology = Topology({}, (), ()).with_worker(WorkerSpec("a:1", "a:2", downstream=("b:1",)))
    assert single_worker_topology.with_worker(WorkerSpec("b:1", "b:2")).source_hosts == ("a:1",)
    for spec in (WorkerSpec("a:1", "a:3"), WorkerSpec("b:1", "b:2", downstream=("a:1",))):
        with pytest.raises(NesError) as raised:
            single_worker_topology.with_worker(spec)
        assert raised.value.code is Code.InvalidTopology


def test_settings_page_lists_every_setting():
    page = (ROOT / "docs/settings.md").read_text().lower()
    formats = [*get_option_keys(InputFormat, INPUT_PREFIX), *get_option_keys(OutputFormat, OUTPUT_PREFIX)]
    assert [
        key
        for key in (*get_option_keys(Settings), *IGNORED_SETTINGS, *formats)
        if f"`{key.lower()}`" not in page
    ] == []
