"""The lines of a prompts file and of a results file. docs/files.md describes both."""

import dataclasses
import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from samebits.errors import RequestError, check_names
from samebits.inputs.image_prompts import MARKER, with_images
from samebits.llm import LLM
from samebits.request import Image, Logprob, Request, RequestOutput, SamplingParams

FORMAT_VERSION = 1
_PROMPT_FIELDS = ("prompt", "messages", "prompt_token_ids")
_DEFAULTS = dataclasses.asdict(SamplingParams())
_ALWAYS_STATED = ("temperature", "max_tokens")  # the command line has other defaults for these


@dataclass(frozen=True)
class InputLine:
    id: Any
    kind: str  # one of _PROMPT_FIELDS
    content: Any
    params: SamplingParams
    lora: str | None = None  # a PEFT folder
    images: tuple[Path, ...] = ()

    @classmethod
    def parse(
        cls,
        fields: Mapping[str, Any],
        index: int,
        defaults: Mapping[str, Any],
        lora: str | None = None,
        images: Sequence[str] = (),
    ) -> "InputLine":
        """A null field counts as absent. A line without an id gets its index among the requests."""
        check_names("field", fields, ["id", "lora", "image", *_PROMPT_FIELDS, *_DEFAULTS])
        given = {name: value for name, value in fields.items() if value is not None}
        kinds = [name for name in _PROMPT_FIELDS if name in given]
        if len(kinds) != 1:
            raise RequestError(f"needs exactly one of {', '.join(_PROMPT_FIELDS)}, and has {len(kinds)}")
        if kinds[0] == "prompt" and not isinstance(given["prompt"], str):
            raise RequestError("prompt must be a string")
        if given[kinds[0]] in ("", []):
            raise RequestError("the prompt is empty")
        params = SamplingParams(**{**defaults, **{name: given[name] for name in given.keys() & _DEFAULTS.keys()}})
        paths = given.get("image", list(images))
        paths = paths if isinstance(paths, list) else [paths]
        if not all(isinstance(path, str) and path for path in paths):
            raise RequestError("image must be a path or a list of them")
        return cls(
            given.get("id", index), kinds[0], given[kinds[0]], params, given.get("lora", lora), tuple(map(Path, paths))
        )

    def request(self, llm: LLM, raw: bool, **template_options: Any) -> Request:
        """Unless `raw`, a text prompt is a user's message to a model that has a chat template.

        Pictures lead the text, unless it marks their places.
        """
        content, images = self.content, list(self.images)
        if self.kind == "prompt" and MARKER not in content:
            content = f"{MARKER}\n" * len(images) + content
        if self.kind == "messages":
            return llm.chat_request(with_images(content, images), self.params, self.lora, **template_options)
        if self.kind == "prompt" and not raw and llm.tokenizer and llm.tokenizer.has_chat_template:
            messages = [{"role": "user", "content": content}]
            return llm.chat_request(messages, self.params, self.lora, images=images, **template_options)
        return llm.request({self.kind: content, "multi_modal_data": {"image": images}}, self.params, self.lora)


def result_lines(line_id: Any, request: Request, result: RequestOutput, llm: LLM) -> Iterator[str]:
    """One line for each sample, with all that is needed to replay it alone, and nothing that varies between runs."""
    for output in result.outputs:
        params = dataclasses.replace(
            request.params, n=1, seed=output.seed, sample_index=request.params.sample_index + output.index
        )
        routes = output.routed_experts if params.return_routed_experts else None  # not those kept only for a trace
        settings = dataclasses.asdict(params).items()
        record = {
            "id": line_id,
            "text": output.text,
            "finish_reason": output.finish_reason,
            "stop_reason": output.stop_reason,
            "error": output.error,
            "token_ids": output.token_ids,
            "logprobs": _alternatives(output.logprobs),
            "digest": output.digest,
            "prompt_token_ids": result.prompt_token_ids,
            "images": [_image_record(placed.image) for placed in request.images] or None,
            "prompt_logprobs": _alternatives(result.prompt_logprobs),
            "routed_experts": None if routes is None else routes.tolist(),
            "params": {name: value for name, value in settings if name in _ALWAYS_STATED or value != _DEFAULTS[name]},
            "lora": request.adapter and request.adapter.name,
            "lora_digest": request.adapter and request.adapter.digest,
            "model": llm.name,
            "fingerprint": llm.fingerprint,
            "format": FORMAT_VERSION,
        }
        line = json.dumps({name: value for name, value in record.items() if value is not None}, ensure_ascii=False)
        yield line.encode(errors="backslashreplace").decode().translate(_LINE_BREAKS) + "\n"


_LINE_BREAKS = {code: f"\\u{code:04x}" for code in (0x85, 0x2028, 0x2029)}  # some readers would split a line there


def _image_record(image: Image) -> dict[str, str]:
    return ({"path": image.name} if image.name else {}) | {"digest": image.digest}


def _alternatives(positions: list[Any] | None) -> list[list[dict[str, Any]] | None] | None:
    def entries(position: dict[int, Logprob]) -> list[dict[str, Any]]:
        return [{"token_id": token, **dataclasses.asdict(entry)} for token, entry in position.items()]

    return positions and [position and entries(position) for position in positions]
