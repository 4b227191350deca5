"""Finds each weight of a spec among a checkpoint's tensors. Anything missing, left over or misshapen is an error."""

import re
from collections import Counter, defaultdict
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace

import numpy as np

from samebits.errors import CheckpointError
from samebits.models.family import Family, Stored
from samebits.models.manifest import Key, manifest
from samebits.spec import ModelSpec
from samebits.tensors import WEIGHT_TYPES, Tensor


@dataclass(frozen=True)
class Weights:
    spec: ModelSpec
    tensors: Mapping[Key, Tensor]  # as in the manifest, and in its order

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in self.tensors.values())

    @property
    def dtype(self) -> np.dtype:
        """The type of most of the weights."""
        sizes: Counter[np.dtype] = Counter()
        for tensor in self.tensors.values():
            sizes[tensor.dtype] += tensor.nbytes // tensor.dtype.itemsize
        return sizes.most_common(1)[0][0]


def find_weights(
    name: str, family: Family, spec: ModelSpec, stored: Mapping[str, Tensor], dtype: np.dtype | None = None
) -> Weights:
    """`dtype` converts every weight. No tensor is read, except to see whether a tied head really is tied."""
    full_names = {tensor.removeprefix(family.prefix): tensor for tensor in stored}
    if len(full_names) < len(stored):
        raise CheckpointError(f"{name} has tensors both with and without the prefix {family.prefix!r}")
    places = defaultdict(list)
    for place in family.weights:
        for role in place.roles.split():
            places[role].append(place)

    def locate(key: Key) -> tuple[Stored, str] | None:
        names = ((place, tensor_name(place, key).removeprefix(family.prefix)) for place in places[key.role])
        return next(((place, full_names[short]) for place, short in names if short in full_names), None)

    used = {full for short, full in full_names.items() if re.fullmatch(family.unused, short)}
    if spec.tied_head and (head := locate(Key("head"))):
        used.add(head[1])
        if not (embedding := locate(Key("embedding"))):
            places["embedding"] = [replace(head[0], roles="embedding")]
        elif not _equal(stored[head[1]], stored[embedding[1]]):  # as transformers does, believe the weights
            spec = replace(spec, tied_head=False)

    shapes, tensors, missing = manifest(spec), {}, dict[str, None]()
    for key in shapes:
        if found := locate(key):
            used.add(found[1])
            tensor = _cut(f"{name}: the tensor {found[1]}", stored[found[1]], found[0], key, spec, shapes, dtype)
            tensors[key] = tensor.astype(dtype) if dtype else tensor
        else:
            missing[tensor_name(places[key.role][0], key)] = None
    if missing:
        raise CheckpointError(f"{name} lacks {_listed(missing)}")
    if left_over := stored.keys() - used:
        raise CheckpointError(f"{name} has {_listed(sorted(left_over))}, which its config has no use for")
    return Weights(spec, tensors)


def tensor_name(place: Stored, key: Key) -> str:
    module = place.name.format(layer=key.layer, expert=key.expert)
    return module if place.bare and key.part == "weight" else f"{module}.{key.part}"


def _cut(
    what: str,
    tensor: Tensor,
    place: Stored,
    key: Key,
    spec: ModelSpec,
    shapes: Mapping[Key, tuple[int, ...]],
    dtype: np.dtype | None,
) -> Tensor:
    """The part of a stored tensor that is one weight."""
    if tensor.dtype.name not in WEIGHT_TYPES and not (dtype and tensor.dtype == np.float64):
        raise CheckpointError(f"{what} is not of a supported type ({', '.join(WEIGHT_TYPES)})")
    roles = place.roles.split()
    heights = [shapes[key._replace(role=role)][0] for role in roles]
    expected = (sum(heights), *shapes[key][1:])[:: -1 if place.transposed else 1]
    if place.stacked:
        router = spec.layers[key.layer or 0].router
        expected = (router.experts if router else 0, *expected)
    if tensor.shape != expected:
        raise CheckpointError(f"{what} has the shape {list(tensor.shape)}, but the config implies {list(expected)}")

    if place.stacked:
        tensor = tensor.view(lambda array: array[key.expert])
    if place.transposed and len(tensor.shape) == 2:
        tensor = tensor.view(lambda array: array.T)
    start = sum(heights[: roles.index(key.role)])
    return tensor.view(lambda array: array[start : start + shapes[key][0]]) if len(roles) > 1 else tensor


def _equal(first: Tensor, second: Tensor) -> bool:
    if first is second:
        return True
    pieces = (slice(row, row + 1024) for row in range(0, first.shape[0], 1024))
    return first.shape == second.shape and all(first.read(p).tobytes() == second.read(p).tobytes() for p in pieces)


def _listed(names: Collection[str]) -> str:
    shown = ", ".join(list(names)[:3])
    return f"the tensor {shown}" if len(names) == 1 else f"{len(names)} tensors ({shown}{', ...' * (len(names) > 3)})"
