"""Torch tensors as the engine's weights, and checksums of them that are quick enough to take at every call."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache

import numpy as np
import torch

from samebits import memory
from samebits.errors import import_extra
from samebits.tensors import WEIGHT_TYPES, Tensor

xxhash = import_extra("xxhash", "torch")

_PIECE_WORDS = 1 << 24  # of a tensor on a GPU, what is widened to 64 bits at a time


def as_tensor(value: torch.Tensor, on_read: Callable[[], None] = lambda: None) -> Tensor:
    """With no copy. A type that is not a weight's becomes bytes, which loading then refuses by the tensor's name."""
    dtype = WEIGHT_TYPES.get(str(value.dtype).removeprefix("torch."), np.dtype(np.uint8))

    def open_array() -> np.ndarray:
        on_read()
        return value.cpu().view(torch.int16 if dtype.itemsize == 2 else torch.int32).numpy().view(dtype)

    return Tensor(tuple(value.shape), dtype, open_array, None if value.is_cpu else value)


def checksums(tensors: Sequence[torch.Tensor]) -> list[int]:
    """Of the contents. They differ between devices, and serve only to notice a change."""
    sums = {index: row_sums(tensor) for index, tensor in enumerate(tensors) if not tensor.is_cpu}
    if sums:  # one wait for the GPU, not one for each tensor
        joined = torch.cat([rows.to(tensors[min(sums)].device) for rows in sums.values()]).cpu()
        sums = dict(zip(sums, joined.split([len(rows) for rows in sums.values()]), strict=True))
    return _hashes([sums.get(index, tensor) for index, tensor in enumerate(tensors)])


def row_sums(tensor: torch.Tensor) -> torch.Tensor:
    """Each row's words times fixed random keys, summed mod 2**64, on the tensor's device.

    Words have at most 32 bits, so two different rows have the same sum with a chance of at most 2**-32.
    """
    rows = torch.atleast_2d(tensor).flatten(0, -2).contiguous().view(torch.uint8)
    aligned = rows.shape[1] % 4 == 0 and rows.storage_offset() % 4 == 0
    words = rows.view(torch.int32) if aligned else rows
    keys = _keys(words.shape[1], words.device)
    sums = [(piece * keys).sum(1) for piece in words.split(_PIECE_WORDS // words.shape[1] + 1)]
    return sums[0] if len(sums) == 1 else torch.cat(sums)


@cache
def _keys(count: int, device: torch.device) -> torch.Tensor:
    return torch.from_numpy(np.random.PCG64(0).random_raw(count).view(np.int64) | 1).to(device)


def _hashes(tensors: Sequence[torch.Tensor]) -> list[int]:
    arrays = [tensor.contiguous().view(-1).view(torch.uint8).numpy() for tensor in tensors]
    largest_first = iter(sorted(range(len(arrays)), key=lambda index: -len(arrays[index])))
    hashes, threads = [0] * len(arrays), memory.usable_cores()

    def hash_some(_: int) -> None:  # a future for each tensor would cost as much as hashing a small one
        for index in largest_first:
            hashes[index] = xxhash.xxh3_64_intdigest(arrays[index])

    with ThreadPoolExecutor(threads) as pool:
        list(pool.map(hash_some, range(threads)))
    return hashes
