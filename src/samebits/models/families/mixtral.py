"""Mixtral: Mistral with experts."""

from samebits.models.common import LLAMA_TRUNK, MIXTRAL_EXPERTS, layers_of, llama_like
from samebits.models.family import Config, Family
from samebits.models.tiny import TINY_LLAMA
from samebits.spec import Layer, ModelSpec, Router


def _spec(config: Config) -> ModelSpec:
    layer = Layer(config.intermediate_size, Router(config.num_local_experts, config.num_experts_per_tok))
    return llama_like(config, layers=layers_of(config, layer, config.sliding_window))


_TINY = {**TINY_LLAMA, "intermediate_size": 40, "num_local_experts": 5}

FAMILY = Family(
    "mixtral",
    _spec,
    (*LLAMA_TRUNK, *MIXTRAL_EXPERTS),
    tiny={
        "plain": _TINY,
        "window": {**_TINY, "sliding_window": 64, "head_dim": 12, "rope_scaling": {"type": "dynamic", "factor": 4.0}},
    },
)
