"""What a job has produced since it was last read. A whole reply is one read at the end, so it equals the stream."""

import bisect
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from samebits.engine.beams import BeamSearch
from samebits.engine.generation import Context, Generation, Sample
from samebits.inputs.detokenizer import Detokenizer
from samebits.request import CompletionOutput, Logprob
from samebits.server.failures import ApiError
from samebits.server.worker import Mark, ServerJob, Source


class Token(NamedTuple):
    id: int
    logprob: float
    offset: int  # in the generated text
    alternatives: Mapping[int, Logprob]


@dataclass
class Delta:
    """A piece of one choice."""

    job: ServerJob
    index: int  # among the choices of the request
    is_first: bool
    text: str
    tokens: list[Token]
    end: CompletionOutput | None  # with the last piece


@dataclass(eq=False)
class Cursor:
    """Follows a sample, or all the choices of a beam search. A reader that falls behind gets larger pieces."""

    job: ServerJob
    source: Source
    index: int
    mark: Mark
    scheduled: float | None = None  # times, for the metrics
    first_token: float | None = None
    last_token: float = 0.0
    _tokens_read: int = 0
    _text_read: int = 0
    _started: bool = False

    def backlog(self, mark: Mark) -> int:
        """A bound on the tokens that a read would have to write out, the prompt's included."""
        prompt = 0 if self._started else len(self.job.request.prompt_token_ids)
        return prompt + mark.tokens - self._tokens_read

    def read(self, mark: Mark, context: Context) -> Iterator[Delta]:
        if isinstance(self.source, Sample):
            yield from self._read_sample(self.source, mark, context)
        elif mark.finished:
            yield from self._read_search(self.source, context)

    def _read_sample(self, sample: Sample, mark: Mark, context: Context) -> Iterator[Delta]:
        end = sample.output() if mark.finished else None
        _raise_if(end.error if end else None, context)
        text, start, count = end.text if end else mark.text, self._tokens_read, mark.tokens
        offsets = sample.detokenizer.offsets if sample.detokenizer else []
        if offsets and not end:  # a token waits while a stop string could still cut the text before its start
            count = bisect.bisect_right(offsets, len(text), start, count)
        if count == start and len(text) == self._text_read and not end:
            return
        skipped = len(self.job.request.prompt_token_ids)
        tokens = [
            Token(
                sample.tokens[skipped + place],
                sample.logprobs[place],
                _offset(offsets, place, text),
                sample.alternatives[place] if sample.alternatives else {},
            )
            for place in range(start, count)
        ]
        delta = Delta(self.job, self.index, not self._started, text[self._text_read :], tokens, end)
        self._tokens_read, self._text_read, self._started = count, len(text), True
        yield delta

    def _read_search(self, search: BeamSearch, context: Context) -> Iterator[Delta]:
        result = search.output()
        _raise_if(result.error, context)
        for end in (beam.completion for beam in result.sequences):
            offsets: list[int] = []
            if context.tokenizer:
                detokenizer = Detokenizer(context.tokenizer, result.prompt_token_ids)
                detokenizer.whole(end.token_ids)
                offsets = detokenizer.offsets
            scored = enumerate(zip(end.token_ids, end.token_logprobs.tolist(), strict=True))
            tokens = [
                Token(token, logprob, _offset(offsets, place, end.text), {}) for place, (token, logprob) in scored
            ]
            yield Delta(search, self.index + end.index, True, end.text, tokens, end)


def cursors(job: ServerJob, first_index: int) -> list[Cursor]:
    if isinstance(job, Generation):
        samples = enumerate(job.samples, first_index)
        return [Cursor(job, sample, index, Mark(finished=sample.finished)) for index, sample in samples]
    return [Cursor(job, job, first_index, Mark())]


def _offset(offsets: list[int], place: int, text: str) -> int:
    """An end token, and the tokens of a stop string, start at the end of the text."""
    return min(offsets[place], len(text)) if place < len(offsets) else len(text)


def _raise_if(error: str | None, context: Context) -> None:
    if error:
        raise ApiError(400 if error == context.outgrown else 500, error)
