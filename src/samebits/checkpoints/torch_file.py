"""A torch tensor in memory, as a weight."""

from typing import Any

import numpy as np

from samebits.errors import import_extra
from samebits.tensors import WEIGHT_TYPES, Tensor

_TYPES = {**WEIGHT_TYPES, "float64": np.dtype(np.float64)}
_OTHER = np.dtype(np.uint8)  # masks, counters and quantised values, which are never read


def from_torch(tensor: Any) -> Tensor:
    """Shares the torch tensor's memory. One on a GPU is copied to the host only when it is opened."""
    torch, tensor = import_extra("torch", "torch"), tensor.detach()
    dtype = _TYPES.get(str(tensor.dtype).removeprefix("torch."), _OTHER)

    def open_array() -> np.ndarray:
        return tensor.cpu().view(getattr(torch, f"int{8 * dtype.itemsize}")).numpy().view(dtype)  # NumPy has no bf16

    return Tensor(tuple(tensor.shape), dtype, open_array, tensor if tensor.is_cuda else None)
