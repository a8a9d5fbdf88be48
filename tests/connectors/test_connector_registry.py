import pytest

from nes_core.connectors.protocols import Context
from nes_core.connectors.registry import (
    find_source_class,
    open_connector,
    parse_sink_options,
    parse_source_options,
)
from nes_core.errors import NesError, SourceLocation
from nes_core.plan import ConnectorConfig
from nes_core.types import Schema

PLUGIN = """
from dataclasses import dataclass
from nes_core.connectors.protocols import SourceOptions

@dataclass(frozen=True, kw_only=True)
class Echo(SourceOptions):
    runtime = "echo_plugin:open_echo"
    times: int

def open_echo(options, context):
    return options.times
"""
ENTRY_POINTS = """
[nestream.sources]
echo = echo_plugin:Echo
file = echo_plugin:Echo
broken = absent_module:Options
mistaken = echo_plugin:open_echo
"""


@pytest.fixture
def plugin(tmp_path, monkeypatch):
    (tmp_path / "echo_plugin.py").write_text(PLUGIN)
    (tmp_path / "echo-1.dist-info").mkdir()
    (tmp_path / "echo-1.dist-info/METADATA").write_text("Name: echo\nVersion: 1\n")
    (tmp_path / "echo-1.dist-info/entry_points.txt").write_text(ENTRY_POINTS)
    monkeypatch.syspath_prepend(tmp_path)


def test_plugin_adds_source_without_replacing_built_in(plugin, tmp_path):
    options = parse_source_options(ConnectorConfig("ECHO", {"SOURCE.TIMES": "3"}))
    assert open_connector(options, Context(Schema(()), tmp_path.joinpath)) == 3
    assert find_source_class("file").__name__ == "FileSource"


@pytest.mark.parametrize(
    ("name", "expected_message"),
    [("BROKEN", "absent_module"), ("MISTAKEN", "not a subclass of SourceOptions")],
)
def test_invalid_plugin_raises_error_with_cause(plugin, name, expected_message):
    with pytest.raises(NesError, match=expected_message):
        find_source_class(name)


@pytest.mark.parametrize(
    ("parse", "connector", "options", "code", "expected_message"),
    [
        (parse_source_options, "FIEL", {}, 2017, 'did you mean "FILE"'),
        (parse_source_options, "FILE", {}, 1000, "SOURCE.FILE_PATH is required"),
        (parse_source_options, "FILE", {"SOURCE.FILE_PATH": ""}, 1000, "the path of a file"),
        (parse_source_options, "FILE", {"SOURCE.FILE_PATH": "a", "INPUT_FORMATTER.TYPE": "XML"}, 2017, "XML"),
        (
            parse_source_options,
            "TCP",
            {"SOURCE.SOCKET_HOST": "a", "SOURCE.SOCKET_PORT": "70000"},
            1000,
            "65535",
        ),
        (parse_sink_options, "PRINTER", {}, 1000, 'did you mean "PRINT"'),
        (parse_sink_options, "PRINT", {"SINK.OUTPUT_FORMAT": "XML"}, 2036, "XML"),
        (parse_sink_options, "VOID", {"OUTPUT_FORMATTER.HEADER": "YES"}, 1000, "NAMES, TYPED, NONE"),
    ],
)
def test_option_error_has_source_location(parse, connector, options, code, expected_message):
    with pytest.raises(NesError, match=expected_message) as raised:
        parse(ConnectorConfig(connector, options, location=SourceLocation("job.sql", 3, 1)))
    assert (raised.value.code, raised.value.position) == (code, SourceLocation("job.sql", 3, 1))
