"""A block of rows times a run of weight strips, in tiles. Dense layers, experts and attention all call it."""

from llvmlite import ir

from samebits.ops.cpu.isa import ISA
from samebits.ops.cpu.jit import Native, primitive
from samebits.ops.cpu.simd import INT, VOID, ceil_div
from samebits.ops.cpu.tile import LINE, STRIP, Format, TileArguments, define_tile, tile_shapes
from samebits.ops.cpu.vector import I64

PANEL = 4  # strips that stay in cache while every row passes them
_TILE_ROWS, _WIDEST = ISA.tile_rows, ISA.strips
_NEAR = 8 * LINE  # how far a lone tile prefetches in its own strips


@primitive(VOID, *[INT] * (3 + len(TileArguments._fields)))
def _tile(b: ir.IRBuilder, weights: ir.Value, rows: ir.Value, strips: ir.Value, *arguments: ir.Value) -> None:
    done = b.append_basic_block()
    switch = b.switch(b.add(b.mul(b.add(b.mul(weights, I64(8)), rows), I64(8)), strips), done)
    for case in Format:
        for shape in tile_shapes(ISA):
            function = define_tile(b.module, ISA, case, *shape)
            function.linkage = "internal"
            switch.add_case(I64((case * 8 + shape[0]) * 8 + shape[1]), block := b.append_basic_block())
            b.position_at_end(block)
            b.call(function, arguments)
            b.branch(done)
    b.position_at_end(done)


@Native
def product(
    weight_format: int,
    rows: int,
    height: int,
    x_offset: int,
    weights: int,
    strip_stride: int,
    strips: int,
    steps: int,
    out: int,
    out_stride: int,
    resume: int,
    following: int,
    far_stride: int,
) -> int:
    """out[:height, :16 * strips] = rows @ weights. See TileArguments.

    `following` is the weights to be used next. With a `far_stride` it is instead the first of PANEL distant streams,
    to be prefetched side by side: one core reads four streams from memory twice as fast as one.
    """
    tiles = ceil_div(height, _TILE_ROWS)
    pace = ceil_div(LINE, tiles)
    short, taller = height // tiles, height % tiles  # even heights, since a low tile leaves the fma units idle
    for panel in range(0, strips, PANEL):
        end = min(panel + PANEL, strips)
        next_panel = weights + end * strip_stride if end < strips else following
        ahead_stride = strip_stride
        if far_stride:
            next_panel, ahead_stride = following + panel // PANEL * steps * LINE, far_stride
        row = 0
        for tile in range(tiles):
            tile_rows = short + (tile < taller)
            strip = panel
            while strip < end:
                width = _WIDEST[tile_rows - 1] if strip + _WIDEST[tile_rows - 1] <= end else 1
                start = weights + strip * strip_stride
                # Each tile of rows fetches its share of the next panel, so that memory and arithmetic overlap.
                ahead = next_panel + (strip - panel) * ahead_stride + tile * pace * steps
                if tiles == 1 and not far_stride and steps * LINE > 16 * _NEAR:
                    ahead = start + _NEAR
                target = out + row * out_stride + 4 * STRIP * strip
                _tile(
                    weight_format, tile_rows, width, rows + 8 * row, x_offset, start, strip_stride, steps,
                    target, out_stride, resume, ahead, ahead_stride, pace,
                )  # fmt: skip
                strip += width
            row += tile_rows
    return 0


@primitive(INT, *[INT] * 14)
def call_product(b: ir.IRBuilder, address: ir.Value, *arguments: ir.Value) -> ir.Value:
    """Call `product` through its address, so that the tiles are compiled once for all kernels."""
    return b.call(b.inttoptr(address, ir.FunctionType(I64, [I64] * len(arguments)).as_pointer()), arguments)
