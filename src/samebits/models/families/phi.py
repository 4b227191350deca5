"""Phi-1, 1.5 and 2: attention and feed-forward side by side, biases everywhere, and partly rotated heads."""

from samebits.models.common import LAYER, LLAMA_QKV, llama_like, roles_if
from samebits.models.family import Config, Family, Stored
from samebits.models.tiny import TINY_LLAMA
from samebits.spec import HeadNorm, ModelSpec


def _spec(config: Config) -> ModelSpec:
    return llama_like(
        config,
        partial_rotary=True,
        norm_eps=config.layer_norm_eps,
        centered_norm=True,
        head_norm=HeadNorm() if config.qk_layernorm else None,
        gated=False,
        parallel_block=True,
        biases=frozenset({"attention_norm", "q", "k", "v", "o", "up", "down", "final_norm", "head"})
        | roles_if(config.qk_layernorm, "q_norm k_norm"),
    )


FAMILY = Family(
    "phi",
    _spec,
    (
        Stored("model.embed_tokens", "embedding"),
        Stored(f"{LAYER}.input_layernorm", "attention_norm"),
        *LLAMA_QKV,
        Stored(f"{LAYER}.self_attn.q_layernorm", "q_norm"),
        Stored(f"{LAYER}.self_attn.k_layernorm", "k_norm"),
        Stored(f"{LAYER}.self_attn.dense", "o"),
        Stored(f"{LAYER}.mlp.fc1", "up"),
        Stored(f"{LAYER}.mlp.fc2", "down"),
        Stored("model.final_layernorm", "final_norm"),
        Stored("lm_head", "head"),
    ),
    tiny={
        "plain": {**TINY_LLAMA, "num_key_value_heads": None},
        "normed": {**TINY_LLAMA, "qk_layernorm": True, "partial_rotary_factor": 0.4, "tie_word_embeddings": True},
    },
)
