"""Every tiny config of every family, against `transformers` and against the promise."""

import random

import numpy as np
import pytest

from samebits import SamplingParams
from samebits.engine.generation import Generation
from samebits.models.families import families
from tests.models.oracles import expected_scores
from tests.support import (
    TINY,
    as_prompts,
    assert_same_bits,
    greedy,
    load,
    oracle_scores,
    random_ids,
    tiny_folder,
    tiny_oracle,
)

FIRST = [f"{name}-{next(iter(family.tiny))}" for name, family in families().items() if family.tiny]
# Every config runs in bf16, which has arithmetic of its own. The kernels of the other types know no family.
QUICK = [("granitemoe-plain", "bfloat16"), ("phi3-mini4", "bfloat16"), ("gpt2-plain", "float16")]
OTHER_TYPES = [("qwen2_moe-mixed", "float16"), ("stablelm-parallel", "float32"), ("phimoe-longrope", "float32")]
CASES = [(name, "bfloat16") for name in TINY] + OTHER_TYPES


@pytest.mark.parametrize("name", TINY)
def test_float32_agrees_with_transformers(name):
    ids = random_ids(0, 300)
    expected = expected_scores(name, ids)
    np.testing.assert_allclose(load(tiny_folder(name)).score(as_prompts(ids))[0], expected, atol=3e-4)
    assert expected.std() > 0.5, "the model should have opinions"


@pytest.mark.parametrize("name", FIRST)
@pytest.mark.parametrize(("dtype", "tolerance"), [("bfloat16", 0.08), ("float16", 0.01)])
def test_half_precision_stays_near_transformers_in_float32(name, dtype, tolerance):
    import torch

    oracle, ids = tiny_oracle(name), random_ids(0, 40)
    for weight in oracle.parameters():
        weight.data = weight.data.to(getattr(torch, dtype)).float()
    errors = np.abs(load(tiny_folder(name, dtype)).score(as_prompts(ids))[0] - oracle_scores(oracle, ids))
    assert np.median(errors) < tolerance


def workload():
    """Prompts that share prefixes of every alignment, greedy and sampled."""
    stem = random_ids(0, 270)
    prompts = [
        stem[:shared] + random_ids(own, own)
        for shared, own in [(0, 1), (270, 3), (128, 9), (100, 40), (64, 0), (270, 0)]
    ]
    sampled = SamplingParams(seed=1, top_p=0.9, repetition_penalty=1.2, max_tokens=50, n=2, prompt_logprobs=0)
    return as_prompts(*prompts), [greedy(70), greedy(60), sampled, greedy(60, prompt_logprobs=0), greedy(70), greedy(3)]


def run_with_random_arrivals(llm, requests, chance):
    generations = [Generation(llm.context, request, "") for request in requests]
    arrivals = chance.sample(generations, len(generations))
    while arrivals or llm.engine.busy:
        while arrivals and chance.random() < 0.4:
            for sample in arrivals.pop().samples:
                llm.engine.add(sample)
        llm.engine.step()
        llm.engine.scheduler.check()
    assert llm.engine.pool.held == 0
    return [generation.output() for generation in generations]


@pytest.mark.parametrize(
    ("name", "dtype"), QUICK + [pytest.param(*case, marks=pytest.mark.slow) for case in CASES if case not in QUICK]
)
def test_no_schedule_moves_a_bit(name, dtype):
    folder, (prompts, params) = tiny_folder(name, dtype), workload()
    plain = load(folder, threads=1, max_num_seqs=1, enable_prefix_caching=False)
    expected = plain.generate(prompts, params, use_tqdm=False)
    assert plain.engine.statistics.prefix_hits == plain.engine.statistics.preemptions == 0

    for result in expected:  # scoring returns the bits of decoding, whatever text follows
        output = result.outputs[0]
        scores = plain.score(as_prompts(result.prompt_token_ids + output.token_ids + [1, 2, 3]))[0]
        assert_same_bits(scores[len(result.prompt_token_ids) - 1 : -3], output.token_logprobs)

    chance, preemptions, hits = random.Random(f"{name} {dtype}"), 0, 0
    smallest = 384 if plain.engine.spec.window is None else min(384, plain.engine.spec.window + 128)
    for cache_tokens, reuse in [(smallest, True), (smallest, False), (4096, True)]:
        llm = load(
            folder,
            threads=chance.randint(1, 4),
            max_num_seqs=chance.choice([4, 64]),
            max_num_batched_tokens=chance.choice([7, 33, 64, 500]),
            kv_cache_tokens=cache_tokens,
            enable_prefix_caching=reuse,
        )
        for _ in range(2 if reuse else 1):  # the second finds the cache warm
            results = run_with_random_arrivals(llm, list(map(llm.request, prompts, params)), chance)
            assert results == expected  # digests and prompt logprobs included
        preemptions, hits = preemptions + llm.engine.statistics.preemptions, hits + llm.engine.statistics.prefix_hits
    assert preemptions > 0 and hits > 0
