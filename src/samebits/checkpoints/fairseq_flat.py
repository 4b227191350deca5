"""Flat parameters, as fairscale's FSDP saves them: several tensors end to end, cut into one slice for each rank."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from samebits.checkpoints.pickled import Inert
from samebits.errors import CheckpointError
from samebits.tensors import Tensor


@dataclass(frozen=True)
class FlatPiece:
    """One rank's slice."""

    path: Path
    values: Tensor  # without its padding
    shapes: dict[str, tuple[int, ...]]  # the tensors of the whole parameter, in order


def flat_pieces(path: Path, tensors: Mapping[str, Tensor], metadata: Any) -> dict[str, FlatPiece]:
    """By key. A file of whole tensors has none, although it may have metadata."""
    keys = {key for key in tensors if "flat_param" in key}
    pieces = {}
    for unit in metadata["param_metadata"] if keys and metadata else ():
        if "params" not in unit:
            raise CheckpointError(f"{path} has the flat parameters of fairscale 0.3; only 0.4's are supported")
        prefix = f"{unit['fsdp_path']}." if unit["fsdp_path"] else ""
        for name, about in unit["params"].items():
            if stored := tensors.get(prefix + name):
                sizes = (shape.arguments[0] if isinstance(shape, Inert) else shape for shape in about["shapes"])
                shapes = {prefix + n: tuple(map(int, size)) for n, size in zip(about["names"], sizes, strict=True)}
                (length,) = stored.shape
                pieces[prefix + name] = FlatPiece(path, _first(stored, length - about["padding"]), shapes)
    if unexplained := keys - pieces.keys():
        raise CheckpointError(f"{path} has the flat parameter {min(unexplained)!r}, but no shard_metadata for it")
    return pieces


def join_pieces(key: str, pieces: Sequence[FlatPiece]) -> dict[str, Tensor]:
    """The tensors in a flat parameter, from its slices in rank order. Nothing is read."""
    first = pieces[0]
    for piece in pieces:
        if (piece.shapes, piece.values.dtype) != (first.shapes, first.values.dtype):
            raise CheckpointError(
                f"{piece.path} and {first.path.name} disagree about {key}: they are of different runs"
            )
    held, needed = sum(piece.values.shape[0] for piece in pieces), sum(map(math.prod, first.shapes.values()))
    if held != needed:
        raise CheckpointError(
            f"{key} has {needed:,} values, but the shards from {first.path} to {pieces[-1].path.name} hold {held:,}: "
            "a shard is missing, or is of a run on another number of ranks"
        )
    tensors, start, slices = dict[str, Tensor](), 0, tuple(piece.values for piece in pieces)
    for name, shape in first.shapes.items():
        whole = partial(_gather, slices, start, shape)
        tensors[name] = _Scattered(shape, first.values.dtype, whole, slices=slices, start=start)
        start += math.prod(shape)
    return tensors


@dataclass(frozen=True, kw_only=True)
class _Scattered(Tensor):
    """Lies across several files, so opening it makes a copy. Reading some rows copies only those."""

    slices: tuple[Tensor, ...]
    start: int

    def read(self, rows: slice = slice(None)) -> np.ndarray:
        first, end, step = rows.indices(self.shape[0])
        assert step == 1
        start, shape = self.start + first * math.prod(self.shape[1:]), (max(0, end - first), *self.shape[1:])
        return _gather(self.slices, start, shape).astype(self.dtype, copy=False)

    def astype(self, dtype: np.dtype) -> Tensor:
        return dataclasses.replace(self, dtype=dtype)


def _gather(slices: Sequence[Tensor], start: int, shape: tuple[int, ...]) -> np.ndarray:
    values = np.empty(math.prod(shape), slices[0].dtype)
    for piece in slices:  # `start` counts from this slice's beginning
        low, high = max(start, 0), min(start + len(values), piece.shape[0])
        if low < high:
            values[low - start : high - start] = piece.open()[low:high]
        start -= piece.shape[0]
    return values.reshape(shape)


def _first(tensor: Tensor, count: int) -> Tensor:
    return tensor.view(lambda values: values[:count])
