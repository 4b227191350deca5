"""What a checkpoint's config says, before any weight is touched."""

import copy
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from samebits.checkpoints.source import Checkpoint
from samebits.errors import CheckpointError, SamebitsError, first_line
from samebits.models.families import families
from samebits.models.family import Config, Family
from samebits.spec import ModelSpec

# Options that would change the maths of any family that had them, with the one value that is implemented.
_FIXED = {
    "quantization_config": None,
    "rope_interleaved": False,
    "attn_logit_softcapping": None,
    "final_logit_softcapping": None,
    "is_encoder_decoder": False,
    "is_causal": True,
}


@dataclass(frozen=True)
class Description:
    family: Family
    spec: ModelSpec
    end_ids: frozenset[int]


def describe(checkpoint: Checkpoint) -> Description:
    raw, model_type = checkpoint.config, checkpoint.config.get("model_type")
    family = families().get(str(model_type))
    if family is None:
        raise CheckpointError(
            f"{checkpoint.name} has the model_type {model_type!r}, which is not supported; "
            f"the supported families are {', '.join(sorted(families()))}"
        )
    try:
        for option, implemented in {**_FIXED, **family.fixed}.items():
            if raw.get(option) not in (None, implemented):
                raise CheckpointError(f"the config option {option}={raw[option]!r:.80} is not implemented")
        config = _with_defaults(raw)
        spec = family.spec(config)
        _check_sizes(spec)
        end_ids = _ids(config.eos_token_id) | _ids(checkpoint.generation_config.get("eos_token_id"))
    except SamebitsError as error:
        raise CheckpointError(f"{checkpoint.name}: {error}") from None
    except Exception as error:  # transformers validates configs with exceptions of many kinds
        raise CheckpointError(f"{checkpoint.name}: the config is not valid: {first_line(error)}") from None
    return Description(family, spec, frozenset(token for token in end_ids if 0 <= token < spec.vocab_size))


def _with_defaults(raw: Mapping[str, Any]) -> Config:
    from transformers import CONFIG_MAPPING  # takes seconds, so only once it is needed

    return CONFIG_MAPPING[raw["model_type"]].from_dict(copy.deepcopy(dict(raw)))


def _ids(value: Any) -> set[int]:
    return set() if value is None else set(map(int, value)) if isinstance(value, list | tuple) else {int(value)}


def _check_sizes(spec: ModelSpec) -> None:
    sizes = {name: getattr(spec, name) for name in ("vocab_size", "hidden_size", "heads", "kv_heads", "head_size")}
    sizes |= {"the number of layers": len(spec.layers), "the context length": spec.max_length}
    for layer in set(spec.layers):
        sizes["the feed-forward size"] = min(layer.inner_size, sizes.get("the feed-forward size", 1))
        if layer.window is not None and layer.window < 1:
            raise CheckpointError(f"the sliding window must be positive, not {layer.window}")
        if layer.router and not 0 < layer.router.top_k <= layer.router.experts <= 65536:
            raise CheckpointError(f"cannot route to {layer.router.top_k} of {layer.router.experts} experts")
    for name, size in sizes.items():
        if not 0 < size <= 2**24:
            raise CheckpointError(f"{name} must be from 1 to {2**24:,}, not {size}")
    if spec.heads % spec.kv_heads:
        raise CheckpointError(f"{spec.heads} attention heads cannot share {spec.kv_heads} KV heads evenly")
    for name in ("attention_scale", "norm_eps", "embedding_scale", "residual_scale", "logit_scale"):
        if not math.isfinite(getattr(spec, name)):
            raise CheckpointError(f"{name} must be finite")
