"""Tokenizers and conversation formats of LLaVA and MoE-LLaVA."""

import json
from functools import cached_property
from pathlib import Path
from typing import Any

from samebits.errors import CheckpointError, first_line
from samebits.inputs import tiktoken_files
from samebits.inputs.image_prompts import MARKER, MARKER_ID, as_parts
from samebits.inputs.text import Messages, Tokenizer

# Vicuna 1.1's format, in which LLaVA 1.5 and every MoE-LLaVA were trained.
VICUNA_TEMPLATE = (
    "{% if messages[0].role != 'system' %}A chat between a curious user and an artificial intelligence assistant. "
    "The assistant gives helpful, detailed, and polite answers to the user's questions. {% endif %}"
    "{% for message in messages %}"
    "{% if message.role == 'system' %}{{ message.content }} "
    "{% elif message.role == 'user' %}USER: {{ message.content }} "
    "{% elif message.role == 'assistant' %}ASSISTANT: {{ message.content }}{{ eos_token }}"
    "{% else %}{{ raise_exception('the roles are system, user and assistant') }}{% endif %}"
    "{% endfor %}{% if add_generation_prompt %}ASSISTANT:{% endif %}"
)


class LlavaTokenizer(Tokenizer):
    """Of a model as `transformers` saves it, whose vocabulary has the marker."""

    def render_chat(self, messages: Messages, **options: Any) -> str:
        text = super().render_chat(messages, **options)
        start = self.inner.bos_token  # a processor adds it to a template's text, where a tokenizer does not
        leads = self.inner.encode("")[:1] == [self.inner.bos_token_id]
        return start + text if leads and not text.startswith(start) else text

    def _as_template_reads(self, messages: Messages, template: str) -> Messages:
        if "image" not in template:
            return messages
        return [{**message, "content": as_parts(message["content"])} for message in messages]


class MoeLlavaTokenizer(Tokenizer):
    """The text between two markers is tokenized by itself."""

    @cached_property
    def size(self) -> int:
        return max(self._backend.get_vocab().values()) + 1

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        first, *others = text.split(MARKER)
        ids = super().encode(first, add_special_tokens)
        for piece in others:
            ids += [MARKER_ID, *super().encode(piece, add_special_tokens=False)]
        return ids


def load_llava(folder: Path | None) -> Tokenizer | None:
    if folder is None or (plain := Tokenizer.load(folder)) is None:
        return None
    if (path := folder / "chat_template.json").is_file():  # where processors kept it before chat_template.jinja
        try:
            plain.inner.chat_template = json.loads(path.read_bytes())["chat_template"]
        except (ValueError, LookupError, TypeError) as error:
            raise CheckpointError(f"{path} has no chat template: {first_line(error)}") from None
    return LlavaTokenizer(plain.inner)


def load_moe_llava(folder: Path | None) -> MoeLlavaTokenizer | None:
    """The files decide the tokenizer. The class that the checkpoint names is its own code, which is never run."""
    if folder is None:
        return None
    from transformers import GPT2Tokenizer, PreTrainedTokenizerFast

    if name := next((name for name in tiktoken_files.FILES if (folder / name).is_file()), None):
        backend = tiktoken_files.read_tiktoken(folder / name)
        inner = PreTrainedTokenizerFast(tokenizer_object=backend, eos_token=tiktoken_files.END_OF_TEXT)
    elif (folder / "vocab.json").is_file() or (folder / "tokenizer.json").is_file():
        try:
            inner = GPT2Tokenizer.from_pretrained(folder)
        except Exception as error:  # the tokenizers library raises plain Exception
            raise CheckpointError(f"cannot load the tokenizer in {folder}: {first_line(error)}") from None
    else:
        return None
    inner.chat_template = VICUNA_TEMPLATE
    return MoeLlavaTokenizer(inner)
