"""Sampling: its distribution, its penalties, and its bits beside other requests."""

from collections import Counter
from dataclasses import replace
from functools import cache

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers import MinPLogitsWarper, TemperatureLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from samebits import SamebitsError, SamplingParams
from tests.support import DENSE, as_prompts, digests, greedy, load, random_ids, tiny_folder, tiny_oracle

NAME, IDS = "llama-plain", random_ids(0, 9)
PROMPT = as_prompts(IDS)


@cache
def llm():
    return load(tiny_folder(NAME))


@cache
def oracle():
    return tiny_oracle(NAME)


def oracle_logits(ids):
    with torch.no_grad():
        return oracle()(torch.tensor([ids])).logits[:, -1]


def outputs(params, prompts=PROMPT):
    return llm().generate(prompts, params, use_tqdm=False)[0].outputs


def chance_of_fit(counts, probabilities):
    """The p-value of Pearson's test. The rare outcomes are pooled, so that each class expects at least 5."""
    expected = probabilities * counts.sum()
    rare = expected < 5
    counts, expected = np.append(counts[~rare], counts[rare].sum()), np.append(expected[~rare], expected[rare].sum())
    statistic = ((counts - expected)[expected > 0] ** 2 / expected[expected > 0]).sum()
    return torch.special.gammaincc(torch.tensor(((expected > 0).sum() - 1) / 2), torch.tensor(statistic / 2)).item()


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"temperature": 0.5},
        {"temperature": 2.5},
        {"top_k": 7},
        {"top_p": 0.6},
        {"min_p": 0.15},
        {"temperature": 1.4, "min_p": 0.05, "top_k": 30, "top_p": 0.8},
        {"temperature": 0.7, "logit_bias": {5: 4.0, 6: -100}, "top_p": 0.9},
    ],
    ids=str,
)
def test_the_distribution_under_each_filter(options):
    params, logits = SamplingParams(n=2500, max_tokens=1, seed=0, **options), oracle_logits(IDS).double()
    for token, bias in (params.logit_bias or {}).items():
        logits[0, token] += bias
    for warper in (
        TemperatureLogitsWarper(params.temperature),
        MinPLogitsWarper(params.min_p),
        TopKLogitsWarper(params.top_k or 999),
        TopPLogitsWarper(params.top_p),
    ):
        logits = warper(None, logits)
    expected = logits.softmax(-1)[0].numpy()
    counts = np.bincount([output.token_ids[0] for output in outputs(params)], minlength=len(expected))
    assert not counts[expected == 0].any() and counts[expected > 0.006].all()
    assert chance_of_fit(counts, expected) > 1e-3
    assert chance_of_fit(counts, (logits / 1.4).softmax(-1)[0].numpy()) < 1e-3  # the test can tell


def test_draws_are_independent_between_positions_and_seeds():
    coin = SamplingParams(temperature=1e6, top_k=2, logit_bias={0: 100, 1: 100}, max_tokens=4)
    results = llm().generate(PROMPT * 800, [replace(coin, seed=seed) for seed in range(800)], use_tqdm=False)
    numbers = [np.dot(result.outputs[0].token_ids, [1, 2, 4, 8]) for result in results]
    assert chance_of_fit(np.bincount(numbers), np.full(16, 1 / 16)) > 1e-3


@pytest.mark.parametrize("options", [{"top_k": 1}, {"top_p": 1e-30}, {"min_p": 1.0}, {"temperature": 1e-300}], ids=str)
def test_the_narrowest_filters_are_greedy(options):
    assert outputs(SamplingParams(seed=0, **options))[0].digest == outputs(greedy(16))[0].digest


@settings(max_examples=12)
@given(st.integers(0, 999), st.sampled_from([0.6, 1.0, 1.7]), st.floats(-2, 2), st.floats(-2, 2), st.integers(0, 12))
def test_penalties_follow_their_definitions(seed, repetition, presence, frequency, min_tokens):
    ids, bias = random_ids(seed, 40), dict(zip(random_ids(seed, 3), [1.5, -2.0, 3.0], strict=True))
    stop = int(oracle_logits(ids).argmax())
    penalties = {"repetition_penalty": repetition, "presence_penalty": presence, "frequency_penalty": frequency}
    params = greedy(25, logit_bias=bias, min_tokens=min_tokens, stop_token_ids=[stop], **penalties)
    [output], expected = outputs(params, as_prompts(ids)), []
    while len(expected) < 25 and stop not in expected:
        z = oracle_logits(ids + expected)[0]
        logprobs = z.log_softmax(-1)
        z[list(bias)] += torch.tensor(list(bias.values()))
        for token in {*ids, *expected}:
            z[token] *= 1 / repetition if z[token] > 0 else repetition
        for token, count in Counter(expected).items():
            z[token] -= presence + frequency * count
        z[stop] -= 1e9 * (len(expected) < min_tokens)
        expected.append(int(z.argmax()))
        assert output.token_logprobs[len(expected) - 1] == pytest.approx(logprobs[expected[-1]].item(), abs=1e-4)
    assert output.token_ids == expected
    assert (output.finish_reason, output.stop_reason) == (("stop", stop) if stop in expected else ("length", None))


def test_more_edits_than_a_program_first_had_room_for():
    prompts = as_prompts(*(random_ids(seed, 300) for seed in range(30)))
    params = SamplingParams(seed=1, max_tokens=3, repetition_penalty=3.0)
    assert digests(llm(), prompts, params) == [digests(llm(), prompt, params)[0] for prompt in prompts]


@settings(max_examples=8)
@given(st.randoms(), st.sampled_from([3, 256]))
def test_seeded_samples_keep_their_bits_in_any_company(random, max_num_seqs):
    def request(seed):
        params = SamplingParams(
            n=random.choice([1, 2]),
            temperature=random.choice([0, 0.7, 1.3]),
            top_k=random.choice([0, 20]),
            top_p=random.choice([1, 0.9]),
            min_p=random.choice([0, 0.02]),
            frequency_penalty=random.choice([0, 0.4]),
            repetition_penalty=random.choice([1, 1.2]),
            logprobs=random.choice([None, 2]),
            max_tokens=30,
            seed=seed,
        )
        return llm().request(*as_prompts(random_ids(random.randrange(99), random.randint(40, 60))), params)

    requests = [request(seed) for seed in (0, -1, 2**64 - 2, None, None, None)]
    random.shuffle(requests)
    crowded = load(tiny_folder(NAME), kv_cache_tokens=192, max_num_seqs=max_num_seqs, max_num_batched_tokens=37)
    for request, result in zip(requests, list(crowded.run(requests)), strict=True):
        replay = replace(request.params, seed=result.outputs[0].seed)  # an unseeded request tells its seed
        assert outputs(replay, as_prompts(request.prompt_token_ids)) == result.outputs
    assert crowded.engine.statistics.preemptions


def test_samples_differ_from_each_other_and_repeat():
    params = SamplingParams(n=6, seed=5)
    samples = digests(llm(), PROMPT, params)
    assert len(set(samples)) == 6 and digests(llm(), PROMPT, params) == samples
    assert digests(llm(), PROMPT, replace(params, n=2, sample_index=3)) == samples[3:5]
    assert not set(samples) & set(digests(llm(), PROMPT, replace(params, seed=6)))
    assert digests(load(tiny_folder(NAME), seed=5), PROMPT * 3, SamplingParams(n=2)) == samples
    assert len(set(digests(llm(), PROMPT * 4, SamplingParams()))) == 4


def test_logprobs_are_the_models_own():
    params = SamplingParams(seed=0, temperature=3, logit_bias={7: 5}, max_tokens=4, logprobs=3, prompt_logprobs=-1)
    [result] = llm().generate(PROMPT, params, use_tqdm=False)
    ids, positions = IDS + result.outputs[0].token_ids, result.prompt_logprobs + result.outputs[0].logprobs
    assert positions[0] is None and len(positions) == len(ids)
    for index, entries in enumerate(positions[1:], 1):
        expected = oracle_logits(ids[:index])[0].log_softmax(-1)
        order = expected.argsort(descending=True).tolist()
        assert set(entries) == {ids[index], *order[: None if index < len(IDS) else 3]}
        assert [entry.logprob for entry in entries.values()] == pytest.approx(expected[list(entries)], abs=1e-4)
        assert entries[ids[index]].rank == order.index(ids[index]) + 1


@pytest.mark.parametrize(
    "options",
    [
        *({"n": value} for value in (0, 1.5, True)),
        *({"temperature": value} for value in (-0.1, float("nan"), float("inf"), "1")),
        *({"logit_bias": value} for value in ({203: 1}, {-1: 1}, {1: float("nan")}, [1])),
        *({"stop_token_ids": value} for value in ([203], [-1], 3)),
        *({"stop": value} for value in ("", [1], "needs a tokenizer")),
        {"top_k": -2},
        {"top_p": 0},
        {"min_p": 1.1},
        {"seed": 2**64},
        {"presence_penalty": 2.1},
        {"frequency_penalty": -3},
        {"repetition_penalty": 0},
        {"min_tokens": 17},
        {"max_tokens": -1},
        {"ignore_eos": "no"},
        {"logprobs": -2},
        {"prompt_logprobs": 0.5},
    ],
    ids=str,
)
def test_bad_options_are_named(options):
    with pytest.raises(SamebitsError, match=next(iter(options))):
        outputs(SamplingParams(**options))


@pytest.mark.slow
def test_penalties_and_end_tokens_agree_with_transformers_on_the_real_model():
    from transformers import AutoModelForCausalLM

    real, model = load(DENSE, dtype="float32"), AutoModelForCausalLM.from_pretrained(DENSE, dtype=torch.float32)
    messages = [{"role": "user", "content": "What is the capital of France?"}]
    short, longer, endless = real.chat(
        [messages] * 3, [greedy(20), greedy(20, min_tokens=15, repetition_penalty=1.3), greedy(20, ignore_eos=True)]
    )
    ids, count = torch.tensor([short.prompt_token_ids]), len(short.outputs[0].token_ids)
    expected = model.generate(ids, max_new_tokens=20, min_new_tokens=15, repetition_penalty=1.3, do_sample=False)
    assert longer.outputs[0].token_ids == expected[0, ids.shape[1] :].tolist()
    assert count < 15 and (short.outputs[0].finish_reason, short.outputs[0].stop_reason) == ("stop", None)
    assert len(endless.outputs[0].token_ids) == 20
    assert endless.outputs[0].token_ids[:count] == short.outputs[0].token_ids
