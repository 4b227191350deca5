"""Loads a checkpoint onto a device, after every check that costs nothing."""

from dataclasses import dataclass

import numpy as np

from samebits.checkpoints.source import Checkpoint
from samebits.config import EngineConfig
from samebits.errors import ResourceError
from samebits.memory import format_bytes
from samebits.models.adapters import AdapterLoader
from samebits.models.decoder import Decoder
from samebits.models.description import describe
from samebits.models.fingerprint import Fingerprint
from samebits.models.manifest import parameter_count
from samebits.models.weights import find_weights
from samebits.ops import choose_device
from samebits.tensors import WEIGHT_TYPES


@dataclass(frozen=True)
class Model:
    decoder: Decoder
    dtype: np.dtype
    end_ids: frozenset[int]
    fingerprint: Fingerprint
    adapters: AdapterLoader


def load_model(checkpoint: Checkpoint, config: EngineConfig) -> Model:
    device = choose_device(config)
    description = describe(checkpoint)
    dtype = None if config.dtype == "auto" else WEIGHT_TYPES[config.dtype]

    def check_fit(size: int) -> None:
        if size > (free := device.free_bytes()):
            raise ResourceError(
                f"{checkpoint.name} is too large: its weights need {format_bytes(size)}, "
                f"and {format_bytes(free)} of {device.name} memory is free"
            )

    if checkpoint.folder:  # before any download; no type has fewer than two bytes
        check_fit(parameter_count(description.spec) * (dtype.itemsize if dtype else 2))
    stored = checkpoint.open_tensors()
    weights = find_weights(checkpoint.name, description.family, description.spec, stored.tensors, dtype)
    check_fit(sum(tensor.nbytes for tensor in weights.tensors.values() if tensor.resident is None))
    ops = device.create_ops(weights.dtype)
    fingerprint = Fingerprint(weights, description.end_ids, stored.files, ops.device_class)
    adapters = AdapterLoader(description.family, weights)
    return Model(Decoder(ops, weights), weights.dtype, description.end_ids, fingerprint, adapters)
