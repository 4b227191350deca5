"""StableLM: Llama with LayerNorm and partly rotated heads. The 12B model has a parallel block and head norms."""

from samebits.models.common import LAYER, LLAMA_MLP, LLAMA_TRUNK, llama_like, roles_if
from samebits.models.family import Config, Family, Stored
from samebits.models.tiny import TINY_LLAMA
from samebits.spec import HeadNorm, ModelSpec


def _spec(config: Config) -> ModelSpec:
    return llama_like(
        config,
        partial_rotary=True,
        norm_eps=config.layer_norm_eps,
        centered_norm=True,
        head_norm=HeadNorm(per_head_weights=True) if config.qk_layernorm else None,
        parallel_block=config.use_parallel_residual,
        biases=frozenset({"attention_norm", "mlp_norm", "final_norm"}) | roles_if(config.use_qkv_bias, "q k v"),
    )


FAMILY = Family(
    "stablelm",
    _spec,
    (
        *LLAMA_TRUNK,
        *LLAMA_MLP,
        Stored(f"{LAYER}.self_attn.q_layernorm.norms.{{head}}", "q_norm"),
        Stored(f"{LAYER}.self_attn.k_layernorm.norms.{{head}}", "k_norm"),
    ),
    tiny={
        "plain": {**TINY_LLAMA, "hidden_size": 96, "use_qkv_bias": True},
        "parallel": {**TINY_LLAMA, "partial_rotary_factor": 0.5, "qk_layernorm": True, "use_parallel_residual": True},
    },
)
