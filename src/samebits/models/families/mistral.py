"""Mistral: Llama with a sliding window, in every layer or, as in Ministral, in those that layer_types picks."""

from samebits.models.common import LLAMA_MLP, LLAMA_TRUNK, layers_of, llama_like, with_windows
from samebits.models.family import Config, Family
from samebits.models.tiny import TINY_LLAMA
from samebits.spec import Layer, ModelSpec


def _spec(config: Config) -> ModelSpec:
    layers = layers_of(config, Layer(config.intermediate_size), config.sliding_window)
    return llama_like(config, layers=with_windows(config, layers) if getattr(config, "layer_types", None) else layers)


FAMILY = Family(
    "mistral",
    _spec,
    (*LLAMA_TRUNK, *LLAMA_MLP),
    tiny={"window": {**TINY_LLAMA, "sliding_window": 70, "head_dim": 16}},
)
