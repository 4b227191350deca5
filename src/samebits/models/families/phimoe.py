"""Phi-3.5-MoE: Mixtral with LayerNorm, LongRoPE and the sparsemixer router."""

from samebits.models.common import LAYER, LLAMA_TRUNK, MIXTRAL_EXPERTS, layers_of, llama_like, roles_if
from samebits.models.family import Config, Family, Stored
from samebits.models.tiny import TINY_LLAMA, tiny_longrope
from samebits.spec import Layer, ModelSpec, Router, Weighting


def _spec(config: Config) -> ModelSpec:
    router = Router(config.num_local_experts, 2, Weighting.NEAR, margin=2 * config.router_jitter_noise)
    return llama_like(
        config,
        layers=layers_of(config, Layer(config.intermediate_size, router), config.sliding_window),
        centered_norm=True,
        biases=frozenset({"attention_norm", "mlp_norm", "final_norm"})
        | roles_if(config.attention_bias, "q k v o")
        | roles_if(config.lm_head_bias, "head"),
    )


_TINY = {**TINY_LLAMA, "intermediate_size": 40, "num_local_experts": 6, "rope_theta": 10000.0}
_SWITCH = {"original_max_position_embeddings": 140, "short_mscale": 1.1, "long_mscale": 1.25}

FAMILY = Family(
    "phimoe",
    _spec,
    (*LLAMA_TRUNK, *MIXTRAL_EXPERTS, Stored(f"{LAYER}.mlp.router", "router")),
    tiny={
        "plain": {**_TINY, "router_jitter_noise": 0.2},
        "longrope": {**_TINY, "attention_bias": True, "lm_head_bias": True, "rope_scaling": tiny_longrope(6) | _SWITCH},
    },
    fixed={"num_experts_per_tok": 2},
)
