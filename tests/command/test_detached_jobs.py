"""Tests the detached-job commands `nes start`, `nes status` and `nes stop`."""

import json
import os
import signal
from pathlib import Path

import psutil
from support.queries import UNBOUNDED_SOURCE, TcpProducer, format_file_sink
from support.terminal import Terminal
from support.workers import run_command, run_topology, wait_until

from nestream.cli.detached.status_file import JobStatusFile


def start_job(sql, *flags):
    return run_command("nestream", "start", "-c", sql, *flags)


def test_detached_job_reports_status_and_diagnostics_until_stopped(nes):
    with TcpProducer() as producer:
        window = "WINDOW TUMBLING(n, SIZE 10 MS)"
        sql = f"SELECT COUNT(*) AS c FROM {producer.sql} {window} INTO {format_file_sink('out.csv')}"
        assert start_job(sql).stdout == "query-1\n"
        assert "already running" in start_job(sql, "--name", "query-1").stderr
        with Terminal("status", "query-1", "--watch") as watch:
            watch.expect_output("has received nothing")
            producer.send([1, 2, 15])
            watch.expect_output("fires none before the watermark reaches 20")
            assert "query-1  RUNNING" in nes("status")[1]
            assert nes("stop", "query-1") == (0, "query-1: STOPPED\n", "")
            watch.expect_output("STOPPED")
            assert watch.wait() == 0
    assert Path("out.csv").read_text() == "C\n2\n"
    assert nes("stop", "query-1", "--forget")[0] == 0
    assert nes("status") == (0, "(none)\n", "")


def test_start_command_fails_when_query_cannot_start(nes):
    process = start_job(
        f"SELECT n FROM {UNBOUNDED_SOURCE} INTO {format_file_sink('/dev/null/out.csv')}", "--name", "bad"
    )
    assert (process.returncode, process.stdout) == (1, "")
    assert "/dev/null/out.csv" in process.stderr
    assert nes("status", "bad")[0] == 1
    assert 'did you mean "bad"' in nes("stop", "badd")[2]
    assert "cannot read standard input" in start_job("SELECT * FROM '-' INTO Void()").stderr
    assert "needs INTO" in nes("start", "-c", f"SELECT n FROM {UNBOUNDED_SOURCE}")[2]
    assert "is not a valid name" in nes("start", "-c", "SHOW SINKS", "--name", "../x")[2]


def test_killed_supervisor_is_reported_lost_and_job_resumes_from_checkpoint(nes, tmp_path):
    with run_topology("single-node", tmp_path, forked=True) as cluster:
        flags = "--name", "job", "--remote", "--topology", cluster.file
        flags += "--checkpoint-dir", "saved", "--checkpoint-interval", "50ms"
        sql = f"SELECT n FROM {UNBOUNDED_SOURCE} INTO Void()"
        assert start_job(sql, *flags).stdout == "job\n"
        wait_until(lambda: JobStatusFile("job").read_report()["queries"][0]["checkpoint"] > 1)
        os.kill(json.loads(nes("status", "job", "--format", "json")[1])["pid"], signal.SIGKILL)
        wait_until(lambda: not JobStatusFile("job").is_alive())
        assert nes("stop", "job")[:2] == (0, "job: LOST\n")
        assert "resumes from checkpoint" in start_job(sql, *flags).stderr
        assert nes("stop", "job")[:2] == (0, "job: STOPPED\n")


def test_supervisor_arguments_environment_and_log_contain_no_sql():
    assert (
        start_job(f"SELECT 'sesame' AS s FROM {UNBOUNDED_SOURCE} INTO Void()", "--name", "job").stdout
        == "job\n"
    )
    supervisor = psutil.Process(JobStatusFile("job").read_report()["pid"])
    assert [
        text for text in (*supervisor.cmdline(), *supervisor.environ().values()) if "sesame" in text
    ] == []
    assert b"sesame" not in JobStatusFile("job").log_path.read_bytes()


def test_stdin_script_is_forwarded_to_supervisor():
    # The comment makes the script larger than a pipe's buffer.
    sql = f"-- {'x' * 200_000}\nSELECT 7 AS n INTO {format_file_sink('out.csv')}"
    assert run_command("nestream", "start", "-", "--name", "job", input=sql).stdout == "job\n"
    wait_until(lambda: JobStatusFile("job").read_report()["state"] == "FINISHED")
    assert Path("out.csv").read_text() == "N\n7\n"
