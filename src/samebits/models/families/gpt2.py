"""GPT-2: learned positions, LayerNorm, and matrices stored transposed."""

import math

from samebits.models.common import activation_named
from samebits.models.family import Config, Family, Stored
from samebits.spec import Layer, Learned, ModelSpec


def _spec(config: Config) -> ModelSpec:
    head_size = config.n_embd // config.n_head
    return ModelSpec(
        vocab_size=config.vocab_size,
        hidden_size=config.n_embd,
        heads=config.n_head,
        kv_heads=config.n_head,
        head_size=head_size,
        layers=(Layer(config.n_inner or 4 * config.n_embd),) * config.n_layer,
        positions=Learned(config.n_positions),
        max_length=config.n_positions,
        attention_scale=1 / math.sqrt(head_size) if config.scale_attn_weights else 1.0,
        norm_eps=config.layer_norm_epsilon,
        centered_norm=True,
        activation=activation_named("activation_function", config.activation_function),
        gated=False,
        biases=frozenset({"attention_norm", "q", "k", "v", "o", "mlp_norm", "up", "down", "final_norm"}),
        tied_head=config.tie_word_embeddings,
    )


FAMILY = Family(
    "gpt2",
    _spec,
    (
        Stored("transformer.wte", "embedding"),
        Stored("transformer.wpe", "positions"),
        Stored("transformer.h.{layer}.ln_1", "attention_norm"),
        Stored("transformer.h.{layer}.attn.c_attn", "q k v", transposed=True),
        Stored("transformer.h.{layer}.attn.c_proj", "o", transposed=True),
        Stored("transformer.h.{layer}.ln_2", "mlp_norm"),
        Stored("transformer.h.{layer}.mlp.c_fc", "up", transposed=True),
        Stored("transformer.h.{layer}.mlp.c_proj", "down", transposed=True),
        Stored("transformer.ln_f", "final_norm"),
        Stored("lm_head", "head"),
    ),
    tiny={"plain": {"vocab_size": 203, "n_embd": 39, "n_head": 3, "n_layer": 2, "n_positions": 1024}},
    prefix="transformer.",
    unused=r"h\.\d+\.attn\.(masked_)?bias",
    fixed={"scale_attn_by_inverse_layer_idx": False, "add_cross_attention": False},
)
