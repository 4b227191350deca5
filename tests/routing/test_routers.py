"""Every MoE family's `routed_experts` against its oracle's routers, under cache hits and pre-emption."""

import numpy as np
import pytest
import torch

from tests.support import TINY, as_prompts, greedy, load, random_ids, tiny_config, tiny_folder, tiny_oracle

WITH_EXPERTS = [name for name in TINY if any("expert" in key for key in tiny_config(name))]


def oracle_routes(oracle, ids):
    """The experts that the oracle ran, [tokens, MoE layers, top_k]."""
    chosen, top_k = [], 2
    hooks = [
        module.register_forward_pre_hook(lambda _, inputs: chosen.append(inputs[1]))
        for name, module in oracle.named_modules()
        if name.endswith(".experts")
    ]
    with torch.no_grad():
        oracle(torch.tensor([ids]))
    for hook in hooks:
        hook.remove()
    chosen += [layer.table.topk(top_k).indices for layer in getattr(oracle, "moe_layers", ())]  # fairseq's gates
    return torch.stack(chosen, 1).numpy()


@pytest.mark.parametrize("name", WITH_EXPERTS)
def test_routes_are_the_oracles_however_they_were_reached(name):
    stem = random_ids(0, 40)
    prompts = as_prompts(*(stem[: 40 - seed] + random_ids(seed, 10 + seed) for seed in (1, 2, 3, 4)))
    params = greedy(40, return_routed_experts=True, ignore_eos=True)
    tight = load(tiny_folder(name), kv_cache_tokens=256, max_num_batched_tokens=50)
    tight.generate(as_prompts(stem), params, use_tqdm=False)
    results = tight.generate(prompts, params, use_tqdm=False)
    assert tight.engine.statistics.preemptions and any(result.num_cached_tokens for result in results)

    oracle, switch = tiny_oracle(name), tight.engine.spec.switch
    for result in results:
        [output] = result.outputs
        ids = result.prompt_token_ids + output.token_ids[:-1]
        assert not switch or len(ids) <= switch
        np.testing.assert_array_equal(output.routed_experts, oracle_routes(oracle, ids))
