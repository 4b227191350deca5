"""Kernels around the experts: choosing them, sorting slots by expert, and adding their outputs. None uses an atomic."""

import triton
import triton.language as tl

from samebits.ops.gpu.maths import LANES, Tile, begin, divide, exp, index_of, ranked, sum_of
from samebits.spec import Weighting

_CHOSEN, _NEAR = tl.constexpr(Weighting.CHOSEN.value), tl.constexpr(Weighting.NEAR.value)
_LAST = tl.constexpr(-(2**63))


@triton.jit
def _row_sum(terms: Tile, EXACT: tl.constexpr) -> Tile:
    if EXACT:
        runs = tl.reshape(terms, [terms.shape[0] // LANES, LANES])
        partials, run = tl.zeros([LANES], tl.float32), tl.arange(0, runs.shape[0])[:, None]
        for i in range(runs.shape[0]):
            partials += tl.sum(tl.where(run == i, runs, 0.0), 0)
        total = sum_of(partials)
    else:
        total = tl.sum(terms, 0)
    return total


@triton.jit
def route(
    count: Tile, logits: Tile, ids: Tile, weights: Tile, margin: Tile,
    EXPERTS: tl.constexpr, TOP_K: tl.constexpr, WEIGHTING: tl.constexpr, CHUNK: tl.constexpr,
    EXACT: tl.constexpr, OVERLAP: tl.constexpr,
) -> None:  # fmt: skip
    begin(OVERLAP)
    row, expert = tl.program_id(0), tl.arange(0, CHUNK)
    if row >= tl.load(count):
        return
    x = tl.load(logits + row * EXPERTS + expert, expert < EXPERTS, 0.0)
    ranks, places = tl.where(expert < EXPERTS, ranked(x, expert), _LAST), tl.full([CHUNK], TOP_K, tl.int32)
    for place in range(TOP_K):
        best = expert == index_of(tl.max(ranks, 0))
        ranks, places = tl.where(best, _LAST, ranks), tl.where(best, place, places)

    shares = tl.zeros([CHUNK], tl.float32)
    for place in range(TOP_K if WEIGHTING == _NEAR else 1):
        top = tl.sum(tl.where(places == place, x, 0.0), 0)
        terms, pool = exp(x - top), expert < EXPERTS
        if WEIGHTING == _CHOSEN:
            pool = places < TOP_K
        elif WEIGHTING == _NEAR:
            pool &= (places >= place) & ~(divide(top - x, tl.where(tl.abs(x) > top, tl.abs(x), top)) > margin)
        total = _row_sum(tl.where(pool, terms, 0.0) + x * 0.0, EXACT)  # NaN if a logit is not finite
        shares = tl.where(places >= place, divide(terms, total), shares)
    tl.store(ids + row * TOP_K + places, expert, places < TOP_K)
    tl.store(weights + row * TOP_K + places, shares, places < TOP_K)


@triton.jit
def offset_ids(
    count: Tile, ids: Tile, banks: Tile, out: Tile, stride: Tile,
    WIDTH: tl.constexpr, CHUNK: tl.constexpr, EXACT: tl.constexpr, OVERLAP: tl.constexpr,
) -> None:  # fmt: skip
    begin(OVERLAP)
    row, k = tl.program_id(0), tl.program_id(1) * CHUNK + tl.arange(0, CHUNK)
    if row < tl.load(count):
        own = tl.load(ids + row * WIDTH + k, k < WIDTH)
        tl.store(out + row * WIDTH + k, tl.where(own < 0, own, own + tl.load(banks + row) * stride), k < WIDTH)


@triton.jit
def group(
    count: Tile, ids: Tile, order: Tile, blocks: Tile, block_count: Tile,
    REPEAT: tl.constexpr, BM: tl.constexpr, CHUNK: tl.constexpr, EXACT: tl.constexpr, OVERLAP: tl.constexpr,
) -> None:  # fmt: skip
    """A program lists one group's slots. Its blocks start at start // BM + group, so it needs no other's count."""
    begin(OVERLAP)
    own, slots, k = tl.program_id(0), tl.load(count) * REPEAT, tl.arange(0, CHUNK)
    earlier = tl.zeros([CHUNK], tl.int32)
    for i in range(0, slots, CHUNK):
        chosen = tl.load(ids + i + k, i + k < slots, -1)
        earlier += ((chosen >= 0) & (chosen < own)).to(tl.int32)
    start = tl.sum(earlier, 0)
    end = start
    for i in range(0, slots, CHUNK):
        mine = (tl.load(ids + i + k, i + k < slots, -1) == own).to(tl.int32)
        tl.store(order + end + tl.cumsum(mine, 0) - 1, i + k, mine != 0)
        end += tl.sum(mine, 0)
    for block in range(end // BM - start // BM + 1):
        entry = blocks + 3 * (start // BM + own + block)
        tl.store(entry, own)
        tl.store(entry + 1, start + block * BM)
        tl.store(entry + 2, tl.maximum(0, tl.minimum(BM, end - start - block * BM)))
    if own == tl.num_programs(0) - 1:
        tl.store(block_count, end // BM + own + 1)


@triton.jit
def combine(
    count: Tile, slots: Tile, ids: Tile, weights: Tile, residual: Tile, out: Tile, scale: Tile,
    TOP_K: tl.constexpr, PADDED_K: tl.constexpr, WIDTH: tl.constexpr, CHUNK: tl.constexpr,
    EXACT: tl.constexpr, OVERLAP: tl.constexpr,
) -> None:  # fmt: skip
    begin(OVERLAP)
    row, k = tl.program_id(0).to(tl.int64), tl.program_id(1) * CHUNK + tl.arange(0, CHUNK)
    if row >= tl.load(count):
        return
    j = tl.arange(0, PADDED_K)
    places = j
    if ids is not None:
        keys = tl.load(ids + row * TOP_K + j, j < TOP_K, 1 << 20) * PADDED_K + j
        places = tl.sum((keys[None, :] < keys[:, None]).to(tl.int32), 1)
    total = tl.zeros([CHUNK], tl.float32)
    for place in tl.static_range(TOP_K):
        slot = row * TOP_K + tl.sum(tl.where(places == place, j, 0), 0)
        weight = tl.broadcast_to(tl.load(weights + slot), [CHUNK])
        total = tl.fma(weight, tl.load(slots + slot * WIDTH + k, k < WIDTH), total)
    tl.store(out + row * WIDTH + k, total * scale + tl.load(residual + row * WIDTH + k, k < WIDTH), k < WIDTH)
