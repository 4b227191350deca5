"""Placing experts, and extra copies of the busy ones, so that the busiest rank has little to do.

The search starts from EPLB's greedy answer and keeps only improvements. Loads are integers throughout, so that no
order of summation can change a placement.
"""

import heapq
import sys
from typing import Any, NamedTuple

import numpy as np

from samebits.errors import RequestError, check_integer

MAX_SLOTS = 32768
_DIVISIBLE = 720720  # by 1 to 16, so that copies share a whole-number load exactly
_NEAR_ENOUGH = 1000  # the search ends within one part in this of a perfect balance
_SEARCH_WORK = 2**23  # for one layer, in ranks looked at while packing
_MOST_ROUNDS = 32
_CHOICES = 6  # of each kind, for the experts that give and take a copy


class Packing(NamedTuple):
    loads: tuple[int, ...]  # of the bins, heaviest first, so that the better of two packings compares as less
    items: np.ndarray  # [bins, items in each]


def rebalance_experts(
    weight: Any, num_replicas: int, num_groups: int, num_nodes: int, num_gpus: int
) -> tuple[Any, Any, Any]:
    """Fill `num_replicas` slots, spread evenly over the GPUs, for each row of loads in `weight` [layers, experts].

    If `num_nodes` divides `num_groups`, each group of consecutive experts stays on one node. The results are int64:
    each slot's expert [layers, slots], each expert's slots [layers, experts, most copies] padded with -1, and each
    expert's number of copies [layers, experts]. They are CPU tensors if `weight` is a tensor, and else NumPy arrays.
    """
    torch = sys.modules.get("torch")
    if torch and isinstance(weight, torch.Tensor):
        results = rebalance_experts(
            weight.detach().cpu().double().numpy(), num_replicas, num_groups, num_nodes, num_gpus
        )
        return tuple(map(torch.from_numpy, results))
    loads = _whole_loads(weight)
    experts = loads.shape[1]
    check_integer("num_replicas", num_replicas, experts, MAX_SLOTS)
    for name, count in (("num_groups", num_groups), ("num_nodes", num_nodes), ("num_gpus", num_gpus)):
        check_integer(name, count, 1)
    if num_groups % num_nodes:
        num_groups = num_nodes = 1
    for total, things, count, holders in (
        (num_replicas, "slots", num_gpus, "GPUs"),
        (num_gpus, "GPUs", num_nodes, "nodes"),
        (experts, "experts", num_groups, "groups"),
    ):
        if total % count:
            raise RequestError(f"{total} {things} cannot be divided evenly among {count} {holders}")

    slots = np.stack([_place_layer(layer, num_replicas, num_groups, num_nodes, num_gpus) for layer in loads])
    copies = np.stack([np.bincount(layer, minlength=experts) for layer in slots])
    places = np.full((*copies.shape, copies.max()), -1)
    places[np.arange(copies.max()) < copies[..., None]] = slots.argsort(kind="stable").ravel()
    return slots, places, copies


def _whole_loads(weight: Any) -> np.ndarray:
    """Each layer's loads in the same proportions, as integers below 2^44."""
    try:
        loads = np.asarray(weight, np.float64)
    except (TypeError, ValueError):
        raise RequestError("weight must be an array of numbers, [layers, experts]") from None
    if loads.ndim != 2 or not loads.size:
        raise RequestError(f"weight must have the shape [layers, experts], not {list(loads.shape)}")
    if not (np.isfinite(loads) & (loads >= 0)).all():
        raise RequestError("weight must hold loads that are finite and not negative")
    _, exponents = np.frexp(loads.max(1, keepdims=True))
    return np.rint(np.ldexp(loads, 24 - exponents) * _DIVISIBLE).astype(np.int64)


def _place_layer(loads: np.ndarray, slots: int, groups: int, nodes: int, ranks: int) -> np.ndarray:
    members = np.arange(len(loads)).reshape(groups, -1)
    group_loads = loads[members].sum(1)
    greedy = _pack(group_loads[None], nodes)[0]
    evened = _swap(group_loads, greedy).items
    outcomes = []
    for node_groups in [greedy] if np.array_equal(greedy, evened) else [greedy, evened]:  # even nodes may pack worse
        experts = members[node_groups].reshape(nodes, -1)
        packings = [_place_node(loads[own], slots // nodes, ranks // nodes, _SEARCH_WORK // nodes) for own in experts]
        placed = np.concatenate([own[packing.items] for own, packing in zip(experts, packings, strict=True)])
        outcomes.append((max(packing.loads for packing in packings), np.sort(placed).ravel().tolist()))
    return np.array(min(outcomes)[1])


def _place_node(loads: np.ndarray, slots: int, ranks: int, work: int) -> Packing:
    """A best-first search over the numbers of copies. Each step moves one copy to another expert."""
    start = _replicate(loads, slots)
    queue = _pack_copies(loads, [start], ranks)
    seen, goal = {start}, int(loads.sum()) // ranks * (_NEAR_ENOUGH + 1) // _NEAR_ENOUGH
    outcomes = []
    for _ in range(_MOST_ROUNDS):
        _, copies, packed = heapq.heappop(queue)
        shares = loads // copies
        outcomes.append(_swap(shares, packed))
        if outcomes[-1].loads[0] <= goal or work <= 0:
            break
        if fresh := sorted(_neighbours(loads, copies, packed[shares[packed].sum(1).argmax()]) - seen):
            seen.update(fresh)
            work -= len(fresh) * slots * ranks
            queue = heapq.nsmallest(_MOST_ROUNDS, queue + _pack_copies(loads, fresh, ranks))
        if not queue:
            break
    return min(outcomes, key=lambda packing: packing.loads)


def _replicate(loads: np.ndarray, slots: int) -> tuple[int, ...]:
    """Each spare slot goes to the expert whose copies have the most load."""
    copies = np.ones(len(loads), np.int64)
    for _ in range(slots - len(loads)):
        copies[(loads // copies).argmax()] += 1
    return tuple(copies.tolist())


def _neighbours(loads: np.ndarray, copies: tuple[int, ...], busiest: np.ndarray) -> set[tuple[int, ...]]:
    """Light experts take copies too: their small shares fill the slots beside a heavy one."""
    counts = np.array(copies)
    copied = np.flatnonzero(counts > 1)
    givers = copied[(loads[copied] // (counts[copied] - 1)).argsort(kind="stable")[:_CHOICES]]
    by_share = (loads // counts).argsort(kind="stable")
    takers = {*by_share[:_CHOICES], *by_share[-_CHOICES:], *busiest[:_CHOICES]}
    ids = np.arange(len(counts))
    return {tuple((counts - (ids == giver) + (ids == taker)).tolist()) for giver in givers for taker in takers}


def _pack_copies(
    loads: np.ndarray, candidates: list[tuple[int, ...]], ranks: int
) -> list[tuple[list[int], tuple[int, ...], np.ndarray]]:
    """For each candidate: its ranks' loads, heaviest first, itself, and its ranks' experts."""
    copies = np.array(candidates)
    experts = np.repeat(np.tile(np.arange(len(loads)), len(copies)), copies.ravel()).reshape(len(copies), -1)
    shares = np.take_along_axis(loads // copies, experts, 1)
    places = np.arange(len(copies))[:, None, None], _pack(shares, ranks)
    return list(zip(np.sort(shares[places].sum(2))[:, ::-1].tolist(), candidates, experts[places], strict=True))


def _pack(sizes: np.ndarray, bins: int) -> np.ndarray:
    """For each row of sizes, [bins, items in each]: the heaviest item first, each into the lightest bin with room."""
    rows, room = np.arange(len(sizes)), sizes.shape[1] // bins
    items = np.empty((len(rows), bins, room), np.int64)
    totals, filled = np.zeros((2, len(rows), bins), np.int64)
    for item in (-sizes).argsort(kind="stable").T:
        lightest = rows, totals.argmin(1)
        place = filled[lightest]
        items[*lightest, place] = item
        filled[lightest] = place + 1
        totals[lightest] += np.where(place + 1 == room, 2**62, sizes[rows, item])
    return items


def _swap(sizes: np.ndarray, items: np.ndarray) -> Packing:
    """Exchange an item of the heaviest bin for another bin's, for as long as both bins end up lighter than it was."""
    items = items.copy()
    for _ in range(items.size):
        held = sizes[items]
        totals = held.sum(1)
        heavy = totals.argmax()
        # For each item elsewhere, the two of the heaviest bin that come nearest to levelling the pair of bins.
        order, gaps = held[heavy].argsort(kind="stable"), (totals[heavy] - totals)[:, None]
        above = held[heavy, order].searchsorted(held + gaps // 2)
        partners = order[np.stack([above - 1, above]).clip(0, len(order) - 1)]
        moved = held[heavy, partners] - held
        gains = np.minimum(moved, gaps - moved)
        best = np.unravel_index(gains.argmax(), gains.shape)
        if gains[best] <= 0:
            break
        ours, theirs = (heavy, partners[best]), best[1:]
        items[ours], items[theirs] = items[theirs], items[ours]
    return Packing(tuple(np.sort(sizes[items].sum(1))[::-1].tolist()), items)
