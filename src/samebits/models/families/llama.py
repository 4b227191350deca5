"""Llama, and the many models that use its layout, such as SmolLM2."""

from samebits.models.common import LLAMA_MLP, LLAMA_TRUNK, TINY_LLAMA, llama_like, roles_if
from samebits.models.family import Config, Family
from samebits.spec import ModelSpec


def _spec(config: Config) -> ModelSpec:
    biases = roles_if(config.attention_bias, "q k v o") | roles_if(config.mlp_bias, "gate up down")
    return llama_like(config, biases=biases)


FAMILY = Family(
    "llama",
    _spec,
    (*LLAMA_TRUNK, *LLAMA_MLP),
    tiny={
        "plain": TINY_LLAMA,
        "biased": {**TINY_LLAMA, "attention_bias": True, "mlp_bias": True, "head_dim": 20, "tie_word_embeddings": True},
    },
)
