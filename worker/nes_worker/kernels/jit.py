"""The decorators `kernel` and `inline`, which compile Python functions with Numba, and their array types.

A kernel's annotations define its only signature, so nothing is compiled per query. A kernel may write only to
arrays of a `Mut` type. Kernels compute in int64 and float64 only, because Numba promotes a mix of int64 and
uint64 to a float.
"""

from __future__ import annotations

import functools
import hashlib
import inspect
import logging
import pickle
import threading
import typing
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any, ParamSpec, TypeAlias, TypeVar, cast

import numba
import numpy as np
from numba.core.caching import FunctionCache
from numpy.typing import NDArray

P = ParamSpec("P")
R = TypeVar("R")
F = TypeVar("F", bound=Callable[..., Any])


def _make_array_type(element_type: Any, *, writable: bool, dimensions: int = 1) -> Any:
    return numba.types.Array(element_type, dimensions, "C", readonly=not writable)


ByteArray: TypeAlias = Annotated[NDArray[np.uint8], _make_array_type(numba.uint8, writable=False)]
BoolArray: TypeAlias = Annotated[NDArray[np.bool_], _make_array_type(numba.boolean, writable=False)]
Int32Array: TypeAlias = Annotated[NDArray[np.int32], _make_array_type(numba.int32, writable=False)]
UInt32Array: TypeAlias = Annotated[NDArray[np.uint32], _make_array_type(numba.uint32, writable=False)]
Int64Array: TypeAlias = Annotated[NDArray[np.int64], _make_array_type(numba.int64, writable=False)]
Int64Matrix: TypeAlias = Annotated[
    NDArray[np.int64], _make_array_type(numba.int64, writable=False, dimensions=2)
]

MutByteArray: TypeAlias = Annotated[NDArray[np.uint8], _make_array_type(numba.uint8, writable=True)]
MutBoolArray: TypeAlias = Annotated[NDArray[np.bool_], _make_array_type(numba.boolean, writable=True)]
MutInt32Array: TypeAlias = Annotated[NDArray[np.int32], _make_array_type(numba.int32, writable=True)]
MutUInt32Array: TypeAlias = Annotated[NDArray[np.uint32], _make_array_type(numba.uint32, writable=True)]
MutInt64Array: TypeAlias = Annotated[NDArray[np.int64], _make_array_type(numba.int64, writable=True)]
MutFloat64Array: TypeAlias = Annotated[NDArray[np.float64], _make_array_type(numba.float64, writable=True)]
MutInt64Matrix: TypeAlias = Annotated[
    NDArray[np.int64], _make_array_type(numba.int64, writable=True, dimensions=2)
]

_SCALARS = {int: numba.int64, float: numba.float64, bool: numba.boolean}
# With Numba's runtime (NRT) disabled, passing an array to a helper needs no reference counting.
_OPTIONS = {"error_model": "numpy", "_nrt": False, "no_cfunc_wrapper": True}
_COMPILE_LOCK = threading.Lock()
# The errors raised for an empty or truncated cache file, which a power failure can leave behind.
_TRUNCATION_ERRORS = (EOFError, pickle.UnpicklingError)

SHARED_MODULES = ("jit", "intrinsics", "accumulators", "byte_copy", "field_spans", "powers_of_ten")
"""The modules that other kernel modules import. A change to any of them invalidates all cached kernels."""

KERNELS: list[Callable[[], Any]] = []
"""One function per imported kernel, which compiles the kernel or loads it from the disk cache."""


def inline(function: F) -> F:
    """Returns `function` as a Numba function that is inlined into kernels and is not callable from Python."""
    return cast(F, numba.njit(forceinline=True, no_cpython_wrapper=True, **_OPTIONS)(function))


def kernel(function: Callable[P, R]) -> Callable[P, R]:
    """Returns a Python-callable wrapper that compiles `function` on first use, with a disk cache."""

    @functools.cache
    def get_dispatcher() -> Any:
        hints = typing.get_type_hints(function, include_extras=True)
        signature = tuple(_to_numba_type(hints[name]) for name in inspect.signature(function).parameters)
        dispatcher = numba.njit(nogil=True, **_OPTIONS)(function)
        try:
            dispatcher._cache = _KernelCache(function)
        except RuntimeError:  # Numba found no writable cache directory.
            _log_missing_cache_once()
        with _COMPILE_LOCK:
            dispatcher.compile(signature)
        dispatcher.disable_compile()
        return dispatcher

    @functools.wraps(function)
    def call_kernel(*args: P.args, **kwargs: P.kwargs) -> R:
        return get_dispatcher()(*args, **kwargs)  # type: ignore[no-any-return]

    KERNELS.append(get_dispatcher)
    return call_kernel


def _to_numba_type(hint: Any) -> Any:
    return _SCALARS.get(hint) or hint.__metadata__[0]


class _KernelCache(FunctionCache):  # type: ignore[misc]
    """Numba's disk cache, with a key that also covers `SHARED_MODULES` and NUMBA_BOUNDSCHECK."""

    def _index_key(self, sig: Any, codegen: Any) -> Any:
        return super()._index_key(sig, codegen), _hash_shared_sources(), bool(numba.config.BOUNDSCHECK)

    def load_overload(self, sig: Any, target_context: Any) -> Any:
        # The base method first imports all of Numba's implementations, which takes 250 ms.
        # A cached kernel needs none of them, because kernels do not use Numba's runtime.
        loaded = None
        with suppress(OSError, *_TRUNCATION_ERRORS):
            loaded = self._load_overload(sig, target_context)
        if loaded is None:
            _log_compilation_once()
        return loaded

    def save_overload(self, sig: Any, data: Any) -> None:
        try:
            try:
                super().save_overload(sig, data)
            except _TRUNCATION_ERRORS:  # Saving reads the index file first; `flush` writes an empty one.
                self.flush()
                super().save_overload(sig, data)
        except OSError:
            _log_missing_cache_once()


@functools.cache
def _hash_shared_sources() -> str:
    shared_paths = map(Path(__file__).with_stem, SHARED_MODULES)
    return hashlib.sha256(b"".join(map(Path.read_bytes, shared_paths))).hexdigest()


@functools.cache
def _log_compilation_once() -> None:
    logging.getLogger("nes_worker").warning("compiling kernels for this machine; later runs reuse them")


@functools.cache
def _log_missing_cache_once() -> None:
    message = "cannot cache the compiled kernels; set NUMBA_CACHE_DIR to a writable directory"
    logging.getLogger("nes_worker").warning(message)
