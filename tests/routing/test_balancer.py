"""`rebalance_experts`, against EPLB's method and against exhaustive search."""

import itertools

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from samebits import SamebitsError
from samebits.routing import rebalance_experts
from tests.routing.eplb import EXAMPLE, greedy_slots, peak, skewed_loads


def test_the_oracle_gives_eplbs_published_answer():
    assert [greedy_slots(loads, 16, 4, 2, 8) for loads in EXAMPLE] == [
        [5, 6, 5, 7, 8, 4, 3, 4, 10, 9, 10, 2, 0, 1, 11, 1],
        [7, 10, 6, 8, 6, 11, 8, 9, 2, 4, 5, 1, 5, 0, 3, 1],
    ]
    assert [peak(loads, greedy_slots(loads, 16, 1, 1, 8), 8) for loads in EXAMPLE] == [138.5, 172]


@pytest.mark.parametrize(("layer", "optimum"), [(0, 136), (1, 172)])
@pytest.mark.parametrize(("groups", "nodes"), [(1, 1), (3, 2)])
def test_the_example_reaches_its_optimum(layer, optimum, groups, nodes):
    loads, peaks = np.array(EXAMPLE[layer]), []
    for extra in itertools.combinations_with_replacement(range(12), 4):
        copies = 1 + np.bincount(extra, minlength=12)
        shares = np.sort(np.repeat(loads / copies, copies))
        peaks.append((shares + shares[::-1]).max())  # with two slots a GPU, the heaviest goes with the lightest
    slots = rebalance_experts(EXAMPLE, 16, groups, nodes, 8)[0][layer].tolist()
    assert peak(EXAMPLE[layer], slots, 8) == min(peaks) == optimum


@given(st.integers(0, 2**32))
def test_it_is_valid_and_never_worse_than_eplb(seed):
    rng = np.random.default_rng(seed)
    nodes, node_groups, size, node_gpus = rng.integers(1, [4, 4, 7, 7]).tolist()
    groups, gpus = nodes * node_groups, nodes * node_gpus
    total = gpus * (-(-groups * size // gpus) + int(rng.integers(3)))
    weight = [skewed_loads(rng, groups * size) for _ in range(2)]
    results = rebalance_experts(weight, total, groups, nodes, gpus)
    assert results[1].shape[2] == results[2].max()
    for loads, slots, places, copies in zip(weight, *(result.tolist() for result in results), strict=True):
        assert len(slots) == total and min(copies) >= 1 and copies == [slots.count(e) for e in range(len(loads))]
        for expert, row in enumerate(places):
            assert row == [p for p in range(total) if slots[p] == expert] + [-1] * (len(row) - copies[expert])
        homes = {(expert // size, place * nodes // total) for place, expert in enumerate(slots)}
        assert len(homes) == groups
        assert peak(loads, slots, gpus) <= peak(loads, greedy_slots(loads, total, groups, nodes, gpus), gpus)


def test_it_beats_eplb_at_deepseeks_size():
    loads = np.random.default_rng(0).lognormal(6, 0.5, 256).astype(int).tolist()
    slots = rebalance_experts([loads], 288, 1, 1, 32)[0][0].tolist()
    assert peak(loads, slots, 32) <= 1.001 * sum(loads) / 32 < peak(loads, greedy_slots(loads, 288, 1, 1, 32), 32)


@pytest.mark.parametrize("dtype", [torch.int64, torch.bfloat16, torch.float32])
def test_tensors_in_tensors_out(dtype):
    weight = torch.tensor(EXAMPLE, dtype=dtype, requires_grad=dtype.is_floating_point)
    results = rebalance_experts(weight=weight, num_replicas=16, num_groups=4, num_nodes=2, num_gpus=8)
    for tensor, array in zip(results, rebalance_experts(EXAMPLE, 16, 4, 2, 8), strict=True):
        assert (tensor.dtype, array.dtype) == (torch.int64, np.int64) and tensor.tolist() == array.tolist()


def test_the_unit_of_load_does_not_matter():
    weight = [[load * scale for load in EXAMPLE[0]] for scale in (1, 2.0**-900, 2.0**900, 0)]
    plain, tiny, huge, idle = rebalance_experts(weight, 16, 1, 1, 8)[0].tolist()
    assert plain == tiny == huge and set(idle) == set(range(12))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((EXAMPLE[0], 16, 1, 1, 8), "shape"),
        (([[1, 2], [3]], 16, 1, 1, 8), "array of numbers"),
        (([[1, -1]], 2, 1, 1, 1), "not negative"),
        (([[1, np.nan]], 2, 1, 1, 1), "finite"),
        ((EXAMPLE, 8, 1, 1, 8), "num_replicas must be an integer from 12"),
        ((EXAMPLE, 17, 1, 1, 8), "17 slots"),
        ((EXAMPLE, 16, 5, 1, 8), "5 groups"),
        ((EXAMPLE, 16, 3, 3, 8), "3 nodes"),
        ((EXAMPLE, 16, 1, 0, 8), "num_nodes"),
    ],
)
def test_bad_arguments_are_named(arguments, message):
    with pytest.raises(SamebitsError, match=message):
        rebalance_experts(*arguments)
