"""MoE-LLaVA on StableLM 2, whose config has the names from before `transformers` took the family in."""

from collections.abc import Mapping
from typing import Any

from samebits.models.families import stablelm
from samebits.models.family import Config, transformers_config
from samebits.models.moe_llava import moe_llava_family

_NEWER_NAMES = {"rope_pct": "partial_rotary_factor", "norm_eps": "layer_norm_eps"}


def _config(raw: Mapping[str, Any]) -> Config:
    options = {_NEWER_NAMES.get(name, name): value for name, value in raw.items()}
    return transformers_config({"use_qkv_bias": True, "eos_token_id": None, **options, "model_type": "stablelm"})


FAMILY = moe_llava_family("moe_llava_stablelm", stablelm.FAMILY.spec, stablelm.FAMILY.weights, _config)
