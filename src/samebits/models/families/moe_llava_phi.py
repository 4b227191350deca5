"""MoE-LLaVA on Phi-2. Unlike Phi-2's, its head has no bias."""

from collections.abc import Mapping
from typing import Any

from samebits.models.families import phi
from samebits.models.family import Config, transformers_config
from samebits.models.moe_llava import moe_llava_family


def _config(raw: Mapping[str, Any]) -> Config:
    return transformers_config({"eos_token_id": None, **raw, "model_type": "phi"})


FAMILY = moe_llava_family("moe_llava_phi", phi.FAMILY.spec, phi.FAMILY.weights, _config)
