"""Qwen1.5-MoE and Qwen2-MoE: routed experts beside a shared one, which has a gate of its own."""

from samebits.models.common import (
    LAYER,
    LLAMA_MLP,
    LLAMA_TRUNK,
    QWEN_EXPERTS,
    llama_like,
    qwen_moe_layers,
    roles_if,
    with_windows,
)
from samebits.models.family import Config, Family, Stored
from samebits.models.tiny import TINY_LLAMA
from samebits.spec import ModelSpec


def _spec(config: Config) -> ModelSpec:
    layers = with_windows(config, qwen_moe_layers(config, config.shared_expert_intermediate_size))
    return llama_like(config, layers=layers, biases=roles_if(config.qkv_bias, "q k v"))


_TINY = {**TINY_LLAMA, "num_experts": 9, "moe_intermediate_size": 24, "shared_expert_intermediate_size": 52}
_WINDOW = {"use_sliding_window": True, "sliding_window": 65, "max_window_layers": 2}

FAMILY = Family(
    "qwen2_moe",
    _spec,
    (
        *LLAMA_TRUNK,
        *LLAMA_MLP,
        *QWEN_EXPERTS,
        *(Stored(f"{LAYER}.mlp.shared_expert.{role}_proj", f"shared_{role}") for role in ("gate", "up", "down")),
        Stored(f"{LAYER}.mlp.shared_expert_gate", "shared_weight"),
    ),
    tiny={
        "plain": _TINY,
        "mixed": {**_TINY, **_WINDOW, "decoder_sparse_step": 2, "norm_topk_prob": True, "qkv_bias": False},
    },
)
