"""Preloads the modules and kernels of a worker and of `nes run` when the fork server imports this module.

Preloading must start no thread and open no connection, since neither is usable after a fork.
"""

import gc
import importlib
import pkgutil

from nes_core.system.cli import prepare_process

_PACKAGES = ("nes_worker.kernels", "nes_worker.formats", "nes_worker.server", "nes_coordinator", "nestream")


def _preload_modules() -> None:
    prepare_process()
    for package in _PACKAGES:
        for module in pkgutil.walk_packages(importlib.import_module(package).__path__, f"{package}."):
            if not module.name.endswith(".__main__"):
                importlib.import_module(module.name)
    for load_kernel in importlib.import_module("nes_worker.kernels.jit").KERNELS:
        load_kernel()
    # Arrow imports pandas, if that is installed, when it first converts a list.
    importlib.import_module("pyarrow").array([0])
    gc.freeze()


_preload_modules()
