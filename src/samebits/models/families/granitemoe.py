"""Granite MoE: Llama with experts and four multipliers."""

from samebits.models.common import LLAMA_TRUNK, TINY_LLAMA, llama_like, roles_if
from samebits.models.family import Config, Family, Stored
from samebits.spec import Layer, ModelSpec, Router

_MOE = "model.layers.{layer}.block_sparse_moe"


def _spec(config: Config) -> ModelSpec:
    router = Router(config.num_local_experts, config.num_experts_per_tok)
    return llama_like(
        config,
        layers=(Layer(config.intermediate_size, router),) * config.num_hidden_layers,
        biases=roles_if(config.attention_bias, "q k v o"),
        attention_scale=config.attention_multiplier,
        embedding_scale=config.embedding_multiplier,
        residual_scale=config.residual_multiplier,
        logit_scale=1 / config.logits_scaling,
    )


FAMILY = Family(
    "granitemoe",
    _spec,
    (
        *LLAMA_TRUNK,
        Stored(f"{_MOE}.router.layer", "router"),
        Stored(f"{_MOE}.input_linear", "expert_gate expert_up", stacked=True),
        Stored(f"{_MOE}.output_linear", "expert_down", stacked=True),
        Stored(f"{_MOE}.router", "router"),
        Stored(f"{_MOE}.experts.gate_up_proj", "expert_gate expert_up", stacked=True, bare=True),
        Stored(f"{_MOE}.experts.down_proj", "expert_down", stacked=True, bare=True),
    ),
    tiny={
        "plain": {
            **TINY_LLAMA,
            "intermediate_size": 40,
            "num_local_experts": 7,
            "num_experts_per_tok": 3,
            "attention_multiplier": 0.3,
            "embedding_multiplier": 3.0,
            "residual_multiplier": 0.7,
            "logits_scaling": 1.5,
        }
    },
)
