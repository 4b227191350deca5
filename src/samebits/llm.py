"""The Python interface, and the one place that wires the parts together."""

import dataclasses
import itertools
import os
import reprlib
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from numbers import Integral
from typing import Any

import numpy as np

from samebits import progress
from samebits.checkpoints import open_checkpoint
from samebits.checkpoints.source import Checkpoint
from samebits.config import DEFAULT_MODEL, EngineConfig
from samebits.engine.engine import Engine
from samebits.engine.generation import Context, Generation
from samebits.errors import RequestError, SamebitsError, check_names
from samebits.inputs.text import Messages, Tokenizer
from samebits.models.loading import load_model
from samebits.request import DefaultSeed, Request, RequestOutput, SamplingParams

Prompt = str | Mapping[str, Any]  # text, {"prompt": text} or {"prompt_token_ids": [...]}
Params = SamplingParams | Sequence[SamplingParams] | None

_LOOKAHEAD = 16  # results that may wait for an earlier one, as a multiple of max_num_seqs
_SCORE_ONLY = SamplingParams(temperature=0, max_tokens=0)


class ScoringError(SamebitsError):
    """Some prompts could not be scored. `results` has the others' scores, and None for these."""

    def __init__(self, message: str, results: list[np.ndarray | None]) -> None:
        super().__init__(message)
        self.results = results


class LLM:
    """A loaded model and its engine. Several threads may call it at once; their requests share batches.

    `model` is a hub name, a folder or a checkpoint file. `seed` seeds the sampled requests that have no seed of their
    own. The other options are those of `EngineConfig`.
    """

    def __init__(
        self,
        model: str | os.PathLike[str] | Checkpoint = DEFAULT_MODEL,
        *,
        revision: str | None = None,
        seed: int | None = None,
        **options: Any,
    ) -> None:
        check_names("option", options, [field.name for field in dataclasses.fields(EngineConfig)])
        self.config, self.seed = EngineConfig(**options), SamplingParams(seed=seed).seed
        checkpoint = model if isinstance(model, Checkpoint) else open_checkpoint(model, revision)
        self.name = checkpoint.name
        self.model = load_model(checkpoint, self.config)
        self.tokenizer = Tokenizer.load(checkpoint.folder)
        self.engine = Engine(self.model.decoder, self.config)
        self.lock = threading.RLock()  # held for each use of the engine
        self._request_ids = itertools.count()

    @property
    def fingerprint(self) -> str:
        """A hash of all but the request that decides the bits: weights, config, numerics version and device class."""
        return self.model.fingerprint.value

    @property
    def context(self) -> Context:
        return Context(self.engine.spec.vocab_size, self.model.end_ids, self.engine.sizing, self.tokenizer)

    def generate(
        self, prompts: Prompt | Sequence[Prompt], sampling_params: Params = None, *, use_tqdm: bool = True
    ) -> list[RequestOutput]:
        """Continue each prompt as it stands. Params are one for all, or one for each prompt."""
        return self._run_all(self._requests(_as_list(prompts), sampling_params, self.request), use_tqdm)

    def chat(
        self,
        messages: Messages | Sequence[Messages],
        sampling_params: Params = None,
        *,
        use_tqdm: bool = True,
        **template_options: Any,
    ) -> list[RequestOutput]:
        """Answer a conversation, or each of a list. The options are those of `Tokenizer.render_chat`."""
        several = isinstance(messages, list | tuple) and messages and isinstance(messages[0], list | tuple)

        def build(conversation: Messages, params: SamplingParams) -> Request:
            return self.chat_request(conversation, params, **template_options)

        return self._run_all(
            self._requests(list(messages) if several else [messages], sampling_params, build), use_tqdm
        )

    def score(self, prompts: Prompt | Sequence[Prompt], *, use_tqdm: bool = False) -> list[np.ndarray]:
        """For each prompt, a float32 array with the logprob of each token after the first."""
        requests = self._requests(_as_list(prompts), _SCORE_ONLY, self.request)
        results = self._run_all([dataclasses.replace(request, score_from=1) for request in requests], use_tqdm)
        for index, result in enumerate(results):
            if result.error:
                scores = [None if other.error else other.prompt_token_logprobs for other in results]
                raise ScoringError(f"prompt {index}: {result.error}", scores)
        return [result.prompt_token_logprobs for result in results]

    def request(self, prompt: Prompt, params: SamplingParams) -> Request:
        """Tokenize and check a prompt."""
        fields = {"prompt": prompt} if isinstance(prompt, str) else prompt
        if not isinstance(fields, Mapping) or not fields:
            raise RequestError(f'a prompt is a string or {{"prompt_token_ids": [...]}}, not {reprlib.repr(prompt)}')
        check_names("prompt field", fields, ["prompt", "prompt_token_ids"])
        text = fields.get("prompt")
        if "prompt_token_ids" in fields:
            ids = _token_ids(fields["prompt_token_ids"])
        elif isinstance(text, str):
            ids = self._encode(text, add_special_tokens=True)
        else:
            raise RequestError(f"prompt must be a string, not {reprlib.repr(text)}")
        request = Request(ids, params, text)
        self.context.check(request)
        return request

    def chat_request(self, messages: Messages, params: SamplingParams, **template_options: Any) -> Request:
        """Apply the chat template, then tokenize and check."""
        text = self._tokenizer().render_chat(messages, **template_options)
        return self.request({"prompt": text, "prompt_token_ids": self._encode(text, add_special_tokens=False)}, params)

    def run(self, requests: Iterable[Request]) -> Iterator[RequestOutput]:
        """Results in the order of the requests, which are read only as the engine has room for them."""
        return self._drive(requests, partial_results=False)

    def stream(self, request: Request) -> Iterator[RequestOutput]:
        """The result so far, after each step. Its text only grows, and the last one is finished."""
        return self._drive([request], partial_results=True)

    def reset_prefix_cache(self) -> None:
        with self.lock:
            self.engine.pool.forget_prefixes()

    def _drive(self, requests: Iterable[Request], partial_results: bool) -> Iterator[RequestOutput]:
        source, pending, batch = iter(requests), deque[Generation](), self.engine.sizing.step.sequences
        try:
            while True:
                with self.lock:
                    while not pending or (
                        len(self.engine.scheduler.waiting) < 2 * batch and len(pending) < _LOOKAHEAD * batch
                    ):
                        if (request := next(source, None)) is None:
                            break
                        pending.append(Generation(self.context, request, str(next(self._request_ids))))
                        for sample in pending[-1].samples:
                            self.engine.add(sample)
                    if not pending:
                        return
                    if not pending[0].finished:
                        self.engine.step()
                    if not (pending[0].finished or partial_results):
                        continue
                    output = (pending.popleft() if pending[0].finished else pending[0]).output()
                yield output
        finally:
            with self.lock:
                for sample in (sample for generation in pending for sample in generation.samples):
                    self.engine.remove(sample)

    def _requests(
        self, prompts: list[Any], params: Params, build: Callable[[Any, SamplingParams], Request]
    ) -> list[Request]:
        each = list(params) if isinstance(params, Sequence) else [params or SamplingParams()] * len(prompts)
        if len(each) != len(prompts) or not all(isinstance(one, SamplingParams) for one in each):
            raise RequestError(f"sampling_params must be one SamplingParams, or one for each of {len(prompts)} prompts")
        requests, seed = [], DefaultSeed(self.seed)
        for index, pair in enumerate(zip(prompts, each, strict=True)):
            try:
                requests.append(seed.apply(build(*pair)))
            except RequestError as error:
                raise RequestError(f"prompt {index}: {error}" if len(prompts) > 1 else str(error)) from None
        return requests

    def _run_all(self, requests: list[Request], show_progress: bool) -> list[RequestOutput]:
        results = self.run(requests)
        return list(progress.track(results, len(requests), "Generating") if show_progress else results)

    def _tokenizer(self) -> Tokenizer:
        if self.tokenizer is None:
            raise RequestError(f"{self.name} has no tokenizer, so it takes prompt_token_ids and not text")
        return self.tokenizer

    def _encode(self, text: str, add_special_tokens: bool) -> list[int]:
        tokenizer, limit = self._tokenizer(), self.engine.sizing.max_length
        if not text:
            raise RequestError("the prompt is empty")
        if len(text) > 16 * limit and len(text) > limit * tokenizer.longest_token:  # too long even to tokenize
            raise RequestError(f"the prompt is too long: {len(text):,} characters cannot fit in {limit:,} tokens")
        return tokenizer.encode(text, add_special_tokens)


def _as_list(prompts: Any) -> list[Any]:
    return [prompts] if isinstance(prompts, str | Mapping) or not isinstance(prompts, Iterable) else list(prompts)


def _token_ids(values: Any) -> list[int]:
    values = values.tolist() if hasattr(values, "tolist") else values
    kinds = set(map(type, values)) if isinstance(values, list | tuple | range) else {str}
    if not all(issubclass(kind, Integral) and kind is not bool for kind in kinds):
        raise RequestError(f"prompt_token_ids must be a list of integers, not {reprlib.repr(values)}")
    return list(map(int, values))
