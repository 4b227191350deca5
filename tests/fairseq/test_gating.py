"""The sampled second expert and the expert capacity, against torchscale's gates and against the promise."""

import dataclasses
from functools import cache
from unittest import mock

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from samebits import SamplingParams
from samebits.checkpoints import open_checkpoint
from samebits.errors import RequestError
from samebits.models.families.fairseq import expert_capacity
from samebits.models.gating import Gating, noise_keys, uniform
from samebits.ops.interface import Kind
from samebits.request import ExpertCapacity, Request
from samebits.spec import Router, Weighting
from tests.engine.test_lora import adapt
from tests.fairseq.oracle import Oracle, gate_table, tiny_options
from tests.support import as_prompts, assert_same_bits, digests, greedy, load, random_ids, save, tiny_folder

IDS = random_ids(0, 151)
SCORE = SamplingParams(temperature=0, max_tokens=0)
TOP1, EARLY = {"moe_top1_expert": True}, {"moe_normalize_gate_prob_before_dropping": True}
SUREST = {"moe_batch_prioritized_routing": True}


@cache
def model(**changes):
    oracle = Oracle(tiny_options(**changes))
    return oracle, save(oracle)


@cache
def shared_llm():
    return load(model()[1])


def block(folder, ids, fraction, padded_to=0, params=SCORE, score_from=1):
    capacity = expert_capacity(open_checkpoint(folder).config, fraction, len(ids) - 1, padded_to)
    return Request(ids, params, score_from=score_from, capacity=capacity)


def our_table(logits, router, slots=None, keys=()):
    """[rows, experts] weights, from one gated layer on the back end under test."""
    ops, rows = shared_llm().model.decoder.ops, len(logits)
    gating = Gating(np.arange(len(keys)), np.array(keys, np.uint64), rows, slots, rows)
    with ops.record() as program:
        source = ops.input(ops.rows(rows), router.experts, Kind.FLOAT)
        _, ids, weights = gating.route(ops, source, router, layer=3)
    ops.write(source, np.array(logits, np.float32))
    program.run()
    table = np.zeros((rows, router.experts + 1), np.float32)
    np.put_along_axis(table, ops.read(ids, slice(rows)), ops.read(weights, slice(rows)), axis=1)
    assert not table[:, -1].any(), "a dropped route has no weight"
    return table[:, :-1]


def router_of(options, experts):
    if options == TOP1:
        return Router(experts, 1, Weighting.ALL)
    return Router(
        experts, 2, renormalized=not EARLY.items() <= options.items(), prioritized=SUREST.items() <= options.items()
    )


def test_a_worked_example():
    """fairseq's and DeepSpeed's gates both give these weights."""
    logits = [[2, 1, 0, -1], [3, 2, 0, 1], [1.5, 0, 1, -1], [2, 1.5, 0, 0.5], [0, 2, 1, -1], [1, 0.5, -1, 0]]
    expected = [[0.7311, 0.2689, 0, 0], [1, 0, 0, 0], [0, 0, 1, 0], [0] * 4, [0, 0.7311, 0.2689, 0], [0] * 4]
    np.testing.assert_allclose(our_table(logits, Router(4, 2), slots=2), expected, atol=1e-4)


@given(
    st.sampled_from([{}, TOP1, EARLY, SUREST, EARLY | SUREST]),
    st.integers(2, 40),
    st.integers(2, 20),
    st.floats(0.01, 1),
    st.sampled_from([1, 12]),  # sharp logits bring a lone route under the divisor's floor
    st.integers(0, 1000),
)
def test_drops_agree_with_torchscale(options, rows, experts, fraction, sharpness, seed):
    logits = np.random.default_rng(seed).standard_normal((rows, experts), np.float32)
    logits *= 1 if SUREST.items() <= options.items() else sharpness  # saturated probabilities would tie
    ours = our_table(logits, router_of(options, experts), int(np.ceil(fraction * rows)))
    np.testing.assert_allclose(ours, gate_table(torch.tensor(logits), options, fraction), atol=1e-5)


@pytest.mark.parametrize("options", [{}, EARLY])
@pytest.mark.parametrize("policy", ["sampling", "random"])
def test_given_the_same_noise_sampling_agrees_with_torchscale(policy, options):
    routing = pytest.importorskip("torchscale.component.xmoe.routing")
    logits, keys = np.random.default_rng(0).standard_normal((90, 6), np.float32), noise_keys(5, IDS[:90])
    noise = torch.tensor(uniform(keys, 3, 6))
    with (
        mock.patch.object(routing, "gumbel_rsample", lambda *_, **__: -(-noise.log()).log()),
        mock.patch.object(torch, "rand_like", lambda _: noise[:, 0]),
    ):
        expected = gate_table(torch.tensor(logits), options, 0.2, policy)
    router = dataclasses.replace(router_of(options, 6), thinned=policy == "random")
    np.testing.assert_allclose(our_table(logits, router, 18, keys), expected, atol=1e-5)
    assert np.abs(our_table(logits, router, 18) - expected.numpy()).max() > 0.1


def test_second_experts_come_in_proportion_to_their_probabilities():
    probabilities, rows = np.array([0.05, 0.4, 0.3, 0.1, 0.15]), 20000
    table = our_table(np.tile(np.log(probabilities), (rows, 1)), Router(5, 2), keys=noise_keys(0, [7] * rows))
    np.testing.assert_allclose((table > 0).mean(0), [0.05 / 0.6, 1, 0.3 / 0.6, 0.1 / 0.6, 0.15 / 0.6], atol=0.012)


def test_noise_depends_on_the_seed_the_layer_and_all_tokens_so_far():
    keys = noise_keys(1, [4, 5, 6, 7])
    assert noise_keys(1, [4, 5]).tolist() == keys[:2].tolist()
    others = [noise_keys(1, [5, 4, 6, 7]), noise_keys(2, [4, 5, 6, 7]), noise_keys(-1, [4, 5, 6, 7])]
    assert len({*np.concatenate([uniform(each, layer, 3) for each in (keys, *others) for layer in (0, 1)]).flat}) == 96
    assert uniform(keys, 1, 2)[3].tolist() == [0.9255590643953254, 0.7843540081834345]  # saved results rest on these


@pytest.mark.parametrize(
    ("changes", "fraction", "padded_to"),
    [
        ({}, 0.1, 0),
        ({}, -1, 0),
        ({}, 0.25, 300),
        ({"use_moe_pad_mask": True}, 0.1, 256),
        ({"decoder_learned_pos": True, "moe_freq": 1, "max_target_positions": 150}, 0.2, 200),
        (TOP1, 0.05, 200),
        (EARLY | SUREST, 0.1, 200),
    ],
)
def test_a_block_under_a_capacity_agrees_with_the_oracle(changes, fraction, padded_to):
    oracle, folder = model(**changes)
    request = block(folder, IDS, fraction, padded_to)
    bare = dataclasses.replace(request, capacity=ExpertCapacity(request.capacity.slots))
    result, without_pads = load(folder, max_num_batched_tokens=32).run([request, bare])
    np.testing.assert_allclose(result.prompt_token_logprobs, oracle.scores(IDS, fraction, padded_to), atol=3e-4)
    kept = sum(int(layer.table[:150].count_nonzero()) for layer in oracle.moe_layers)
    assert result.routes == 150 * len(oracle.moe_layers) * (1 if changes == TOP1 else 2)
    assert result.dropped_routes == result.routes - kept > 0
    pads_matter = request.capacity.pads > 0 and changes != TOP1  # a pad's first choice goes before any second choice
    assert (result.dropped_routes != without_pads.dropped_routes) == pads_matter


@pytest.mark.filterwarnings("ignore::UserWarning:peft")
def test_an_adapter_applies_under_a_capacity():
    oracle, folder = Oracle(tiny_options()), model()[1]
    targets = r".*(experts\.\d+\.fc\d|gate\.wg|output_projection)"
    llm, adapter = load(folder, max_num_batched_tokens=32), adapt(oracle, r=2, target_modules=targets)[1]
    (result,) = llm.run([dataclasses.replace(block(folder, IDS, 0.2, 200), adapter=llm.adapter(adapter))])
    np.testing.assert_allclose(result.prompt_token_logprobs, oracle.scores(IDS, 0.2, 200), atol=3e-4)


def test_a_capacity_that_drops_nothing_changes_no_bit():
    (result,) = shared_llm().run([block(model()[1], IDS, 1.0, 200)])
    assert_same_bits(result.prompt_token_logprobs, shared_llm().score(as_prompts(IDS))[0])
    assert result.dropped_routes == 0


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_no_mix_of_options_and_no_schedule_moves_a_bit(dtype):
    folder = model()[1]
    sampled = [greedy(20, second_expert="sample", seed=seed, prompt_logprobs=0, ignore_eos=True) for seed in (1, 2)]
    requests = [
        Request(IDS, greedy(20, ignore_eos=True)),
        block(folder, IDS, 0.1, score_from=100, params=dataclasses.replace(SCORE, return_routed_experts=True)),
        Request(IDS, sampled[0]),
        Request(IDS[:100], sampled[1]),
        Request(IDS, dataclasses.replace(sampled[1], prompt_logprobs=None)),
        block(folder, IDS[:129], 0.1, 140, dataclasses.replace(sampled[0], max_tokens=0, prompt_logprobs=2)),
        Request(IDS, SCORE, score_from=140),
    ]
    alone = load(folder, dtype=dtype, threads=1, max_num_seqs=1, enable_prefix_caching=False)
    expected = list(alone.run(requests))
    assert len({result.outputs[0].digest for result in expected}) == 5  # those that only score share one
    for options in ({"max_num_batched_tokens": 17, "kv_cache_tokens": 256, "threads": 3}, {}):
        llm = load(folder, dtype=dtype, **options)
        for order in (slice(None), slice(None, None, -1)):
            for result, alone_result in zip(llm.run(requests[order]), expected[order], strict=True):
                assert result == alone_result
                assert_same_bits(result.prompt_token_logprobs, alone_result.prompt_token_logprobs)
                np.testing.assert_array_equal(result.outputs[0].routed_experts, alone_result.outputs[0].routed_experts)
            llm.engine.scheduler.check()
        assert llm.engine.statistics.prefix_hits > 0 and llm.engine.pool.held == 0


def test_scoring_returns_the_bits_of_generating_with_sampled_second_experts():
    llm, prompt = shared_llm(), IDS[:30]
    (output,) = llm.generate(as_prompts(prompt), greedy(40, second_expert="sample"), use_tqdm=False)[0].outputs
    text = as_prompts(prompt + output.token_ids + [5, 6])
    assert_same_bits(llm.score(text, second_expert="sample", seed=output.seed)[0][29:-2], output.token_logprobs)
    assert not np.array_equal(llm.score(text)[0], llm.score(text, second_expert="sample")[0])


def test_the_default_path_never_calls_the_host():
    llm = load(model()[1])
    with mock.patch.object(llm.model.decoder.ops, "on_host", side_effect=AssertionError):
        digests(llm, as_prompts(IDS), greedy(3))
        with pytest.raises(AssertionError):
            digests(llm, as_prompts(IDS), greedy(3, second_expert="sample"))


def test_options_that_cannot_apply_are_refused():
    capacity = ExpertCapacity(5)
    for llm, request, message in [
        (load(model(**TOP1)[1]), Request(IDS, greedy(1, second_expert="sample")), "top-2 router"),
        (load(tiny_folder("granitemoe-plain")), Request(IDS, SCORE, capacity=capacity), "top-1 or top-2"),
        (shared_llm(), Request(IDS, greedy(1), capacity=capacity), "max_tokens must be 0"),
        (shared_llm(), Request(IDS, SCORE, capacity=ExpertCapacity(5, 10**9)), "pads included"),
        (load(model()[1], kv_cache_tokens=64), Request(IDS[:65], SCORE, capacity=ExpertCapacity(5, 1)), "65 or more"),
    ]:
        with pytest.raises(RequestError, match=message):
            list(llm.run([request]))
    assert expert_capacity(tiny_options(moe_freq=0), 0.1, 100) is None
