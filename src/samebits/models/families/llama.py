"""Llama, and the many models that use its layout, such as SmolLM2."""

from samebits.models.common import LLAMA_MLP, LLAMA_TRUNK, llama_like, roles_if
from samebits.models.family import Config, Family
from samebits.models.tiny import TINY_LLAMA
from samebits.spec import ModelSpec


def _spec(config: Config) -> ModelSpec:
    biases = roles_if(config.attention_bias, "q k v o") | roles_if(config.mlp_bias, "gate up down")
    return llama_like(config, biases=biases)


_LLAMA3 = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 128}

FAMILY = Family(
    "llama",
    _spec,
    (*LLAMA_TRUNK, *LLAMA_MLP),
    tiny={
        "plain": TINY_LLAMA,
        "biased": {**TINY_LLAMA, "attention_bias": True, "mlp_bias": True, "head_dim": 20, "tie_word_embeddings": True},
        "llama3": {**TINY_LLAMA, "rope_theta": 500.0, "rope_scaling": {"rope_type": "llama3", **_LLAMA3}},
    },
)
