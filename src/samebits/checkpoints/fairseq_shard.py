"""One file of a fairseq checkpoint: its weights, and what it says of the training run."""

import math
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from samebits.checkpoints.fairseq_flat import FlatPiece, flat_pieces
from samebits.checkpoints.pickled import Inert, TorchFile, as_dict, naming_damage
from samebits.errors import CheckpointError
from samebits.tensors import Tensor

_REFERENCE = re.compile(r"\$\{(\w+)\.(\w+)\}")  # omegaconf's spelling of another section's option
_Options = dict[str, str | int | float | bool | None]


@dataclass(frozen=True)
class Shard:
    path: Path
    tensors: dict[str, Tensor]  # those that are whole
    pieces: dict[str, FlatPiece]  # this rank's slices of flat parameters
    model: _Options
    task: _Options
    world_size: int  # 0 if it is not stated
    updates: int | None

    @property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        """Of every tensor that this file has, wholly or in part."""
        shapes = {name: tensor.shape for name, tensor in self.tensors.items()}
        return shapes | {name: shape for piece in self.pieces.values() for name, shape in piece.shapes.items()}

    @property
    def dtype(self) -> np.dtype:
        """Of its largest tensor."""
        stored = [*self.tensors.values(), *(piece.values for piece in self.pieces.values())]
        return max(stored, key=lambda tensor: tensor.nbytes).dtype


def read_shard(path: Path) -> Shard:
    file = TorchFile(path)
    root = as_dict(file.root)
    if "model" not in root or (root.get("cfg") is None and root.get("args") is None):
        raise CheckpointError(f"{path} is not a fairseq checkpoint: it does not hold both a model and its cfg or args")
    with naming_damage(path):
        if root.get("args") is not None:  # one flat list of options, in older files
            model = training = _options(root["args"], {})
            task = model | {"_name": model.get("task")}
        else:
            cfg = _section(root["cfg"])
            model, task, training = (_options(cfg.get(name), cfg) for name in ("model", "task", "distributed_training"))
        tensors = file.tensors(root["model"])
        pieces = flat_pieces(path, tensors, root.get("shard_metadata"))
        updates = as_dict((root.get("optimizer_history") or [None])[-1]).get("num_updates")
        return Shard(
            path,
            {name: tensor for name, tensor in tensors.items() if name not in pieces},
            pieces,
            model,
            task,
            min(int(training.get("distributed_world_size") or 0), 10**6),
            None if updates is None else int(updates),
        )


def _section(value: Any) -> dict[Any, Any]:
    """A dict, an argparse Namespace or an omegaconf DictConfig."""
    items = as_dict(value)
    return as_dict(items["_content"]) if "_content" in items else items


def _options(section: Any, cfg: dict[Any, Any]) -> _Options:
    """The options that JSON can hold as one value."""
    options = {}
    for name, stored in _section(section).items():
        value = _unwrapped(stored)
        if isinstance(value, str) and (reference := _REFERENCE.fullmatch(value)):
            value = _unwrapped(_section(cfg.get(reference[1])).get(reference[2]))
        if value is None or isinstance(value, str | int) or (isinstance(value, float) and math.isfinite(value)):
            options[str(name)] = value
    return options


def _unwrapped(value: Any) -> Any:
    """The value in an omegaconf node, and then in a member of an enum."""
    value = as_dict(value).get("_val", value)
    return value.arguments[0] if isinstance(value, Inert) and len(value.arguments) == 1 else value
