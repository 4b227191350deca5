"""Weights on the GPU: copied there, or shared with a torch model that is there already."""

import math
import warnings
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch

from samebits.tensors import Tensor

_PIECE_BYTES = 256 << 20  # of host memory at a time


@dataclass(frozen=True)
class Matrices:
    parts: list[torch.Tensor]  # [outputs, inputs], for each matrix and each of its parts, all with the same strides
    whole: torch.Tensor | None  # all of them as one contiguous matrix, in the order of the tiles' columns, if they are
    offsets: torch.Tensor  # int64 [matrices, parts]: from parts[0], in units of `align` elements
    align: int
    heights: tuple[int, ...]
    bias: torch.Tensor | None  # float32 [matrices, the outputs of all parts]
    gated: bool

    @property
    def inputs(self) -> int:
        return self.parts[0].shape[1]

    @property
    def outputs(self) -> int:
        return self.heights[0] if self.gated else sum(self.heights)


def is_shared(tensor: Tensor, place: torch.device) -> bool:
    return tensor.resident is not None and tensor.resident.device == place


def load(tensor: Tensor, place: torch.device, target: torch.Tensor | None = None) -> torch.Tensor:
    """A copy. It always goes through `read`, so that a live model's owner can tell which tensors are not shared."""
    if target is None:
        target = torch.empty(tensor.shape, dtype=getattr(torch, tensor.dtype.name), device=place)
    rows = _PIECE_BYTES * tensor.shape[0] // tensor.nbytes + 1
    for row in range(0, tensor.shape[0], rows):
        with warnings.catch_warnings(action="ignore"):  # that the mapping is read-only
            piece = torch.from_numpy(tensor.read(slice(row, row + rows)).view(np.uint8))
        target[row : row + rows].copy_(piece.view(target.dtype))
    return target


def load_matrices(
    groups: Sequence[Sequence[Tensor]], biases: Sequence[Sequence[Tensor]] | None, gated: bool, place: torch.device
) -> Matrices:
    tensors, heights = [tensor for group in groups for tensor in group], tuple(tensor.shape[0] for tensor in groups[0])
    if all(is_shared(t, place) and t.resident.stride() == tensors[0].resident.stride() for t in tensors):
        parts = [tensor.resident.detach() for tensor in tensors]
        whole = parts[0] if len(parts) == 1 and parts[0].is_contiguous() and parts[0].data_ptr() % 16 == 0 else None
    else:
        dtype, inputs = getattr(torch, tensors[0].dtype.name), tensors[0].shape[1]
        whole = torch.empty((len(groups) * sum(heights), inputs), dtype=dtype, device=place)
        if gated:
            targets = [matrix[part::2] for matrix in whole.split(sum(heights)) for part in (0, 1)]
        else:
            targets = whole.split(heights * len(groups))
        parts = [load(tensor, place, target) for tensor, target in zip(tensors, targets, strict=True)]
    offsets = [(part.data_ptr() - parts[0].data_ptr()) // parts[0].element_size() for part in parts]
    align = math.gcd(16, *offsets)
    bias = None
    if biases:
        bias = torch.stack([torch.cat([load(tensor, place).float() for tensor in group]) for group in biases])
    table = torch.tensor([offset // align for offset in offsets], dtype=torch.int64, device=place)
    return Matrices(parts, whole, table, align, heights, bias, gated)
