"""Qwen1.5, 2 and 2.5: Llama with biased queries, keys and values, and a window in some layers."""

from samebits.models.common import LLAMA_MLP, LLAMA_TRUNK, layers_of, llama_like, with_windows
from samebits.models.family import Config, Family
from samebits.models.tiny import TINY_LLAMA
from samebits.spec import Layer, ModelSpec


def _spec(config: Config) -> ModelSpec:
    layers = with_windows(config, layers_of(config, Layer(config.intermediate_size)))
    return llama_like(config, layers=layers, biases=frozenset("qkv"))


_YARN = {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 256}

FAMILY = Family(
    "qwen2",
    _spec,
    (*LLAMA_TRUNK, *LLAMA_MLP),
    tiny={
        "yarn": {**TINY_LLAMA, "sliding_window": 20, "tie_word_embeddings": True, "rope_scaling": _YARN},
        "window": {**TINY_LLAMA, "use_sliding_window": True, "sliding_window": 50, "max_window_layers": 1},
    },
)
