"""Reads what a tree of torch modules would compute with right now: its weights, and PEFT's layers around them."""

from dataclasses import dataclass, field
from typing import Any

import torch

from samebits.errors import CheckpointError

BASE = "__base__"  # PEFT's name for no adapter

_KNOWN_CODE = ("torch.nn.", "transformers.", "peft.")
_LORA_LAYERS = ("Linear", "Embedding", "ParamWrapper")


@dataclass
class Modules:
    """Names are those of the model without PEFT."""

    parameters: dict[str, torch.Tensor] = field(default_factory=dict)
    lora_layers: dict[str, Any] = field(default_factory=dict)  # one that wraps another adds .base_layer to its name
    replaced: list[str] = field(default_factory=list)  # PEFT's modules_to_save

    @classmethod
    def of(cls, model: torch.nn.Module) -> "Modules":
        modules = cls()
        modules._visit(model, "")
        return modules

    def _visit(self, module: Any, prefix: str, wrappers: str = "") -> None:
        _check_code(module, prefix[:-1] or "the model")
        kind = type(module)
        if not kind.__module__.startswith("peft."):
            own = module._parameters.items()
            self.parameters |= {prefix + name: value for name, value in own if value is not None}
            for name, child in module._modules.items():
                if child is not None:
                    self._visit(child, f"{prefix}{name}.")
        elif kind.__module__ == "peft.tuners.lora.layer" and kind.__name__ in _LORA_LAYERS:
            if module.disable_adapters and module.merged:  # as its forward would
                module.unmerge()
            self.lora_layers[prefix[:-1] + wrappers] = module
            self._visit(module.base_layer, prefix, f"{wrappers}.base_layer")
        elif kind.__name__ == "ModulesToSaveWrapper":
            active = [] if module.disable_adapters else module.active_adapters
            in_use = active and all(name in module.modules_to_save for name in active)
            self.replaced.append(prefix[:-1])
            self._visit(module.modules_to_save[active[0]] if in_use else module.original_module, prefix)
        else:
            raise CheckpointError(f"{prefix[:-1]} is a {kind.__module__}.{kind.__name__}; of PEFT, only LoRA is served")


def _check_code(module: Any, name: str) -> None:
    """The engine runs no torch code, so any that the user added would be skipped."""
    if not str(getattr(module.forward, "__module__", "")).startswith(_KNOWN_CODE):
        raise CheckpointError(f"{name} ({type(module).__name__}) has a forward of its own, which samebits cannot run")
    for hook in (*module._forward_pre_hooks.values(), *module._forward_hooks.values()):
        if "adapter_names" in getattr(hook, "keywords", ()):
            raise CheckpointError("adapter_names needs the PEFT model itself to be patched, not only its base")
        if not str(getattr(hook, "__module__", "")).startswith(_KNOWN_CODE):  # theirs only observe
            raise CheckpointError(f"{name} has a forward hook, which samebits cannot run")
