"""LoRA adapters as PEFT saves them."""

import math
import re
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from samebits.checkpoints.huggingface import read_json
from samebits.checkpoints.safetensors_file import read_safetensors
from samebits.errors import CheckpointError
from samebits.tensors import Tensor

FILES = ("adapter_config.json", "adapter_model.safetensors")

# Options that are implemented, or that matter only to training, or whose whole effect shows in the saved tensors.
_KNOWN = re.compile(
    "r|lora_alpha|use_rslora|rank_pattern|alpha_pattern|target_modules|target_parameters|exclude_modules"
    "|layers_to_transform|layers_pattern|fan_in_fan_out|ensure_weight_tying|target_modules_to_tie|lora_dropout"
    "|task_type|inference_mode|auto_mapping|base_model_name_or_path|revision|peft_version|megatron_config|megatron_core"
    "|qalora_group_size|eva_config|runtime_config"
)
_CHOICES: dict[str, list[Any]] = {
    "peft_type": ["LORA"],
    "bias": ["none"],
    "init_lora_weights": [True, "gaussian", "eva", "orthogonal"],  # the others also change the base model's weights
}
_FACTOR = re.compile(r"(?P<module>.+)\.lora_(?:(?P<side>[AB])\.weight|embedding_(?P<embedding_side>[AB]))")
_WRAPPERS = re.compile(r"^base_model\.model\.|\.base_layer(?=\.|$)")


class Update(NamedTuple):
    """What an adapter adds to one module: a multiple of b @ a."""

    module: str
    a: Tensor  # [rank, inputs]; for a stack of experts, [experts * rank, inputs]
    b: Tensor  # [outputs, rank]; for a stack of experts, [outputs, rank * experts]
    scale: float | None  # where it does not follow from the config


@dataclass(frozen=True)
class PeftAdapter:
    name: str
    config: Mapping[str, Any]
    tensors: Mapping[str, Tensor]
    scales: Mapping[str, float] | None = None  # by a tensor's name up to ".lora_", in place of the config's

    @classmethod
    def open(cls, folder: Path, name: str) -> "PeftAdapter":
        if not folder.is_dir():
            raise CheckpointError(f"unknown adapter {name!r}: there is no folder {str(folder)!r}")
        for file in FILES:
            if not (folder / file).is_file():
                raise CheckpointError(f"the adapter {name!r} has no {file}")
        return cls(name, read_json(folder / FILES[0]), read_safetensors(folder / FILES[1]))

    def contents(self) -> tuple[list[Update], dict[str, Tensor]]:
        """Its updates, and by name its other tensors: PEFT saves a copy of an adapted embedding or head."""
        for option, value in self.config.items():
            if value and not _KNOWN.fullmatch(option) and value not in _CHOICES.get(option, ()):
                raise CheckpointError(f"the option {option}={value!r:.80} is not implemented")
        pairs, others = defaultdict[str, dict[str, Tensor]](dict), {}
        for name, tensor in self.tensors.items():
            if match := _FACTOR.fullmatch(name):
                pairs[match["module"]][match["side"] or match["embedding_side"]] = tensor
            else:
                others[_WRAPPERS.sub("", name)] = tensor
        if not pairs:
            raise CheckpointError("it has no lora_A and lora_B tensors")
        for module, pair in pairs.items():
            if len(pair) != 2 or any(len(tensor.shape) != 2 or 0 in tensor.shape for tensor in pair.values()):
                raise CheckpointError(f"{module} must have two matrices, lora_A and lora_B")
        scales = self.scales or {}
        return [Update(_WRAPPERS.sub("", m), p["A"], p["B"], scales.get(m)) for m, p in pairs.items()], others

    def scale(self, target: str, rank: int) -> float:
        """For a module or a parameter, by its full name."""
        if rank != (stated := self._setting(target, "r", "rank_pattern")):
            raise CheckpointError(f"{target} has the rank {rank}, but the config says {stated}")
        alpha = self._setting(target, "lora_alpha", "alpha_pattern")
        return alpha / (math.sqrt(rank) if self.config.get("use_rslora") else rank)

    def check_stacks(self) -> None:
        """Before 0.19, PEFT swapped the inputs and outputs of stacked experts, which a square shape would hide."""
        version = str(self.config.get("peft_version") or "0")
        if list(map(int, re.findall(r"\d+", version)[:2])) < [0, 19]:
            raise CheckpointError("target_parameters on experts is implemented for adapters from PEFT 0.19 or later")

    def _setting(self, target: str, option: str, patterns: str) -> float:
        try:
            exceptions = (self.config.get(patterns) or {}).items()
            matches = (value for pattern, value in exceptions if re.fullmatch(rf"(.*\.)?({pattern})", target))
            value = next(matches, self.config.get(option, 8))
        except (re.error, AttributeError):
            raise CheckpointError(f"{patterns} must map regular expressions to numbers") from None
        if not isinstance(value, int | float) or not abs(value) < 2**63:
            raise CheckpointError(f"{option} must be a number, not {value!r:.80}")
        return value
