"""The JSON of requests: which fields exist, and their types. `SamplingParams` checks the ranges."""

import datetime
from typing import Annotated, Any, ClassVar, Literal, TypeVar

from pydantic import BaseModel, ConfigDict, Field, model_validator

from samebits.errors import check_names
from samebits.inputs.text import TEMPLATE_DATE
from samebits.request import SamplingParams
from samebits.server.failures import ApiError
from samebits.server.settings import MAX_MESSAGES, MAX_STOPS, MAX_TOKEN_RULES

T = TypeVar("T")
Items = Annotated[list[T], Field(fail_fast=True)]  # a long list of wrong items is not reported item by item
Count = Annotated[int, Field(ge=0, lt=2**31)]
Positive = Annotated[int, Field(ge=1, lt=2**31)]

_DEFAULT = SamplingParams()

# Fields of OpenAI and vLLM that cannot change an answer.
_WITHOUT_EFFECT = frozenset({
    "include_obfuscation", "metadata", "parallel_tool_calls", "prediction", "priority", "prompt_cache_key",
    "prompt_cache_retention", "request_id", "safety_identifier", "service_tier", "store", "user",
})  # fmt: skip

# Fields that would change it, with the values at which they ask for nothing.
_NOT_IMPLEMENTED: dict[str, list[Any]] = {
    **{name: [[]] for name in ("annotations", "bad_words", "documents", "functions", "tool_calls", "tools")},
    **{name: ["none", "auto"] for name in ("function_call", "tool_choice")},
    **{f"guided_{kind}": [] for kind in ("choice", "grammar", "json", "regex")},
    **{name: [] for name in ("allowed_token_ids", "audio", "chat_template", "logits_processors", "logprob_token_ids")},
    **{name: [] for name in ("mm_processor_kwargs", "prompt_embeds", "reasoning_effort", "refusal", "tool_call_id")},
    **{name: [] for name in ("structured_outputs", "verbosity", "web_search_options")},
    "modalities": [["text"]],
    "response_format": [{"type": "text"}],
    "spaces_between_special_tokens": [True],
    "suffix": [""],
}


class Body(BaseModel):
    """A null field counts as absent."""

    model_config = ConfigDict(strict=True, extra="forbid", allow_inf_nan=False)
    names: ClassVar[frozenset[str]]

    @classmethod
    def __pydantic_init_subclass__(cls, **options: Any) -> None:
        cls.names = frozenset(cls.model_fields)

    @model_validator(mode="before")
    @classmethod
    def _sift(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        for name, value in given.items():
            if value is None or name in cls.names or name in _WITHOUT_EFFECT:
                continue
            if name not in _NOT_IMPLEMENTED:
                try:
                    check_names("field", [name[:80]], sorted(cls.names))
                except ValueError as error:  # pydantic would take it for a finding about one form of a field
                    raise ApiError(400, str(error), name[:80], "unknown_parameter") from None
            if value not in _NOT_IMPLEMENTED[name]:
                raise ApiError(400, f"{name} is not implemented", name, "unsupported_parameter")
        return {name: value for name, value in given.items() if value is not None and name in cls.names}


class StreamOptions(Body):
    include_usage: bool = False
    continuous_usage_stats: bool = False


class ModelBody(Body):
    model: str | None = None


class GenerationBody(ModelBody):
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    echo: bool = False
    truncate_prompt_tokens: Positive | None = None
    cache_salt: str | None = None
    return_token_ids: bool = False
    return_tokens_as_token_ids: bool = False
    best_of: Positive | None = None

    use_beam_search: bool = False
    length_penalty: float = 1.0
    early_stopping: bool = False

    # Those of SamplingParams.
    n: Positive = _DEFAULT.n
    temperature: float = _DEFAULT.temperature
    top_k: int = _DEFAULT.top_k
    top_p: float = _DEFAULT.top_p
    min_p: float = _DEFAULT.min_p
    seed: int | None = None
    sample_index: Count = _DEFAULT.sample_index
    presence_penalty: float = _DEFAULT.presence_penalty
    frequency_penalty: float = _DEFAULT.frequency_penalty
    repetition_penalty: float = _DEFAULT.repetition_penalty
    logit_bias: Annotated[dict[str, Any], Field(max_length=MAX_TOKEN_RULES)] | None = None
    min_tokens: Count = _DEFAULT.min_tokens
    stop: str | Annotated[Items[str], Field(max_length=MAX_STOPS)] = []
    stop_token_ids: Annotated[Items[int], Field(max_length=MAX_TOKEN_RULES)] = []
    ignore_eos: bool = _DEFAULT.ignore_eos
    include_stop_str_in_output: bool = _DEFAULT.include_stop_str_in_output
    skip_special_tokens: bool = _DEFAULT.skip_special_tokens
    prompt_logprobs: Count | None = None
    return_routed_experts: bool = _DEFAULT.return_routed_experts
    second_expert: str = _DEFAULT.second_expert


class CompletionBody(GenerationBody):
    prompt: str | Items[int] | Items[str] | Items[Items[int]]
    max_tokens: Count | None = _DEFAULT.max_tokens
    logprobs: Count | None = None
    add_special_tokens: bool = True

    @property
    def prompts(self) -> list[Any]:
        several = isinstance(self.prompt, list) and self.prompt and not isinstance(self.prompt[0], int)
        return list(self.prompt) if several else [self.prompt]

    @property
    def new_tokens(self) -> int | None:
        return self.max_tokens

    @property
    def alternatives(self) -> int | None:
        """For each token. None if no logprobs are wanted."""
        return self.logprobs


class ImageUrl(Body):
    url: str
    detail: Literal["auto", "low", "high"] = "auto"  # a tower reads every picture at one size


class Part(Body):
    type: Literal["text", "image_url"]
    text: str | None = None
    image_url: ImageUrl | None = None


class Message(Body):
    role: Literal["system", "developer", "user", "assistant"]
    content: str | Annotated[Items[Part], Field(max_length=MAX_MESSAGES)]
    name: str | None = None


Messages = Annotated[Items[Message], Field(min_length=1, max_length=MAX_MESSAGES)]


class TemplateBody(ModelBody):
    add_generation_prompt: bool | None = None  # by default, unless the final message is continued
    continue_final_message: bool = False
    chat_template_kwargs: Annotated[dict[str, Any], Field(max_length=64)] = {}
    date: Annotated[datetime.date, Field(strict=False)] = TEMPLATE_DATE


class ChatBody(GenerationBody, TemplateBody):
    messages: Messages
    max_tokens: Count | None = None
    max_completion_tokens: Count | None = None
    logprobs: bool = False
    top_logprobs: Count = 0
    add_special_tokens: bool = False

    @property
    def prompts(self) -> list[Any]:
        return [self.messages]

    @property
    def new_tokens(self) -> int | None:
        return self.max_tokens if self.max_completion_tokens is None else self.max_completion_tokens

    @property
    def alternatives(self) -> int | None:
        return self.top_logprobs if self.logprobs else None


class TokenizeBody(TemplateBody):
    prompt: str | None = None
    messages: Messages | None = None
    add_special_tokens: bool | None = None  # by default, to a prompt and not to messages
    return_token_strs: bool = False


class DetokenizeBody(ModelBody):
    tokens: Items[int]


Asked = CompletionBody | ChatBody
