"""The model and its adapters, under the names that requests use."""

import reprlib
import time
from collections.abc import Mapping

from samebits.errors import RequestError
from samebits.inputs.text import Tokenizer
from samebits.llm import LLM
from samebits.request import Adapter
from samebits.server.failures import ApiError
from samebits.server.shapes import ModelCard
from samebits.server.vocabulary import Vocabulary


class Served:
    def __init__(self, llm: LLM, name: str, adapter_folders: Mapping[str, str]) -> None:
        if name in adapter_folders:
            raise RequestError(f"an adapter cannot have the model's own name, {name}")
        self.llm, self.name, self.fingerprint = llm, name, llm.fingerprint
        self.vocabulary = Vocabulary(llm.tokenizer)
        self._adapters = {name: None} | {key: llm.adapter(folder) for key, folder in adapter_folders.items()}
        self._created = int(time.time())

    @property
    def tokenizer(self) -> Tokenizer:
        if self.llm.tokenizer is None:
            raise RequestError("this model has no tokenizer, so it takes token ids and not text")
        return self.llm.tokenizer

    def adapter(self, name: str | None) -> Adapter | None:
        """A request's `model` is only ever looked up here, so it cannot name a path."""
        if name and name not in self._adapters:
            message = f"the model {reprlib.repr(name)} does not exist; this server has {', '.join(self._adapters)}"
            raise ApiError(404, message, "model", "model_not_found")
        return self._adapters[name or self.name]

    def cards(self) -> dict[str, ModelCard]:
        return {
            name: ModelCard(
                id=name,
                object="model",
                created=self._created,
                owned_by="samebits",
                parent=self.name if adapter else None,
                max_model_len=self.llm.engine.sizing.max_length,
            )
            for name, adapter in self._adapters.items()
        }
