"""`samebits generate`"""

import datetime
import json
import re
import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, nullcontext
from pathlib import Path
from typing import IO, TYPE_CHECKING, Annotated, Any

import typer

from samebits import files
from samebits.cli.options import ModelOption, engine_options, sampling_options
from samebits.cli.routing import TraceOption, trace_options
from samebits.config import DEFAULT_MODEL
from samebits.errors import RequestError, SamebitsError

if TYPE_CHECKING:
    from samebits.request import RequestOutput

_CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def register(app: typer.Typer) -> None:
    app.command()(generate)


@engine_options
@sampling_options
def generate(
    prompts: Annotated[list[str] | None, typer.Argument(metavar="[PROMPT]...", show_default=False)] = None,
    model: ModelOption = DEFAULT_MODEL,
    input_file: Annotated[
        Path | None,
        typer.Option(
            "--input", help="JSON Lines: prompt, messages or prompt_token_ids; id; lora; image; any sampling field."
        ),
    ] = None,
    output: Annotated[Path | None, typer.Option(help="Write JSON Lines here, not to standard output.")] = None,
    trace: TraceOption = None,
    lora: Annotated[str | None, typer.Option(help="A PEFT adapter's folder, for lines that name none.")] = None,
    image: Annotated[
        list[str] | None, typer.Option(help="A picture, for prompts and lines that name none. May be repeated.")
    ] = None,
    raw: Annotated[
        bool, typer.Option("--raw", help="Continue the text as it stands, without the chat template.")
    ] = False,
    date: Annotated[
        datetime.datetime | None,
        typer.Option(formats=["%Y-%m-%d"], help="The date that a chat template sees. Default: 2025-01-01."),
    ] = None,
    *,
    sampling: dict[str, Any],
    engine: dict[str, Any],
) -> None:
    """Answer prompts. One prompt streams its text; several, or a file, give JSON Lines in input order."""
    from samebits import progress
    from samebits.inputs.images import check_present
    from samebits.llm import LLM
    from samebits.request import DefaultSeed, SamplingParams
    from samebits.results import InputLine, result_lines
    from samebits.routing.trace import open_trace

    if bool(prompts) == bool(input_file):
        raise RequestError("give either prompts or --input FILE")
    if input_file and output and output.is_file() and output.samefile(input_file):
        raise RequestError(f"--output would overwrite the input, {input_file}")
    engine |= trace_options(trace, input_file, output)
    defaults = _defaults(sampling)
    SamplingParams(**defaults)
    seed = DefaultSeed(defaults.pop("seed"))

    def place(number: int) -> AbstractContextManager[None]:
        return files.at_line(input_file, number) if input_file else nullcontext()

    lines = {}
    source = files.read_json_lines(input_file) if input_file else enumerate({"prompt": text} for text in prompts or ())
    for index, (number, fields) in enumerate(source):
        with place(number):
            lines[number] = InputLine.parse(fields, index, defaults, lora, image or ())
    if not lines:
        raise RequestError(f"{input_file} has no prompts")
    check_present(path for line in lines.values() for path in line.images)

    with ExitStack() as stack:
        file: IO[str] = stack.enter_context(files.replacing(output)) if output else sys.stdout
        llm, requests = LLM(model, **engine), []
        for number, line in lines.items():
            with place(number):
                requests.append(seed.apply(line.request(llm, raw, **({"date": date.date()} if date else {}))))

        writer = stack.enter_context(open_trace(trace, llm)) if trace else None
        params = requests[0].params
        only_text = params.n == 1 and params.logprobs is None and params.prompt_logprobs is None
        if len(requests) == 1 and only_text and not input_file and not output:
            result = _stream(llm.stream(requests[0]))
            if writer:
                writer.add(0, result)
            return
        results, failures = llm.run(requests), []
        if output or not file.isatty():  # on a terminal, the lines themselves show the progress
            results = progress.track(results, len(requests), "Generating")
        for result, line, request in zip(results, lines.values(), requests, strict=True):
            if writer:
                writer.add(line.id, result)
            file.writelines(result_lines(line.id, request, result, llm))
            file.flush()
            if result.error:
                failures.append(f"id {line.id!r}: {result.error}")
    if failures:
        raise SamebitsError(f"{len(failures)} of {len(requests)} requests failed, first {failures[0]}")


def _defaults(sampling: dict[str, Any]) -> dict[str, Any]:
    defaults = {"temperature": 0.0, "max_tokens": 256, "seed": 0, **sampling}
    if "logit_bias" in defaults:
        try:
            defaults["logit_bias"] = json.loads(defaults["logit_bias"])
        except ValueError as error:
            raise RequestError(f"--logit-bias is not JSON: {error}") from None
    return defaults


def _stream(results: Iterator["RequestOutput"]) -> "RequestOutput":
    shown = 0
    for result in results:
        text = result.outputs[0].text
        piece, shown = text[shown:], len(text)
        # A model's output must not be able to drive the terminal.
        print(_CONTROL_CHARACTERS.sub("", piece) if sys.stdout.isatty() else piece, end="", flush=True)
    print()
    if result.error:
        raise SamebitsError(result.error)
    if result.outputs[0].finish_reason == "length":
        print(f"(stopped after {len(result.outputs[0].token_ids)} tokens; see --max-tokens)", file=sys.stderr)
    return result
