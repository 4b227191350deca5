"""From a request's body to the engine's jobs."""

import dataclasses
import hashlib
import threading
from contextlib import nullcontext
from typing import Any

from samebits.errors import RequestError
from samebits.inputs.image_prompts import MARKER, MARKER_ID
from samebits.request import BeamSearchParams, Request, SamplingParams
from samebits.server.bodies import Asked, ChatBody, CompletionBody, GenerationBody, ModelBody, TokenizeBody
from samebits.server.conversations import render
from samebits.server.failures import ApiError
from samebits.server.served import Served
from samebits.server.settings import MAX_BEAMS, MAX_STOP_CHARACTERS, Limits
from samebits.server.worker import ServerJob

_DECODING = threading.Lock()  # one picture at a time, since a small file can take hundreds of megabytes as pixels
_SAMPLING_FIELDS = {field.name for field in dataclasses.fields(SamplingParams)} & GenerationBody.names
_NOT_WITH_BEAMS = (
    "top_p", "min_p", "sample_index", "presence_penalty", "frequency_penalty", "repetition_penalty", "logit_bias",
    "stop", "skip_special_tokens", "prompt_logprobs", "return_routed_experts", "second_expert",
)  # fmt: skip


def count_choices(body: Asked, limits: Limits) -> int:
    """Also checks the limits that take no work to check."""
    prompts = body.prompts
    limits.check("max_prompts", "the number of prompts", len(prompts))
    limits.check("max_n", "n", body.n)
    limits.check("max_queue", "n times the number of prompts", body.n * len(prompts))
    limits.check("max_logprobs", "top_logprobs" if isinstance(body, ChatBody) else "logprobs", body.alternatives or 0)
    limits.check("max_logprobs", "prompt_logprobs", body.prompt_logprobs or 0)
    limits.check("max_prompt_size", "the length of the prompts", sum(map(len, prompts)))
    if sum(map(len, body.stop)) > MAX_STOP_CHARACTERS:
        raise RequestError(f"stop may have {MAX_STOP_CHARACTERS:,} characters in all")
    return body.n * len(prompts)


def prepare(body: Asked, served: Served, limits: Limits) -> list[ServerJob]:
    """A job for each prompt. This tokenizes, so it belongs neither on the event loop nor on the engine's thread."""
    params, llm, prompts = _sampling_params(body), served.llm, body.prompts
    if params.return_routed_experts and not llm.context.has_experts:
        raise RequestError("return_routed_experts needs a model with experts, and this one is dense")
    beams = _beam_params(body, params) if body.use_beam_search else None
    requests = []
    for index, prompt in enumerate(prompts):
        try:
            requests.append(_request(prompt, body, params, served, limits))
        except RequestError as error:
            raise RequestError(f"prompt {index}: {error}" if len(prompts) > 1 else str(error)) from None
    size = sum(len(request.prompt_token_ids) for request in requests) * body.n * (1 + (params.prompt_logprobs or 0))
    limits.check("max_prompt_size", "the prompts' tokens times n times (1 + the alternatives for each)", size)
    if beams:
        return [llm.beam_job(request, beams) for request in requests]
    generations = [llm.generation(request) for request in requests]
    if body.cache_salt:
        salt = hashlib.sha256(body.cache_salt.encode(errors="surrogatepass")).digest()
        for sample in (sample for generation in generations for sample in generation.samples):
            sample.salt += b"client" + salt
    return list(generations)


def tokenize(body: TokenizeBody, served: Served, limits: Limits) -> list[int]:
    if (body.prompt is None) == (body.messages is None):
        raise RequestError("give either prompt or messages")
    text, pictures = render(body, served.tokenizer) if body.prompt is None else (body.prompt, [])
    special = body.messages is None if body.add_special_tokens is None else body.add_special_tokens
    ids = _encode(text, special, served, limits)
    if pictures:
        ids = list(_checked(text, ids, pictures, SamplingParams(max_tokens=0), body, served).prompt_token_ids)
    if MARKER_ID in ids:
        raise RequestError(f"{MARKER} has tokens only where messages have a picture")
    return ids


def _encode(text: str, add_special_tokens: bool, served: Served, limits: Limits, must_fit: bool = False) -> list[int]:
    """With `must_fit`, a text that is far too long for the context is refused before it is tokenized."""
    limits.check("max_prompt_size", "the length of the text", len(text))
    tokenizer = served.tokenizer
    return served.llm.encode(text, add_special_tokens) if must_fit else tokenizer.encode(text, add_special_tokens)


def _request(prompt: Any, body: Asked, params: SamplingParams, served: Served, limits: Limits) -> Request:
    prompt, pictures = render(body, served.tokenizer) if isinstance(body, ChatBody) else (prompt, [])
    text = prompt if isinstance(prompt, str) else None
    must_fit = not body.truncate_prompt_tokens
    ids = _encode(text, body.add_special_tokens, served, limits, must_fit) if text else list(prompt)
    if body.truncate_prompt_tokens and pictures:
        raise RequestError("truncate_prompt_tokens is not implemented for prompts with pictures")
    if body.truncate_prompt_tokens and len(ids) > body.truncate_prompt_tokens:
        text, ids = None, ids[-body.truncate_prompt_tokens :]
    return _checked(text, ids, pictures, params, body, served)


def _checked(
    text: str | None, ids: list[int], pictures: list[bytes], params: SamplingParams, body: ModelBody, served: Served
) -> Request:
    prompt = {"prompt": text, "prompt_token_ids": ids, "multi_modal_data": {"image": pictures}}
    with _DECODING if pictures else nullcontext():
        return served.llm.request(prompt, params, served.adapter(body.model))


def _sampling_params(body: Asked) -> SamplingParams:
    if body.best_of not in (None, body.n):
        raise ApiError(400, "best_of is not implemented, except equal to n", "best_of", "unsupported_parameter")
    if isinstance(body, ChatBody) and body.top_logprobs and not body.logprobs:
        raise RequestError("top_logprobs needs logprobs to be true")
    if not body.use_beam_search and (body.length_penalty != 1 or body.early_stopping):
        raise RequestError(f"{'early_stopping' if body.early_stopping else 'length_penalty'} needs use_beam_search")
    fields = {name: getattr(body, name) for name in _SAMPLING_FIELDS}
    if isinstance(body, CompletionBody) and body.echo and body.logprobs is not None:
        fields["prompt_logprobs"] = max(body.logprobs, body.prompt_logprobs or 0)
    fields["logit_bias"] = body.logit_bias or None
    return SamplingParams(**fields, max_tokens=body.new_tokens, logprobs=body.alternatives)


def _beam_params(body: Asked, params: SamplingParams) -> BeamSearchParams:
    default = SamplingParams()
    asked = {name: getattr(params, name) != getattr(default, name) for name in _NOT_WITH_BEAMS}
    asked |= {"top_k": body.top_k > 0, "cache_salt": bool(body.cache_salt), "logprobs": bool(body.alternatives)}
    for name in (name for name, is_asked in asked.items() if is_asked):
        raise ApiError(400, f"{name} at this value is not implemented for beam search", name, "unsupported_parameter")
    if body.n > MAX_BEAMS:
        raise RequestError(f"n is {body.n:,}, and the limit for beam search is {MAX_BEAMS}")
    return BeamSearchParams(
        beam_width=body.n,
        max_tokens=2**31 - 1 if params.max_tokens is None else params.max_tokens,
        ignore_eos=params.ignore_eos,
        temperature=body.temperature if "temperature" in body.model_fields_set else 0,
        length_penalty=body.length_penalty,
        include_stop_str_in_output=params.include_stop_str_in_output,
        early_stopping=body.early_stopping,
        min_tokens=params.min_tokens,
        stop_token_ids=params.stop_token_ids,
    )
