"""Computes how many CPUs this process may use."""

from __future__ import annotations

import math
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

_MEMBERSHIP_FILE = Path("/proc/self/cgroup")
_CGROUP_ROOT = Path("/sys/fs/cgroup")


def get_cpu_count() -> int:
    """Returns the number of CPUs in the affinity mask, capped by each cgroup CPU quota, rounded up."""
    return min([len(os.sched_getaffinity(0)), *map(math.ceil, _read_cpu_quotas())])


def _read_cpu_quotas() -> Iterator[float]:
    """Yields the quotas, in CPUs, of this process's cgroups and of their ancestors."""
    for membership in _read_text(_MEMBERSHIP_FILE).splitlines():
        _, controllers, cgroup = membership.split(":", 2)
        if not controllers:  # cgroup v2
            mount_point, file_names = _CGROUP_ROOT, ["cpu.max"]
        elif "cpu" in controllers.split(","):
            mount_point, file_names = _CGROUP_ROOT / "cpu", ["cpu.cfs_quota_us", "cpu.cfs_period_us"]
        else:
            continue
        # A container may have its own cgroup at the mount point; then only the root ancestor exists.
        path = Path(cgroup.lstrip("/"))
        for ancestor in (path, *path.parents):
            match " ".join(_read_text(mount_point / ancestor / name) for name in file_names).split():
                case [quota, period] if quota not in ("max", "-1"):
                    yield int(quota) / int(period)


def _read_text(path: Path) -> str:
    """Returns the content of `path`, or an empty string if `path` is missing or unreadable.

    A cgroup without the CPU controller has no quota file.
    """
    with suppress(OSError):
        return os.fsdecode(path.read_bytes())
    return ""
