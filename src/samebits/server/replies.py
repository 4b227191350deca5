"""Pieces of choices, written as completions or chat completions."""

import base64
import io
import secrets
import time
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from samebits.engine.generation import Generation
from samebits.request import Logprob
from samebits.server import shapes
from samebits.server.bodies import Asked, ChatBody
from samebits.server.progress import Delta, Token
from samebits.server.served import Served
from samebits.server.vocabulary import id_text
from samebits.server.worker import ServerJob


class Writer:
    """Writes the reply to one request."""

    prefix: str
    whole_object: str
    chunk_object: str

    def __init__(self, body: Asked, jobs: Sequence[ServerJob], served: Served) -> None:
        self._body, self._served = body, served
        self._spell = id_text if body.return_tokens_as_token_ids else served.vocabulary.token_text
        self._prompt_tokens, self._new_tokens = sum(len(job.request.prompt_token_ids) for job in jobs), 0
        self.envelope = shapes.Envelope(
            id=f"{self.prefix}-{secrets.token_hex(12)}",
            object=self.chunk_object if body.stream else self.whole_object,
            created=int(time.time()),
            model=body.model or served.name,
            system_fingerprint=served.fingerprint,
        )
        if adapter := jobs[0].request.adapter:
            self.envelope["lora_digest"] = adapter.digest

    @property
    def usage(self) -> shapes.Usage:
        """Of what has been written. It leaves out cached tokens, which depend on other clients."""
        prompt, new = self._prompt_tokens, self._new_tokens
        return {"prompt_tokens": prompt, "completion_tokens": new, "total_tokens": prompt + new}

    def whole(self, deltas: Iterable[Delta]) -> str:
        each = list(deltas)
        choices = ",".join(shapes.to_json(self._choice(delta)) for delta in each)  # other threads run in between
        rest = shapes.to_json({**self.envelope, **self._beside_choices(each[0]), "usage": self.usage})
        return f'{rest[:-1]},"choices":[{choices}]}}'

    def chunks(self, deltas: Iterable[Delta]) -> str:
        options, events = self._body.stream_options, []
        for delta in deltas:
            chunk: dict[str, Any] = {**self.envelope, **self._beside_choices(delta), "choices": [self._choice(delta)]}
            if options.include_usage:
                chunk["usage"] = self.usage if options.continuous_usage_stats else None
            events.append(event(chunk))
        return "".join(events)

    def last_chunk(self) -> str:
        wanted = self._body.stream_options.include_usage
        return event({**self.envelope, "choices": [], "usage": self.usage}) if wanted else ""

    def _choice(self, delta: Delta) -> shapes.ChoiceFields:
        raise NotImplementedError

    def _beside_choices(self, delta: Delta) -> shapes.PromptFields:
        return {}

    def _choice_fields(self, delta: Delta) -> shapes.ChoiceFields:
        self._new_tokens += len(delta.tokens)
        end = delta.end
        fields = shapes.ChoiceFields(index=delta.index, finish_reason=end.finish_reason if end else None)
        if self._body.return_token_ids:
            fields["token_ids"] = [token.id for token in delta.tokens]
        if end:
            fields["stop_reason"], fields["digest"], fields["seed"] = end.stop_reason, end.digest, end.seed
            if end.seed is not None:
                fields["sample_index"] = self._body.sample_index + end.index
            if end.routed_experts is not None:
                np.save(file := io.BytesIO(), end.routed_experts)
                fields["routed_experts"] = base64.b64encode(file.getvalue()).decode()
        return fields

    def _prompt_fields(self, job: ServerJob) -> shapes.PromptFields:
        fields, count = shapes.PromptFields(), self._body.prompt_logprobs
        if self._body.return_token_ids:
            fields["prompt_token_ids"] = list(job.request.prompt_token_ids)
        if count is not None:
            fields["prompt_logprobs"] = [None, *(self._ranked(token, count) for token in _scored_prompt(job))]
        return fields

    def _ranked(self, token: Token, count: int) -> dict[str, shapes.RankedLogprob]:
        entries = [(token.id, token.alternatives[token.id]), *_best(token.alternatives, count)]
        return {
            str(key): {"logprob": entry.logprob, "rank": entry.rank, "decoded_token": self._spell(key)}
            for key, entry in entries
        }


class CompletionWriter(Writer):
    prefix, whole_object, chunk_object = "cmpl", "text_completion", "text_completion"

    def __init__(self, body: Asked, jobs: Sequence[ServerJob], served: Served) -> None:
        super().__init__(body, jobs, served)
        self._echoes = {job: self._prompt_text(job) if body.echo else "" for job in jobs}

    def _choice(self, delta: Delta) -> shapes.CompletionChoice:
        echo = self._echoes[delta.job]
        choice: shapes.CompletionChoice = {
            **self._choice_fields(delta),
            "text": echo + delta.text if delta.is_first else delta.text,
            "logprobs": None if self._body.alternatives is None else self._logprobs(delta, echo),
        }
        return {**choice, **self._prompt_fields(delta.job)} if delta.is_first else choice

    def _prompt_text(self, job: ServerJob) -> str:
        tokenizer = self._served.llm.tokenizer
        return job.request.prompt or (tokenizer.decode(job.request.prompt_token_ids) if tokenizer else "")

    def _logprobs(self, delta: Delta, echo: str) -> shapes.CompletionLogprobs:
        tokens, offsets = delta.tokens, [len(echo) + token.offset for token in delta.tokens]
        unscored: Sequence[int] = []  # nothing predicts the first token of a prompt
        if self._body.echo and delta.is_first:
            prompt = delta.job.request.prompt_token_ids
            unscored, tokens = prompt[:1], [*_scored_prompt(delta.job), *tokens]
            offsets = self._served.vocabulary.offsets(prompt, echo) + offsets
        return {
            "tokens": [*map(self._spell, unscored), *(self._spell(token.id) for token in tokens)],
            "token_logprobs": [*(None for _ in unscored), *(token.logprob for token in tokens)],
            "top_logprobs": [*(None for _ in unscored), *map(self._top, tokens)],
            "text_offset": offsets,
        }

    def _top(self, token: Token) -> dict[str, float]:
        """The best, then the token itself. Of two ids with one spelling, the likelier stays."""
        top: dict[str, float] = {}
        for key, entry in _best(token.alternatives, self._body.alternatives or 0):
            top.setdefault(self._spell(key), entry.logprob)
        top.setdefault(self._spell(token.id), token.logprob)
        return top


class ChatWriter(Writer):
    prefix, whole_object, chunk_object = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def chunks(self, deltas: Iterable[Delta]) -> str:
        """A choice opens with a chunk that has no tokens: OpenAI's client would count their logprobs twice."""
        pieces = []
        for delta in deltas:
            if delta.is_first:
                pieces.append(replace(delta, text="", tokens=[], end=None))
            pieces.append(replace(delta, is_first=False) if delta.is_first else delta)
        return super().chunks(pieces)

    def _choice(self, delta: Delta) -> shapes.ChatChoice:
        message = shapes.AssistantMessage(content=delta.text)
        if delta.is_first:
            message = {"role": "assistant", "content": self._echo() + delta.text}
        choice: shapes.ChatChoice = {**self._choice_fields(delta), "logprobs": None}
        choice["delta" if self._body.stream else "message"] = message
        if self._body.alternatives is not None:
            choice["logprobs"] = {"content": [self._chosen(token) for token in delta.tokens]}
        return choice

    def _beside_choices(self, delta: Delta) -> shapes.PromptFields:
        return self._prompt_fields(delta.job) if delta.is_first and delta.index == 0 else {}

    def _echo(self) -> str:
        """As in vLLM: the last message, if it is the assistant's."""
        assert isinstance(self._body, ChatBody)
        last = self._body.messages[-1]
        if not self._body.echo or last.role != "assistant":
            return ""
        return last.content if isinstance(last.content, str) else "\n".join(part.text or "" for part in last.content)

    def _chosen(self, token: Token) -> shapes.ChosenLogprob:
        best = _best(token.alternatives, self._body.alternatives or 0)
        return {**self._entry(token.id, token.logprob), "top_logprobs": [self._entry(k, e.logprob) for k, e in best]}

    def _entry(self, token: int, logprob: float) -> shapes.TokenLogprob:
        data = self._served.vocabulary.token_bytes(token)
        return {"token": self._spell(token), "logprob": logprob, "bytes": list(data)}


def event(data: Any) -> str:
    return f"data: {shapes.to_json(data)}\n\n"


def _best(alternatives: Mapping[int, Logprob], count: int) -> list[tuple[int, Logprob]]:
    return sorted(alternatives.items(), key=lambda item: (item[1].rank, item[0]))[:count]


def _scored_prompt(job: ServerJob) -> list[Token]:
    """The prompt's tokens after the first."""
    assert isinstance(job, Generation)
    first = job.samples[0]
    scored = zip(job.request.prompt_token_ids[1:], first.prompt_logprobs, first.prompt_alternatives, strict=True)
    return [Token(token, logprob, 0, alternatives) for token, logprob, alternatives in scored]
