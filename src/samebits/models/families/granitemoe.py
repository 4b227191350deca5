"""Granite MoE: Llama with experts and four multipliers."""

from samebits.models.common import LAYER, LLAMA_TRUNK, granite_scales, layers_of, llama_like, roles_if, stacked_experts
from samebits.models.family import Config, Family, Stored
from samebits.models.tiny import TINY_GRANITE
from samebits.spec import Layer, ModelSpec, Router


def _spec(config: Config) -> ModelSpec:
    router = Router(config.num_local_experts, config.num_experts_per_tok)
    return llama_like(
        config,
        layers=layers_of(config, Layer(config.intermediate_size, router)),
        biases=roles_if(config.attention_bias, "q k v o"),
        **granite_scales(config),
    )


FAMILY = Family(
    "granitemoe",
    _spec,
    (
        *LLAMA_TRUNK,
        Stored(f"{LAYER}.block_sparse_moe.router.layer", "router"),
        Stored(f"{LAYER}.block_sparse_moe.input_linear", "expert_gate expert_up", stacked=True),
        Stored(f"{LAYER}.block_sparse_moe.output_linear", "expert_down", stacked=True),
        Stored(f"{LAYER}.block_sparse_moe.router", "router"),
        *stacked_experts("block_sparse_moe"),
    ),
    tiny={"plain": {**TINY_GRANITE, "intermediate_size": 40, "num_local_experts": 7, "num_experts_per_tok": 3}},
)
