"""The promise and the accuracy on real weights."""

import numpy as np
import pytest

from tests.support import DENSE, GPT2, MOE, as_prompts, assert_same_bits, digests, greedy, load, oracle_scores

pytestmark = pytest.mark.slow

TEXT = (
    "The lighthouse keeper climbed the stairs every evening at six. He trimmed the wick, polished the lens, and wrote "
    "the weather in a book that nobody read. In the winter of 1911 a storm took the roof off the boathouse, and"
)


def oracle(model, dtype):
    from transformers import AutoModelForCausalLM

    return AutoModelForCausalLM.from_pretrained(model, dtype=dtype)


def test_no_schedule_moves_a_bit_of_the_real_moe():
    plain = load(MOE, max_num_seqs=1, enable_prefix_caching=False)
    ids = plain.tokenizer.encode(TEXT * 2)
    prompts, params = as_prompts(ids[:60], ids[:55], ids[:40] + ids[:18], ids[5:9]), greedy(12, ignore_eos=True)
    results = plain.generate(prompts, params, use_tqdm=False)
    output = results[0].outputs[0]
    assert_same_bits(plain.score(as_prompts(ids[:60] + output.token_ids + ids[:3]))[0][59:-3], output.token_logprobs)
    del plain

    crowded = load(MOE, threads=3, max_num_batched_tokens=37, kv_cache_tokens=256)
    for order in (1, -1):  # cold, then warm
        assert digests(crowded, prompts[::order], params) == [result.outputs[0].digest for result in results[::order]]
    assert crowded.engine.statistics.preemptions > 0 and crowded.engine.statistics.prefix_hits > 0


@pytest.mark.parametrize("model", [MOE, DENSE])
def test_bfloat16_is_nearer_to_float32_than_transformers_own(model):
    llm = load(model)
    ids = llm.tokenizer.encode(TEXT)
    ours = llm.score(as_prompts(ids))[0]
    del llm
    exact, theirs = (oracle_scores(oracle(model, dtype), ids) for dtype in ("float32", "bfloat16"))
    our_error, their_error = np.abs(ours - exact).mean(), np.abs(theirs - exact).mean()
    print(f"{model}: mean logprob error {our_error:.4f}, against {their_error:.4f}")
    assert our_error < their_error


def test_gpt2_agrees_with_transformers():
    llm = load(GPT2)
    np.testing.assert_allclose(
        llm.score(TEXT)[0], oracle_scores(oracle(GPT2, "float32"), llm.tokenizer.encode(TEXT)), atol=3e-4
    )
