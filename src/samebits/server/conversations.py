"""OpenAI's messages, as the chat template takes them."""

import inspect
from collections.abc import Sequence
from typing import Any

from samebits.inputs.text import Tokenizer
from samebits.server.bodies import Message, Part, TemplateBody
from samebits.server.failures import ApiError


def plain_messages(messages: Sequence[Message]) -> list[dict[str, Any]]:
    return [
        {
            "role": "system" if message.role == "developer" else message.role,
            "content": message.content if isinstance(message.content, str) else _content(message.content),
            **({"name": message.name} if message.name else {}),
        }
        for message in messages
    ]


def template_options(body: TemplateBody, tokenizer: Tokenizer) -> dict[str, Any]:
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


def _content(parts: Sequence[Part]) -> str:
    return "\n".join(map(_part, parts))


def _part(part: Part) -> str:
    if part.type == "text" and part.text is not None and part.image_url is None:
        return part.text
    if part.type == "text" or part.image_url is None or part.text is not None:
        raise ApiError(400, f"a part of type {part.type} must have the field {part.type} and no other", "messages")
    if not part.image_url.url.startswith("data:"):
        raise ApiError(400, "image_url must be a data URL: the server fetches no URL and opens no file", "messages")
    raise ApiError(400, "this model takes no pictures", "messages")
