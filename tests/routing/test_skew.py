"""`get_unbalanced_scores`. benchmarks/routing.py runs the whole of DeepEP's grid."""

import math

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from samebits import SamebitsError
from samebits.routing import get_unbalanced_scores
from tests.routing.deepep import CELLS, FEASIBLE, measure, rank_loads

# The smallest loads, a ratio at its bound, every token on every rank, and then a spread.
SAMPLE = [(1, 72, 1, 4.0), (4, 8, 8, 4.0), (1, 16, 4, 4.0), (1, 4, 2, 2.0), (1, 8, 8, 1.0), *FEASIBLE[5::47]]


@pytest.mark.parametrize("cell", SAMPLE, ids=str)
def test_a_sample_of_the_grid_as_deepep_measures_it(cell):
    error, inequality = measure(cell, calls=min(cell[1], 16))
    assert error < 0.02 and inequality < 1.02


def test_exactly_the_infeasible_cells_are_refused():
    assert (len(FEASIBLE), len(CELLS)) == (379, 379 + 26)
    for per_rank, ranks, top_k, ratio in CELLS:
        for precise in (True, False):
            arguments = 1, per_rank * ranks, ranks, top_k, ratio, precise
            if (per_rank, ranks, top_k, ratio) in FEASIBLE:
                assert get_unbalanced_scores(*arguments, seed=0).shape == arguments[:2]
            else:
                with pytest.raises(SamebitsError, match="not feasible"):
                    get_unbalanced_scores(*arguments)


@pytest.mark.parametrize(("top_k", "bound"), [(8, 7), (9, 3.5), (13, 7 / 3)])
def test_the_bound_is_stated_and_can_be_reached(top_k, bound):
    with pytest.raises(SamebitsError, match=f"the most is .* = {bound:g}$"):
        get_unbalanced_scores(700, 32, 8, top_k, bound + 0.01, True)
    loads = rank_loads(get_unbalanced_scores(700, 32, 8, top_k, bound, True, seed=0), 8, top_k)
    assert loads.tolist() == [700] + [round(700 / bound)] * 7


@settings(max_examples=3 * settings.default.max_examples)
@given(st.integers(0, 300), st.integers(1, 5), st.integers(2, 12), st.floats(0, 1), st.data())
def test_one_call_is_as_exact_as_whole_tokens_allow(tokens, per_rank, ranks, part, data):
    top_k = data.draw(st.integers(1, per_rank * ranks))
    fewest = math.ceil(top_k / per_rank)
    most = (ranks - 1) / (fewest - 1) if fewest > 1 else 50
    ratio = min(most, 1 + part * (most - 1))
    scores = get_unbalanced_scores(tokens, per_rank * ranks, ranks, top_k, ratio, True, seed=tokens)
    assert scores.dtype == np.float32 and ((scores >= 0) & (scores < 1)).all()
    assert ((scores > 0.9).sum(1) == top_k).all()
    loads = rank_loads(scores, ranks, top_k)
    assert np.ptp(loads[1:]) <= 1 and abs(loads[0] - loads.sum() * ratio / (ranks - 1 + ratio)) <= 0.5 + 1e-9


def test_without_skew_it_looks_like_even_routing():
    scores = get_unbalanced_scores(20000, 32, 8, 6, 1, True, seed=0)
    expected = 8 * (1 - math.comb(28, 6) / math.comb(32, 6))
    assert rank_loads(scores, 8, 6).sum() / 20000 == pytest.approx(expected, rel=0.01)
    for half in np.split(scores, 2):
        np.testing.assert_allclose((half > 0.9).mean(0), 6 / 32, rtol=0.1)


@pytest.mark.parametrize("cell", [(8, 8, 6, 2.0), (1, 16, 2, 4.0), (16, 2, 9, 4.0), (4, 2, 1, 1.0)], ids=str)
def test_imprecise_scores_are_uniform_and_near_the_ratio(cell):
    per_rank, ranks, top_k, ratio = cell
    scores = get_unbalanced_scores(4096, per_rank * ranks, ranks, top_k, ratio, False, seed=0)
    loads = rank_loads(scores, ranks, top_k)
    assert loads[0] / loads[1:].mean() == pytest.approx(ratio, rel=0.02 if ratio > 1 else 0.1)
    for part, top in ((scores[:, :per_rank], scores.max()), (scores[:, per_rank:], 1)):
        np.testing.assert_allclose(np.quantile(part / top, [0.25, 0.5, 0.75, 1]), [0.25, 0.5, 0.75, 1], atol=0.03)


@pytest.mark.parametrize("precise", [True, False])
def test_seeds_and_devices(precise):
    def scores(**options):
        return get_unbalanced_scores(50, 16, 4, 3, 2.0, precise, **options)

    assert scores(seed=1).tolist() == scores(seed=1).tolist() != scores(seed=2).tolist()
    assert scores().tolist() != scores().tolist()
    tensor = scores(seed=1, device="cpu")
    assert tensor.dtype == torch.float32 and tensor.tolist() == scores(seed=1).tolist()
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        first, second = scores(device="cpu").tolist(), scores(device="cpu").tolist()
        torch.manual_seed(0)
        assert scores(device=torch.device("cpu")).tolist() == first != second


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((8, 10, 4, 2, 1), "multiple of num_ranks"),
        ((8, 8, 4, 9, 1), "num_topk"),
        ((8, 8, 4, 2, 0.5), "ratio must be"),
        ((8, 8, 4, 2, math.nan), "ratio must be"),
        ((8, 8, 1, 2, 2), "one rank"),
        ((10**12, 8, 4, 2, 2), "num_tokens"),
    ],
)
def test_bad_arguments_are_named(arguments, message):
    with pytest.raises(SamebitsError, match=message):
        get_unbalanced_scores(*arguments, True)
