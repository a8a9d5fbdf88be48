"""Tests the `JobManager` interface on an embedded worker."""

import pytest
from support.queries import UNBOUNDED_SOURCE, plan_sql

from nes_coordinator.jobs.manager import JobManager
from nes_coordinator.jobs.restart_policy import JobSpec
from nes_core.control import State
from nes_core.errors import Code, NesError
from nes_core.topology import load_topology
from nestream.cluster import Cluster

TOPOLOGY = load_topology("single-node")
BOUNDED = JobSpec(plan_sql("SELECT 1 AS n INTO Void()", TOPOLOGY), TOPOLOGY, {}, {})
UNBOUNDED = JobSpec(plan_sql(f"SELECT n FROM {UNBOUNDED_SOURCE} INTO Void()", TOPOLOGY), TOPOLOGY, {}, {})


@pytest.fixture
def cluster():
    with Cluster(TOPOLOGY) as connected_cluster:
        yield connected_cluster


@pytest.fixture
def manager(cluster):
    job_manager = JobManager()
    yield job_manager
    job_manager.close()


def test_generated_ids_skip_ids_in_use(manager, cluster):
    for job_id in "2", None, None:
        manager.submit_job(BOUNDED, cluster, job_id)
    assert [handle.id for handle in manager.list_jobs()] == ["2", "1", "3"]


def test_id_is_reusable_only_after_job_has_ended(manager, cluster):
    first = manager.submit_job(UNBOUNDED, cluster, "job")
    with pytest.raises(NesError) as failure:
        manager.submit_job(BOUNDED, cluster, "job")
    assert failure.value.code is Code.QueryAlreadyRegistered
    first.stop()
    assert manager.submit_job(BOUNDED, cluster, "job").wait(60)
    assert (first.status().state, manager.get_status("job").state) == (State.STOPPED, State.FINISHED)


def test_stop_job_stops_and_removes_job(manager, cluster):
    handle = manager.submit_job(UNBOUNDED, cluster, "job")
    assert manager.get_status("job").state is State.RUNNING
    manager.stop_job("job")
    assert (handle.status().state, manager.list_jobs()) == (State.STOPPED, [])
    with pytest.raises(NesError, match='unknown query "job"'):
        manager.get_status("job")


def test_close_stops_jobs_and_retains_final_statuses(manager, cluster):
    manager.submit_job(UNBOUNDED, cluster, "job")
    manager.close()
    assert manager.get_status("job").state is State.STOPPED


def test_submit_removes_ended_jobs_unless_retained(cluster):
    manager = JobManager(retain_ended_jobs=False)
    assert manager.submit_job(BOUNDED, cluster).wait(60)
    handle = manager.submit_job(BOUNDED, cluster)
    assert handle.wait(60) and manager.list_jobs() == [handle]


def test_stop_job_does_not_remove_resubmitted_job_with_same_id(manager, cluster, monkeypatch):
    first = manager.submit_job(UNBOUNDED, cluster, "job")
    stop_first = first.stop

    def stop_and_resubmit():
        stop_first()
        manager.submit_job(UNBOUNDED, cluster, "job")

    monkeypatch.setattr(first, "stop", stop_and_resubmit)
    manager.stop_job("job")
    assert manager.get_status("job").state is State.RUNNING
