"""Dense Granite: Llama with four multipliers."""

from samebits.models.common import LLAMA_MLP, LLAMA_TRUNK, granite_scales, llama_like, roles_if
from samebits.models.family import Config, Family
from samebits.models.tiny import TINY_GRANITE
from samebits.spec import ModelSpec


def _spec(config: Config) -> ModelSpec:
    biases = roles_if(config.attention_bias, "q k v o") | roles_if(config.mlp_bias, "gate up down")
    return llama_like(config, biases=biases, **granite_scales(config))


FAMILY = Family(
    "granite",
    _spec,
    (*LLAMA_TRUNK, *LLAMA_MLP),
    tiny={"plain": {**TINY_GRANITE, "mlp_bias": True, "rope_scaling": {"type": "linear", "factor": 2.5}}},
)
