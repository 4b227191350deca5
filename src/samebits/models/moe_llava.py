"""What MoE-LLaVA adds to each of its language models: DeepSpeed's experts, a tower and a projector."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from samebits.checkpoints.llava import MOE_TOWER
from samebits.errors import CheckpointError, check_choice, check_integer
from samebits.models.family import Config, Family, Stored
from samebits.models.manifest import TOWER, Key
from samebits.models.tower_config import UNUSED, tower_weights, vision_spec
from samebits.models.weights import Weights
from samebits.spec import Layer, ModelSpec, Router, Vision, Weighting
from samebits.tensors import FLOAT32, Tensor

_FEED_FORWARD = ("gate", "up", "down")
_MOST_PROJECTOR_LAYERS = 9
_NEVER = -1e30  # a logit whose exp is zero, and which is still finite after any edit


def moe_llava_family(
    model_type: str,
    text_spec: Callable[[Config], ModelSpec],
    text_weights: Sequence[Stored],
    config: Callable[[Mapping[str, Any]], Config],
    root: str = "model",
    fixed: Mapping[str, Any] | None = None,
) -> Family:
    """From the dense language model. Its feed-forward weights lie under `mlp`."""

    def spec(config: Config) -> ModelSpec:
        text = text_spec(config)
        return replace(
            text,
            layers=_layers(text.layers, config.moe),
            biases=text.biases - {"head"} | {f"expert_{role}" for role in text.biases & {*_FEED_FORWARD}},
            max_length=min(text.max_length, getattr(config, "tokenizer_model_max_length", None) or text.max_length),
            vision=_vision(config, placeholder=text.vocab_size - 1),  # a row that pads the vocabulary
        )

    dense = [place for place in text_weights if place.roles in _FEED_FORWARD]
    moe = f"{dense[0].name.rpartition('.')[0]}.deepspeed_moe"
    experts = (
        Stored(f"{moe}.experts.deepspeed_experts.{{expert}}.{place.name.rpartition('.')[2]}", f"expert_{place.roles}")
        for place in dense
    )
    projector = f"{root}.mm_projector.image_spatial_proj"
    weights = (
        *text_weights,
        *experts,
        Stored(f"{moe}.gate.wg", "router"),
        *tower_weights(f"{root}.{MOE_TOWER}"),
        *(Stored(f"{projector}.{2 * n}", f"{TOWER}projector{n}") for n in range(_MOST_PROJECTOR_LAYERS)),
        Stored(projector, f"{TOWER}projector0"),
    )
    fixed = {"mm_video_tower": None, "mm_use_im_start_end": False, **(fixed or {})}
    return Family(model_type, spec, weights, {}, f"{root}.", UNUSED, fixed, config)


def without_padding_ids(weights: Weights, tokens: int) -> Weights:
    """MoE-LLaVA cuts its head to the tokenizer's size. A bias that rules out the other rows has the same effect."""
    spec = weights.spec
    bias = np.where(np.arange(spec.vocab_size) < tokens, 0, _NEVER).astype(FLOAT32)
    tensors = {**weights.tensors, Key("head", part="bias"): Tensor.of(bias)}
    return Weights(replace(spec, biases=spec.biases | {"head"}), tensors)


def _layers(dense: Sequence[Layer], moe: Mapping[str, Any]) -> tuple[Layer, ...]:
    if moe.get("use_residual"):
        raise CheckpointError("DeepSpeed's Residual MoE (moe.use_residual) is not implemented")
    places, counts, top_k = moe.get("moe_layers_idx"), moe.get("num_experts"), moe.get("top_k_experts", 2)
    if not isinstance(places, list) or not isinstance(counts, list) or len(counts) not in (1, len(places)):
        raise CheckpointError("moe.moe_layers_idx must list the layers with experts, and moe.num_experts their counts")
    check_integer("moe.top_k_experts", top_k, 1)
    layers = list(dense)
    for place, count in zip(places, counts * len(places), strict=False):
        check_integer("each of moe.moe_layers_idx", place, 0, len(layers) - 1)
        check_integer("each of moe.num_experts", count, 1)
        # DeepSpeed's top-1 gate keeps the expert's probability. Its others divide by the sum over the chosen.
        router = Router(count, top_k, Weighting.ALL if top_k == 1 else Weighting.CHOSEN)
        layers[place] = replace(layers[place], router=router)
    return tuple(layers)


def _vision(config: Config, placeholder: int) -> Vision:
    projector = getattr(config, "image_projector_type", "linear")
    if not (match := re.fullmatch(r"linear|mlp([1-9])x_gelu", projector)):
        raise CheckpointError(f"image_projector_type={projector!r:.80} is not implemented; linear and mlpNx_gelu are")
    feature, aspect = getattr(config, "mm_vision_select_feature", "patch"), getattr(config, "image_aspect_ratio", None)
    check_choice("mm_vision_select_feature", feature, ["patch", "cls_patch"])
    check_choice("image_aspect_ratio", aspect, ["pad", "square", None])
    return vision_spec(
        config.vision_config,
        getattr(config, "image_processor", {}),
        feature_layer=config.mm_vision_select_layer,
        drops_first=feature == "patch",  # even from SigLIP, where it is a patch and not a class token
        pads=aspect == "pad",
        placeholder=placeholder,
        projector_depth=int(match[1] or 1),
    )
