"""Qwen3: Llama with a norm of each query and key head, and a window in some layers."""

from samebits.models.common import HEAD_NORMS, LLAMA_MLP, LLAMA_TRUNK, layers_of, llama_like, roles_if, with_windows
from samebits.models.family import Config, Family
from samebits.models.tiny import TINY_LLAMA
from samebits.spec import HeadNorm, Layer, ModelSpec


def _spec(config: Config) -> ModelSpec:
    return llama_like(
        config,
        layers=with_windows(config, layers_of(config, Layer(config.intermediate_size))),
        head_norm=HeadNorm(),
        biases=roles_if(config.attention_bias, "q k v o"),
    )


_WINDOW = {"use_sliding_window": True, "sliding_window": 33, "max_window_layers": 0}

FAMILY = Family(
    "qwen3",
    _spec,
    (*LLAMA_TRUNK, *LLAMA_MLP, *HEAD_NORMS),
    tiny={
        "plain": {**TINY_LLAMA, "head_dim": 20},
        "window": {**TINY_LLAMA, "head_dim": 8, "attention_bias": True, **_WINDOW},
    },
)
