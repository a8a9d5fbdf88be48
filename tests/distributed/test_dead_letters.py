import json

import pytest
from support.queries import format_file_sink, format_file_source, iter_first_column, plan_sql
from support.workers import CREDENTIALS, run_worker

from nes_core.errors import NesError
from nes_core.topology import load_topology
from nestream.cluster import Cluster

SKIP_BAD_ROWS = {"sql.late_rows": "DROP", "sql.max_time_jump_ms": "60000", "INPUT_FORMATTER.ON_ERROR": "SKIP"}
BLOCK_BYTES_KEY = "worker.default_query_execution.operator_buffer_size"


@pytest.fixture
def dead_letter_path(tmp_path):
    return tmp_path / "dead.jsonl"


@pytest.fixture
def run_query(dead_letter_path):
    topology = load_topology("two-node")
    with Cluster(topology, False) as cluster:

        def run_query(sql, overrides=None):
            settings = {**SKIP_BAD_ROWS, "sql.dead_letter_file": str(dead_letter_path), **(overrides or {})}
            return list(iter_first_column(cluster.submit(plan_sql(sql, topology), settings)))

        yield run_query


def read_dead_letters(path):
    return sorted(map(json.loads, path.read_bytes().splitlines()), key=lambda entry: entry["line"])


@pytest.mark.parametrize("block_bytes", ["26", "40", "4096"])
@pytest.mark.parametrize(
    ("file_name", "content", "expected"),
    [
        (
            "in.csv",
            b'n,s\r\n100,"two\nlines"\r\n\r\n9x,\xff\r\n1500,b\r\n7\r\n86400000,c\r\n5,"d,e"\r\n1600,f',
            [
                (5, "malformed", "9x,\\xff", "cannot hold '9x'"),
                (7, "malformed", "7", "expected 2 fields but found 1"),
                (8, "outlying", "86400000,c", "86398500 ms ahead"),
                (9, "late", '5,"d,e"', "1495 ms behind"),
            ],
        ),
        (
            "in.jsonl",
            b'{"n":100}\n\n{"n":2x}\n{"n":1500}\n{"n":"a"}\n{"n":86400000}\r\n{"n": 5}\n{"n":1600}\n',
            [
                (3, "malformed", '{"n":2x}', "not a JSON object"),
                (5, "malformed", '{"n":"a"}', "cannot hold"),
                (6, "outlying", '{"n":86400000}', "ahead"),
                (7, "late", '{"n": 5}', "behind"),
            ],
        ),
    ],
    ids=["csv", "json"],
)
def test_dead_letter_has_line_number_reason_and_record(
    run_query, dead_letter_path, tmp_path, file_name, content, expected, block_bytes
):
    (path := tmp_path / file_name).write_bytes(content)
    source = format_file_source(path).replace("n UINT64", "n UINT64, s VARSIZED")
    assert run_query(
        f"SELECT COUNT(*) FROM {source} WINDOW TUMBLING(n + 0, SIZE 1 SEC)", {BLOCK_BYTES_KEY: block_bytes}
    ) == [1, 2]
    for dead_letter, (line, reason, record, detail) in zip(
        read_dead_letters(dead_letter_path), expected, strict=True
    ):
        assert (dead_letter["source"], dead_letter["line"]) == (str(path), line)
        assert (dead_letter["reason"], dead_letter["record"]) == (reason, record)
        assert detail in dead_letter["detail"]


def test_workers_and_queries_append_to_one_dead_letter_file(run_query, dead_letter_path, tmp_path):
    (path := tmp_path / "in.csv").write_text("".join(f"bad{n}\n" for n in range(2000)))
    topology = load_topology("two-node")
    sink_host_source = format_file_source(path).replace(
        "(", f"""('{topology.sink_hosts[0]}' AS "SOURCE"."HOST", """, 1
    )
    for _ in range(2):
        run_query(
            f"SELECT n FROM {format_file_source(path)} UNION ALL SELECT n FROM {sink_host_source}",
            {BLOCK_BYTES_KEY: "512"},
        )
    assert [entry["record"] for entry in read_dead_letters(dead_letter_path)] == [
        f"bad{n}" for n in range(2000) for _ in range(4)
    ]
    assert len({entry["query"] for entry in read_dead_letters(dead_letter_path)}) == 2


def test_dead_letter_path_is_rejected_if_input_output_or_unrelated_file(
    run_query, dead_letter_path, tmp_path
):
    (path := tmp_path / "in.csv").write_text("1\nbad\n")
    (other_path := tmp_path / "other.csv").write_text("2\n")
    (tmp_path / "link").hardlink_to(path)
    select_sql = f"SELECT n FROM {format_file_source(path)}"
    for sql, target_path, expected_message in [
        (select_sql, path, "is an input"),
        (select_sql, tmp_path / "link", "is an input"),
        (f"SELECT n FROM {format_file_source(tmp_path / '*.csv')}", tmp_path / "new.csv", "is an input"),
        (f"{select_sql} INTO {format_file_sink(dead_letter_path)}", dead_letter_path, "is the output"),
        (select_sql, other_path, "is not a dead-letter file"),
        (select_sql, tmp_path / "absent" / "dead.jsonl", "cannot write"),
    ]:
        with pytest.raises(NesError, match=expected_message):
            run_query(sql, {"sql.dead_letter_file": str(target_path)})
    assert (path.read_text(), other_path.read_text()) == ("1\nbad\n", "2\n")


def test_dead_letter_path_is_checked_by_path_policy(dead_letter_path, tmp_path):
    (working_directory := tmp_path / "work").mkdir()
    (working_directory / "in.csv").write_text("1\nbad\n")
    with run_worker(tmp_path) as worker, Cluster(worker.topology, True, credentials=CREDENTIALS) as cluster:
        query = plan_sql(f"SELECT n FROM {format_file_source('in.csv')}", worker.topology)
        with pytest.raises(NesError, match="outside what the worker allows"):
            cluster.submit(query, {**SKIP_BAD_ROWS, "sql.dead_letter_file": str(dead_letter_path)})
        assert list(
            iter_first_column(cluster.submit(query, {**SKIP_BAD_ROWS, "sql.dead_letter_file": "dead.jsonl"}))
        ) == [1]
    assert not dead_letter_path.exists()
    assert [entry["record"] for entry in read_dead_letters(working_directory / "dead.jsonl")] == ["bad"]
