"""Checkpoints in memory whose weights are the same on any machine and date. They need no torch."""

import math
import zlib

import numpy as np

from samebits.checkpoints.source import Checkpoint, StoredTensors
from samebits.models.description import describe
from samebits.models.manifest import manifest
from samebits.models.weights import stored_shape, tensor_names
from samebits.tensors import WEIGHT_TYPES, Tensor


def stored_shapes(config):
    """The tensors of a checkpoint with this config, in the first spelling of its family."""
    description = describe(Checkpoint("synthetic", config, dict))
    shapes, stored = manifest(description.spec), {}
    for key in shapes:
        place = next(place for place in description.family.weights if key.role in place.roles.split())
        names = tensor_names(place, key, description.spec)
        stored |= dict.fromkeys(names, stored_shape(place, key, description.spec, shapes))
    return stored


def uniform_tensor(name, shape, dtype):
    noise = (np.random.PCG64(zlib.crc32(name.encode())).random_raw(math.prod(shape)) >> 40) / 2**23 - 1
    values = 0.3 * noise + (not name.endswith("bias")) if len(shape) == 1 else noise * 2.8 / math.sqrt(shape[-1])
    return Tensor.of(values.astype(np.float32).astype(WEIGHT_TYPES[dtype]).reshape(shape))


def synthetic_checkpoint(config, dtype="bfloat16", make=uniform_tensor):
    tensors = {name: make(name, shape, dtype) for name, shape in stored_shapes(config).items()}
    return Checkpoint("synthetic", config, lambda: StoredTensors(tensors))
