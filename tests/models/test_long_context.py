"""Sliding windows, the LongRoPE switch, and contexts that memory or dynamic scaling cut short."""

import json
import logging

import numpy as np
import pytest

from samebits import SamplingParams, memory
from samebits.errors import RequestError
from samebits.numerics import BLOCK
from tests.models.oracles import expected_scores
from tests.models.published import PHI3_4K, PHI3_128K
from tests.support import (
    BACKEND,
    MOE,
    as_prompts,
    assert_same_bits,
    digests,
    greedy,
    load,
    oracle_scores,
    random_ids,
    save,
    tiny_config,
    tiny_folder,
    tiny_oracle,
)
from tests.synthetic import synthetic_checkpoint

LONGROPE, SWITCH = "phi3-longrope", 150


def generate(llm, prompts, params):
    return [result.outputs[0] for result in llm.generate(as_prompts(*prompts), params, use_tqdm=False)]


@pytest.mark.parametrize("window", [1, 2, BLOCK - 1, BLOCK, BLOCK + 1, 2 * BLOCK + 2, 4 * BLOCK + 1])
def test_a_window_has_exactly_its_keys_wherever_prefill_is_cut(window):
    ids, oracle = random_ids(0, 3 * window + 200), tiny_oracle("mistral-window", sliding_window=window)
    folder, expected = save(oracle), oracle_scores(oracle, ids)
    whole = load(folder).score(as_prompts(ids))[0]
    np.testing.assert_allclose(whole, expected, atol=3e-4)
    wider = oracle_scores(tiny_oracle("mistral-window", sliding_window=window + 1), ids)
    assert np.abs(wider - expected).max() > 0.01, "one more key should show"

    lengths = [length for length in (window - 1, window, window + 1, window + 2, len(ids) - 5) if length]
    for cut in {max(7, size) for size in (window - 1, window, window + 1, BLOCK - 1, BLOCK + 1)}:
        llm = load(folder, max_num_batched_tokens=cut, enable_prefix_caching=bool(cut % 2))
        for length in lengths:  # the context of the last prediction
            assert_same_bits(llm.score(as_prompts(ids[: length + 1]))[0], whole[:length])

    # Decoding across the window's edge, from prompts that end on each side of it.
    prompts = [ids[:length] for length in lengths]
    for prompt, output in zip(prompts, generate(llm, prompts, greedy(4)), strict=True):
        assert_same_bits(output.token_logprobs, llm.score(as_prompts(prompt + output.token_ids))[0][-4:])


def test_a_windowed_models_memory_stays_flat():
    checkpoint, peaks = synthetic_checkpoint(tiny_config("mistral-window", max_position_embeddings=8192)), []
    for prompt, new in [(500, 70), (6000, 400)]:
        llm = load(checkpoint, max_num_batched_tokens=128, enable_prefix_caching=False)
        [expected] = generate(llm, [random_ids(0, prompt)], greedy(new))
        peaks.append(llm.engine.pool.touched)
    assert peaks[0] == peaks[1] <= 4
    small = load(checkpoint, kv_cache_tokens=3 * BLOCK)
    assert generate(small, [random_ids(0, 6000)], greedy(400))[0].digest == expected.digest


def test_a_full_layer_keeps_the_pages_that_a_windowed_one_has_passed():
    llm = load(tiny_folder("qwen2-window"), max_num_batched_tokens=64)
    llm.score(as_prompts(random_ids(0, 10 * BLOCK)))
    assert llm.engine.pool.peak_held == 10


@pytest.mark.parametrize("prompt_length", [SWITCH - 20, SWITCH, SWITCH + 1])
def test_longrope_generates_as_transformers_does_alone(prompt_length):
    import torch

    oracle, prompt = tiny_oracle(LONGROPE), random_ids(0, prompt_length)
    [output] = generate(load(tiny_folder(LONGROPE)), [prompt], greedy(40))
    ids = list(prompt)
    with torch.no_grad():
        for logprob in output.token_logprobs:  # a whole pass for each token: no cache can be stale
            logprobs = oracle(torch.tensor([ids])).logits[0, -1].log_softmax(-1)
            ids.append(int(logprobs.argmax()))
            assert logprob == pytest.approx(logprobs.max().item(), abs=3e-4)
    assert output.token_ids == ids[prompt_length:]


@pytest.mark.parametrize("name", [LONGROPE, "phi3-mini4", "phimoe-longrope"])
def test_crossing_the_switch_depends_on_neither_batch_mates_nor_preemption_nor_budget(name):
    folder = tiny_folder(name, "bfloat16")
    alone = load(folder, max_num_seqs=1, enable_prefix_caching=False)
    switch, stem = alone.engine.spec.switch, random_ids(0, 300)
    prompts = [stem[: switch - 10], stem[:20], stem[: switch + 90], random_ids(1, switch - 30), stem[:switch]]
    expected = generate(alone, prompts, greedy(60))
    assert alone.engine.statistics.refills == 3

    for options in ({}, {"kv_cache_tokens": 5 * BLOCK, "max_num_batched_tokens": 50}):
        llm = load(folder, **options)
        for _ in ("cold", "warm"):
            assert digests(llm, as_prompts(*prompts), greedy(60)) == [output.digest for output in expected]
    assert llm.engine.statistics.preemptions > 0 and llm.engine.statistics.refills > 0

    for budget in (5, 11, 12):  # ends before the switch, at it, and just past it
        assert_same_bits(
            generate(llm, prompts[:1], greedy(budget))[0].token_logprobs, expected[0].token_logprobs[:budget]
        )


@pytest.mark.parametrize("lengths", [(SWITCH, SWITCH + 1), (SWITCH + 1, SWITCH)])
def test_prefix_reuse_never_mixes_the_two_sets_of_factors(lengths):
    ids, llm = random_ids(0, 200), load(tiny_folder(LONGROPE))
    cold = load(tiny_folder(LONGROPE), enable_prefix_caching=False)
    for length, cached in [
        (lengths[0], 0),
        (lengths[1], 0),
        (lengths[0], lengths[0] - 1),
        (lengths[1], lengths[1] - 1),
    ]:
        [result] = llm.generate(as_prompts(ids[:length]), greedy(1), use_tqdm=False)
        assert result.num_cached_tokens == cached
        assert [result.outputs[0].digest] == digests(cold, as_prompts(ids[:length]), greedy(1))


def test_dynamic_scaling_is_refused_where_it_would_change_old_keys():
    llm, ids = load(tiny_folder("mixtral-window")), random_ids(0, 1026)
    scores = llm.score(as_prompts(ids[:1025]))[0]
    np.testing.assert_allclose(scores, expected_scores("mixtral-window", ids[:1025]), atol=1e-3)
    [output] = generate(llm, [ids[:1020]], greedy(100))
    assert (len(output.token_ids), output.finish_reason) == (4, "length")
    with pytest.raises(RequestError, match=r"1,026 tokens, and the context is 1,024.*dynamic NTK"):
        llm.score(as_prompts(ids))
    with pytest.raises(RequestError, match=r"the model's context is 1,024.*dynamic NTK"):
        load(tiny_folder("mixtral-window"), max_model_len=2048)


def narrow(config):
    """Phi-3's head size, positions and window, with few heads, layers and tokens."""
    sizes = {"vocab_size": 2003, "hidden_size": 192, "intermediate_size": 200, "num_hidden_layers": 2}
    kept = {key: value for key, value in config.items() if key not in ("model_type", "torch_dtype")}
    return kept | sizes | {"num_attention_heads": 2, "num_key_value_heads": 2, "pad_token_id": None}


@pytest.mark.skipif(BACKEND != "cpu", reason="it limits main memory")
def test_a_128k_model_starts_on_a_small_machine_and_says_what_fits(monkeypatch, caplog):
    monkeypatch.setattr(memory, "available_bytes", lambda: 150 * 10**6)
    with caplog.at_level(logging.WARNING):
        llm = load(synthetic_checkpoint({"model_type": "phi3", **narrow(PHI3_128K)}))
    fits = llm.engine.sizing.max_length
    assert 4096 < fits < 131072 and f"{fits:,} of the model's 131,072 tokens" in caplog.text
    assert generate(llm, [[1, 2, 3]], greedy(3))[0].finish_reason == "length"
    with pytest.raises(RequestError, match=f"the KV cache has room for {fits:,}"):
        generate(llm, [[1] * fits], greedy(3))


@pytest.mark.slow
@pytest.mark.parametrize("config", [PHI3_4K, PHI3_128K], ids=["window", "longrope"])
def test_phi3_answers_long_prompts_in_a_ragged_batch_as_transformers_does_alone(config):
    import torch

    changes = narrow(config) | {"max_position_embeddings": max(4608, config["max_position_embeddings"])}
    oracle = tiny_oracle("phi3-window", **changes)
    oracle.set_attn_implementation("sdpa")
    folder, prompts = save(oracle), [random_ids(length, length, 2000) for length in (1800, 37, 3500)]
    params = [greedy(1000), greedy(300), SamplingParams(seed=0, max_tokens=1000)]
    outputs = generate(load(folder), prompts, params)

    for prompt, output, setting in zip(prompts, outputs, params, strict=True):
        ids = torch.tensor([prompt + output.token_ids[:-1]])
        with torch.no_grad():
            logits = oracle(ids).logits[0]
            if config["rope_scaling"] and ids.shape[1] > 4096:
                logits[:4096] = oracle(ids[:, :4096]).logits[0]
        logprobs = logits[len(prompt) - 1 :].log_softmax(-1)
        chosen = logprobs[torch.arange(setting.max_tokens), output.token_ids]
        np.testing.assert_allclose(output.token_logprobs, chosen, atol=5e-3)
        assert setting.temperature or (logprobs.max(-1).values - chosen).max() < 5e-3
        assert len(set(output.token_ids)) > 100, "the model should not loop"

    # Each answer's last new token becomes an end id: one in config.json, and the others in generation_config.json.
    ends = [list(dict.fromkeys(output.token_ids)) for output in outputs]
    ends = [next(t for t in reversed(own) if not any(t in other for other in ends if other is not own)) for own in ends]
    (folder / "config.json").write_text(json.dumps(oracle.config.to_dict() | {"eos_token_id": ends[0]}))
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": ends[1:]}))
    for stopped, output, end in zip(generate(load(folder), prompts, params), outputs, ends, strict=True):
        assert stopped.token_ids == output.token_ids[: output.token_ids.index(end) + 1]
        assert stopped.finish_reason == "stop"


@pytest.mark.slow
def test_the_real_moe_finds_a_fact_planted_early_in_8k_tokens():
    places = ["harbour", "orchard", "library", "mill", "school", "market", "bridge"]
    goods = ["apples", "nails", "candles", "blankets", "maps", "ropes", "barrels", "lamps", "boots", "plates", "hats"]
    lines = [f"On day {day}, the {places[day % 7]} received a delivery of {goods[day % 11]}." for day in range(480)]
    lines.insert(12, "The password of the north gate is tangerine-482.")
    question = "\n".join(lines) + "\n\nWhat is the password of the north gate?"
    [result] = load(MOE).chat([{"role": "user", "content": question}], greedy(24), use_tqdm=False)
    assert 8000 < len(result.prompt_token_ids) < 9000
    assert "tangerine-482" in result.outputs[0].text
