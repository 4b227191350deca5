"""The objects that stand in for a model's `generate`."""

from collections.abc import Mapping
from typing import Any

import torch

from samebits.errors import CheckpointError, RequestError
from samebits.interop.arguments import by_name, parse_call
from samebits.interop.beam_decoding import search
from samebits.interop.decoding import decode
from samebits.interop.live_model import LiveModel
from samebits.interop.processors import Processors
from samebits.request import SamplingParams

_ADAPTER_NAMES = "samebits_adapter_names"  # under its own name, PEFT would turn this argument into forward hooks


class PatchedGenerate:
    """`GenerationMixin.generate`, on the engine. It takes the same arguments and returns the same types."""

    def __init__(self, model: Any, options: Mapping[str, Any]) -> None:
        self._model, self._options, self.live = model, options, LiveModel(model, options)

    def __reduce__(self) -> Any:
        """A copy of the model stays patched, and loads an engine of its own."""
        return type(self), (self._model, self._options)

    @torch.no_grad()
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        arguments = by_name(args, kwargs)
        try:
            return self._generate(arguments.pop(_ADAPTER_NAMES, None), arguments)
        finally:  # also after an error, or a thread that reads the streamer would wait for ever
            if (streamer := arguments.get("streamer")) is not None:
                streamer.end()

    def _generate(self, adapter_names: Any, arguments: Mapping[str, Any]) -> Any:
        model = self._model
        if hasattr(owner := getattr(model.prepare_inputs_for_generation, "__self__", None), "active_peft_config"):
            PeftGenerate.check(owner)  # prompt learning shows nowhere else
        call = parse_call(model, arguments)
        count = len(call.prompts) // call.copies
        kinds = list(map(type, adapter_names)) if isinstance(adapter_names, list | tuple) else None
        if adapter_names is not None and kinds != [str] * count:
            raise RequestError(f"adapter_names must be a list with a name for each of {count} prompts")
        processors = Processors(model, call)
        loaded, adapters = self.live.current(adapter_names)

        requests, params = [], SamplingParams()
        for row, prompt in enumerate(call.prompts):
            adapter = adapters[row // call.copies if adapter_names else 0]
            try:
                requests.append(loaded.llm.request({"prompt_token_ids": prompt}, params, adapter))
            except RequestError as error:
                raise RequestError(f"prompt {row // call.copies}: {error}") from None
        return (search if call.config.num_beams > 1 else decode)(loaded, call, processors, requests, model.device)


class PeftGenerate:
    """PEFT's own `generate`, with `adapter_names` handed down to the patched model inside."""

    def __init__(self, model: Any, inner: Any) -> None:
        self._model, self._inner = model, inner

    @staticmethod
    def check(model: Any) -> None:
        for name, config in model.peft_config.items():
            if config.peft_type != "LORA":
                raise CheckpointError(f"the adapter {name!r} is {config.peft_type.value}; of PEFT, only LoRA is served")

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if "adapter_names" in kwargs and isinstance(self._inner.generate, PatchedGenerate):
            kwargs[_ADAPTER_NAMES] = kwargs.pop("adapter_names")
        return type(self._model).generate(self._model, *args, **kwargs)
