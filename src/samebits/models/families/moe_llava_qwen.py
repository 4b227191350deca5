"""MoE-LLaVA on the first Qwen: Qwen2's arithmetic under other names."""

from collections.abc import Mapping
from types import SimpleNamespace
from typing import Any

from samebits.models.common import layers_of, llama_like
from samebits.models.family import Config, Stored
from samebits.models.moe_llava import moe_llava_family
from samebits.spec import Activation, Layer, ModelSpec

_LAYER = "transformer.h.{layer}"
_DEFAULTS = {
    "kv_channels": 128,
    "layer_norm_epsilon": 1e-6,
    "max_position_embeddings": 8192,
    "rotary_emb_base": 10000,
    "rotary_pct": 1.0,
    "use_dynamic_ntk": True,
    "use_logn_attn": True,
    "tie_word_embeddings": False,
    "eos_token_id": None,
}


def _config(raw: Mapping[str, Any]) -> Config:
    config = SimpleNamespace(**{**_DEFAULTS, **raw})
    config.head_dim = config.kv_channels
    config.rope_parameters = {"rope_theta": config.rotary_emb_base, "partial_rotary_factor": config.rotary_pct}
    return config


def _spec(config: Config) -> ModelSpec:
    scales_past_training = any([config.use_dynamic_ntk, config.use_logn_attn])  # so the context ends where it would
    return llama_like(
        config,
        partial_rotary=True,
        kv_heads=config.num_attention_heads,
        layers=layers_of(config, Layer(config.intermediate_size // 2)),
        max_length=config.seq_length if scales_past_training else config.max_position_embeddings,
        norm_eps=config.layer_norm_epsilon,
        activation=Activation.SILU,
        biases=frozenset("qkv"),
    )


FAMILY = moe_llava_family(
    "moe_llava_qwen",
    _spec,
    (
        Stored("transformer.wte", "embedding"),
        Stored(f"{_LAYER}.ln_1", "attention_norm"),
        Stored(f"{_LAYER}.attn.c_attn", "q k v"),
        Stored(f"{_LAYER}.attn.c_proj", "o"),
        Stored(f"{_LAYER}.ln_2", "mlp_norm"),
        Stored(f"{_LAYER}.mlp.w2", "gate"),
        Stored(f"{_LAYER}.mlp.w1", "up"),
        Stored(f"{_LAYER}.mlp.c_proj", "down"),
        Stored("transformer.ln_f", "final_norm"),
        Stored("lm_head", "head"),
    ),
    _config,
    root="transformer",
    fixed={"no_bias": True, "scale_attn_weights": True, "use_cache_quantization": False, "rope_scaling": None},
)
