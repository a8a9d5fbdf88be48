"""Tests that jobs recover from checkpoints when worker or client processes are killed."""

import json
import signal
import threading
from dataclasses import replace

import pytest

from nes_coordinator.cluster.client import ClusterClient
from nes_coordinator.cluster.worker_client import WorkerClient
from nes_coordinator.jobs.attempt import QueryAttempt
from nes_coordinator.sql import parse_script
from nes_core.errors import NesError, SourceLocation
from nes_core.topology import Topology, WorkerSpec, load_topology
from nes_proto.credentials import Credentials
from nes_systest.distributed import ProcessCluster, wait_until

SOURCE, SINK = "source-node:8080", "sink-node:8080"
LEFT, RIGHT = "left:8080", "right:8080"
WINDOW_COUNT = 60
SHORT_INTERVAL_FLAGS = "--checkpoint-interval", "1ms"


class WindowedSumJob:
    """A job that computes windowed sums over the file `input`, to which the test appends rows.

    A window is open whenever a fault is injected.
    """

    def __init__(self, cluster, directory):
        self.cluster, self.checkpoints = cluster, directory / "checkpoints"
        self.input, self.output = (cluster.shared / f"{directory.name}-{end}.csv" for end in ("in", "out"))
        self.input.touch()
        self.row_count = 0
        self.sql = f"""
            SELECT * FROM (
                SELECT start, SUM(n) AS total
                FROM File('{self.input}' AS SOURCE.FILE_PATH, 'true' AS SOURCE.FOLLOW,
                          SCHEMA(n UINT64) AS SOURCE.SCHEMA)
                WHERE n % 10 <> 3 WINDOW TUMBLING(n, SIZE 10 MS)
            ) LIMIT {WINDOW_COUNT} INTO File('{self.output}' AS SINK.FILE_PATH);"""

    def start_client_process(self, *flags):
        return self.cluster.run(self.sql, "--checkpoint-dir", self.checkpoints, *flags)

    def open_session(self, overrides=None, **keywords):
        return self.cluster.session(
            overrides, checkpoint_dir=self.checkpoints, checkpoint_interval=0.01, **keywords
        )

    def start_query(self, session):
        return session.execute(*parse_script(self.sql, SourceLocation("test", 1, 1)))

    def append_rows(self, row_count=47):
        with self.input.open("a") as file:
            file.writelines(f"{n}\n" for n in range(self.row_count, self.row_count + row_count))
        self.row_count += row_count

    def append_rows_and_wait(self):
        self.append_rows()
        wait_until(
            lambda: len(self.read_output_lines()) >= (self.row_count - 2) // 10, description="the output"
        )

    def read_output_lines(self):
        return self.output.read_text().splitlines()[1:] if self.output.exists() else []

    def read_manifest(self):
        return json.loads((self.checkpoints / "query-1" / "manifest.json").read_text())

    def wait_for_checkpoint(self):
        """Waits for the completion of a checkpoint that began after this call."""
        before = self.read_manifest()["checkpoint"]
        wait_until(lambda: self.read_manifest()["checkpoint"] > before + 1, description="a checkpoint")

    def assert_exactly_once_output(self):
        starts = range(0, 10 * WINDOW_COUNT, 10)
        assert self.read_output_lines() == [f"{s},{sum(range(s, s + 10)) - (s + 3)}" for s in starts]


@pytest.fixture(scope="module")
def two_workers(tmp_path_factory):
    with ProcessCluster("two-node", tmp_path_factory.mktemp("recovery"), forked=True) as cluster:
        yield cluster


@pytest.fixture
def job(two_workers, tmp_path):
    return WindowedSumJob(two_workers, tmp_path)


@pytest.mark.parametrize(
    "flags", [SHORT_INTERVAL_FLAGS, ("--checkpoint-interval", "1h")], ids=["often", "only at first"]
)
def test_output_is_exactly_once_after_worker_kills(job, flags):
    with job.start_client_process(*flags) as run:
        for name in SOURCE, SINK, SINK, SOURCE:
            job.append_rows_and_wait()
            job.append_rows()
            job.cluster.restart(name)
        job.append_rows(1000)
        assert run.wait() == 0, run.log
    job.assert_exactly_once_output()
    assert "resumes from checkpoint" in run.log


def test_job_resumes_after_client_is_killed_or_interrupted(job):
    for signal_number in signal.SIGKILL, signal.SIGINT, signal.SIGKILL:
        with job.start_client_process(*SHORT_INTERVAL_FLAGS) as run:
            job.append_rows_and_wait()
            job.wait_for_checkpoint()
            job.append_rows()
            run.process.send_signal(signal_number)
            assert run.wait() != 0
    job.append_rows(1000)
    with job.start_client_process() as run:
        assert run.wait() == 0, run.log
    job.assert_exactly_once_output()
    assert "resumes from checkpoint" in run.log


@pytest.mark.parametrize("name", [SOURCE, SINK])
@pytest.mark.parametrize("step", ["allocate_output_path", "fetch_file", "share_file"])
def test_job_recovers_from_worker_crash_during_checkpoint_or_restore(job, monkeypatch, step, name):
    original_step, fault_enabled, fault_injected = (
        getattr(ClusterClient, step),
        threading.Event(),
        threading.Event(),
    )

    def run_step_and_restart(self, host, argument):
        result = original_step(self, host, argument)
        if fault_enabled.is_set() and not fault_injected.is_set() and host == job.cluster.hosts[name]:
            job.cluster.restart(name)
            fault_injected.set()
        return result

    monkeypatch.setattr(ClusterClient, step, run_step_and_restart)
    with job.open_session() as session:
        query = job.start_query(session)
        job.append_rows_and_wait()
        if step == "share_file":
            job.cluster.kill(SINK)
        fault_enabled.set()
        if step == "share_file":
            job.cluster.restart(SINK)
        assert fault_injected.wait(60)
        job.append_rows(1000)
        assert query.wait(60) and query.status().recoveries
    job.assert_exactly_once_output()


def test_recoveries_leave_no_state_in_scratch_space(job):
    with job.open_session() as session:
        query = job.start_query(session)
        for recovery_count in range(1, 4):
            job.append_rows_and_wait()
            job.wait_for_checkpoint()
            job.cluster.restart(SINK)
            wait_until(lambda expected=recovery_count: query.status().recoveries >= expected)
        job.append_rows(1000)
        assert query.wait(60)
        assert list(job.cluster.directory.glob("*/tmp/*/client-*/*")) == []
    job.assert_exactly_once_output()


@pytest.mark.parametrize("step", ["allocate_output_path", "fetch_file"])
def test_job_recovers_from_lease_expiry_during_checkpoint(tmp_path, monkeypatch, step):
    """Blocks all client RPCs during `step`, like SIGSTOP, until the lease expires on both workers."""
    call, checkpoint_step = WorkerClient._call_rpc, getattr(ClusterClient, step)
    fault_enabled, running = threading.Event(), threading.Event()
    running.set()

    def call_rpc_unless_paused(*arguments):
        running.wait()
        return call(*arguments)

    def pause_in_step(*arguments):
        result = checkpoint_step(*arguments) if step == "allocate_output_path" else None
        if fault_enabled.is_set():
            fault_enabled.clear()
            running.clear()
            wait_until(lambda: all("releasing client" in cluster.log(name) for name in (SOURCE, SINK)))
            # Delay the supervisor threads, so that the checkpoint coordinator detects the failure first.
            monkeypatch.setattr(WorkerClient, "wait_for_final_status", wait_for_status_after_failure)
            running.set()
        return result or checkpoint_step(*arguments)

    def wait_for_status_after_failure(worker, *arguments, watch=WorkerClient.wait_for_final_status):
        wait_until(lambda: failures)
        return watch(worker, *arguments)

    def record_failure(run, error, fail=QueryAttempt.report_failure):
        fail(run, error)
        failures.append(error)

    failures = []
    monkeypatch.setattr(WorkerClient, "_call_rpc", call_rpc_unless_paused)
    monkeypatch.setattr(ClusterClient, step, pause_in_step)
    monkeypatch.setattr(QueryAttempt, "report_failure", record_failure)
    config = {"worker.network.patience_ms": "2000"}
    topology = load_topology("two-node")
    workers = {host: replace(spec, config=config) for host, spec in topology.workers.items()}
    with ProcessCluster(replace(topology, workers=workers), tmp_path, forked=True) as cluster:
        job = WindowedSumJob(cluster, tmp_path)
        with job.open_session() as session:
            query = job.start_query(session)
            job.append_rows_and_wait()
            fault_enabled.set()
            wait_until(lambda: failures)
            job.append_rows(1000)
            assert query.wait(60) and query.status().recoveries
        job.assert_exactly_once_output()


def test_recovery_timeout_fails_job_and_later_run_resumes(job):
    with job.open_session({"worker.network.patience_ms": "1000", "recovery.timeout_ms": "200"}) as session:
        query = job.start_query(session)
        job.append_rows_and_wait()
        job.cluster.kill(SOURCE)
        with pytest.raises(NesError, match=r"2303.*gave up after 0.2 s \(recovery.timeout_ms\)"):
            query.wait(60)
    job.append_rows(1000)
    with job.start_client_process() as run:
        wait_until(lambda: "waits for" in run.log)
        job.cluster.restart(SOURCE)
        assert run.wait() == 0, run.log
    job.assert_exactly_once_output()


def test_client_without_checkpoints_waits_for_worker_startup(job):
    job.cluster.kill(SINK)
    job.append_rows(1000)
    with job.cluster.run(job.sql, "--set", "worker.network.patience_ms=60000") as run:
        wait_until(lambda: "waiting up to 60 s" in run.log)
        job.cluster.restart(SINK)
        assert run.wait() == 0, run.log
    job.assert_exactly_once_output()


def test_malformed_row_and_invalid_token_are_not_retried(job):
    with (
        job.open_session(credentials=Credentials("wrong")) as session,
        pytest.raises(NesError, match="token"),
    ):
        job.start_query(session)
    with job.open_session() as session:
        query = job.start_query(session)
        job.append_rows_and_wait()
        with job.input.open("a") as file:
            file.write("many\n")
        with pytest.raises(NesError, match="many"):
            query.wait(60)
        assert query.status().recoveries == 0


def make_diamond_topology():
    """Returns a topology in which `SOURCE` reaches `SINK` through the relay `LEFT` or `RIGHT`.

    `SOURCE` has no slots, so the filter runs on a relay, and the window runs on `SINK`.
    """
    links = {SOURCE: (0, (LEFT, RIGHT)), LEFT: (2, (SINK,)), RIGHT: (2, (SINK,)), SINK: (None, ())}
    workers = {host: WorkerSpec(host, host.replace("8080", "9090"), *rest) for host, rest in links.items()}
    return Topology(workers, (SOURCE,), (SINK,))


def test_job_fails_over_after_relay_is_killed(tmp_path):
    with ProcessCluster(make_diamond_topology(), tmp_path, forked=True) as cluster:
        job = WindowedSumJob(cluster, tmp_path)
        with job.start_client_process(
            *SHORT_INTERVAL_FLAGS, "--set", "worker.network.patience_ms=2000"
        ) as run:
            job.append_rows_and_wait()
            job.wait_for_checkpoint()
            assert cluster.hosts[LEFT] in job.read_manifest()["placement"]
            cluster.kill(LEFT)
            job.append_rows_and_wait()
            job.wait_for_checkpoint()
            assert f"is placed around {cluster.hosts[LEFT]}" in run.log
        assert cluster.hosts[RIGHT] in job.read_manifest()["placement"]
        job.append_rows(1000)
        with job.start_client_process() as run:
            assert run.wait() == 0, run.log
        job.assert_exactly_once_output()


def test_checkpoints_continue_after_one_task_finishes(job):
    cluster, ended = job.cluster, job.cluster.shared / "ended.csv"
    ended.write_text("1000\n")
    schema = "SCHEMA(n UINT64) AS SOURCE.SCHEMA"
    follow_options = f"'true' AS SOURCE.FOLLOW, '{cluster.hosts[SINK]}' AS SOURCE.HOST"
    job.sql = f"""
        SELECT n FROM File('{ended}' AS SOURCE.FILE_PATH, {schema})
        UNION ALL SELECT n FROM File('{job.input}' AS SOURCE.FILE_PATH, {follow_options}, {schema})
        INTO File('{job.output}' AS SINK.FILE_PATH);"""

    def has_final_source_state():
        manifest = job.read_manifest()
        state = manifest["states"][cluster.hosts[SOURCE]]
        return int(state["file"].partition("-")[0]) < manifest["checkpoint"]

    with job.open_session() as session:
        query = job.start_query(session)
        wait_until(lambda: job.read_output_lines() and has_final_source_state())
        cluster.restart(SOURCE)
        job.append_rows(2)
        job.wait_for_checkpoint()
        assert query.status().recoveries == 0
        cluster.restart(SINK)
        job.append_rows(1)
        wait_until(lambda: "2" in job.read_output_lines())
        job.wait_for_checkpoint()
    assert sorted(job.read_output_lines()) == ["0", "1", "1000", "2"]
