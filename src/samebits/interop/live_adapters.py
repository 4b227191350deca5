"""The LoRA adapters of a PEFT model in memory, as the engine's."""

from collections.abc import Mapping
from typing import Any

import torch

from samebits.checkpoints.peft import PeftAdapter
from samebits.errors import RequestError
from samebits.interop.torch_tensors import as_tensor, checksums
from samebits.llm import LLM
from samebits.request import Adapter

# What these did to the model is in the weights that the engine has already.
_SETTLED = {
    "init_lora_weights": True,
    **dict.fromkeys(["modules_to_save", "modules_to_tie", "loftq_config", "corda_config", "lora_ga_config"]),
}


class LiveAdapters:
    def __init__(self, llm: LLM) -> None:
        self._llm = llm
        self._known: dict[str, tuple[Any, Adapter | None]] = {}  # by name: what it was made from, and the adapter

    def get(self, name: str | None, layers: Mapping[str, Any], configs: Mapping[str, Any]) -> Adapter | None:
        """The adapter of this name as it is now. None stands for whatever the layers would apply by themselves."""
        if name is None:
            applied = {module: _applied(layer) for module, layer in layers.items()}
            names = sorted(set().union(*applied.values()))
            if len(names) > 1:
                raise RequestError(
                    f"several adapters are active ({', '.join(names)}); join them with add_weighted_adapter"
                )
            if not names:
                return None
            name, layers = names[0], {module: layer for module, layer in layers.items() if applied[module]}
        elif name not in configs:
            raise RequestError(f"unknown adapter {name!r}; the model has {', '.join(configs) or 'none'}")
        elif any(layer.disable_adapters for layer in layers.values()):
            return None

        tensors: dict[str, torch.Tensor] = {}
        scales = {}
        for module, layer in layers.items():
            if name in layer.r:
                scales[f"base_model.model.{module}"] = layer.scaling[name]
                tensors |= {f"base_model.model.{module}.{key}": value for key, value in _factors(layer, name).items()}
        source = (scales, [value.shape for value in tensors.values()], checksums(list(tensors.values())))
        if name not in self._known or self._known[name][0] != source:
            stored = {key: as_tensor(value) for key, value in tensors.items()}
            adapter = PeftAdapter(name, configs[name].to_dict() | _SETTLED, stored, scales)
            self._known = {other: known for other, known in self._known.items() if other in configs}
            self._known[name] = source, self._llm.adapter(adapter)
        return self._known[name][1]


def _applied(layer: Any) -> set[str]:
    return set() if layer.disable_adapters or layer.merged else set(layer.active_adapters) & layer.r.keys()


def _factors(layer: Any, name: str) -> dict[str, torch.Tensor]:
    """One adapter's parameters in one layer, by the names that PEFT saves them under."""
    factors = {}
    for group in layer.adapter_layer_names:
        members = getattr(layer, group)
        if name in members and isinstance(members[name], torch.Tensor):
            factors[group] = members[name].detach()
        elif name in members:
            factors |= {f"{group}.{part}": value.detach() for part, value in members[name].named_parameters()}
    return factors
