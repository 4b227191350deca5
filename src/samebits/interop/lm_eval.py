"""The lm-evaluation-harness back end `samebits`. It tokenizes and truncates as the harness's `hf` back end does."""

import dataclasses
import functools
import logging
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple, cast

import lm_eval.models  # noqa: F401  (the built-in back ends are loaded only while the registry is empty)
from lm_eval.api.instance import Instance
from lm_eval.api.model import TemplateLM
from lm_eval.api.registry import register_model
from lm_eval.models.utils import handle_stop_sequences, normalize_gen_kwargs, postprocess_generated_text
from lm_eval.utils import get_rolling_token_windows, make_disjoint_window

from samebits import progress
from samebits.config import DEFAULT_MODEL
from samebits.errors import RequestError, SamebitsError, check_choice, check_integer, check_names
from samebits.evaluation.scoring import scoring_request
from samebits.llm import LLM
from samebits.request import DefaultSeed, Request, RequestOutput, SamplingParams

Pair = tuple[list[int], list[int]]  # a context, and the continuation to score

_SAMPLING_FIELDS = {field.name for field in dataclasses.fields(SamplingParams)} - {"n", "stop", "skip_special_tokens"}

logger = logging.getLogger(__name__)


class _Generation(NamedTuple):
    request: Request
    until: list[str]  # the text ends before any of these
    is_cut: bool  # whether the context lost its start


@register_model("samebits")
class SamebitsLM(TemplateLM):
    """`pretrained` is a model's name or a loaded `LLM`. Options that are not named here go to `LLM`."""

    def __init__(
        self,
        pretrained: str | LLM = DEFAULT_MODEL,
        *,
        peft: str | None = None,
        max_length: int | None = None,
        max_gen_toks: int = 256,
        add_bos_token: bool | None = None,
        prefix_token_id: int | None = None,
        think_end_token: str | None = None,
        chat_template_args: Mapping[str, Any] | None = None,
        seed: int = 1234,
        device: str = "auto",
        batch_size: int | str | None = None,  # the engine makes its own batches, and they change no result
        max_batch_size: int | None = None,
        trust_remote_code: bool = False,  # the harness passes it on for data sets; no model's code is ever run
        **options: Any,
    ) -> None:
        super().__init__()
        check_integer("max_gen_toks", max_gen_toks, 0)
        check_choice("add_bos_token", add_bos_token, [None, True, False])
        if not isinstance(think_end_token, str | None):  # the `hf` back end also takes an id
            raise RequestError(f"think_end_token must be the token's text, such as </think>, not {think_end_token!r}")
        device = "auto" if device == "cuda:0" else device  # the harness's default, also where there is no GPU
        self.llm = pretrained if isinstance(pretrained, LLM) else LLM(str(pretrained), device=device, **options)
        if self.llm.tokenizer is None:
            raise RequestError(f"{self.llm.name} has no tokenizer, and the harness's tasks are text")
        if prefix_token_id is not None:
            check_integer("prefix_token_id", prefix_token_id, 0, self.llm.engine.spec.vocab_size - 1)
        self._tokenizer, self.tokenizer = self.llm.tokenizer, self.llm.tokenizer.inner
        self._encode = functools.lru_cache(2)(self._tokenizer.encode)  # each choice asks for its context again
        self._adapter = self.llm.adapter(peft)
        context = self.llm.config.max_model_len or self.llm.engine.spec.max_length  # never what memory allows
        self.max_length = context if max_length is None else max_length
        check_integer("max_length", self.max_length, 1, context)
        self.max_gen_toks, self._seed, self._think_end = max_gen_toks, seed, think_end_token
        self._add_bos, self._prefix, self._template_args = add_bos_token, prefix_token_id, chat_template_args

    @classmethod
    def create_from_arg_obj(
        cls, arg_dict: dict[str, Any], additional_config: dict[str, Any] | None = None
    ) -> "SamebitsLM":
        """The harness always passes a device and a batch size. Those in `--model_args` win."""
        return super().create_from_arg_obj(arg_dict, {**(additional_config or {}), **dict.fromkeys(arg_dict)})

    @property
    def eot_token_id(self) -> int:
        return self.tokenizer.eos_token_id

    @property
    def prefix_token_id(self) -> int:
        for token in (self._prefix, self.tokenizer.bos_token_id, self.eot_token_id):
            if token is not None:
                return token
        raise RequestError("this tokenizer has no start or end token; pass prefix_token_id in --model_args")

    @property
    def tokenizer_name(self) -> str:
        return self.llm.name.replace("/", "__")

    def get_model_info(self) -> dict[str, str]:
        """Saved with the results."""
        adapter = {"peft_digest": self._adapter.digest} if self._adapter else {}
        return {"model_dtype": str(self.llm.model.dtype), "model_fingerprint": self.llm.fingerprint, **adapter}

    def tok_encode(self, string: str, add_special_tokens: bool | None = None, **_: Any) -> list[int]:
        if add_special_tokens is None:  # a chat template may have written the start token already
            has_start = string.startswith(self._tokenizer.decode([self.prefix_token_id]))
            add_special_tokens = not has_start and self._add_bos is not False
        return self._encode(string, add_special_tokens)

    def apply_chat_template(self, chat_history: list[dict[str, str]], add_generation_prompt: bool = True) -> str:
        return self._tokenizer.render_chat(
            chat_history,
            add_generation_prompt=add_generation_prompt,
            continue_final_message=not add_generation_prompt,
            chat_template_kwargs=self._template_args,
        )

    def _loglikelihood_tokens(
        self, requests: list[tuple[tuple[str, str], list[int], list[int]]], disable_tqdm: bool = False, **_: Any
    ) -> list[tuple[float, bool]]:
        answers: list[Any] = [None] * len(requests)
        for index, result in self._score([(context, rest) for _, context, rest in requests], disable_tqdm):
            is_greedy = bool((result.prompt_token_ranks == 1).all())
            answers[index] = (math.fsum(result.prompt_token_logprobs.tolist()), is_greedy)
            self.cache_hook.add_partial("loglikelihood", requests[index][0], answers[index])
        return answers

    def loglikelihood_rolling(self, requests: list[Instance], disable_tqdm: bool = False) -> list[float]:
        windows = [
            (owner, make_disjoint_window(window))
            for owner, request in enumerate(requests)
            for window in get_rolling_token_windows(
                self.tok_encode(request.args[0]), self.prefix_token_id, self.max_length, context_len=1
            )
        ]
        logprobs: list[list[float]] = [[] for _ in requests]
        for index, result in self._score([pair for _, pair in windows], disable_tqdm):
            logprobs[windows[index][0]] += result.prompt_token_logprobs.tolist()
        return list(map(math.fsum, logprobs))

    def generate_until(self, requests: list[Instance], disable_tqdm: bool = False) -> list[str]:
        seed = DefaultSeed(self._seed)  # so that a task's repeats differ from each other
        jobs = [self._generation(*request.args[:2]) for request in requests]
        self._warn_of_cuts(sum(job.is_cut for job in jobs))
        texts = []
        results = self._run([seed.apply(job.request) for job in jobs], "Generating", disable_tqdm)
        for result, request, job in zip(results, requests, jobs, strict=True):
            text = self._tokenizer.decode(result.outputs[0].token_ids, skip_special_tokens=True)
            texts.append(postprocess_generated_text(text, job.until, self._think_end))
            self.cache_hook.add_partial("generate_until", request.args, texts[-1])
        return texts

    def _score(self, pairs: Sequence[Pair], disable_tqdm: bool) -> Iterator[tuple[int, RequestOutput]]:
        """Sorted by their tokens, requests that share a prefix are neighbours, so the cache still has it."""
        requests = [self._scoring(*pair) for pair in pairs]
        self._warn_of_cuts(sum(len(context) + len(rest) > self.max_length + 1 for context, rest in pairs))
        order = sorted(range(len(requests)), key=lambda index: cast(list[int], requests[index].prompt_token_ids))
        results = self._run([requests[index] for index in order], "Scoring", disable_tqdm)
        return zip(order, results, strict=True)

    def _scoring(self, context: list[int], continuation: list[int]) -> Request:
        if len(continuation) > self.max_length:
            raise RequestError(f"a continuation has {len(continuation):,} tokens; max_length is {self.max_length:,}")
        tokens = ((context or [self.prefix_token_id]) + continuation)[-(self.max_length + 1) :]
        return scoring_request(tokens, len(continuation))

    def _generation(self, context: str, arguments: dict[str, Any]) -> _Generation:
        options = dict(normalize_gen_kwargs(arguments, self.max_gen_toks))
        end = None if self.eot_token_id is None else self._tokenizer.decode([self.eot_token_id])
        until = [text for text in handle_stop_sequences(options.pop("until"), end) if text]
        new_tokens = options.pop("max_gen_toks")
        if new_tokens >= self.max_length:
            raise RequestError(
                f"max_gen_toks is {new_tokens:,}, which leaves no room for a prompt in {self.max_length:,} tokens; "
                "lower it with --gen_kwargs max_gen_toks=N"
            )
        whole = self.tok_encode(context) or [self.prefix_token_id]
        tokens = whole[new_tokens - self.max_length :]
        if "max_length" in options:  # as in `transformers`, it counts the prompt
            check_integer("max_length", options["max_length"], 1)
            new_tokens = max(1, options.pop("max_length") - len(tokens))
        if options.pop("num_beams", 1) != 1:
            raise RequestError("this back end does not run the harness's num_beams")
        if "min_new_tokens" in options:
            options["min_tokens"] = options.pop("min_new_tokens")
        options.setdefault("temperature", 1.0 if options.pop("do_sample") else 0.0)
        check_names("generation argument", options, sorted(_SAMPLING_FIELDS))
        stop = [] if self._think_end else until  # they count only after the thinking
        params = SamplingParams(**options, max_tokens=new_tokens, stop=stop, skip_special_tokens=False)
        return _Generation(Request(tokens, params), until, len(tokens) < len(whole))

    def _warn_of_cuts(self, count: int) -> None:
        if count:
            logger.warning("%d contexts lose their start, to fit in max_length=%d.", count, self.max_length)

    def _run(self, requests: list[Request], description: str, disable_tqdm: bool) -> Iterator[RequestOutput]:
        for request in requests:  # now, and not hours into the run
            self.llm.context.check(request)
        results = self.llm.run(dataclasses.replace(request, adapter=self._adapter) for request in requests)
        for result in results if disable_tqdm else progress.track(results, len(requests), description):
            if result.error:
                raise SamebitsError(f"a request failed: {result.error}")
            yield result
