"""Config spellings and tensor names of CLIP and SigLIP towers, and of their image processors."""

import math
from collections.abc import Mapping
from typing import Any

from samebits.errors import CheckpointError, check_integer, check_number
from samebits.models.common import activation_named
from samebits.models.family import Stored, transformers_config
from samebits.models.manifest import TOWER
from samebits.spec import Activation, Framing, Layer, Learned, ModelSpec, Vision

UNUSED = r".*rotary_emb\.inv_freq|.*tower\.(vision_model\.)?(post_layernorm\..*|head\..*|embeddings\.position_ids)"

_CLIP_COLOURS = {
    "image_mean": (0.48145466, 0.4578275, 0.40821073),
    "image_std": (0.26862954, 0.26130258, 0.27577711),
}
_SIGLIP_COLOURS = {"image_mean": (0.5,) * 3, "image_std": (0.5,) * 3}
_FIXED = {"do_resize": True, "do_rescale": True, "do_normalize": True, "rescale_factor": 1 / 255}
_FILTERS = {0: "nearest", 2: "bilinear", 3: "bicubic"}  # Pillow's Lanczos and Hamming filters call libm


def tower_weights(root: str) -> tuple[Stored, ...]:
    layer = f"{root}.encoder.layers.{{layer}}"
    modules = {
        f"{root}.embeddings.patch_embedding": "patches",
        f"{root}.embeddings.position_embedding": "positions",
        f"{root}.pre_layrnorm": "first_norm",
        f"{layer}.layer_norm1": "attention_norm",
        **{f"{layer}.self_attn.{role}_proj": role for role in "qkv"},
        f"{layer}.self_attn.out_proj": "o",
        f"{layer}.layer_norm2": "mlp_norm",
        f"{layer}.mlp.fc1": "up",
        f"{layer}.mlp.fc2": "down",
    }
    class_row = Stored(f"{root}.embeddings.class_embedding", f"{TOWER}class", bare=True)
    return (class_row, *(Stored(name, TOWER + role) for name, role in modules.items()))


def vision_spec(
    tower: Mapping[str, Any],
    processor: Mapping[str, Any],
    *,
    feature_layer: Any,
    drops_first: bool,
    pads: bool,
    placeholder: int,
    projector_depth: int = 2,
    projector_activation: Activation = Activation.GELU,
    projector_bias: bool = True,
) -> Vision:
    """`feature_layer` indexes the encoder's input and then each layer's output."""
    kind = str(tower.get("model_type")).removesuffix("_vision_model")
    if kind not in ("clip", "siglip"):
        raise CheckpointError(
            f"the image tower {tower.get('model_type')!r:.80} is not implemented; CLIP and SigLIP are"
        )
    config, is_clip = transformers_config({**tower, "model_type": f"{kind}_vision_model"}), kind == "clip"
    width, heads, depth = config.hidden_size, config.num_attention_heads, config.num_hidden_layers
    check_integer("the tower's num_hidden_layers", depth, 1, 1024)
    check_integer("the tower's hidden_size", width, 1, 2**16)
    check_integer("the tower's intermediate_size", config.intermediate_size, 1, 2**20)
    check_integer("the tower's num_attention_heads", heads, 1, width)
    check_integer("the tower's num_channels", config.num_channels, 3, 3)
    check_integer("the tower's image_size", config.image_size, 2, 4096)
    check_integer("the tower's patch_size", config.patch_size, 1, config.image_size // 2)
    check_number("the tower's layer_norm_eps", config.layer_norm_eps, 0, 1)
    check_integer("the tower's feature layer", feature_layer, -depth - 1, depth)
    length = (config.image_size // config.patch_size) ** 2 + is_clip
    encoder = ModelSpec(
        vocab_size=0,
        hidden_size=width,
        heads=heads,
        kv_heads=heads,
        head_size=width // heads,
        layers=(Layer(config.intermediate_size),) * depth,
        positions=Learned(length),
        max_length=length,
        attention_scale=1 / math.sqrt(width // heads),
        norm_eps=config.layer_norm_eps,
        centered_norm=True,
        activation=activation_named("the tower's hidden_act", config.hidden_act),
        gated=False,
        biases=frozenset({"attention_norm", "q", "k", "v", "o", "mlp_norm", "up", "down"})
        | {"first_norm" if is_clip else "patches"}
        | {f"projector{n}" for n in range(projector_depth * projector_bias)},
    )
    settings = (_CLIP_COLOURS if is_clip else _SIGLIP_COLOURS) | {k: v for k, v in processor.items() if v is not None}
    mean, std = _colour(settings, "image_mean"), _colour(settings, "image_std")
    pads = pads or (settings.get("do_pad", False) and "Llava" in settings.get("image_processor_type", ""))
    fill = tuple(int(255 * value) for value in mean) if pads else None
    return Vision(
        encoder=encoder,
        framing=_framing(settings, config.image_size, is_clip, fill),
        mean=mean,
        std=std,
        patch_size=config.patch_size,
        class_token=is_clip,
        depth=feature_layer % (depth + 1),
        rows=length - drops_first,
        projector_depth=projector_depth,
        projector_activation=projector_activation,
        placeholder=placeholder,
    )


def _colour(settings: Mapping[str, Any], option: str) -> tuple[float, ...]:
    values = settings[option] if isinstance(settings[option], list | tuple) else [settings[option]] * 3
    if len(values) != 3:
        raise CheckpointError(f"the image processor's {option} must have three numbers")
    for value in values:
        check_number(f"the image processor's {option}", value, 0, 1, above_low=option == "image_std")
    return tuple(map(float, values))


def _framing(settings: Mapping[str, Any], size: int, is_clip: bool, fill: tuple[int, ...] | None) -> Framing:
    for option, value in _FIXED.items():
        if settings.get(option, value) != value:
            raise CheckpointError(f"the image processor's {option}={settings[option]!r:.80} is not implemented")
    if (resample := settings.get("resample", 3)) not in _FILTERS:
        raise CheckpointError(f"resample={resample!r:.80} is not implemented; {', '.join(_FILTERS.values())} are")
    square = {"height": size, "width": size}
    resized = settings.get("size", size)
    if isinstance(resized, int):
        resized = {"shortest_edge": resized} if is_clip else {"height": resized, "width": resized}
    crops, crop = settings.get("do_center_crop", is_clip), settings.get("crop_size", size)
    if not crops or crop in (size, square):
        if resized == square:
            return Framing(size, None, resample, fill)
        if crops and resized.keys() == {"shortest_edge"} and size <= resized["shortest_edge"] <= 2 * size:
            return Framing(size, int(resized["shortest_edge"]), resample, fill)
    raise CheckpointError(f"the image processor's size and crop_size do not give the tower's {size} x {size} pixels")
