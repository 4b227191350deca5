"""Writing to the KV cache (cache.py), and attention over it.

The arithmetic is that of ops/cpu/attention.py: a state for each block, merged within spans and then across them.
"""

import triton
import triton.language as tl

from samebits.ops.gpu.maths import (
    BLOCK,
    INFINITY,
    LANES,
    LOWEST,
    SPAN,
    Tile,
    begin,
    divide,
    dot,
    exp,
    fold,
    nan_like,
    narrow,
)
from samebits.ops.tiling import Item

_FIELDS = tl.constexpr(len(Item._fields))


@triton.jit(do_not_specialize=["layer"])
def store_kv(
    count: Tile, qkv: Tile, waves: Tile, slots: Tile, cache: Tile, queries: Tile, layer: Tile,
    LAYERS: tl.constexpr, HEADS: tl.constexpr, KV_HEADS: tl.constexpr, SIZE: tl.constexpr, FREQUENCIES: tl.constexpr,
    BH: tl.constexpr, BD: tl.constexpr, EXACT: tl.constexpr, OVERLAP: tl.constexpr,
) -> None:  # fmt: skip
    """A program takes BH heads of one row, counting the query heads and then the KV heads."""
    begin(OVERLAP)
    row = tl.program_id(0).to(tl.int64)
    if row >= tl.load(count):
        return
    head, d = tl.program_id(1) * BH + tl.arange(0, BH)[:, None], tl.arange(0, BD)[None, :]
    inside = (head < HEADS + KV_HEADS) & (d < SIZE)
    source = qkv + (row * (HEADS + 2 * KV_HEADS) + head) * SIZE
    x = tl.load(source + d, inside, 0.0)
    if waves is not None:
        low, turns = d < FREQUENCIES, d < 2 * FREQUENCIES
        wave = waves + row * 2 * FREQUENCIES + tl.where(low, d, d - FREQUENCIES)
        partner = tl.load(source + tl.where(low, d + FREQUENCIES, d - FREQUENCIES), inside & turns, 0.0)
        along, across = x * tl.load(wave, turns, 0.0), partner * tl.load(wave + FREQUENCIES, turns, 0.0)
        x = tl.where(turns, tl.where(low, along - across, along + across), x)
    OPERAND: tl.constexpr = cache.dtype.element_ty
    tl.store(queries + (row * HEADS + head) * SIZE + d, narrow(x, OPERAND, EXACT), inside & (head < HEADS))

    inside &= head >= HEADS
    value = narrow(tl.load(source + KV_HEADS * SIZE + d, inside, 0.0), OPERAND, EXACT).to(tl.float32)
    finite, slot = tl.abs(value) < INFINITY, tl.load(slots + row).to(tl.int64)
    key = cache + (((slot // BLOCK * LAYERS + layer) * KV_HEADS + head - HEADS) * 2 * BLOCK + slot % BLOCK) * SIZE + d
    tl.store(key, narrow(tl.where(finite, x, nan_like(x)), OPERAND, EXACT), inside)
    tl.store(key + BLOCK * SIZE, narrow(tl.where(finite, value, 0.0), OPERAND, EXACT), inside)


@triton.jit
def _empty(BM: tl.constexpr, BD: tl.constexpr) -> tuple[Tile, Tile, Tile]:
    return tl.full([BM], LOWEST, tl.float32), tl.zeros([BM], tl.float32), tl.zeros([BM, BD], tl.float32)


@triton.jit
def _merge(
    top: Tile, total: Tile, values: Tile, part_top: Tile, part_total: Tile, part_values: Tile
) -> tuple[Tile, Tile, Tile]:
    new_top = tl.maximum(top, part_top)
    keep, add = exp(top - new_top), exp(part_top - new_top)
    values = tl.fma(part_values, tl.broadcast_to(add[:, None], values.shape), values * keep[:, None])
    return new_top, tl.fma(part_total, add, total * keep), values


@triton.jit
def _finish(out: Tile, total: Tile, values: Tile, mask: Tile, EXACT: tl.constexpr) -> None:
    tl.store(out, narrow(divide(values, total[:, None]) + 0.0, out.dtype.element_ty, EXACT), mask)


@triton.jit(do_not_specialize=["layer", "window"])
def attend(
    count: Tile, items: Tile, table: Tile, queries: Tile, cache: Tile, partials: Tile, out: Tile,
    layer: Tile, window: Tile, scale: Tile,
    LAYERS: tl.constexpr, HEADS: tl.constexpr, KV_HEADS: tl.constexpr, SIZE: tl.constexpr, CAUSAL: tl.constexpr,
    BM: tl.constexpr, BD: tl.constexpr, EXACT: tl.constexpr, OVERLAP: tl.constexpr,
) -> None:  # fmt: skip
    """Programs share out the Items of ops/tiling.py. A row of a tile is a (token, query head) pair."""
    begin(OVERLAP)
    GROUP: tl.constexpr = HEADS // KV_HEADS
    kv_head, d, keys = tl.program_id(0), tl.arange(0, BD), tl.arange(0, BLOCK)
    token, head = tl.arange(0, BM) // GROUP, kv_head * GROUP + tl.arange(0, BM) % GROUP
    # A product with this gives the partial sums of a row sum, in an order that no tile shape changes.
    to_lanes = narrow(
        (keys[:, None] % LANES == tl.arange(0, LANES)[None, :]).to(tl.float32), cache.dtype.element_ty, False
    )

    for index in range(tl.program_id(1), tl.load(count), tl.num_programs(1)):
        item = items + index * _FIELDS
        tokens, position, pages = tl.load(item + 1), tl.load(item + 2), table + tl.load(item + 3)
        places = ((tl.load(item) + token).to(tl.int64) * HEADS + head)[:, None] * SIZE + d[None, :]
        mask = (token < tokens)[:, None] & (d < SIZE)[None, :]
        q = tl.load(queries + places, mask, 0.0)
        last = position + CAUSAL * (tokens - 1)
        first_block = tl.maximum(0, position - window + 1) // BLOCK

        top, total, values = _empty(BM, BD)
        for span in range(tl.load(item + 4), tl.load(item + 5)):
            span_top, span_total, span_values = _empty(BM, BD)
            end_block = tl.minimum(last // BLOCK + 1, (span + 1) * (SPAN // BLOCK))
            for block in range(tl.maximum(first_block, span * (SPAN // BLOCK)), end_block):
                page = (tl.load(pages + block).to(tl.int64) * LAYERS + layer) * KV_HEADS + kv_head
                tile = cache + page * (2 * BLOCK * SIZE) + keys[:, None] * SIZE + d[None, :]
                key = keys + block * BLOCK
                written = (key <= last)[:, None] & (d < SIZE)[None, :]
                scores = dot(q, tl.trans(tl.load(tile, written, 0.0)), tl.zeros([BM, BLOCK], tl.float32), EXACT) * scale
                distance = (position + token * CAUSAL)[:, None] - key[None, :]
                scores = tl.where((distance >= 0) & (distance < window), scores, -INFINITY)
                block_top = tl.maximum(tl.max(scores, 1), LOWEST)
                p = narrow(exp(scores - block_top[:, None]), cache.dtype.element_ty, EXACT)
                block_total = fold(dot(p, to_lanes, tl.zeros([BM, LANES], tl.float32), EXACT))
                block_values = dot(p, tl.load(tile + BLOCK * SIZE, written, 0.0), tl.zeros([BM, BD], tl.float32), EXACT)
                span_top, span_total, span_values = _merge(
                    span_top, span_total, span_values, block_top, block_total, block_values
                )
            top, total, values = _merge(top, total, values, span_top, span_total, span_values)

        partial = tl.load(item + 6)
        if partial < 0:
            _finish(out + places, total, values, mask, EXACT)
        else:  # one span merged into nothing is that span's own state
            state = partials + ((partial + token) * HEADS + head) * (BD + 4)
            tl.store(state[:, None] + d[None, :], values, mask)
            tl.store(state + BD, top, token < tokens)
            tl.store(state + BD + 1, total, token < tokens)


@triton.jit
def merge_spans(
    count: Tile, items: Tile, partials: Tile, out: Tile,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, SIZE: tl.constexpr, BM: tl.constexpr, BD: tl.constexpr,
    EXACT: tl.constexpr, OVERLAP: tl.constexpr,
) -> None:  # fmt: skip
    """Finish the tiles whose spans were separate items."""
    begin(OVERLAP)
    GROUP: tl.constexpr = HEADS // KV_HEADS
    token, head, d = tl.arange(0, BM) // GROUP, tl.program_id(0) * GROUP + tl.arange(0, BM) % GROUP, tl.arange(0, BD)
    for index in range(tl.program_id(1), tl.load(count), tl.num_programs(1)):
        item = items + index * _FIELDS
        tokens, first = tl.load(item + 1), tl.load(item + 6)
        mask = (token < tokens)[:, None] & (d < SIZE)[None, :]
        top, total, values = _empty(BM, BD)
        for span in tl.range(tl.load(item + 5) - tl.load(item + 4), loop_unroll_factor=4 if BM == 16 else 1):
            state = partials + ((first + span * tokens + token) * HEADS + head) * (BD + 4)
            span_top, span_total = (
                tl.load(state + BD, token < tokens, 0.0),
                tl.load(state + BD + 1, token < tokens, 1.0),
            )
            span_values = tl.load(state[:, None] + d[None, :], mask, 0.0)
            top, total, values = _merge(top, total, values, span_top, span_total, span_values)
        places = ((tl.load(item) + token).to(tl.int64) * HEADS + head)[:, None] * SIZE + d[None, :]
        _finish(out + places, total, values, mask, EXACT)
