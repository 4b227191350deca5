"""Router scores that overload rank 0, for tests of expert parallelism.

A rank's load is the number of distinct tokens that have an expert there.
"""

import math
from fractions import Fraction
from typing import Any

import numpy as np

from samebits.errors import RequestError, check_integer, check_number, import_extra

_MAX_SCORES = 2**31
_MAX_FACTOR = 2.0**20


def get_unbalanced_scores(
    num_tokens: int,
    num_experts: int,
    num_ranks: int,
    num_topk: int,
    ratio: float,
    precise: bool,
    *,
    seed: int | None = None,
    device: Any = None,
) -> Any:
    """float32 [num_tokens, num_experts], whose top `num_topk` give rank 0 `ratio` times the load of each other rank.

    Without `precise`, scores are uniform and rank 0's are scaled up, which comes only as near as scaling can.
    With `device` the result is a torch tensor, and torch's generator supplies a missing seed.
    """
    check_integer("num_experts", num_experts, 1)
    check_integer("num_tokens", num_tokens, 0, _MAX_SCORES // num_experts)
    check_integer("num_ranks", num_ranks, 1, num_experts)
    check_integer("num_topk", num_topk, 1, num_experts)
    check_number("ratio", ratio, 1, 1e9)
    if seed is not None:
        check_integer("seed", seed, 0, 2**64 - 1)
    if num_experts % num_ranks:
        raise RequestError(f"num_experts must be a multiple of num_ranks, and {num_experts} is not one of {num_ranks}")
    ratio, per_rank = float(ratio), num_experts // num_ranks
    _check_feasible(ratio, num_ranks, per_rank, num_topk)

    torch = None if device is None else import_extra("torch", "torch")
    if torch and seed is None:
        seed = int(torch.randint(2**62, (), device="cpu"))
    rng = np.random.default_rng(seed)
    scores = rng.random((num_tokens, num_experts), np.float32)
    if precise and num_ranks > 1:
        spans = _spans(rng, num_tokens, num_ranks, per_rank, num_topk, ratio)
        ranks = _choose_ranks(rng, spans, _loads(rng, int(spans.sum()), num_ranks, ratio), min(num_topk, num_ranks))
        experts = _choose_experts(rng, ranks, per_rank, num_topk)
        scores *= 0.899
        np.put_along_axis(scores, experts, 0.901 + 0.098 * rng.random(experts.shape), 1)
    elif ratio > 1:
        scores[:, :per_rank] *= _hot_factor(scores, per_rank, num_topk, ratio)
    return torch.from_numpy(scores).to(device) if torch else scores


def _fewest_ranks(per_rank: int, top_k: int) -> int:
    return -(-top_k // per_rank)


def _check_feasible(ratio: float, ranks: int, per_rank: int, top_k: int) -> None:
    """At the bound, every token uses rank 0 and as few others as it can."""
    fewest = _fewest_ranks(per_rank, top_k)
    if ranks == 1 and ratio > 1:
        raise RequestError(f"a ratio of {ratio:g} is not feasible on one rank: the most is 1")
    if fewest > 1 and ratio > (ranks - 1) / (fewest - 1):
        raise RequestError(
            f"a ratio of {ratio:g} is not feasible: with top-{top_k} and {per_rank} experts a rank, a token needs "
            f"{fewest} of the {ranks} ranks, so the most is {ranks - 1}/{fewest - 1} = {(ranks - 1) / (fewest - 1):g}"
        )


def _spans(rng: np.random.Generator, tokens: int, ranks: int, per_rank: int, top_k: int, ratio: float) -> np.ndarray:
    """The number of ranks of each token: as under even routing, less what would need rank 0 to exceed all tokens."""
    spans, fewest = np.zeros(tokens, np.int64), _fewest_ranks(per_rank, top_k)
    for taken in range(top_k):
        spans += rng.integers(ranks * per_rank - taken, size=tokens) < (ranks - spans) * per_rank
    most = max(tokens * fewest, math.floor(tokens * (1 + (ranks - 1) / Fraction(ratio))))
    if (excess := spans.sum() - most) > 0:
        spare = np.repeat(np.arange(tokens), spans - fewest)
        spans -= np.bincount(rng.choice(spare, excess, replace=False), minlength=tokens)
    return spans


def _loads(rng: np.random.Generator, total: int, ranks: int, ratio: float) -> list[int]:
    hot = round(total * Fraction(ratio) / (ranks - 1 + Fraction(ratio)))
    each, left = divmod(total - hot, ranks - 1)
    return [hot, *(each + (rng.permutation(ranks - 1) < left)).tolist()]


def _choose_ranks(rng: np.random.Generator, spans: np.ndarray, loads: list[int], width: int) -> np.ndarray:
    """[tokens, width], padded with -1. Each rank draws its tokens, favouring those that still need many ranks.

    A token that needs all the remaining ranks is always drawn. As their loads differ by at most 1, that is enough for
    every span and every load to be met.
    """
    chosen, needed = np.full((len(spans), width), -1), spans.copy()
    for rank, load in enumerate(loads):
        if load:
            waiting = np.flatnonzero(needed)
            needs = needed[waiting]
            lots = rng.random(len(waiting)) / needs - (needs == len(loads) - rank)
            drawn = waiting[lots.argpartition(load - 1)[:load]]
            needed[drawn] -= 1
            chosen[drawn, needed[drawn]] = rank
    return chosen


def _choose_experts(rng: np.random.Generator, ranks: np.ndarray, per_rank: int, top_k: int) -> np.ndarray:
    """[tokens, top_k]: one random expert of each of a token's ranks, and the rest from any of them."""
    lots = rng.random((*ranks.shape, per_rank))
    np.put_along_axis(lots, rng.integers(per_rank, size=(*ranks.shape, 1)), -1, 2)
    lots[ranks < 0] = 2
    places = np.sort(lots.reshape(len(ranks), ranks.shape[1] * per_rank).argpartition(top_k - 1)[:, :top_k])
    return np.take_along_axis(ranks, places // per_rank, 1) * per_rank + places % per_rank


def _hot_factor(scores: np.ndarray, per_rank: int, top_k: int, ratio: float) -> float:
    """By bisection. Only each token's best experts, on rank 0 and off it, can matter."""
    hot, cold = np.sort(scores[:, :per_rank])[:, -top_k:], scores[:, per_rank:]
    others, kept = cold.shape[1] // per_rank, min(top_k, cold.shape[1])
    best = np.partition(cold, -kept)[:, -kept:]
    best_of_rank = cold.reshape(len(cold), others, per_rank).max(2)
    low, high = 1.0, _MAX_FACTOR
    for _ in range(24):
        factor = math.sqrt(low * high)
        bar = np.partition(np.hstack([hot * factor, best]), -top_k)[:, -top_k, None]
        if np.count_nonzero(hot[:, -1:] * factor >= bar) * others < ratio * np.count_nonzero(best_of_rank >= bar):
            low = factor
        else:
            high = factor
    return high
