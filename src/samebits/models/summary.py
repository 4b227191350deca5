"""What a checkpoint is and what it needs, without loading its weights."""

import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from samebits import memory
from samebits.checkpoints.source import Checkpoint
from samebits.errors import CheckpointError
from samebits.memory import format_bytes
from samebits.models.description import Description, describe
from samebits.models.manifest import manifest, parameter_count
from samebits.models.rotary import scaling_in_words
from samebits.models.weights import find_weights
from samebits.spec import Layer, ModelSpec, Rotary, Vision
from samebits.tensors import BFLOAT16, FLOAT32, WEIGHT_TYPES


def summarise(checkpoint: Checkpoint, check_files: bool) -> Iterator[tuple[str, str]]:
    """Labelled lines. A fault is raised only after all that can be said in spite of it."""
    yield from checkpoint.facts.items()
    description, raw = describe(checkpoint), checkpoint.config
    dtype = WEIGHT_TYPES.get(str(raw.get("dtype") or raw.get("torch_dtype")))
    if check_files:
        try:
            stored = checkpoint.open_tensors()
            weights = find_weights(checkpoint.name, description.family, description.spec, stored.tensors)
        except CheckpointError:
            yield from _model_facts(description, dtype).items()
            raise
        yield "files", f"{len(stored.files)}, whose {len(stored.tensors):,} tensors fit the config"
        description, dtype = replace(description, spec=weights.spec), weights.dtype
    yield from _model_facts(description, dtype).items()


def _model_facts(description: Description, stated: np.dtype | None) -> dict[str, str]:
    spec, layers = description.spec, description.spec.layers
    parameters, active = parameter_count(spec), _active_parameters(spec)
    dtype = FLOAT32 if stated is None else stated
    token_bytes = 2 * len(layers) * spec.kv_heads * spec.head_size * (2 if dtype == BFLOAT16 else 4)
    weights, cache = parameters * dtype.itemsize, (spec.window or spec.max_length) * token_bytes
    positions, scaling = type(spec.positions).__name__.lower(), "none"
    if isinstance(spec.positions, Rotary):
        positions += f", on {2 * len(spec.positions.waves.frequencies)} channels of a head"
        scaling = scaling_in_words(description.config)
    return {
        "family": description.family.model_type,
        "parameters": f"{parameters:,}" + f", of which a token uses {active:,}" * (active < parameters),
        "vocabulary": f"{spec.vocab_size:,}",
        "layers": f"{len(layers)}, of width {spec.hidden_size:,}",
        "attention": f"{spec.heads} heads of {spec.head_size} channels, {spec.kv_heads} KV heads",
        "feed-forward": _by_layer([None if one.router else f"dense, of width {one.inner_size:,}" for one in layers]),
        "experts": _by_layer([_experts(one) for one in layers]),
        "context": f"{spec.max_length:,} tokens",
        "window": _by_layer([f"{one.window:,} tokens" if one.window else None for one in layers]),
        **({"pictures": _pictures(spec.vision)} if spec.vision else {}),
        "positions": positions,
        "scaling": scaling,
        "end ids": ", ".join(map(str, sorted(description.end_ids))) or "none",
        "weights": f"{format_bytes(weights)} in {dtype}" + " (assumed: the config names no type)" * (stated is None),
        "KV cache": f"{token_bytes:,} bytes a token, about {format_bytes(cache)} for the longest sequence",
        "memory": f"{format_bytes(weights + cache)} for the weights and one full context; "
        f"{format_bytes(memory.available_bytes())} of main memory is free",
    }


def _active_parameters(spec: ModelSpec) -> int:
    top_k = {index: layer.router.top_k for index, layer in enumerate(spec.layers) if layer.router}
    shapes = manifest(spec).items()
    return sum(math.prod(shape) for key, shape in shapes if key.expert is None or key.expert < top_k[key.layer or 0])


def _pictures(vision: Vision) -> str:
    tower = f"{vision.depth} layers of a {'CLIP' if vision.class_token else 'SigLIP'} tower"
    return f"{vision.rows} tokens each, from {vision.framing.size} x {vision.framing.size} pixels and {tower}"


def _experts(layer: Layer) -> str | None:
    if not layer.router:
        return None
    shared = f", and a shared one of width {layer.shared_size:,}" if layer.shared_size else ""
    return f"{layer.router.top_k} of {layer.router.experts} for each token, of width {layer.inner_size:,}{shared}"


def _by_layer(texts: list[str | None]) -> str:
    """Each different text, with how many layers it is true of unless that is all."""
    counts = Counter(filter(None, texts)).items()
    return "; ".join(text + f", in {n} of {len(texts)} layers" * (n < len(texts)) for text, n in counts) or "none"
