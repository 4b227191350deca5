"""Config spellings and tensor names that many families share."""

import math
from typing import Any

from samebits.errors import CheckpointError
from samebits.models.family import Config, Stored
from samebits.models.rotary import rotary_from_config
from samebits.spec import Activation, Layer, ModelSpec

_ACTIVATIONS = {
    "silu": Activation.SILU,
    "swish": Activation.SILU,
    "gelu": Activation.GELU,
    "gelu_new": Activation.GELU_TANH,
    "gelu_fast": Activation.GELU_TANH,
    "gelu_accurate": Activation.GELU_TANH,
    "gelu_pytorch_tanh": Activation.GELU_TANH,
    "quick_gelu": Activation.QUICK_GELU,
    "relu": Activation.RELU,
}

LLAMA_TRUNK = (
    Stored("model.embed_tokens", "embedding"),
    Stored("model.layers.{layer}.input_layernorm", "attention_norm"),
    *(Stored(f"model.layers.{{layer}}.self_attn.{role}_proj", role) for role in "qkvo"),
    Stored("model.layers.{layer}.post_attention_layernorm", "mlp_norm"),
    Stored("model.norm", "final_norm"),
    Stored("lm_head", "head"),
)
LLAMA_MLP = tuple(Stored(f"model.layers.{{layer}}.mlp.{role}_proj", role) for role in ("gate", "up", "down"))

TINY_LLAMA = {  # no size is a multiple of a tile
    "vocab_size": 203,
    "hidden_size": 72,
    "intermediate_size": 100,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "max_position_embeddings": 1024,
}


def activation_named(option: str, name: str) -> Activation:
    if name not in _ACTIVATIONS:
        raise CheckpointError(f"{option}={name!r} is not implemented; the choices are {', '.join(_ACTIVATIONS)}")
    return _ACTIVATIONS[name]


def roles_if(present: bool, roles: str) -> frozenset[str]:
    return frozenset(roles.split() if present else ())


def llama_like(config: Config, **differences: Any) -> ModelSpec:
    """The spec of a config that uses Llama's names, with some fields replaced."""
    head_size = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    fields = {
        "vocab_size": lambda: config.vocab_size,
        "hidden_size": lambda: config.hidden_size,
        "heads": lambda: config.num_attention_heads,
        "kv_heads": lambda: config.num_key_value_heads or config.num_attention_heads,
        "head_size": lambda: head_size,
        "layers": lambda: (Layer(config.intermediate_size),) * config.num_hidden_layers,
        "positions": lambda: rotary_from_config(config, head_size),
        "max_length": lambda: config.max_position_embeddings,
        "attention_scale": lambda: 1 / math.sqrt(head_size),
        "norm_eps": lambda: config.rms_norm_eps,
        "activation": lambda: activation_named("hidden_act", config.hidden_act),
        "tied_head": lambda: config.tie_word_embeddings,
    }
    return ModelSpec(**{name: read() for name, read in fields.items() if name not in differences}, **differences)
