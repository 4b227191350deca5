"""OLMoE: many small experts, and a norm of all query heads together and of all key heads together."""

from samebits.models.common import HEAD_NORMS, LLAMA_TRUNK, QWEN_EXPERTS, layers_of, llama_like, roles_if, top_k_router
from samebits.models.family import Config, Family
from samebits.models.tiny import TINY_LLAMA
from samebits.spec import HeadNorm, Layer, ModelSpec


def _spec(config: Config) -> ModelSpec:
    return llama_like(
        config,
        layers=layers_of(config, Layer(config.intermediate_size, top_k_router(config))),
        head_norm=HeadNorm(whole=True),
        biases=roles_if(config.attention_bias, "q k v o"),
    )


FAMILY = Family(
    "olmoe",
    _spec,
    (*LLAMA_TRUNK, *HEAD_NORMS, *QWEN_EXPERTS),
    tiny={"plain": {**TINY_LLAMA, "intermediate_size": 24, "num_experts": 11, "num_experts_per_tok": 4}},
    fixed={"clip_qkv": None},
)
