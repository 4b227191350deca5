"""On tensor cores, tiles and instructions change with the batch. These run at widths where they really do."""

import gc

import numpy as np
import pytest

from samebits import SamplingParams
from samebits.ops.interface import Kind
from samebits.tensors import BFLOAT16, FLOAT16, Tensor
from tests.ops.harness import assert_matches, backend, filled, normal
from tests.support import BACKEND, TINY, as_prompts, assert_same_bits, digests, greedy, load, random_ids, tiny_config
from tests.synthetic import synthetic_checkpoint

pytestmark = pytest.mark.skipif(BACKEND != "cuda", reason="needs a GPU")


@pytest.mark.parametrize("dtype", [BFLOAT16, FLOAT16])
def test_a_row_has_the_same_bits_under_every_tile(dtype):
    ops, rng = backend(dtype), np.random.default_rng(0)
    x, w = normal(rng, 2000, 1000), normal(rng, 4100, 1000).astype(dtype)
    matrix, results = ops.matrices([[Tensor.of(w)]]), []
    for rows in (1, 20, 50, 200, 2000):
        with ops.record() as program:
            floats = filled(ops, x[:rows])
            operands = ops.take(floats, filled(ops, np.arange(rows, dtype=np.int32)[:, None]), Kind.OPERAND)
            ys = [ops.linear(source, matrix) for source in (floats, operands)]
        program.run()
        results += [ops.read(y, slice(rows)) for y in ys]
    assert_matches(results[-1], x @ w.astype(np.float32).T, dtype)
    for result in results[:-1]:
        assert_same_bits(result, results[-1][: len(result)])


@pytest.mark.parametrize(("dtype", "head_size"), [("bfloat16", 128), ("float16", 80), ("bfloat16", 96)])
def test_a_wide_moe_at_batch_sizes_from_1_to_256(dtype, head_size):
    sizes = {"hidden_size": 512, "head_dim": head_size, "num_attention_heads": 8, "moe_intermediate_size": 256}
    name = next(name for name in TINY if name.startswith("qwen3_moe"))
    config = tiny_config(
        name, **sizes, num_experts=32, num_experts_per_tok=4, vocab_size=9000, max_position_embeddings=2048
    )
    llm = load(synthetic_checkpoint(config, dtype), enable_prefix_caching=False)
    prompts = as_prompts(random_ids(0, 700, 9000), *(random_ids(seed, 1 + seed % 50, 9000) for seed in range(1, 256)))
    params = [greedy(12), SamplingParams(seed=1, top_p=0.9, max_tokens=12)] * 128
    expected = digests(llm, prompts, params)
    for count in (1, 3, 40):
        assert digests(llm, prompts[:count], params[:count]) == expected[:count]
    output = llm.generate(prompts[0], params[0], use_tqdm=False)[0].outputs[0]
    scores = llm.score(as_prompts(prompts[0]["prompt_token_ids"] + output.token_ids))[0]
    assert_same_bits(scores[-12:], output.token_logprobs)


def test_dead_graphs_do_not_spoil_the_capture_of_another():
    ops, thresholds, previous = backend(BFLOAT16), gc.get_threshold(), []
    matrix = ops.matrices([[Tensor.of(np.ones((16, 16), BFLOAT16))]])
    try:
        for threshold in range(1, 60):  # one of these collects the last program during this one's capture
            with ops.record() as program:
                y = ops.linear(filled(ops, np.ones((2, 16), np.float32)), matrix)
            program.run()
            gc.collect(0)
            previous = [previous]
            previous.append(previous)  # a cycle, which only the collector frees
            previous = [program]
            gc.set_threshold(threshold)
            program.run()
            gc.set_threshold(*thresholds)
            assert (ops.read(y, slice(2)) == 16).all()
    finally:
        gc.set_threshold(*thresholds)
