"""Finds each weight of a spec among a checkpoint's tensors. Anything missing, left over or misshapen is an error."""

import re
from collections import Counter, defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from samebits.errors import CheckpointError
from samebits.models.family import Family, Stored
from samebits.models.manifest import Key, manifest
from samebits.spec import ModelSpec
from samebits.tensors import FLOAT32, WEIGHT_TYPES, Tensor

Shapes = Mapping[Key, tuple[int, ...]]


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

    shapes, spellings = manifest(spec), dict[str, Stored]()

    def locate(key: Key) -> tuple[Stored, list[str]]:
        """The weight's place and its tensors' names there. A missing one is spelt as its role last was."""
        found = (one for one in places[key.role] if tensor_name(one, key).removeprefix(family.prefix) in full_names)
        place = spellings[key.role] = next(found, spellings.get(key.role, places[key.role][0]))
        return place, [full_names.get(one.removeprefix(family.prefix), one) for one in tensor_names(place, key, spec)]

    used = {full for short, full in full_names.items() if re.fullmatch(family.unused, short)}
    if spec.tied_head and places["head"] and (head := locate(Key("head")))[1][0] in stored:
        (place, [head_name]), (_, [embedding_name]) = head, locate(Key("embedding"))
        used.add(head_name)
        if embedding_name not in stored:
            places["embedding"] = [replace(place, roles="embedding")]
        elif not _equal(stored[head_name], stored[embedding_name]):  # as transformers does, believe the weights
            spec = replace(spec, tied_head=False)
            shapes = manifest(spec)

    tensors, missing = {}, dict[str, None]()
    for key in shapes:
        place, names = locate(key)
        used.update(names)
        if absent := [one for one in names if one not in stored]:
            missing |= dict.fromkeys(absent)
            continue
        for one in names:
            _check(f"{name}: the tensor {one}", stored[one], stored_shape(place, key, spec, shapes), dtype)
        tensor = _cut([stored[one] for one in names], place, key, shapes)
        tensors[key] = tensor.astype(dtype) if dtype else tensor
    if missing:
        raise CheckpointError(f"{name} lacks {_listed(missing)}")
    if left_over := stored.keys() - used:
        raise CheckpointError(f"{name} has {_listed(sorted(left_over))}, which its config has no use for")
    return Weights(spec, tensors)


def tensor_name(place: Stored, key: Key, head: int = 0) -> str:
    module = place.name.format(layer=key.layer, expert=key.expert, head=head)
    return module if place.bare and key.part == "weight" else f"{module}.{key.part}"


def tensor_names(place: Stored, key: Key, spec: ModelSpec) -> list[str]:
    """One name, or one for each head."""
    heads = 1 if "{head}" not in place.name else spec.heads if key.role == "q_norm" else spec.kv_heads
    return [tensor_name(place, key, head) for head in range(heads)]


def stored_shape(place: Stored, key: Key, spec: ModelSpec, shapes: Shapes) -> tuple[int, ...]:
    """Of a tensor that holds this weight."""
    if "{head}" in place.name:
        return (spec.head_size,)
    shape = (sum(_heights(place, key, shapes)), *shapes[key][1:])[:: -1 if place.transposed else 1]
    router = spec.layers[key.layer or 0].router if place.stacked else None
    return (router.experts, *shape) if router else shape


def _heights(place: Stored, key: Key, shapes: Shapes) -> list[int]:
    return [shapes[key._replace(role=role)][0] for role in place.roles.split()]


def _check(what: str, tensor: Tensor, shape: tuple[int, ...], dtype: np.dtype | None) -> None:
    if tensor.dtype == np.float64 and not dtype:
        raise CheckpointError(f"{what} is float64: set dtype to one of {', '.join(WEIGHT_TYPES)} to convert it")
    if tensor.dtype.name not in (*WEIGHT_TYPES, "float64"):
        raise CheckpointError(f"{what} is not one of {', '.join(WEIGHT_TYPES)}; quantised weights are not implemented")
    if tensor.shape != shape:
        raise CheckpointError(f"{what} has the shape {list(tensor.shape)}, but the config implies {list(shape)}")


def _cut(parts: Sequence[Tensor], place: Stored, key: Key, shapes: Shapes) -> Tensor:
    """One weight, out of the tensors that hold it."""
    tensor, roles = parts[0], place.roles.split()
    if len(parts) > 1:
        dtype = tensor.dtype if all(part.dtype == tensor.dtype for part in parts) else FLOAT32
        return Tensor(shapes[key], dtype, lambda: np.concatenate([part.astype(dtype).read() for part in parts]))
    if place.stacked:
        tensor = tensor.view(lambda array: array[key.expert])
    if place.transposed and len(tensor.shape) == 2:
        tensor = tensor.view(lambda array: array.T)
    start = sum(_heights(place, key, shapes)[: roles.index(key.role)])
    return tensor.view(lambda array: array[start : start + shapes[key][0]]) if len(roles) > 1 else tensor


def _equal(first: Tensor, second: Tensor) -> bool:
    if first is second:
        return True
    if first.shape != second.shape or not first.nbytes or len(first.shape) != 2:
        return False
    pieces = (slice(row, row + 1024) for row in range(0, first.shape[0], 1024))
    return all(first.read(p).tobytes() == second.read(p).tobytes() for p in pieces)


def _listed(names: Collection[str]) -> str:
    shown = ", ".join(list(names)[:3])
    return f"the tensor {shown}" if len(names) == 1 else f"{len(names)} tensors ({shown}{', ...' * (len(names) > 3)})"
