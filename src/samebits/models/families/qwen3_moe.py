"""Qwen3-MoE: Qwen3 with experts, and one window for all layers."""

from dataclasses import replace

from samebits.models.common import (
    HEAD_NORMS,
    LLAMA_MLP,
    LLAMA_TRUNK,
    QWEN_EXPERTS,
    llama_like,
    qwen_moe_layers,
    roles_if,
)
from samebits.models.family import Config, Family
from samebits.models.tiny import TINY_LLAMA
from samebits.spec import HeadNorm, ModelSpec


def _spec(config: Config) -> ModelSpec:
    return llama_like(
        config,
        layers=tuple(replace(layer, window=config.sliding_window) for layer in qwen_moe_layers(config)),
        head_norm=HeadNorm(),
        biases=roles_if(config.attention_bias, "q k v o"),
    )


_TINY = {**TINY_LLAMA, "head_dim": 16, "num_experts": 18, "num_experts_per_tok": 4, "moe_intermediate_size": 24}

FAMILY = Family(
    "qwen3_moe",
    _spec,
    (*LLAMA_TRUNK, *LLAMA_MLP, *HEAD_NORMS, *QWEN_EXPERTS),
    tiny={
        "plain": {**_TINY, "norm_topk_prob": True},
        "mixed": {**_TINY, "mlp_only_layers": [1], "use_sliding_window": True, "sliding_window": 63},
    },
)
