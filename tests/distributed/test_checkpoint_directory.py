"""Tests resuming from `--checkpoint-dir`, and errors for corrupt, mismatched or unwritable checkpoints."""

import errno
import itertools
import json
import os
import shutil
import socket
import threading
from collections import Counter
from pathlib import Path

import pytest
from support.queries import UNBOUNDED_SOURCE

from nes_coordinator.checkpoints.fingerprint import compute_fingerprint
from nes_coordinator.checkpoints.saved_plan import deserialize_plan, serialize_plan
from nes_coordinator.checkpoints.storage import CheckpointStorage
from nes_coordinator.sql import parse_script
from nes_core.control import State
from nes_core.errors import NesError, SourceLocation
from nes_core.topology import load_topology
from nes_systest.distributed import wait_until
from nes_worker.query_manager import QueryManager
from nestream.cli import _build_parser
from nestream.session import Session

INPUT = "File('in.csv' AS SOURCE.FILE_PATH, 'true' AS SOURCE.FOLLOW, SCHEMA(n INT64) AS SOURCE.SCHEMA)"
QUERY = f"SELECT n FROM {INPUT} WHERE n > 0 LIMIT 3 INTO File('out.csv' AS SINK.FILE_PATH)"
JOB_DIRECTORY = Path("state/query-1")


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("in.csv").write_text("1\n2\n")


def open_session(topology=None, **options):
    return Session(topology, checkpoint_dir=Path("state"), checkpoint_interval=0.005, **options)


def parse_first_statement(sql):
    return parse_script(sql, SourceLocation("q.sql", 1, 1))[0]


def read_output():
    return Path("out.csv").read_text().split()[1:] if Path("out.csv").exists() else []


def read_all_files():
    return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}


@pytest.fixture
def stopped_job():
    with open_session() as first:
        query = first.execute(parse_first_statement(QUERY))
        wait_until(lambda: read_output() == ["1", "2"] and query.status().checkpoint > 2)
    assert query.status().state is State.STOPPED


def test_reformatted_query_resumes_and_finished_query_is_skipped(stopped_job, caplog):
    assert len(list(JOB_DIRECTORY.iterdir())) == 3
    Path("in.csv").write_text("1\n2\n3\n4\n")
    with open_session(overrides={"default_query_execution.operator_buffer_size": "4096"}) as second:
        assert second.execute(
            parse_first_statement("-- Again.\n" + QUERY.replace(" WHERE", "\n where"))
        ).wait(60)
    assert read_output() == ["1", "2", "3"] and "resumes from checkpoint" in caplog.text
    Path("out.csv").unlink()
    with open_session() as third:
        assert third.execute(parse_first_statement(QUERY)).status().state is State.FINISHED
    assert read_output() == [] and "has finished before" in caplog.text
    assert [path.name for path in JOB_DIRECTORY.iterdir()] == ["manifest.json"]


def test_script_resumes_at_failed_query():
    second = "SELECT 6 / n AS m FROM 'out.csv' INTO File('divided/out.csv' AS SINK.FILE_PATH)"
    script = parse_script(f"{QUERY.replace('LIMIT 3', 'LIMIT 2')}; {second}", SourceLocation("q.sql", 1, 1))

    def run_script():
        with open_session() as each:
            for query in script:
                each.execute(query).wait(60)

    Path("divided").touch()
    with pytest.raises(NesError, match="4004"):
        run_script()
    Path("divided").unlink()
    Path("divided").mkdir()
    Path("in.csv").write_text("5\n5\n")
    run_script()
    assert Path("divided/out.csv").read_text().split() == ["M", "6", "3"]


def edit_manifest(**changes):
    path = JOB_DIRECTORY / "manifest.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def find_state_file():
    return next(JOB_DIRECTORY.glob("*.arrow"))


@pytest.mark.parametrize(
    ("corrupt_checkpoint", "message"),
    [
        (lambda: os.truncate(find_state_file(), 100), r"arrow is corrupt"),
        (lambda: find_state_file().unlink(), r"cannot read \d+-0.arrow"),
        (lambda: os.truncate(JOB_DIRECTORY / "plan.pb", 10), r"plan.pb is corrupt"),
        (lambda: (JOB_DIRECTORY / "plan.pb").unlink(), r"cannot read plan.pb"),
        (lambda: (JOB_DIRECTORY / "manifest.json").unlink(), "cannot read manifest.json"),
        (lambda: (JOB_DIRECTORY / "manifest.json").write_text(""), "manifest.json is corrupt"),
        (lambda: (JOB_DIRECTORY / "manifest.json").write_text("[1]"), "manifest.json is corrupt"),
        (lambda: edit_manifest(finished=True), "manifest.json is corrupt"),
        (lambda: edit_manifest(format=2), "it has format 2"),
        (lambda: Path("in.csv").write_text("7\n8\n9\n"), "in.csv"),
    ],
)
def test_corrupt_checkpoint_error_names_file(stopped_job, corrupt_checkpoint, message):
    corrupt_checkpoint()
    before = read_all_files()
    with open_session() as second, pytest.raises(NesError, match=f"5100.*{message}"):
        second.execute(parse_first_statement(QUERY)).wait(60)
    assert read_all_files() == before


@pytest.mark.parametrize(
    ("sql", "options", "message"),
    [
        (QUERY.replace("n > 0", "n > 1"), {}, "another query"),
        (QUERY.replace("out.csv", "other.csv"), {}, "another query"),
        (QUERY.replace("INT64", "INT32"), {}, "another query"),
        (QUERY, {"overrides": {"sql.integer_overflow": "WRAP"}}, "another query"),
        (QUERY, {"overrides": {"OUTPUT_FORMATTER.HEADER": "NONE"}}, "another query"),
        (QUERY, {"topology": load_topology("two-node")}, "this topology cannot"),
    ],
)
def test_checkpoint_of_different_query_is_rejected(stopped_job, sql, options, message):
    before = read_all_files()
    with open_session(**options) as second, pytest.raises(NesError, match=f"5100.*query-1.*{message}"):
        second.execute(parse_first_statement(sql))
    assert read_all_files() == before


def test_query_can_change_after_failed_deployment():
    with open_session() as first, pytest.raises(NesError, match=r"missing\.csv"):
        first.execute(
            parse_first_statement(QUERY.replace("in.csv", "missing.csv").replace("'true'", "'false'"))
        )
    with open_session() as second:
        assert second.execute(parse_first_statement(QUERY.replace("'true'", "'false'"))).wait(60)
    assert read_output() == ["1", "2"]


def plan_script(script):
    planner = Session()
    *declarations, query = parse_script(script, SourceLocation("q.sql", 1, 1))
    for declaration in declarations:
        planner.execute(declaration)
    return planner.plan_query(query)


def compute_script_fingerprint(script):
    return compute_fingerprint(plan_script(script).logical, [])


def format_mqtt_query(user, password):
    options = f"'127.0.0.1' AS X.SERVER_URI, 't' AS X.TOPIC, '{user}' AS X.USERNAME, {password} AS X.PASSWORD"
    source, sink = (options.replace("X.", prefix) for prefix in ("SOURCE.", "`SINK` . "))
    return f"SELECT n FROM MQTT({source}, SCHEMA(n INT64) AS SOURCE.SCHEMA) INTO MQTT({sink})"


@pytest.mark.parametrize("password", ["'new'", "'it''s -- \\' new'", "12.5"])
def test_fingerprint_excludes_password(password):
    old, new = (
        compute_script_fingerprint(format_mqtt_query("a", "'old'")),
        compute_script_fingerprint(format_mqtt_query("a", password)),
    )
    assert old == new != compute_script_fingerprint(format_mqtt_query("b", password))


def test_saved_plan_omits_options_and_restores_them_from_resuming_query():
    old, new = (plan_script(format_mqtt_query("alice", password)) for password in ("'hunter2'", "'changed'"))
    saved = serialize_plan(old.optimized, old.pinned)
    assert b"hunter2" not in saved and b"alice" not in saved
    sink, *_, source = deserialize_plan(saved, new.pinned).iter_nodes()
    assert sink.config.options["SINK.PASSWORD"] == source.configs[0].options["SOURCE.PASSWORD"] == "changed"


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("'x -- y'", "'x -- z'"),
        ("'x -- y'", "'X -- y'"),
        ("n INT64", "n INT32"),
        ("u INT8", "u INT8 NOT NULL"),
        ("a.csv", "c.csv"),
        ("out.csv", "other.csv"),
        ("t VARSIZED NOT NULL, m INT64", "m INT64, t VARSIZED NOT NULL"),
    ],
)
def test_fingerprint_covers_strings_and_declarations(old, new):
    script = """CREATE LOGICAL SOURCE s(n INT64, u INT8);
        CREATE PHYSICAL SOURCE FOR s TYPE File SET('a.csv' AS SOURCE.FILE_PATH);
        CREATE SINK k(t VARSIZED NOT NULL, m INT64) TYPE File SET('out.csv' AS SINK.FILE_PATH);
        SELECT 'x -- y' AS t, CAST(n AS INT64) AS m FROM s INTO k"""
    assert compute_script_fingerprint(script) != compute_script_fingerprint(script.replace(old, new))


def test_concurrent_client_and_query_without_sink_are_rejected():
    with open_session() as first, open_session() as second:
        with pytest.raises(NesError, match=r"2008.*needs INTO"):
            first.execute(parse_first_statement(f"SELECT n FROM {INPUT}"))
        first.execute(parse_first_statement(QUERY))
        with pytest.raises(NesError, match=r"5101.*in use by another run"):
            second.execute(parse_first_statement(QUERY))


def test_query_id_exceeding_file_name_limit_raises_write_error():
    with open_session() as first, pytest.raises(NesError, match=r"5101.*too long"):
        first.execute(parse_first_statement(f"{QUERY} SET ('{'x' * 300}' AS QUERY.ID)"))


@pytest.fixture
def full_disk(monkeypatch):
    """Returns a `threading.Event`. While the event is set, writing a state file fails with ENOSPC."""
    is_full, original_open = threading.Event(), Path.open

    def open_with_enospc(path, mode="r", *args, **keywords):
        file = original_open(path, mode, *args, **keywords)
        if is_full.is_set() and mode == "wb" and path.match("query-1/*.arrow"):
            file.close()
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        return file

    monkeypatch.setattr(Path, "open", open_with_enospc)
    return is_full


def test_full_disk_preserves_previous_checkpoint(full_disk, caplog):
    with open_session() as first:
        query = first.execute(parse_first_statement(QUERY))
        wait_until(read_output)
        full_disk.set()
        wait_until(lambda: "No space left on device" in caplog.text)
        previous_checkpoint_id = query.status().checkpoint
        full_disk.clear()
        wait_until(lambda: "written again" in caplog.text)
        assert query.status().checkpoint > previous_checkpoint_id
        full_disk.set()
        wait_until(lambda: caplog.text.count("error 5101") == 2)
    assert len(list(JOB_DIRECTORY.iterdir())) == 3
    full_disk.clear()
    Path("in.csv").write_text("1\n2\n3\n")
    with open_session() as second:
        assert second.execute(parse_first_statement(QUERY)).wait(60)
    assert read_output() == ["1", "2", "3"] and "resumes from checkpoint" in caplog.text


def test_sink_writes_no_rows_when_initial_checkpoint_fails(full_disk):
    full_disk.set()
    with open_session() as first, pytest.raises(NesError, match=r"5101.*No space left"):
        first.execute(parse_first_statement(QUERY)).wait(60)
    assert read_output() == []


def test_persistent_checkpoint_failure_fails_query_after_timeout(full_disk):
    with open_session(overrides={"recovery.checkpoint_timeout_ms": "300"}) as first:
        query = first.execute(parse_first_statement(QUERY))
        wait_until(read_output)
        full_disk.set()
        with pytest.raises(NesError, match=r"5101.*failed for 0.3 s.*No space left"):
            query.wait(60)


@pytest.mark.parametrize("removed", ["state", JOB_DIRECTORY / "plan.pb"], ids=str)
def test_deleted_checkpoint_fails_query(removed):
    with open_session() as first:
        query = first.execute(parse_first_statement(QUERY))
        wait_until(read_output)
        Path(removed).rename("removed")
        with pytest.raises(NesError, match=r"5101.*was deleted during the query"):
            query.wait(60)


def test_checkpoint_times_out_when_sink_is_blocked():
    with socket.create_server(("127.0.0.1", 0)) as server:
        sink = f"TCP('127.0.0.1' AS SINK.SOCKET_HOST, {server.getsockname()[1]} AS SINK.SOCKET_PORT)"
        source = UNBOUNDED_SOURCE.replace(
            "'NONE' AS", "'emit_rate 10000000' AS SOURCE.GENERATOR_RATE_CONFIG, 'NONE' AS"
        )
        with open_session(overrides={"recovery.checkpoint_timeout_ms": "1000"}) as first:
            query = first.execute(parse_first_statement(f"SELECT n FROM {source} INTO {sink}"))
            with pytest.raises(NesError, match=r"5101.*sink, which has been blocked for 1 s"):
                query.wait(60)


def test_checkpoint_does_not_time_out_during_long_computation(monkeypatch):
    """Runs a join that delays a barrier for longer than `recovery.checkpoint_timeout_ms`."""
    save, poll_counts = QueryManager.save_checkpoint, Counter()

    def count_polls(worker, query_id, number, *arguments):
        saved = save(worker, query_id, number, *arguments)
        poll_counts[number] += not saved
        return saved

    monkeypatch.setattr(QueryManager, "save_checkpoint", count_polls)
    Path("in.csv").write_text("".join(f"{n}\n" for n in (*range(200_000), 10**9)))
    sql = f"""SELECT a.n FROM {INPUT} a JOIN {INPUT} b ON a.n > b.n + 1000000
              WINDOW TUMBLING(a.n, b.n, SIZE 1 DAY) INTO Void()"""
    with open_session(overrides={"recovery.checkpoint_timeout_ms": "500"}) as first:
        query = first.execute(parse_first_statement(sql))
        wait_until(lambda: query.wait(0) or max(poll_counts.copy().values(), default=0) > 3)
        assert not query.wait(0)


class Crash(BaseException):
    pass


def test_checkpoint_save_is_atomic_under_crash_at_any_fsync(monkeypatch):
    old, new = {"a": b"a1", "b": b"b1"}, {"a": b"a2", "b": b"b2"}
    restored_states = []
    for crash_step in range(5):
        shutil.rmtree(JOB_DIRECTORY, ignore_errors=True)
        storage = CheckpointStorage(JOB_DIRECTORY)
        storage.save_checkpoint([], old)

        def fsync_or_crash(_, crash_step=crash_step, steps=itertools.count()):  # noqa: B008
            if next(steps) == crash_step:
                raise Crash

        with monkeypatch.context() as patch, pytest.raises(Crash):
            patch.setattr(os, "fsync", fsync_or_crash)
            storage.save_checkpoint([], new)
        restored_states.append(
            {
                host: path.read_bytes()
                for host, path in CheckpointStorage(JOB_DIRECTORY).get_state_files().items()
            }
        )
    assert restored_states == [old, old, old, old, new]


@pytest.mark.parametrize(("text", "seconds"), [("50ms", 0.05), ("1.5 s", 1.5), ("2m", 120), ("1h", 3600)])
def test_checkpoint_interval_parses_units(text, seconds):
    assert (
        _build_parser().parse_args(["run", "-", "--checkpoint-interval", text]).checkpoint_interval == seconds
    )


@pytest.mark.parametrize("text", ["5", "0s", "soon", "1e9h"])
def test_invalid_checkpoint_interval_is_rejected(text, capsys):
    with pytest.raises(SystemExit):
        _build_parser().parse_args(["run", "-", "--checkpoint-interval", text])
    assert "such as 50ms" in capsys.readouterr().err
