"""Turns any checkpoint into a safetensors folder that has the same fingerprint."""

import re
from dataclasses import replace
from pathlib import Path

from samebits.checkpoints.source import Checkpoint
from samebits.checkpoints.writing import check_target, write_folder
from samebits.errors import check_choice
from samebits.models.description import describe
from samebits.models.manifest import Key
from samebits.models.weights import find_weights, tensor_name
from samebits.tensors import WEIGHT_TYPES, Tensor

SHARD_BYTES = 5 * 10**9


def convert(
    checkpoint: Checkpoint,
    folder: Path,
    dtype: str = "auto",
    shard_bytes: int = SHARD_BYTES,
    show_progress: bool = False,
) -> dict[str, Tensor]:
    """Tensors keep their names. Those that the model does not use are left out; the rest are returned."""
    check_choice("dtype", dtype, ["auto", *WEIGHT_TYPES])
    check_target(folder)
    description = describe(checkpoint)
    family, stored, wanted_type = description.family, checkpoint.open_tensors().tensors, WEIGHT_TYPES.get(dtype)
    spec = find_weights(checkpoint.name, family, description.spec, stored, wanted_type).spec  # so the result will load

    short_names = {name.removeprefix(family.prefix): name for name in stored}

    def names_of(role: str) -> set[str]:
        names = (tensor_name(place, Key(role)) for place in family.weights if place.roles == role)
        return {name.removeprefix(family.prefix) for name in names} & short_names.keys()

    copies = names_of("head") if spec.tied_head and names_of("embedding") else set()
    tensors = {
        name: stored[name].astype(wanted_type or stored[name].dtype)
        for short, name in short_names.items()
        if short not in copies and not re.fullmatch(family.unused, short)
    }
    if wanted_type:
        stated = {key: dtype for key in ("dtype", "torch_dtype") if key in checkpoint.config}
        checkpoint = replace(checkpoint, config={**checkpoint.config, **stated})
    write_folder(folder, checkpoint, tensors, shard_bytes, show_progress)
    return tensors
