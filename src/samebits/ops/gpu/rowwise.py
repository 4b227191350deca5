"""Kernels that treat each row alone: embedding, copying and norms."""

import triton
import triton.language as tl

from samebits.ops.gpu.maths import Tile, begin, divide, narrow, sum_of, widen


@triton.jit
def embed(
    count: Tile, ids: Tile, table: Tile, addend: Tile, out: Tile, scale: Tile,
    WIDTH: tl.constexpr, ROW_STRIDE: tl.constexpr, K_STRIDE: tl.constexpr, CHUNK: tl.constexpr,
    EXACT: tl.constexpr, OVERLAP: tl.constexpr,
) -> None:  # fmt: skip
    begin(OVERLAP)
    row, k = tl.program_id(0).to(tl.int64), tl.program_id(1) * CHUNK + tl.arange(0, CHUNK)
    if row < tl.load(count):
        source = table + tl.load(ids + row).to(tl.int64) * ROW_STRIDE + k * K_STRIDE
        value = widen(tl.load(source, k < WIDTH), EXACT) * scale
        if addend is not None:
            value += tl.load(addend + row * WIDTH + k, k < WIDTH)
        tl.store(out + row * WIDTH + k, value, k < WIDTH)


@triton.jit
def copy(
    count: Tile, sources: Tile, x: Tile, out: Tile,
    REPEAT: tl.constexpr, WIDTH: tl.constexpr, CHUNK: tl.constexpr, EXACT: tl.constexpr, OVERLAP: tl.constexpr,
) -> None:  # fmt: skip
    """out = x[sources], or zeros without x."""
    begin(OVERLAP)
    row, k = tl.program_id(0).to(tl.int64), tl.program_id(1) * CHUNK + tl.arange(0, CHUNK)
    if row < tl.load(count) * REPEAT:
        value = tl.zeros([CHUNK], tl.float32)
        if x is not None:
            value = tl.load(x + tl.load(sources + row).to(tl.int64) * WIDTH + k, k < WIDTH).to(tl.float32)
        tl.store(out + row * WIDTH + k, narrow(value, out.dtype.element_ty, EXACT), k < WIDTH)


@triton.jit
def norm(
    count: Tile, x: Tile, weight: Tile, bias: Tile, out: Tile, eps: Tile,
    WIDTH: tl.constexpr, FIRST: tl.constexpr, SIZE: tl.constexpr, CENTERED: tl.constexpr, CHUNK: tl.constexpr,
    EXACT: tl.constexpr, OVERLAP: tl.constexpr,
) -> None:  # fmt: skip
    """A program takes one run of SIZE channels, in CHUNK partial sums."""
    begin(OVERLAP)
    row, run, k = tl.program_id(0).to(tl.int64), tl.program_id(1) * SIZE, tl.arange(0, CHUNK)
    if row >= tl.load(count):
        return
    start, size = row * WIDTH + FIRST + run, tl.full([], SIZE, tl.float32)
    mean = tl.zeros([], tl.float32)
    if CENTERED:
        partials = tl.zeros([CHUNK], tl.float32)
        for i in range(0, SIZE, CHUNK):
            partials += tl.load(x + start + i + k, i + k < SIZE, 0.0)
        mean = divide(sum_of(partials), size)
    partials = tl.zeros([CHUNK], tl.float32)
    for i in range(0, SIZE, CHUNK):
        value = tl.where(i + k < SIZE, tl.load(x + start + i + k, i + k < SIZE) - mean, 0.0)
        partials += value * value
    inverse = divide(tl.full([], 1.0, tl.float32), tl.sqrt_rn(divide(sum_of(partials), size) + eps))
    for i in range(0, SIZE, CHUNK):
        inside = i + k < SIZE
        value = (tl.load(x + start + i + k, inside) - mean) * inverse
        value *= tl.load(weight + run + i + k, inside)
        if bias is not None:
            value += tl.load(bias + run + i + k, inside)
        tl.store(out + start + i + k, narrow(value, out.dtype.element_ty, EXACT), inside)
