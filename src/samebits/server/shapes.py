"""The JSON of replies. These types are also the reply schemas of /openapi.json."""

import json
from collections.abc import Mapping
from typing import Any, Literal, NotRequired

from starlette.responses import Response
from typing_extensions import TypedDict  # pydantic needs this one before Python 3.12

# ASCII only, so that no text can hold what some reader of a stream takes for the end of a line.
to_json = json.JSONEncoder(separators=(",", ":"), allow_nan=False, check_circular=False).encode


def json_response(body: Any, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    return Response(to_json(body), status, headers, "application/json")


class ErrorDetail(TypedDict):
    message: str
    type: str
    param: str | None
    code: str | None


class ErrorReply(TypedDict):
    error: ErrorDetail


class Usage(TypedDict):
    prompt_tokens: int
    completion_tokens: int
    total_tokens: int


class RankedLogprob(TypedDict):
    logprob: float
    rank: int
    decoded_token: str


class PromptFields(TypedDict, total=False):
    prompt_token_ids: list[int]
    prompt_logprobs: list[dict[str, RankedLogprob] | None]


class ChoiceFields(TypedDict):
    """In a stream, those from `stop_reason` on come with a choice's last chunk."""

    index: int
    finish_reason: str | None
    token_ids: NotRequired[list[int]]
    stop_reason: NotRequired[int | str | None]
    digest: NotRequired[str]
    seed: NotRequired[int | None]
    sample_index: NotRequired[int]
    routed_experts: NotRequired[str]


class CompletionLogprobs(TypedDict):
    tokens: list[str]
    token_logprobs: list[float | None]
    top_logprobs: list[dict[str, float] | None]
    text_offset: list[int]


class CompletionChoice(ChoiceFields, PromptFields):
    text: str
    logprobs: CompletionLogprobs | None


class TokenLogprob(TypedDict):
    token: str
    logprob: float
    bytes: list[int]


class ChosenLogprob(TokenLogprob):
    top_logprobs: list[TokenLogprob]


class ChatLogprobs(TypedDict):
    content: list[ChosenLogprob]


class AssistantMessage(TypedDict):
    role: NotRequired[Literal["assistant"]]
    content: str


class ChatChoice(ChoiceFields):
    message: NotRequired[AssistantMessage]
    delta: NotRequired[AssistantMessage]
    logprobs: ChatLogprobs | None


class Envelope(TypedDict):
    id: str
    object: str
    created: int
    model: str
    system_fingerprint: str
    lora_digest: NotRequired[str]
    usage: NotRequired[Usage | None]


class Completion(Envelope):
    choices: list[CompletionChoice]


class ChatCompletion(Envelope, PromptFields):
    choices: list[ChatChoice]


class ModelCard(TypedDict):
    id: str
    object: Literal["model"]
    created: int
    owned_by: str
    parent: str | None
    max_model_len: int


class ModelList(TypedDict):
    object: Literal["list"]
    data: list[ModelCard]


class Tokenized(TypedDict):
    count: int
    max_model_len: int
    tokens: list[int]
    token_strs: list[str] | None


class Detokenized(TypedDict):
    prompt: str


class TokenizerInfo(TypedDict):
    bos_token: str | None
    eos_token: str | None
    pad_token: str | None
    chat_template: str | None
