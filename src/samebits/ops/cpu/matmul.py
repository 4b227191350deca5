"""Linear layers and experts: products, cut into tasks and cache blocks, and what follows them."""

from typing import NamedTuple

from samebits.numerics import LANES
from samebits.ops.cpu.jit import Native, inline
from samebits.ops.cpu.product import PANEL, call_product
from samebits.ops.cpu.simd import (
    PAIRED,
    Vec,
    activate,
    as_float,
    ceil_div,
    fetch,
    first,
    ints,
    load,
    longs,
    put,
    splat,
)
from samebits.ops.cpu.tile import LINE, STRIP

BLOCK_ROWS = 192 if PAIRED else 96  # rows that share one pass over the weights
_BLOCK_STRIPS = 4 * PANEL  # columns whose sums wait in scratch memory
_BLOCK_STEPS = 384  # the depth at which a panel, the next one and the rows fit the L2 cache together
_SUMS_STRIDE = 4 * STRIP * (_BLOCK_STRIPS + 1)
_SUMS = 2048  # where the sums start in scratch memory, after the table of rows
SCRATCH_BYTES = _SUMS + BLOCK_ROWS * _SUMS_STRIDE


class MatmulArgs(NamedTuple):
    """Addresses and strides in bytes. An absent operand has address 0."""

    product: int
    row_count: int  # of rows, or of blocks if there are groups
    repeat: int
    blocks: int  # int32 (group, first, rows), where `first` is a place in `order`
    order: int  # int32 slots, sorted by group
    slots_per_x: int
    x: int
    x_stride: int
    x_step: int
    format: int
    weights: int
    matrix_stride: int
    strips: int
    steps: int
    tasks: int  # to aim for
    gated: int
    outputs: int
    bias: int
    addend: int
    addend_stride: int
    activation: int
    scale: int
    residual: int
    residual_stride: int
    out: int
    out_stride: int
    rounded: int


@inline
def _biased(total: Vec, bias: int, addend: int, column: int) -> Vec:
    if bias:
        total = total + load(bias, column)
    if addend:
        total = total + load(addend, column)
    return total


@inline
def _finish_row(a: MatmulArgs, sums: int, group: int, slot: int, first_strip: int, strips: int) -> None:
    bias = a.bias + ((4 * group * a.outputs) << a.gated) if a.bias else 0
    addend, residual = a.addend + slot * a.addend_stride, a.residual + slot * a.residual_stride
    scale = splat(as_float(a.scale))
    for strip in range(0, strips, 1 + a.gated):
        column = ((first_strip + strip) >> a.gated) * STRIP
        value = activate(a.activation, _biased(load(sums, strip * STRIP), bias, addend, column))
        if a.gated:
            value = value * _biased(load(sums, (strip + 1) * STRIP), bias, addend, a.outputs + column)
        value = value * scale
        if residual:
            value = value + load(residual, column)
        if a.outputs - column < LANES:
            value = first(value, a.outputs - column)
        put(a.out + slot * a.out_stride, column, value, a.rounded)


@Native
def matmul(arguments: int, task: int, scratch: int) -> int:
    """The work is all (block of rows, panel of columns) pairs. Each task takes a run of them.

    Runs shrink from first to last, so that streams are long and threads still finish together.
    """
    a = fetch(MatmulArgs, arguments)
    count = ints(a.row_count)[0] * a.repeat
    blocks = count if a.blocks else ceil_div(count, BLOCK_ROWS)
    panels, strip_stride = ceil_div(a.strips, PANEL), a.steps * LINE
    units, tasks = blocks * panels, a.tasks * a.tasks
    unit = units - units * (a.tasks - task) * (a.tasks - task) // tasks
    end_unit = units - units * (a.tasks - task - 1) * (a.tasks - task - 1) // tasks
    depth = ceil_div(a.steps, ceil_div(a.steps, _BLOCK_STEPS))
    sums = scratch + _SUMS

    while unit < end_unit:
        block, strip = unit // panels, unit % panels * PANEL
        strips = min(_BLOCK_STRIPS, a.strips - strip, (end_unit - unit) * PANEL)
        unit += ceil_div(strips, PANEL)
        if a.blocks:
            entry = ints(a.blocks + 12 * block)
            group, start, height = entry[0], entry[1], entry[2]
        else:
            group, start = 0, block * count // blocks
            height = (block + 1) * count // blocks - start
        for row in range(height):
            slot = ints(a.order)[start + row] if a.blocks else start + row
            longs(scratch)[row] = a.x + slot // a.slots_per_x * a.x_stride

        weights = a.weights + group * a.matrix_stride + strip * strip_stride
        following = weights + strips * strip_stride
        if strip + strips == a.strips:
            next_group = ints(a.blocks)[3 * min(block + 1, blocks - 1)] if a.blocks else 0
            following = a.weights + next_group * a.matrix_stride
        steps = a.steps if height <= 6 else depth  # few rows fit the cache at any depth
        for step in range(0, a.steps, steps):
            at = weights + step * LINE
            call_product(
                a.product, a.format, scratch, height, step * a.x_step, at, strip_stride, strips,
                min(steps, a.steps - step), sums, _SUMS_STRIDE, step,
                at + steps * LINE if step + steps < a.steps else following, 0,
            )  # fmt: skip
        for row in range(height):
            slot = ints(a.order)[start + row] if a.blocks else start + row
            _finish_row(a, sums + row * _SUMS_STRIDE, group, slot, strip, strips)
    return 0
