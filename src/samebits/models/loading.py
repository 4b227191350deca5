"""Loads a checkpoint onto a device, after every check that costs nothing."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from samebits.checkpoints.source import Checkpoint
from samebits.config import EngineConfig
from samebits.errors import ResourceError
from samebits.inputs.llava_text import MoeLlavaTokenizer
from samebits.inputs.text import Tokenizer
from samebits.memory import format_bytes
from samebits.models.adapters import AdapterLoader
from samebits.models.decoder import Decoder
from samebits.models.description import describe
from samebits.models.fingerprint import Fingerprint
from samebits.models.manifest import parameter_count
from samebits.models.moe_llava import without_padding_ids
from samebits.models.tower import Tower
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
    tokenizer: Tokenizer | None
    tower: Tower | None


def load_model(checkpoint: Checkpoint, config: EngineConfig, load_tokenizer: Callable[[], Tokenizer | None]) -> Model:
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
    tokenizer, end_ids = load_tokenizer(), description.end_ids
    if isinstance(tokenizer, MoeLlavaTokenizer):  # its tokenizer says which ids it can emit, and which ends an answer
        weights, end_ids = without_padding_ids(weights, tokenizer.size), end_ids | {tokenizer.inner.eos_token_id}
    ops = device.create_ops(weights.dtype)
    fingerprint = Fingerprint(weights, end_ids, stored.files, ops.device_class)
    adapters = AdapterLoader(description.family, replace(weights, spec=replace(weights.spec, vision=None)))
    tower = Tower(ops, weights) if weights.spec.vision else None
    return Model(Decoder(ops, weights), weights.dtype, end_ids, fingerprint, adapters, tokenizer, tower)
