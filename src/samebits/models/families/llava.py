"""LLaVA as `transformers` saves it: a tower and a two-layer projector before another family's language model."""

from collections.abc import Mapping
from dataclasses import replace
from types import SimpleNamespace
from typing import Any

from samebits.checkpoints.source import Checkpoint, StoredTensors
from samebits.errors import CheckpointError, check_integer
from samebits.models.common import activation_named
from samebits.models.description import describe
from samebits.models.families import granite, llama, ministral, mistral, mixtral, phi, phi3, qwen2, qwen3, stablelm
from samebits.models.family import Config, Family, Stored, transformers_config
from samebits.models.manifest import TOWER
from samebits.models.tower_config import UNUSED, tower_weights, vision_spec
from samebits.spec import ModelSpec

_TEXT = {
    module.FAMILY.model_type: module.FAMILY
    for module in (llama, granite, ministral, mistral, mixtral, phi, phi3, qwen2, qwen3, stablelm)
}


def _config(raw: Mapping[str, Any]) -> Config:
    """The language model's config, with its spec and the tower's as `whole_spec`."""
    text = {"model_type": "llama", **(raw.get("text_config") or {})}
    if text["model_type"] not in _TEXT:
        raise CheckpointError(f"LLaVA on {text['model_type']!r:.80} is not implemented; it runs on {', '.join(_TEXT)}")
    described = describe(Checkpoint("text_config", text, lambda: StoredTensors({})))
    own = {name: value for name, value in raw.items() if name not in ("text_config", "vision_config")}
    config, spec = transformers_config(own), described.spec
    check_integer("image_token_index", config.image_token_index, 0, spec.vocab_size - 1)
    vision = vision_spec(
        {"model_type": "clip", **(raw.get("vision_config") or config.vision_config.to_dict())},
        raw.get("image_processor", {}),
        feature_layer=config.vision_feature_layer,
        drops_first=config.vision_feature_select_strategy == "default",
        pads=False,
        placeholder=config.image_token_index,
        projector_activation=activation_named("projector_hidden_act", config.projector_hidden_act),
        projector_bias=config.multimodal_projector_bias,
    )
    whole = replace(spec, vision=vision, tied_head=spec.tied_head or config.tie_word_embeddings)
    return SimpleNamespace(**vars(described.config), whole_spec=whole)


def _spec(config: Config) -> ModelSpec:
    return config.whole_spec


_TEXT_WEIGHTS = dict.fromkeys(place for family in _TEXT.values() for place in family.weights)

FAMILY = Family(
    "llava",
    _spec,
    (
        *(replace(place, name=f"language_model.{place.name}") for place in _TEXT_WEIGHTS),  # as in files
        *(replace(place, name=place.name.replace("model.", "model.language_model.", 1)) for place in _TEXT_WEIGHTS),
        *tower_weights("vision_tower.vision_model"),
        *tower_weights("vision_tower"),
        *(Stored(f"multi_modal_projector.linear_{n + 1}", f"{TOWER}projector{n}") for n in range(2)),
    ),
    tiny={},
    unused=UNUSED,
    config=_config,
)
