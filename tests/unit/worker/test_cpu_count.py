import os
from contextlib import closing

import pytest

from nes_worker.runtime import cpu_count
from nes_worker.runtime.thread_pool import ComputeThreadPool

V1_MEMBERSHIP = "5:cpuset:/other\n4:cpu,cpuacct:/a/b\n0::/a/b\n"


def make_v1_files(directory, quota):
    return {f"{directory}/cpu.cfs_quota_us": quota, f"{directory}/cpu.cfs_period_us": 100000}


@pytest.mark.parametrize(
    ("membership", "files", "thread_count"),
    [
        pytest.param("0::/\n", {"cpu.max": "200000 100000"}, 2, id="container"),
        pytest.param("0::/\n", {"cpu.max": "125000 50000"}, 3, id="rounded up"),
        pytest.param("0::/\n", {"cpu.max": "1000 100000"}, 1, id="less than one CPU"),
        pytest.param("0::/\n", {"cpu.max": "max 100000"}, 8, id="unlimited"),
        pytest.param("0::/\n", {"cpu.max": "1600000 100000"}, 8, id="above the affinity"),
        pytest.param(
            "0::/a/b/c\n",
            {"a/cpu.max": "300000 100000", "a/b/cpu.max": "500000 100000", "x/cpu.max": "1000 100000"},
            3,
            id="ancestor",
        ),
        pytest.param(V1_MEMBERSHIP, make_v1_files("cpu/a/b", 400000), 4, id="v1"),
        pytest.param(V1_MEMBERSHIP, make_v1_files("cpu", 200000), 2, id="v1 container"),
        pytest.param(
            V1_MEMBERSHIP,
            make_v1_files("cpu/a/b", -1) | make_v1_files("cpu/other", 1000),
            8,
            id="v1 unlimited",
        ),
        pytest.param(None, {}, 8, id="no cgroups"),
    ],
)
def test_default_thread_count_respects_cpu_quota(tmp_path, monkeypatch, membership, files, thread_count):
    for name, content in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{content}\n")
    if membership:
        (tmp_path / "membership").write_text(membership)
    monkeypatch.setattr(cpu_count, "_CGROUP_ROOT", tmp_path)
    monkeypatch.setattr(cpu_count, "_MEMBERSHIP_FILE", tmp_path / "membership")
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(8)))
    with closing(ComputeThreadPool()) as pool:
        assert pool.thread_count == thread_count
