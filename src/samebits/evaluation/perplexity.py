"""The perplexity of documents, each scored alone through a sliding window."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from samebits import progress
from samebits.errors import RequestError, check_integer
from samebits.evaluation.scoring import LN2, exact_sum, perplexity_of, scores_of, scoring_request
from samebits.inputs.fairseq_text import FairseqTokenizer
from samebits.inputs.text import Tokenizer
from samebits.llm import LLM
from samebits.request import RequestOutput

DEFAULT_WINDOW = 2048


class Window(NamedTuple):
    """The model reads tokens [start, end - 1), and the last `targets` of [start, end) are scored."""

    start: int
    end: int
    targets: int


class ScoredText(NamedTuple):
    token_ids: np.ndarray  # int32: those that were scored
    logprobs: np.ndarray  # float32


@dataclass(frozen=True)
class Perplexity:
    texts: list[ScoredText]
    window: int
    stride: int
    start_token: int | None
    tokens: int
    words: int
    bytes: int
    logprob: float

    @property
    def perplexity(self) -> float | None:
        return perplexity_of(self.logprob, self.tokens)

    @property
    def word_perplexity(self) -> float | None:
        return perplexity_of(self.logprob, self.words)

    @property
    def byte_perplexity(self) -> float | None:
        return perplexity_of(self.logprob, self.bytes)

    @property
    def bits_per_byte(self) -> float:
        return -self.logprob / self.bytes / LN2


def windows(length: int, window: int, stride: int, lead: int = 1) -> Iterator[Window]:
    """Each token after the first `lead` is a target once. Each window, the last too, is as full as the text allows."""
    scored = lead
    while scored < length:
        end = min(length, max(window, lead) + 1 if scored == lead else scored + stride)
        yield Window(max(0, end - 1 - window), end, end - scored)
        scored = end


def perplexity(
    llm: LLM,
    texts: str | Sequence[str],
    *,
    window: int | None = None,
    stride: int | None = None,
    start_token: bool = True,
    use_tqdm: bool = False,
    on_window: Callable[[int, Window, RequestOutput], None] | None = None,  # gets the text's index first
) -> Perplexity:
    """With `start_token`, each text follows the model's start token. Without, its own first token is not scored."""
    texts = [texts] if isinstance(texts, str) else texts
    if llm.tokenizer is None:
        raise RequestError(f"{llm.name} has no tokenizer, so it cannot score text")
    context = llm.config.max_model_len or llm.engine.spec.max_length  # never what memory allows: that varies
    window = min(DEFAULT_WINDOW, context) if window is None else window
    stride = window if stride is None else stride
    check_integer("window", window, 1, context)
    check_integer("stride", stride, 1, window)

    start = _start_tokens(llm.tokenizer) if start_token else []
    lead = max(1, len(start))
    streams = [np.array(start + llm.tokenizer.encode(text, add_special_tokens=False), np.int32) for text in texts]
    plans = [list(windows(len(stream), window, stride, lead)) for stream in streams]
    if not any(plans):
        raise RequestError("there is no token to score")
    results = llm.run(
        scoring_request(stream[part.start : part.end].tolist(), part.targets)
        for stream, plan in zip(streams, plans, strict=True)
        for part in plan
    )
    if use_tqdm:
        results = progress.track(results, sum(map(len, plans)), "Scoring windows")
    places, scores = ((index, part) for index, plan in enumerate(plans) for part in plan), []
    for result, (index, part) in zip(results, places, strict=True):
        scores.append(scores_of(result, f"document {index + 1}"))
        if on_window:
            on_window(index, part, result)

    parts, nothing = iter(scores), np.zeros(0, np.float32)
    return Perplexity(
        texts=[
            ScoredText(stream[lead:], np.concatenate([nothing, *itertools.islice(parts, len(plan))]))
            for stream, plan in zip(streams, plans, strict=True)
        ],
        window=window,
        stride=stride,
        start_token=start[0] if start else None,
        tokens=sum(map(len, scores)),
        words=sum(len(text.split()) for text in texts),
        bytes=sum(len(text.encode()) for text in texts),
        logprob=exact_sum(scores),
    )


def _start_tokens(tokenizer: Tokenizer) -> list[int]:
    if isinstance(tokenizer, FairseqTokenizer):  # </s>, after <s> if it was trained with that
        return tokenizer.encode("")
    for token in (tokenizer.inner.bos_token_id, tokenizer.inner.eos_token_id):
        if token is not None:
            return [token]
    raise RequestError("this tokenizer has no start or end token to put before a text; pass --no-start-token")
