"""--trace, on the commands that run a model."""

import json

import numpy as np
import pytest

from samebits import SamebitsError
from samebits.routing.trace import read_trace
from tests.evaluation.helpers import PROSE, samebits, text_model
from tests.routing.helpers import command
from tests.support import DEVICE, as_prompts, greedy, load

MODEL = [word for name, value in DEVICE.items() for word in (f"--{name.replace('_', '-')}", value)]


def run(name, *arguments):
    return samebits(name, "--model", text_model(), *MODEL, *arguments)


def write_lines(path, lines):
    path.write_text("".join(json.dumps(line) + "\n" for line in lines))
    return path


def test_perplexity_traces_each_scored_token_once(tmp_path):
    texts = {"long": PROSE[:700], "empty": "", "short": PROSE[900:930]}
    file = write_lines(tmp_path / "in.jsonl", [{"id": name, "text": text} for name, text in texts.items()])
    options = file, "--window", 40, "--stride", 25, "--json"
    printed = run("perplexity", *options, "--trace", tmp_path / "trace")
    assert printed == run("perplexity", *options)

    llm, runs = load(text_model(), enable_return_routed_experts=True), list(read_trace(tmp_path / "trace")[1])
    assert sum(len(each.experts) for each in runs) == json.loads(printed)["tokens"] and len(runs) > 4
    for each in runs:
        stream = [0, *llm.tokenizer.encode(texts[each.id], add_special_tokens=False)]
        [window] = llm.generate(as_prompts(stream[max(0, each.end - 40) : each.end]), greedy(1), use_tqdm=False)
        assert each.token_ids.tolist() == stream[each.start : each.end]
        np.testing.assert_array_equal(each.experts, window.outputs[0].routed_experts[-len(each.experts) :])


def test_a_trace_overwrites_no_other_file_of_the_command(tmp_path):
    file, link = write_lines(tmp_path / "in.jsonl", [{"text": "a"}]), tmp_path / "link"
    link.hardlink_to(file)
    for options in (("--trace", link), ("--trace", tmp_path / "new", "--per-token", tmp_path / "." / "new")):
        with pytest.raises(SamebitsError, match="--trace would overwrite"):
            run("perplexity", file, *options)
    assert file.read_text() == '{"text": "a"}\n'


def test_generate_gives_one_trace_for_any_order_and_batch(tmp_path):
    lines = [{"id": f"q{index}", "prompt": PROSE[200 : 230 + 9 * index]} for index in range(5)]
    lines[1] |= {"n": 2, "temperature": 1}
    a, b, c = (tmp_path / name for name in "abc")

    def generate(lines, *options):
        return run("generate", "--input", write_lines(tmp_path / "in.jsonl", lines), "--max-tokens", 6, *options)

    assert generate(lines, "--trace", a) == generate(lines)
    generate(lines, "--trace", b, "--max-num-seqs", 2, "--max-num-batched-tokens", 7)
    assert a.read_bytes() == b.read_bytes()
    c.write_text(generate([line | {"return_routed_experts": True} for line in reversed(lines)], "--trace", b))
    for other in (b, c):
        code, printed = command("routing", "diff", a, other)
        assert code == 0 and printed.startswith("the same: 6 requests")


def test_one_streamed_prompt_is_traced(tmp_path):
    options = "generate", "Apache License", "--max-tokens", 4, "--trace"
    run(*options, tmp_path / "streamed")
    run(*options, tmp_path / "batch", "--output", tmp_path / "out")
    assert len(list(read_trace(tmp_path / "streamed")[1])) == 1
    assert (tmp_path / "streamed").read_bytes() == (tmp_path / "batch").read_bytes()
