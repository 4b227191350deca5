"""Files that `torch.save` wrote, read without running any of their code."""

import pickle
import re
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from samebits.errors import CheckpointError, first_line, import_extra
from samebits.tensors import WEIGHT_TYPES, Tensor

_TYPES = {**WEIGHT_TYPES, "float64": np.dtype(np.float64)}
_OTHER = np.dtype(np.uint8)  # masks, counters and quantised values, which are never read


def read_torch(path: Path) -> dict[str, Tensor]:
    """A state dict, such as pytorch_model.bin."""
    torch, state = import_extra("torch", "torch"), load_torch(path)
    if not isinstance(state, Mapping):
        raise CheckpointError(f"{path} is not a state dict: it holds a {type(state).__name__}")
    for name, value in state.items():
        if not isinstance(name, str) or not torch.is_tensor(value) or value.is_meta or value.layout != torch.strided:
            raise CheckpointError(f"{path} is not a state dict: its entry {name!r:.80} is not a named, dense tensor")
    return {name: from_torch(value) for name, value in state.items()}


def load_torch(path: Path) -> Any:
    """Tensors and plain data. The file is mapped, unless it has the format of torch before 1.6, which cannot be."""
    torch = import_extra("torch", "torch")
    try:
        return torch.load(path, map_location="cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
    except (PermissionError, MemoryError):
        raise
    except Exception as error:  # damage shows as any of a dozen kinds
        if isinstance(error, pickle.UnpicklingError) and (code := re.search(r"GLOBAL (\S+)", str(error))):
            raise CheckpointError(f"{path} is refused: reading it would run code ({code[1]})") from None
        # torch's own text for a broken pickle advises loading it unsafely.
        detail = "it is not a torch file" if isinstance(error, pickle.UnpicklingError) else first_line(error)
        raise CheckpointError(f"{path} is damaged or incomplete: {detail}") from None


def from_torch(tensor: Any) -> Tensor:
    """Shares the torch tensor's memory. One on a GPU is copied to the host only when it is opened."""
    torch, tensor = import_extra("torch", "torch"), tensor.detach()
    dtype = _TYPES.get(str(tensor.dtype).removeprefix("torch."), _OTHER)

    def open_array() -> np.ndarray:
        return tensor.cpu().view(getattr(torch, f"int{8 * dtype.itemsize}")).numpy().view(dtype)  # NumPy has no bf16

    return Tensor(tuple(tensor.shape), dtype, open_array, tensor if tensor.is_cuda else None)
