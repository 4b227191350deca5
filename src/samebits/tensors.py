"""A weight that is described now and read later, so that loading holds one tensor at a time."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import ml_dtypes
import numpy as np

BFLOAT16, FLOAT16, FLOAT32 = np.dtype(ml_dtypes.bfloat16), np.dtype(np.float16), np.dtype(np.float32)
WEIGHT_TYPES = {dtype.name: dtype for dtype in (BFLOAT16, FLOAT16, FLOAT32)}


@dataclass(frozen=True)
class Tensor:
    shape: tuple[int, ...]
    dtype: np.dtype
    open: Callable[[], np.ndarray]  # cheap, such as a mapping of the file: any strides, and in the stored type
    resident: Any = None  # the same values as a torch tensor on a GPU, which that back end then shares

    @classmethod
    def of(cls, array: np.ndarray) -> "Tensor":
        return cls(array.shape, array.dtype, lambda: array)

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def read(self, rows: slice = slice(None)) -> np.ndarray:
        """Some rows, contiguous and aligned, in this tensor's type. They may be read-only."""
        return np.require(self.open()[rows], self.dtype, ["C", "A", "E"])

    def view(self, select: Callable[[Any], Any]) -> "Tensor":
        """A slice, transpose or reshape, written so that it applies to NumPy and torch alike."""
        shape = select(np.broadcast_to(np.uint8(0), self.shape)).shape
        resident = None if self.resident is None else select(self.resident)
        return Tensor(shape, self.dtype, lambda: select(self.open()), resident)

    def astype(self, dtype: np.dtype) -> "Tensor":
        return self if dtype == self.dtype else Tensor(self.shape, dtype, self.open)
