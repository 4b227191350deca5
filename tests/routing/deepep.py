"""The grid on which DeepEP tests its skewed scores, and the measures that it takes."""

import itertools
import math

import numpy as np

from samebits.routing import get_unbalanced_scores

# (experts on a rank, ranks, top_k, ratio)
CELLS = [
    cell
    for cell in itertools.product((1, 4, 8, 16), (2, 4, 8, 16, 64, 72), (1, 2, 4, 6, 8, 9), (1.0, 2.0, 4.0))
    if cell[2] <= cell[0] * cell[1]
]
FEASIBLE = [(m, ranks, k, r) for m, ranks, k, r in CELLS if math.ceil(k / m) <= min(k, ranks, (ranks - 1) // r + 1)]


def rank_loads(scores, ranks, top_k):
    """Distinct tokens."""
    chosen = np.flatnonzero(scores >= np.partition(scores, -top_k)[:, -top_k, None])
    token_ranks = np.unique(chosen // (scores.shape[1] // ranks))
    return np.bincount(token_ranks % ranks, minlength=ranks)


def measure(cell, precise=True, calls=None, tokens=4096):
    """The error of the ratio, and the largest of the other ranks over their smallest. By default each rank calls."""
    per_rank, ranks, top_k, ratio = cell
    arguments = tokens, per_rank * ranks, ranks, top_k, ratio, precise
    loads = sum(
        rank_loads(get_unbalanced_scores(*arguments, seed=seed), ranks, top_k) for seed in range(calls or ranks)
    )
    low = max(loads[1:].min(), 1)
    return abs(loads[0] / low - ratio) / ratio, loads[1:].max() / low
