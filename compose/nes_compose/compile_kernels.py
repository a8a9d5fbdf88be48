"""Compiles all kernels into Numba's cache, as a step of the image build.

The step runs when only the kernel package has been copied, so that an edit of another package does not
invalidate its image layer.
"""

from __future__ import annotations

import importlib
import pkgutil
from concurrent.futures import ProcessPoolExecutor

KERNEL_PACKAGE = "nes_worker.kernels"


def _import_kernels() -> int:
    """Imports every module of `KERNEL_PACKAGE`, and returns the kernel count."""
    for module in pkgutil.iter_modules(importlib.import_module(KERNEL_PACKAGE).__path__):
        importlib.import_module(f"{KERNEL_PACKAGE}.{module.name}")
    return len(importlib.import_module(f"{KERNEL_PACKAGE}.jit").KERNELS)


def _compile_kernel(index: int) -> None:
    importlib.import_module(f"{KERNEL_PACKAGE}.jit").KERNELS[index]()


if __name__ == "__main__":
    with ProcessPoolExecutor(initializer=_import_kernels) as pool:
        list(pool.map(_compile_kernel, range(_import_kernels())))
