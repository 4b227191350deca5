"""Memory for kernels."""

import contextlib
import mmap
from typing import Any

import numpy as np

Array = Any  # a NumPy array, which may stand for its address among a kernel's arguments

_MARGIN = 128  # vector loads may reach this far past either end of an array
_HUGE_PAGE = 2 << 20


def aligned_zeros(size: int) -> np.ndarray:
    """Bytes that start on a cache line. The system provides them only as they are first touched."""
    if size < _HUGE_PAGE or not hasattr(mmap, "MADV_HUGEPAGE"):
        memory, alignment = np.zeros(size + 3 * _MARGIN, np.uint8), _MARGIN
    else:
        mapping = mmap.mmap(-1, size + _HUGE_PAGE + 2 * _MARGIN, flags=mmap.MAP_PRIVATE)
        memory, alignment = np.frombuffer(mapping, np.uint8), _HUGE_PAGE
    start = _MARGIN + -(memory.ctypes.data + _MARGIN) % alignment
    if alignment == _HUGE_PAGE:
        with contextlib.suppress(OSError):  # a kernel without huge pages
            mapping.madvise(mmap.MADV_HUGEPAGE, start, size - size % _HUGE_PAGE)
    return memory[start : start + size]


def round_up(count: int, multiple: int) -> int:
    return -(-count // multiple) * multiple


def float_bits(value: float) -> int:
    """A float32 as an integer argument of a kernel."""
    return int(np.float32(value).view(np.int32))
