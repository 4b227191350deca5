"""EPLB's published method, in exact arithmetic, and the loads that a placement gives."""

from collections import Counter
from fractions import Fraction

import numpy as np

EXAMPLE = [
    [90, 132, 40, 61, 104, 165, 39, 4, 73, 56, 183, 86],
    [20, 107, 104, 64, 19, 197, 187, 157, 172, 86, 16, 27],
]


def pack(sizes, count):
    room, bins, totals = len(sizes) // count, [[] for _ in range(count)], [0] * count
    if room == 1:
        return [[item] for item in range(count)]
    for item in sorted(range(len(sizes)), key=lambda item: -sizes[item]):
        lightest = min((index for index in range(count) if len(bins[index]) < room), key=totals.__getitem__)
        bins[lightest].append(item)
        totals[lightest] += sizes[item]
    return bins


def greedy_slots(loads, slots, groups, nodes, gpus):
    if groups % nodes:
        groups = nodes = 1
    loads, size, placed = list(map(Fraction, loads)), len(loads) // groups, []
    for node in pack([sum(loads[group * size :][:size]) for group in range(groups)], nodes):
        held = [group * size + index for group in node for index in range(size)]
        shares = {expert: loads[expert] for expert in held}
        while len(held) < slots // nodes:
            held.append(expert := max(shares, key=shares.get))
            shares[expert] = loads[expert] / held.count(expert)
        placed += [held[item] for gpu in pack([shares[expert] for expert in held], gpus // nodes) for item in gpu]
    return placed


def peak(loads, slots, gpus):
    copies = Counter(slots)
    return max(sum(Fraction(loads[e]) / copies[e] for e in gpu) for gpu in np.reshape(slots, (gpus, -1)).tolist())


def skewed_loads(rng, experts):
    """Token counts: log-normal, Zipf-like, or a few hot experts among idle and equal ones."""
    kinds = (
        lambda: rng.lognormal(6, rng.uniform(0.2, 1.5), experts),
        lambda: 1e5 / (1 + rng.permutation(experts)) ** rng.uniform(0.3, 1.5),
        lambda: rng.choice([0, 100, 100, 100, 300, 2000], experts),
    )
    return kinds[rng.integers(3)]().astype(int).tolist()
