"""Numba kernels for the hot loops. They allocate no memory, check no bounds and release the GIL."""
