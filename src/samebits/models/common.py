"""Config spellings and tensor names that many families share."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from samebits.errors import CheckpointError
from samebits.models.family import Config, Stored
from samebits.models.rotary import context_length, rotary_from_config
from samebits.spec import Activation, Layer, ModelSpec, Router, Weighting

_ACTIVATIONS = {
    "silu": Activation.SILU,
    "swish": Activation.SILU,
    "gelu": Activation.GELU,
    "gelu_new": Activation.GELU_TANH,
    "gelu_fast": Activation.GELU_TANH,
    "gelu_accurate": Activation.GELU_TANH,
    "gelu_pytorch_tanh": Activation.GELU_TANH,
    "quick_gelu": Activation.QUICK_GELU,
    "relu": Activation.RELU,
}

LAYER = "model.layers.{layer}"
LLAMA_FRAME = (
    Stored("model.embed_tokens", "embedding"),
    Stored(f"{LAYER}.input_layernorm", "attention_norm"),
    Stored(f"{LAYER}.self_attn.o_proj", "o"),
    Stored(f"{LAYER}.post_attention_layernorm", "mlp_norm"),
    Stored("model.norm", "final_norm"),
    Stored("lm_head", "head"),
)
LLAMA_QKV = tuple(Stored(f"{LAYER}.self_attn.{role}_proj", role) for role in "qkv")
LLAMA_TRUNK = (*LLAMA_FRAME, *LLAMA_QKV)
LLAMA_MLP = tuple(Stored(f"{LAYER}.mlp.{role}_proj", role) for role in ("gate", "up", "down"))
HEAD_NORMS = tuple(Stored(f"{LAYER}.self_attn.{role}", role) for role in ("q_norm", "k_norm"))


def stacked_experts(module: str) -> tuple[Stored, ...]:
    """As `transformers` holds them in memory."""
    return (
        Stored(f"{LAYER}.{module}.experts.gate_up_proj", "expert_gate expert_up", stacked=True, bare=True),
        Stored(f"{LAYER}.{module}.experts.down_proj", "expert_down", stacked=True, bare=True),
    )


def _experts(module: str, gate: str, up: str, down: str) -> tuple[Stored, ...]:
    names = {"expert_gate": gate, "expert_up": up, "expert_down": down}
    separate = (Stored(f"{LAYER}.{module}.experts.{{expert}}.{name}", role) for role, name in names.items())
    return (Stored(f"{LAYER}.{module}.gate", "router"), *separate, *stacked_experts(module))


MIXTRAL_EXPERTS = (*_experts("block_sparse_moe", "w1", "w3", "w2"), *_experts("mlp", "w1", "w3", "w2"))
QWEN_EXPERTS = _experts("mlp", "gate_proj", "up_proj", "down_proj")


def activation_named(option: str, name: str) -> Activation:
    if name not in _ACTIVATIONS:
        raise CheckpointError(f"{option}={name!r} is not implemented; the choices are {', '.join(_ACTIVATIONS)}")
    return _ACTIVATIONS[name]


def roles_if(present: bool, roles: str) -> frozenset[str]:
    return frozenset(roles.split() if present else ())


def layers_of(config: Config, layer: Layer, window: int | None = None) -> tuple[Layer, ...]:
    """The same layer throughout."""
    return (replace(layer, window=window),) * config.num_hidden_layers


def with_windows(config: Config, layers: Sequence[Layer]) -> tuple[Layer, ...]:
    """Gives the sliding window to the layers that `layer_types` picks."""
    kinds, window = config.layer_types, config.sliding_window
    if len(kinds) != len(layers):
        raise CheckpointError(f"layer_types has {len(kinds)} entries for {len(layers)} layers")
    if unknown := set(kinds) - {"full_attention", "sliding_attention"}:
        raise CheckpointError(f"the layer_types entry {min(unknown)!r} is not implemented")
    if "sliding_attention" in kinds and not window:
        raise CheckpointError("layer_types has sliding_attention, but sliding_window is unset or switched off")
    windows = (window if kind == "sliding_attention" else None for kind in kinds)
    return tuple(replace(layer, window=size) for layer, size in zip(layers, windows, strict=True))


def top_k_router(config: Config) -> Router:
    weighting = Weighting.CHOSEN if config.norm_topk_prob else Weighting.ALL
    return Router(config.num_experts, config.num_experts_per_tok, weighting)


def qwen_moe_layers(config: Config, shared_size: int = 0) -> list[Layer]:
    """Every `decoder_sparse_step`-th layer has experts, unless it is in `mlp_only_layers`."""
    dense, sparse = (
        Layer(config.intermediate_size),
        Layer(config.moe_intermediate_size, top_k_router(config), shared_size),
    )
    return [
        dense if index in config.mlp_only_layers or (index + 1) % config.decoder_sparse_step else sparse
        for index in range(config.num_hidden_layers)
    ]


def granite_scales(config: Config) -> dict[str, Any]:
    return {
        "attention_scale": config.attention_multiplier,
        "embedding_scale": config.embedding_multiplier,
        "residual_scale": config.residual_multiplier,
        "logit_scale": 1 / config.logits_scaling,
    }


def llama_like(config: Config, partial_rotary: bool = False, **differences: Any) -> ModelSpec:
    """The spec of a config that uses Llama's names, with some fields replaced."""
    head_size = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    fields = {
        "vocab_size": lambda: config.vocab_size,
        "hidden_size": lambda: config.hidden_size,
        "heads": lambda: config.num_attention_heads,
        "kv_heads": lambda: config.num_key_value_heads or config.num_attention_heads,
        "head_size": lambda: head_size,
        "layers": lambda: layers_of(config, Layer(config.intermediate_size)),
        "positions": lambda: rotary_from_config(config, head_size, partial_rotary),
        "max_length": lambda: context_length(config),
        "attention_scale": lambda: 1 / math.sqrt(head_size),
        "norm_eps": lambda: config.rms_norm_eps,
        "activation": lambda: activation_named("hidden_act", config.hidden_act),
        "tied_head": lambda: config.tie_word_embeddings,
    }
    return ModelSpec(**{name: read() for name, read in fields.items() if name not in differences}, **differences)
