import json
import logging
import signal
import subprocess
import sys
import time
from unittest import mock

import pytest

from samebits import cli
from samebits.engine.engine import Engine
from samebits.request import digest
from tests.support import DENSE, MOE, random_ids, run_python, save, tiny_folder, tiny_oracle


@pytest.fixture
def run(capsys, monkeypatch):
    """`samebits generate` in this process. Gives the exit status or error line, and standard output."""
    monkeypatch.setattr(signal, "signal", lambda *_: None)
    monkeypatch.setattr(logging, "basicConfig", lambda **_: None)

    def command(*arguments, model=None):
        model = model or tiny_folder("granitemoe-plain", "bfloat16")
        words = ["generate", "--device", "cpu", "--model", model, "--max-tokens", 6, *arguments]
        monkeypatch.setattr(sys, "argv", ["samebits", *map(str, words)])
        capsys.readouterr()
        with pytest.raises(SystemExit) as ended:
            cli.main()
        return ended.value.code, capsys.readouterr().out

    return command


def write_lines(path, lines):
    path.write_text("".join(f"{line if isinstance(line, str) else json.dumps(line)}\n" for line in lines))
    return path


@pytest.fixture
def prompts(tmp_path):
    lines = [{"id": f"é{n}", "prompt_token_ids": random_ids(n, 1 + 9 * n), "temperature": n % 2} for n in range(12)]
    return write_lines(tmp_path / "prompts.jsonl", lines)


def test_batch_limits_and_threads_leave_the_same_bytes(run, prompts, tmp_path):
    first, second = tmp_path / "first.jsonl", tmp_path / "second.jsonl"
    assert run("--input", prompts, "--output", first, "--max-num-seqs", 1, "--threads", 1) == (0, "")
    assert run("--input", prompts, "--output", second, "--max-num-batched-tokens", 17, "--threads", 3) == (0, "")
    assert first.read_bytes() == second.read_bytes() == run("--input", prompts)[1].encode()
    assert [json.loads(line)["id"] for line in first.read_bytes().splitlines()] == [f"é{n}" for n in range(12)]


def test_a_result_line_replays_alone_and_its_digest_is_of_its_logprobs(run, tmp_path):
    copies = write_lines(tmp_path / "in.jsonl", [{"prompt_token_ids": [1, 2, 3], "n": 2}] * 2)
    lines = list(map(json.loads, run("--input", copies, "--temperature", 1, "--logprobs", 0)[1].splitlines()))
    assert len({line["digest"] for line in lines}) == 4
    last = lines[-1]
    assert last["digest"] == digest(last["token_ids"], [entries[0]["logprob"] for entries in last["logprobs"]])
    replay = {"prompt_token_ids": last["prompt_token_ids"], "temperature": 1, **last["params"]}
    assert json.loads(run("--input", write_lines(copies, [replay]))[1])["digest"] == last["digest"]


def test_a_file_as_windows_saves_it(run, prompts, tmp_path):
    saved = tmp_path / "saved.jsonl"
    saved.write_bytes(b"\xef\xbb\xbf" + prompts.read_bytes().strip().replace(b"\n", b"\r\n \r\n"))
    assert run("--input", saved) == run("--input", prompts)


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ('{"prompt_token_ids": [1', "not one JSON object"),
        ("[1, 2]", "not a JSON object"),
        ('{"id": 1, "id": 2}', "appears twice"),
        ({"promt": "x"}, "did you mean 'prompt'"),
        ({"id": 3}, "exactly one of"),
        ({"prompt": ""}, "the prompt is empty"),
        ({"prompt": "text"}, "has no tokenizer"),
        ({"prompt_token_ids": []}, "the prompt is empty"),
        ({"prompt_token_ids": [1.5]}, "list of integers"),
        ({"prompt_token_ids": [203]}, "token id 203, outside the vocabulary"),
        ({"prompt_token_ids": [-1]}, "token id -1, outside the vocabulary"),
        ({"prompt_token_ids": [1] * 1024}, "too long"),
        ({"prompt_token_ids": [1], "top_p": 2}, "top_p must be"),
        ({"prompt_token_ids": [1], "lora": "no/such/adapter"}, "no/such/adapter"),
    ],
)
def test_a_bad_line_is_named_before_any_work_and_nothing_is_lost(run, tmp_path, line, cause):
    source, earlier = write_lines(tmp_path / "in.jsonl", [{"prompt_token_ids": [1]}, "", line]), tmp_path / "out.jsonl"
    earlier.write_text("earlier")
    with mock.patch.object(Engine, "step", side_effect=AssertionError("work started")):
        error, _ = run("--input", source, "--output", earlier)
    assert "in.jsonl, line 3: " in error and cause in error and "\n" not in error
    assert earlier.read_text() == "earlier" and sorted(tmp_path.iterdir()) == [source, earlier]


def test_bad_arguments(run, prompts, tmp_path):
    assert "either prompts or --input" in run()[0]
    assert "missing.jsonl: No such file" in run("--input", tmp_path / "missing.jsonl")[0]
    assert "would overwrite the input" in run("--input", prompts, "--output", prompts)[0]
    assert "folder does not exist" in run("--input", prompts, "--output", tmp_path / "no" / "out")[0]
    assert "threads must be" in run("--input", prompts, "--threads", 0)[0]
    assert "unknown model" in run("hello", model=tmp_path / "no" / "model")[0]


def test_logits_that_are_not_finite_fail_that_request_alone(run, tmp_path):
    model = tiny_oracle("llama-plain")
    model.get_input_embeddings().weight.data[7] = float("inf")
    folder, good = save(model, "bfloat16"), {"id": "good", "prompt_token_ids": [1, 2, 3, 4], "logit_bias": {"7": -100}}
    source = write_lines(tmp_path / "in.jsonl", [{"id": "bad", "prompt_token_ids": [1, 2, 3, 7]}, good])
    error, output = run("--input", source, "--max-num-seqs", 1, model=folder)  # the second reuses the first's page
    assert "1 of 2 requests failed" in error and "not finite" in error and "NaN" not in output
    assert json.loads(output.splitlines()[0])["finish_reason"] == "error"
    assert run("--input", source, model=folder)[1] == output
    assert run("--input", write_lines(source, [good]), model=folder) == (0, output.splitlines(keepends=True)[1])


@pytest.mark.slow
@pytest.mark.parametrize("interruption", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_an_interrupted_run_leaves_the_earlier_file(tmp_path, interruption):
    source = write_lines(
        tmp_path / "in.jsonl", [{"prompt_token_ids": [n % 200], "max_tokens": 900} for n in range(5000)]
    )
    earlier = tmp_path / "out.jsonl"
    earlier.write_text("earlier")
    command = [
        "-m",
        "samebits",
        "generate",
        "--model",
        tiny_folder("llama-plain"),
        "--input",
        source,
        "--output",
        earlier,
    ]
    with subprocess.Popen(
        [sys.executable, *command, "--max-num-seqs", "2", "--threads", "1"],
        stderr=subprocess.PIPE,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # a background job inherits it ignored
    ) as process:
        while process.poll() is None and not any(path.stat().st_size for path in tmp_path.glob("*.partial")):
            time.sleep(0.05)
        process.send_signal(interruption)
        assert b"Traceback" not in process.communicate()[1] and process.returncode != 0
    assert earlier.read_text() == "earlier"
    assert len(list(tmp_path.glob("*.partial"))) == (interruption == signal.SIGKILL)


@pytest.mark.slow
def test_one_prompt_streams_its_text_without_torch():
    script = "import sys; sys.modules['torch'] = None; from samebits.cli import main; main()"
    result = run_python("-c", script, "generate", "--model", DENSE, "--max-tokens", 12, "Why is the sky blue?")
    assert result.stdout.startswith("The sky is blue because"), result.stderr


@pytest.mark.slow
def test_the_default_model_on_a_file_of_prompts(run, tmp_path):
    lines = [{"prompt": "The capital of France is"}, {"messages": [{"role": "user", "content": "Say hello."}]}]
    source = write_lines(tmp_path / "in.jsonl", lines)
    status, output = run("--input", source, "--raw", model=MOE)
    assert status == 0 and "Paris" in output.splitlines()[0] and "Hello" in output.splitlines()[1]
    assert run("--input", source, "--raw", "--threads", 1, "--max-num-seqs", 1, model=MOE)[1] == output
