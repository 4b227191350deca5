"""Requests with pictures give the same bits and routes, whatever else the engine does."""

import dataclasses
import random

import numpy as np
import pytest

from samebits import BeamSearchParams, SamplingParams
from tests.support import assert_same_bits, greedy, load
from tests.vision.oracles import folder, picture

PICTURES = [picture(seed) for seed in range(3)]
LONG = "the other one is an answer, or is it? " * 3


def prompt(text, *numbers):
    return {"prompt": text, "multi_modal_data": {"image": [PICTURES[number] for number in numbers]}}


PROMPTS = [
    *(prompt(f"USER: <image>\n{text}", number) for number in range(3) for text in ("What is it?", "What colour?")),
    *(prompt(f"<image>{LONG}<image> Which?", *pair) for pair in ((0, 1), (0, 2), (1, 0))),
    prompt(f"{LONG}<image>", 0),
    prompt(LONG),
]
ROUTED = {"return_routed_experts": True, "ignore_eos": True}
PARAMS = [greedy(4), greedy(4, **ROUTED), SamplingParams(seed=3, max_tokens=4, second_expert="sample", **ROUTED)]


def outcomes(llm, cases):
    results = llm.generate([PROMPTS[p] for p, _ in cases], [PARAMS[s] for _, s in cases], use_tqdm=False)
    outputs = (result.outputs[0] for result in results)
    return {case: (one.digest, np.array(one.routed_experts).tolist()) for case, one in zip(cases, outputs, strict=True)}


@pytest.mark.parametrize(("kind", "dtype"), [("phi", "bfloat16"), ("qwen", "float16")])
def test_batches_order_chunks_memory_and_threads_change_nothing(kind, dtype):
    cases = [(p, s) for p in range(len(PROMPTS)) for s in range(len(PARAMS))]
    expected = outcomes(load(folder(kind), dtype=dtype, max_num_seqs=1, enable_prefix_caching=False), cases)
    assert len({digest for (_, s), (digest, _) in expected.items() if s == 0}) == len(PROMPTS)
    for seed, options in enumerate([{}, {"max_num_batched_tokens": 37, "threads": 1}, {"kv_cache_tokens": 448}]):
        llm = load(folder(kind), dtype=dtype, **options)
        for _ in range(2):
            random.Random(seed).shuffle(cases)
            assert outcomes(llm, cases) == expected
        assert llm.engine.statistics.prefix_hits


def test_a_prefix_is_reused_up_to_the_first_picture_that_differs():
    llm = load(folder("llava"))

    def cached(*numbers):
        result = llm.generate(prompt(f"<image>{LONG}<image> Which?", *numbers), greedy(1), use_tqdm=False)[0]
        return result.num_cached_tokens, len(result.prompt_token_ids)

    second = llm.request(prompt(f"<image>{LONG}<image>", 0, 1), greedy(1)).images[1].start
    assert cached(0, 1)[0] == cached(1, 1)[0] == 0
    reused, length = cached(0, 1)
    assert reused == length - 1 and cached(0, 2)[0] == second // 64 * 64 > 0
    assert llm.model.tower.encoded == 3


def test_text_cannot_pass_for_a_picture_in_the_cache():
    llm = load(folder("llava"))
    ids = llm.generate(PROMPTS[0], greedy(1), use_tqdm=False)[0].prompt_token_ids
    assert llm.generate({"prompt_token_ids": ids}, greedy(1), use_tqdm=False)[0].num_cached_tokens == 0


def test_scoring_and_beams_see_the_picture():
    llm = load(folder("stablelm"))
    result = llm.generate(PROMPTS[0], greedy(5, ignore_eos=True), use_tqdm=False)[0]
    output, data = result.outputs[0], PROMPTS[0]["multi_modal_data"]
    scores = llm.score({"prompt_token_ids": result.prompt_token_ids + output.token_ids, "multi_modal_data": data})[0]
    assert_same_bits(scores[-5:], output.token_logprobs)
    assert np.count_nonzero(scores == 0) == llm.engine.spec.vision.rows
    beams = llm.beam_search(PROMPTS[0], BeamSearchParams(1, 5, ignore_eos=True))[0]
    assert beams.sequences[0].completion.digest == output.digest


def test_sampling_noise_differs_between_pictures():
    llm, params = load(folder("phi")), SamplingParams(temperature=1e5, top_k=200, seed=0, max_tokens=8, **ROUTED)
    first, second = (llm.generate(prompt("<image>", n), params, use_tqdm=False)[0].outputs[0] for n in range(2))
    assert sum(abs(a - b) for a, b in zip(first.token_ids, second.token_ids, strict=True)) > 200

    # With the same rows under another digest, only the noise can change a route.
    image, sampled = llm.image(PICTURES[0]), greedy(1, second_expert="sample", seed=0, **ROUTED)
    prompts = [
        {"prompt": "<image>", "multi_modal_data": {"image": one}}
        for one in (image, dataclasses.replace(image, digest="ab" * 32))
    ]
    first, second = (result.outputs[0].routed_experts for result in llm.generate(prompts, sampled, use_tqdm=False))
    assert (first[:, 0, 0] == second[:, 0, 0]).all() and (first[:, 0, 1] != second[:, 0, 1]).mean() > 0.2
