import re
from pathlib import Path

import numba
import numpy as np
import pytest
from numba.core import caching

from nes_worker.kernels import jit
from nes_worker.kernels.window_assignment import find_min_max


def test_kernel_runs_and_warns_without_writable_cache_directory(monkeypatch, caplog):
    def raise_permission_error(locator):
        raise PermissionError

    monkeypatch.setattr(caching._CacheLocator, "ensure_cache_path", raise_permission_error)
    monkeypatch.setattr(jit, "KERNELS", [])
    jit._log_missing_cache_once.cache_clear()
    assert jit.kernel(find_min_max.__wrapped__)(np.array([3, -1, 7])) == (-1, 7)
    assert "NUMBA_CACHE_DIR" in caplog.text


def increment_value(value: int) -> int:
    return value + 1


@pytest.fixture
def run_kernel(tmp_path, monkeypatch):
    """Returns a function that runs `increment_value` as a new kernel and returns True on a cache miss."""
    monkeypatch.setattr(numba.config, "CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(jit, "KERNELS", [])

    def run_new_kernel():
        assert jit.kernel(increment_value)(1) == 2
        return bool(jit.KERNELS[-1]().stats.cache_misses)

    return run_new_kernel


@pytest.mark.parametrize("pattern", ["*.nbc", "*.nbi"])
@pytest.mark.parametrize(
    "corrupt",
    [
        lambda _: b"",
        lambda content: content[:5],
        lambda content: content[:-1],
        lambda content: bytes(len(content)),
    ],
    ids=["empty", "only the start", "without the last byte", "zeros"],
)
def test_corrupt_cache_file_causes_recompilation_and_is_replaced(run_kernel, tmp_path, pattern, corrupt):
    assert run_kernel()
    (path,) = tmp_path.rglob(pattern)
    path.write_bytes(corrupt(path.read_bytes()))
    assert [run_kernel(), run_kernel()] == [True, False]


def test_kernel_runs_if_cache_index_cannot_be_read_or_written(run_kernel, tmp_path):
    assert run_kernel()
    (path,) = tmp_path.rglob("*.nbi")
    path.unlink()
    path.mkdir()
    assert run_kernel()


def test_cache_key_covers_all_modules_imported_by_kernels():
    sources = "".join(path.read_text() for path in Path(jit.__file__).parent.glob("*.py"))
    assert set(re.findall(r"from nes_worker\.kernels\.(\w+) import", sources)) == set(jit.SHARED_MODULES)
