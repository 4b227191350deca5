"""fairseq's transformer_lm, with the experts of its `moe` branch in every `moe_freq`-th layer."""

import math
from collections.abc import Mapping
from types import SimpleNamespace
from typing import Any

import numpy as np

from samebits import numerics
from samebits.errors import CheckpointError, check_integer, check_number
from samebits.models.common import activation_named
from samebits.models.family import Config, Family, Stored
from samebits.request import ExpertCapacity
from samebits.spec import Layer, Learned, ModelSpec, Router, Sinusoidal, Waves, Weighting

_PAD, _END = 1, 2  # in every fairseq dictionary
_FIRST_POSITION = _PAD + 1
_LAYER = "decoder.layers.{layer}"

_DEFAULTS = {  # older checkpoints lack newer options
    "decoder_layers": 6,
    "decoder_embed_dim": 512,
    "decoder_ffn_embed_dim": 2048,
    "decoder_attention_heads": 8,
    "decoder_input_dim": 0,
    "decoder_output_dim": 0,
    "decoder_learned_pos": False,
    "activation_fn": "relu",
    "no_scale_embedding": False,
    "share_decoder_input_output_embed": False,
    "max_target_positions": 1024,
    "moe_freq": 0,
    "decoder_moe_freq": 0,
    "moe_expert_count": 0,
    "moe_top1_expert": False,
    "moe_second_expert_policy": "sampling",
    "moe_normalize_gate_prob_before_dropping": False,
    "moe_batch_prioritized_routing": False,
    "use_moe_pad_mask": False,
    "alternate_decoder_ffn_embed_dim": 0,
    "eos_token_id": _END,
}


def expert_capacity(raw: Mapping[str, Any], fraction: float, rows: int, padded_to: int = 0) -> ExpertCapacity | None:
    """What moe_eval_capacity_token_fraction means for a block of this many rows, alone in its batch.

    `raw` is the checkpoint's config. A dense model has no capacity.
    """
    check_number("moe_eval_capacity_token_fraction", fraction, -1e6, 1e6)
    config, tokens = _config(raw), max(rows, padded_to)
    router = next(filter(None, (_layer(config, index).router for index in range(config.decoder_layers))), None)
    if router is None:
        return None
    slots = math.ceil(min(fraction, 1) * tokens) if fraction > 0 else router.top_k * -(-tokens // router.experts)
    return ExpertCapacity(slots, 0 if config.use_moe_pad_mask else tokens - rows, _PAD)


def _config(raw: Mapping[str, Any]) -> Config:
    return SimpleNamespace(**_DEFAULTS | {name: value for name, value in raw.items() if value is not None})


def _spec(config: Config) -> ModelSpec:
    width, heads = config.decoder_embed_dim, config.decoder_attention_heads
    check_integer("decoder_layers", config.decoder_layers, 1, 1024)
    check_integer("decoder_embed_dim", width, 4, 2**16)
    check_integer("decoder_attention_heads", heads, 1)
    for option in ("decoder_input_dim", "decoder_output_dim"):
        if getattr(config, option) not in (0, width):
            raise CheckpointError(f"{option}={getattr(config, option)!r}, not the width {width}, is not implemented")
    if width % heads:
        raise CheckpointError(f"a width of {width} cannot be cut into {heads} attention heads")
    length = config.max_target_positions
    return ModelSpec(
        vocab_size=config.vocab_size,
        hidden_size=width,
        heads=heads,
        kv_heads=heads,
        head_size=width // heads,
        layers=tuple(_layer(config, index) for index in range(config.decoder_layers)),
        positions=(
            Learned(length + _FIRST_POSITION, _FIRST_POSITION)
            if config.decoder_learned_pos
            else Sinusoidal(_waves(width // 2), _FIRST_POSITION)
        ),
        max_length=length,
        attention_scale=1 / math.sqrt(width // heads),
        norm_eps=1e-5,
        centered_norm=True,
        activation=activation_named("activation_fn", config.activation_fn),
        gated=False,
        biases=frozenset(
            {"attention_norm", "q", "k", "v", "o", "mlp_norm", "up", "down", "expert_up", "expert_down", "final_norm"}
        ),
        tied_head=bool(config.share_decoder_input_output_embed),
        embedding_scale=1.0 if config.no_scale_embedding else math.sqrt(width),
    )


def _layer(config: Config, index: int) -> Layer:
    period = max(config.moe_freq, config.decoder_moe_freq)
    if period <= 0 or (index + 1) % period:
        return Layer(config.decoder_ffn_embed_dim)
    if config.alternate_decoder_ffn_embed_dim > 0:  # the dense baseline of the same cost
        return Layer(config.alternate_decoder_ffn_embed_dim)
    return Layer(config.decoder_ffn_embed_dim, _router(config))


def _router(config: Config) -> Router:
    if config.moe_top1_expert:
        return Router(config.moe_expert_count, 1, Weighting.ALL)
    return Router(
        config.moe_expert_count,
        2,
        thinned=config.moe_second_expert_policy == "random",
        renormalized=not config.moe_normalize_gate_prob_before_dropping,
        prioritized=bool(config.moe_batch_prioritized_routing),
    )


def _waves(count: int) -> Waves:
    """Rounded to float32 at the same steps as in training."""
    exponents = np.arange(count, dtype=np.float32) * np.float32(-numerics.ln(10000) / (count - 1))
    return Waves(tuple(float(np.float32(numerics.exp(exponent))) for exponent in exponents.tolist()))


_TINY = {
    "vocab_size": 203,
    "decoder_embed_dim": 39,
    "decoder_ffn_embed_dim": 50,
    "decoder_attention_heads": 3,
    "decoder_layers": 2,
    "max_target_positions": 1024,
    "eos_token_id": -1,
}

FAMILY = Family(
    "fairseq",
    _spec,
    (
        Stored("decoder.embed_tokens", "embedding"),
        Stored("decoder.embed_positions", "positions"),
        Stored(f"{_LAYER}.self_attn_layer_norm", "attention_norm"),
        *(Stored(f"{_LAYER}.self_attn.{role}_proj", role) for role in "qkv"),
        Stored(f"{_LAYER}.self_attn.out_proj", "o"),
        Stored(f"{_LAYER}.final_layer_norm", "mlp_norm"),
        Stored(f"{_LAYER}.fc1", "up"),
        Stored(f"{_LAYER}.fc2", "down"),
        Stored(f"{_LAYER}.moe_layer.gate.wg", "router"),
        Stored(f"{_LAYER}.moe_layer.experts.{{expert}}.fc1", "expert_up"),
        Stored(f"{_LAYER}.moe_layer.experts.{{expert}}.fc2", "expert_down"),
        Stored("decoder.layer_norm", "final_norm"),
        Stored("decoder.output_projection", "head"),
    ),
    tiny={
        "top2": {
            **_TINY,
            "activation_fn": "gelu",
            "share_decoder_input_output_embed": True,
            "moe_freq": 2,
            "moe_expert_count": 8,
        },
    },
    prefix="decoder.",
    unused=r"version|embed_positions\._float_tensor",
    fixed={
        "no_decoder_final_norm": False,
        "no_token_positional_embeddings": False,
        "layernorm_embedding": False,
        "adaptive_input": False,
        "adaptive_softmax_cutoff": None,
        "base_layers": 0,
        "use_stable_embedding": False,
    },
    config=_config,
)
