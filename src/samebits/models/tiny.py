"""Parts of the small configs that families give the test suites."""

from typing import Any

TINY_LLAMA = {  # no size is a multiple of a tile; a head has 12 channels
    "vocab_size": 203,
    "hidden_size": 72,
    "intermediate_size": 100,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "max_position_embeddings": 1024,
}
TINY_GRANITE = {
    **TINY_LLAMA,
    "attention_multiplier": 0.3,
    "embedding_multiplier": 3.0,
    "residual_multiplier": 0.7,
    "logits_scaling": 1.5,
}


def tiny_longrope(frequencies: int) -> dict[str, Any]:
    short, long = ([1 + step * i for i in range(frequencies)] for step in (0.3, 2.5))
    return {"type": "longrope", "short_factor": short, "long_factor": long}
