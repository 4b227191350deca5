"""OpenAI's messages, as a prompt's text and pictures."""

import inspect
from typing import Any

from samebits.inputs.image_prompts import take_images
from samebits.inputs.text import Tokenizer
from samebits.server.bodies import ChatBody, Message, TemplateBody, TokenizeBody
from samebits.server.failures import ApiError


def render(body: ChatBody | TokenizeBody, tokenizer: Tokenizer) -> tuple[str, list[bytes]]:
    """The pictures are the contents of data URLs. Any other URL is refused."""
    messages, pictures = take_images([_plain(message) for message in body.messages or []])
    return tokenizer.render_chat(messages, **_template_options(body, tokenizer)), pictures


def _plain(message: Message) -> dict[str, Any]:
    for part in [] if isinstance(message.content, str) else message.content:
        if part.model_fields_set != {"type", part.type}:
            raise ApiError(400, f"a part of type {part.type} must have the field {part.type} and no other", "messages")
    return message.model_dump(exclude_none=True) | ({"role": "system"} if message.role == "developer" else {})


def _template_options(body: TemplateBody, tokenizer: Tokenizer) -> dict[str, Any]:
    """A request may set a template's variables, but not the arguments of the function that renders it."""
    reserved = {*inspect.signature(tokenizer.inner.apply_chat_template).parameters, "conversations", "messages"}
    for name, value in body.chat_template_kwargs.items():
        if name in reserved or not isinstance(value, bool | int | float | str | None):
            message = f"chat_template_kwargs cannot set {name!r:.40} to that: it takes a template's scalar variables"
            raise ApiError(400, message, "chat_template_kwargs")
    opens_turn = not body.continue_final_message if body.add_generation_prompt is None else body.add_generation_prompt
    return {
        "date": body.date,
        "add_generation_prompt": opens_turn,
        "continue_final_message": body.continue_final_message,
        "chat_template_kwargs": body.chat_template_kwargs,
    }
