"""What a family states: how its config maps to a spec, and where its weights are stored."""

import copy
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from samebits.spec import ModelSpec

Config = Any  # a `transformers` config, with its family's defaults filled in


def transformers_config(raw: Mapping[str, Any]) -> Config:
    from transformers import CONFIG_MAPPING  # takes seconds, so only once it is needed

    # The tensors state their own type, and transformers would import torch to look this one up.
    options = {option: value for option, value in raw.items() if option not in ("dtype", "torch_dtype")}
    if (raw.get("rope_scaling") or {}).get("type") == "su":  # LongRoPE's first name, on which transformers 5.17 fails
        options["rope_scaling"] = {**raw["rope_scaling"], "type": "longrope"}
    return CONFIG_MAPPING[raw["model_type"]].from_dict(copy.deepcopy(options))


@dataclass(frozen=True)
class Stored:
    """A module of a checkpoint. Its tensors add .weight and .bias to its name.

    The name may hold {layer} and {expert}, and {head} for a norm that is stored as one module for each head.
    """

    name: str
    roles: str  # as in manifest.py. Several, with spaces between, are joined along the outputs in that order
    transposed: bool = False  # stored as [inputs, outputs]
    stacked: bool = False  # all experts in one tensor, along a new first axis
    bare: bool = False  # the name is the weight's own, without .weight


@dataclass(frozen=True)
class Family:
    model_type: str
    spec: Callable[[Config], ModelSpec]
    weights: Sequence[Stored]  # a role may appear more than once, for each of its spellings
    tiny: Mapping[str, Mapping[str, Any]]  # small configs, by name, that the test suites run
    prefix: str = "model."  # tensor names count as the same with it and without
    unused: str = r".*rotary_emb\.inv_freq"  # matches stored tensors that are not weights
    fixed: Mapping[str, Any] = field(default_factory=dict)  # config options of which only this value is implemented
    config: Callable[[Mapping[str, Any]], Config] = transformers_config  # fills in defaults and older spellings
