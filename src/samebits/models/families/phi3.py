"""Phi-3, 3.5, 4 and 4-mini: Mistral with fused projections and LongRoPE."""

from samebits.models.common import LAYER, LLAMA_FRAME, layers_of, llama_like
from samebits.models.family import Config, Family, Stored
from samebits.models.tiny import TINY_LLAMA, tiny_longrope
from samebits.spec import Layer, ModelSpec


def _spec(config: Config) -> ModelSpec:
    layers = layers_of(config, Layer(config.intermediate_size), config.sliding_window)
    return llama_like(config, partial_rotary=True, layers=layers)


FAMILY = Family(
    "phi3",
    _spec,
    (
        *LLAMA_FRAME,
        Stored(f"{LAYER}.self_attn.qkv_proj", "q k v"),
        Stored(f"{LAYER}.mlp.gate_up_proj", "gate up"),
        Stored(f"{LAYER}.mlp.down_proj", "down"),
    ),
    tiny={
        "window": {**TINY_LLAMA, "sliding_window": 127},
        "longrope": {**TINY_LLAMA, "original_max_position_embeddings": 150, "rope_scaling": tiny_longrope(6)},
        "mini4": {
            **TINY_LLAMA,
            "hidden_size": 96,
            "partial_rotary_factor": 0.75,
            "tie_word_embeddings": True,
            "sliding_window": 100,
            "original_max_position_embeddings": 128,
            "rope_scaling": tiny_longrope(6),
        },
    },
)
