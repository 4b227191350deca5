"""The trace format."""

import base64
import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from samebits import SamebitsError, SamplingParams
from samebits.routing import trace
from samebits.routing.trace import Header, Routes, open_trace, read_trace
from tests.routing.helpers import random_experts, save_trace
from tests.support import as_prompts, greedy, load, random_ids, tiny_folder

FIRST_LINE = {"format": "samebits-trace", "version": 1, "experts": 4, "top_k": 2, "layers": [0, 2], "depth": 3}


def contents(path):
    return [(run.id, run.sample, run.start, run.experts.tolist()) for run in read_trace(path)[1]]


def by_hand(path, *lines):
    path.write_text("".join(json.dumps(line) + "\n" for line in lines))
    return path


@pytest.fixture(scope="module")
def llm():
    return load(tiny_folder("qwen3_moe-mixed"), enable_return_routed_experts=True)


@pytest.fixture(scope="module")
def results(llm):
    return llm.generate(as_prompts(*(random_ids(seed, 9) for seed in range(3))), greedy(3), use_tqdm=False)


def test_version_1_stays_readable(tmp_path):
    narrow = by_hand(tmp_path / "narrow", FIRST_LINE, {"id": "a", "routes": "AAEDAg=="})
    assert contents(narrow) == [("a", 0, 0, [[[0, 1], [3, 2]]])]
    wide = by_hand(tmp_path / "wide", FIRST_LINE | {"experts": 257}, {"id": 7, "routes": "AAEBAAIAAwA="})
    assert contents(wide) == [(7, 0, 0, [[[256, 1], [2, 3]]])]


@given(experts=st.sampled_from([2, 256, 257]), tokens=st.integers(1, 30), name=st.text() | st.lists(st.integers()))
def test_what_is_written_is_read(tmp_path, monkeypatch, experts, tokens, name):
    monkeypatch.setattr(trace, "_ROUTES_PER_LINE", 28)
    header = Header(experts, 2, (0, 1), 2, str(name))
    routes = Routes(name, random_experts(tokens, tokens, header), np.arange(tokens), 5, sample=2)
    routes.experts[0, 0] = experts - 1, 0
    read, runs = read_trace(save_trace(tmp_path / "trace", [routes], header))
    runs = list(runs)
    assert (read, read.model) == (header, header.model) and [run.start for run in runs] == list(range(0, tokens, 7))
    assert all((run.id, run.sample, run.prompt_tokens) == (name, 2, 5) for run in runs)
    assert np.concatenate([run.experts for run in runs]).tolist() == routes.experts.tolist()
    assert np.concatenate([run.token_ids for run in runs]).tolist() == list(range(tokens))


def test_results_are_saved_sample_by_sample(llm, tmp_path):
    prompt, path = random_ids(0, 12), tmp_path / "trace"
    [result] = llm.generate(as_prompts(prompt), SamplingParams(n=2, seed=1, max_tokens=4), use_tqdm=False)
    with open_trace(path, llm) as writer:
        writer.add("q", result)
        [partial] = tmp_path.iterdir()
        assert partial != path and len(contents(partial)) == 2  # already on disk
    header, runs = read_trace(path)
    assert header.layers == tuple(index for index, layer in enumerate(llm.engine.spec.layers) if layer.router)
    assert len(header.layers) < header.depth and header.fingerprint == llm.fingerprint
    for run, output in zip(runs, result.outputs, strict=True):
        assert (run.id, run.sample, run.prompt_tokens) == ("q", output.index, 12)
        assert run.token_ids.tolist() == prompt + output.token_ids[:-1]
        assert run.experts.tolist() == output.routed_experts.tolist()


def test_a_failed_run_keeps_the_old_trace(llm, results, tmp_path):
    path = by_hand(tmp_path / "trace", "old")
    with pytest.raises(KeyboardInterrupt), open_trace(path, llm) as writer:
        writer.add(0, results[0])
        raise KeyboardInterrupt
    assert list(tmp_path.iterdir()) == [path] and path.read_text() == '"old"\n'


def test_a_dense_model_is_refused(tmp_path):
    with pytest.raises(SamebitsError, match="dense model"), open_trace(tmp_path / "t", load(tiny_folder("gpt2-plain"))):
        pass
    assert not list(tmp_path.iterdir())


def test_traces_of_one_model_can_be_joined(tmp_path):
    line = {"id": 0, "routes": "AAEDAg=="}
    assert len(contents(by_hand(tmp_path / "trace", FIRST_LINE, line, FIRST_LINE, line))) == 2


@pytest.mark.parametrize(
    ("header", "line", "message"),
    [
        ({"format": 1}, {}, "line 1: not a routing trace"),
        ({"version": 2}, {}, "version is 2,"),
        ({"experts": 10**9}, {}, "experts must be"),
        ({"top_k": 5}, {}, "top_k must be"),
        ({"layers": [2, 0]}, {}, "layers must be"),
        ({"layers": 2}, {}, "layers must list"),
        ({}, {"routes": "AAED"}, r"line 2: routes is not base64 of uint8 \[tokens, 2, 2\]"),
        ({}, {"routes": "é"}, "not base64"),
        ({}, {"routes": [1]}, "as a string"),
        ({}, {"routes": base64.b64encode(bytes([0, 1, 2, 4])).decode()}, "expert 4"),
        ({}, {"token_ids": [1, 2]}, "2 token_ids"),
        ({}, {"token_ids": ["a"]}, "array of integers"),
        ({}, {"start": 3}, "does not continue"),
        ({}, {"sample": -1}, "sample must be"),
        ({}, FIRST_LINE | {"fingerprint": "other"}, "another model"),
    ],
)
def test_damage_is_named(tmp_path, header, line, message):
    path = by_hand(tmp_path / "trace", FIRST_LINE | header, {"id": 0, "routes": "AAEDAg=="} | line)
    with pytest.raises(SamebitsError, match=message):
        contents(path)
