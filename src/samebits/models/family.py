"""What a family states: how its config maps to a spec, and where its weights are stored."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from samebits.spec import ModelSpec

Config = Any  # a `transformers` config, with its family's defaults filled in


@dataclass(frozen=True)
class Stored:
    """A module of a checkpoint. Its name may hold {layer} and {expert}; its tensors add .weight and .bias."""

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
