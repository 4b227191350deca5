"""The CPU back end: Numba kernels on vector intrinsics."""
