"""Kernels on rows of logits. A program takes one row. Masses add as integers, so in any order."""

import triton
import triton.language as tl

from samebits import numerics
from samebits.ops.gpu.maths import INFINITY, Tile, begin, divide, exp, index_of, order_key, ranked, sum_of
from samebits.ops.interface import DRAW, EDIT, VERDICT

_MASS_ONE, _FRACTION_BITS = tl.constexpr(numerics.MASS_ONE), tl.constexpr(numerics.FRACTION_BITS)
_DRAW, _EDIT, _VERDICT = (tl.constexpr(record.itemsize // 4) for record in (DRAW, EDIT, VERDICT))


@triton.jit
def _best(row: Tile, WIDTH: tl.constexpr, CHUNK: tl.constexpr) -> Tile:
    k = tl.arange(0, CHUNK)
    top, index = tl.full([CHUNK], -INFINITY, tl.float32), k
    for i in range(0, WIDTH, CHUNK):
        x = tl.load(row + i + k, i + k < WIDTH, -INFINITY)
        top, index = tl.where(x > top, x, top), tl.where(x > top, i + k, index)
    return index_of(tl.max(ranked(top, index), 0))


@triton.jit
def assess(
    count: Tile, logits: Tile, tokens: Tile, out: Tile,
    WIDTH: tl.constexpr, CHUNK: tl.constexpr, EXACT: tl.constexpr, OVERLAP: tl.constexpr,
) -> None:  # fmt: skip
    begin(OVERLAP)
    row, k = tl.program_id(0).to(tl.int64), tl.arange(0, CHUNK)
    if row >= tl.load(count):
        return
    logits += row * WIDTH
    best, token = _best(logits, WIDTH, CHUNK), tl.load(tokens + row)
    token = tl.where(token < 0, best, token)
    top, own = tl.load(logits + best), tl.load(logits + token)
    partials, above = tl.zeros([CHUNK], tl.float32), tl.zeros([CHUNK], tl.int32)
    for i in range(0, WIDTH, CHUNK):
        x = tl.load(logits + i + k, i + k < WIDTH, -INFINITY)
        partials += tl.where(i + k < WIDTH, exp(x - top) + x * 0.0, 0.0)
        above += (x > own).to(tl.int32)
    out += row * _VERDICT
    tl.store(out, top)
    tl.store(out + 1, sum_of(partials))
    tl.store(out + 2, own)
    tl.store(out + 3, token.to(tl.float32))
    tl.store(out + 4, (1 + tl.sum(above, 0)).to(tl.float32))


@triton.jit
def _float_at(address: Tile, mask: Tile = None) -> Tile:
    return tl.load(address, mask).to(tl.float32, bitcast=True)


@triton.jit
def _share(masses: Tile, fraction: Tile, WIDTH: tl.constexpr, CHUNK: tl.constexpr) -> Tile:
    """floor(the total mass * fraction / 2**FRACTION_BITS), without overflow."""
    k, partials = tl.arange(0, CHUNK), tl.zeros([CHUNK], tl.int64)
    for i in range(0, WIDTH, CHUNK):
        partials += tl.load(masses + i + k, i + k < WIDTH, 0.0).to(tl.int64)
    total = tl.sum(partials, 0)
    high = total >> _FRACTION_BITS
    return high * fraction + (((total - (high << _FRACTION_BITS)) * fraction) >> _FRACTION_BITS)


@triton.jit
def _weighed(values: Tile, masses: Tile, at: Tile, BY_MASS: tl.constexpr, WIDTH: tl.constexpr) -> tuple[Tile, Tile]:
    """Each token's key, and its mass or whether it has any."""
    mass = tl.load(masses + at, at < WIDTH, 0.0)
    weight = mass.to(tl.int64) if BY_MASS else (mass >= 1).to(tl.int64)
    return order_key(tl.load(values + at, at < WIDTH, 0.0)), weight


@triton.jit
def _keep_best(
    values: Tile, masses: Tile, need: Tile, BY_MASS: tl.constexpr, WIDTH: tl.constexpr, CHUNK: tl.constexpr
) -> None:
    """Zero all masses but the shortest run of the best tokens whose count, or mass, reaches `need`."""
    k = tl.arange(0, CHUNK)
    # Bisect for the largest key such that the tokens from it up are enough. `above` is the weight of the larger keys.
    last, above = tl.full([], -(2**31), tl.int64), tl.zeros([], tl.int64)
    for bit in range(32):
        trial, partials = last + (tl.full([], 1, tl.int64) << (31 - bit)), tl.zeros([CHUNK], tl.int64)
        for i in range(0, WIDTH, CHUNK):
            key, weight = _weighed(values, masses, i + k, BY_MASS, WIDTH)
            partials += tl.where(key >= trial.to(tl.int32), weight, 0)
        reached = tl.sum(partials, 0)
        last, above = tl.where(reached >= need, trial, last), tl.where(reached >= need, above, reached)
    for i in range(0, WIDTH, CHUNK):
        key, weight = _weighed(values, masses, i + k, BY_MASS, WIDTH)
        tied = tl.where(key == last, weight, 0)
        dropped = (key < last) | ((key == last) & (above + tl.cumsum(tied, 0) - tied >= need))
        above += tl.sum(tied, 0)
        tl.debug_barrier()
        tl.store(masses + i + k, 0.0, dropped & (i + k < WIDTH))
    tl.debug_barrier()


@triton.jit
def sample(
    count: Tile, logits: Tile, draws: Tile, edits: Tile, values: Tile, masses: Tile, tokens: Tile,
    WIDTH: tl.constexpr, CHUNK: tl.constexpr, EXACT: tl.constexpr, OVERLAP: tl.constexpr,
) -> None:  # fmt: skip
    begin(OVERLAP)
    row, k = tl.program_id(0).to(tl.int64), tl.arange(0, CHUNK)
    draw = draws + row * _DRAW
    if (row >= tl.load(count)) | (tl.load(draw + 2) == 0):
        return
    temperature, min_p, top_k, top_p = _float_at(draw), _float_at(draw + 1), tl.load(draw + 3), tl.load(draw + 4)
    logits, values, masses = logits + row * WIDTH, values + row * WIDTH, masses + row * WIDTH

    for i in range(0, WIDTH, CHUNK):
        tl.store(values + i + k, tl.load(logits + i + k, i + k < WIDTH), i + k < WIDTH)
    tl.debug_barrier()  # here and below: threads go on to use what others have stored
    edit_count = tl.load(draw + 7)
    for i in range(0, edit_count, CHUNK):
        edit, inside = edits + (tl.load(draw + 6) + i + k) * _EDIT, i + k < edit_count
        token, repetition = tl.load(edit, inside, 0), _float_at(edit + 2, inside)
        z = tl.load(logits + token) + _float_at(edit + 1, inside)
        tl.store(
            values + token, tl.where(z > 0, divide(z, repetition), z * repetition) - _float_at(edit + 3, inside), inside
        )
    tl.debug_barrier()
    token = _best(values, WIDTH, CHUNK)

    if temperature != 0:
        top = tl.load(values + token)
        for i in range(0, WIDTH, CHUNK):
            p = exp(divide(tl.load(values + i + k, i + k < WIDTH, 0.0) - top, temperature))
            tl.store(masses + i + k, tl.where(p >= min_p, p * _MASS_ONE, 0.0), i + k < WIDTH)
        tl.debug_barrier()
        if top_k != 0:
            _keep_best(values, masses, top_k, False, WIDTH, CHUNK)
        if top_p != 0:
            _keep_best(values, masses, tl.maximum(1, _share(masses, top_p, WIDTH, CHUNK)), True, WIDTH, CHUNK)
        remaining, passed = _share(masses, tl.load(draw + 5), WIDTH, CHUNK), 0
        for i in range(0, WIDTH, CHUNK):
            mass = tl.load(masses + i + k, i + k < WIDTH, 0.0).to(tl.int64)
            passed += tl.sum((tl.cumsum(mass, 0) <= remaining).to(tl.int32), 0)
            remaining -= tl.sum(mass, 0)
        token = tl.where(passed < WIDTH, passed, token)
    tl.store(tokens + row, token)
