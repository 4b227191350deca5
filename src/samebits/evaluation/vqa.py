"""Answers questions about pictures, a picture at a time, so that each is encoded and prefilled once."""

import hashlib
from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from samebits.engine.job import Job
from samebits.errors import RequestError
from samebits.evaluation.vqa_files import Progress, Question
from samebits.inputs.image_prompts import MARKER
from samebits.llm import LLM
from samebits.progress import track
from samebits.request import BeamSearchParams, Image, Request, RequestOutput, SamplingParams


@dataclass
class Outcome:
    keys: dict[int, str] = field(default_factory=dict)  # by a question's index, where the progress has its answer
    failures: list[str] = field(default_factory=list)
    resumed: int = 0


@dataclass(frozen=True)
class Answerer:
    llm: LLM
    image_folder: Path
    progress: Progress
    params: SamplingParams
    beams: BeamSearchParams | None = None
    chat_template: str | None = None  # in place of the model's
    trace: Callable[[str | int, RequestOutput], str] | None = None  # what to keep of a result's routes

    def answer(self, questions: Sequence[Question], show_progress: bool = False) -> Outcome:
        """Add the answers that the progress lacks. A bad picture or question fails only itself."""
        outcome, started = Outcome(), deque[tuple[int, str]]()

        def jobs() -> Iterator[Job[Any]]:
            for index, request in self._requests(questions, outcome.failures):
                if (key := self._key(questions[index], request)) in self.progress:
                    outcome.keys[index], outcome.resumed = key, outcome.resumed + 1
                else:
                    started.append((index, key))
                    yield self.llm.beam_job(request, self.beams) if self.beams else self.llm.generation(request)

        results = self.llm.run(jobs())
        left = max(0, len(questions) - self.progress.counts[self.params.seed])  # unless an input has changed
        for result in track(results, left, "Answering") if show_progress else results:
            index, key = started.popleft()
            name = questions[index].id
            if result.error:
                outcome.failures.append(f"question {name!r}: {result.error}")
                continue
            text = (result.sequences[0].completion if self.beams else result.outputs[0]).text.strip()
            routes = {"trace": self.trace(name, result)} if self.trace else {}
            self.progress.add(key, self.params.seed, question_id=name, text=text, **routes)
            outcome.keys[index] = key
        return outcome

    def _requests(self, questions: Sequence[Question], failures: list[str]) -> Iterator[tuple[int, Request]]:
        """Each sound question's index and request. Pictures are read only as they are needed."""
        by_picture = defaultdict(list)
        for index, question in enumerate(questions):
            by_picture[self.image_folder / question.image].append(index)
        for path, indices in by_picture.items():
            image = _noting(failures, "", self.llm.image, path)
            for index in indices if image else ():
                question = questions[index]
                if request := _noting(failures, f"question {question.id!r}: ", self._request, question, image):
                    yield index, request

    def _request(self, question: Question, image: Image) -> Request:
        text = question.text if MARKER in question.text else f"{MARKER}\n{question.text}"
        messages = [{"role": "user", "content": text}]
        return self.llm.chat_request(messages, self.params, images=[image], chat_template=self.chat_template)

    def _key(self, question: Question, request: Request) -> str:
        run = self.llm.fingerprint, self.llm.config.max_model_len, self.params, self.beams, bool(self.trace)
        own = question.id, request.prompt_token_ids, request.images[0].image.digest
        return hashlib.sha256(repr((run, own)).encode()).hexdigest()


def _noting(failures: list[str], place: str, make: Callable[..., Any], *arguments: Any) -> Any:
    try:
        return make(*arguments)
    except RequestError as error:
        failures.append(f"{place}{error}")
        return None
