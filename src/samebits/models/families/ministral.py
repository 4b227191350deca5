"""Ministral: the name under which `transformers` saves a Mistral that has layer_types."""

from dataclasses import replace

from samebits.models.families import mistral

_TINY = mistral.FAMILY.tiny["window"]

FAMILY = replace(
    mistral.FAMILY,
    model_type="ministral",
    tiny={"mixed": {**_TINY, "layer_types": ["full_attention", "sliding_attention"]}, "window": _TINY},
)
