"""The one emitter of matrix tiles, for every vector path and weight type.

Each output is acc = fma(x[k], w[k], acc) for k = 0, 1, 2, ... Lanes run over outputs, never over k, so the vector
width and the tile's shape cannot change a sum.

Weights lie in strips of 16 columns. A strip is a run of 64-byte lines, and a step of the loop takes one line:

    bfloat16   16 words, each with k in its high half and k + 1 in its low half, the order in which VDPBF16PS adds
    float16    16 values for k, then 16 for k + 1
    float32    16 values for k

Rows of x are float32. Only where VDPBF16PS meets bfloat16 weights are they words of two values, like the weights.
"""

from enum import IntEnum
from typing import NamedTuple

from llvmlite import ir
from numba.core import cgutils

from samebits.ops.cpu.isa import Isa
from samebits.ops.cpu.vector import F32, HIGH_HALF, I8, I16, I32, I64, Vectors, broadcast, call, pointer, widen_half

STRIP = 16
LINE = 64


class Format(IntEnum):
    BFLOAT16 = 0
    FLOAT16 = 1
    FLOAT32 = 2

    @property
    def per_step(self) -> int:
        return 1 if self is Format.FLOAT32 else 2


class TileArguments(NamedTuple):
    """Addresses, and distances in bytes."""

    rows: ir.Value  # a table with the address of each row of x
    x_offset: ir.Value
    weights: ir.Value
    strip_stride: ir.Value
    steps: ir.Value
    out: ir.Value
    out_stride: ir.Value
    resume: ir.Value  # continue the sums that are in `out`, rather than start from +0
    ahead: ir.Value  # memory to prefetch meanwhile, in a stream for each strip
    ahead_stride: ir.Value
    pace: ir.Value  # how far the prefetch moves in a step


class BFloat(ir.Type):
    def _to_string(self) -> str:
        return "bfloat"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, BFloat)

    def __hash__(self) -> int:
        return hash(BFloat)


def x_step_bytes(isa: Isa, weights: Format) -> int:
    return 4 if isa.dot_pairs and weights is Format.BFLOAT16 else 4 * weights.per_step


def tile_shapes(isa: Isa) -> list[tuple[int, int]]:
    """(rows, strips): for each height the widest tile, and one of a single strip for the edge."""
    return [(rows, strips) for rows, widest in enumerate(isa.strips, 1) for strips in sorted({1, widest})]


def define_tile(module: ir.Module, isa: Isa, weights: Format, rows: int, strips: int) -> ir.Function:
    """A function of TileArguments whose rows x (16 * strips) sums stay in registers."""
    kind = ir.FunctionType(ir.VoidType(), [I64] * len(TileArguments._fields))
    function = ir.Function(module, kind, f"tile_{isa.name}_{weights.name}_{rows}x{strips}")
    function.attributes.add("noinline")  # so that nothing else competes for the registers
    b = ir.IRBuilder(function.append_basic_block())
    a, v = TileArguments(*function.args), Vectors(b, isa.lanes)
    native = isa.dot_pairs and weights is Format.BFLOAT16
    columns = range(0, strips * STRIP, isa.lanes)

    def out(row: int, column: int) -> ir.Value:
        return pointer(b, a.out, v.floats, b.add(b.mul(a.out_stride, I64(row)), I64(4 * column)))

    sums = {(r, c): cgutils.alloca_once_value(b, v.float(0)) for r in range(rows) for c in columns}
    with b.if_then(b.icmp_signed("!=", a.resume, I64(0))):
        for place, total in sums.items():
            b.store(b.load(out(*place), align=4), total)
    x_rows = [b.add(b.load(pointer(b, a.rows, I64, 8 * r)), a.x_offset) for r in range(rows)]
    starts = [b.add(a.weights, b.mul(a.strip_stride, I64(s))) for s in range(strips)]
    aheads = [b.add(a.ahead, b.mul(a.ahead_stride, I64(s))) for s in range(strips)]

    def load_x(step: ir.Value, row: int, half: int) -> ir.Value:
        offset = b.add(b.mul(step, I64(x_step_bytes(isa, weights))), I64(4 * half))
        return broadcast(b, b.load(pointer(b, x_rows[row], F32, offset), align=4), isa.lanes)

    def load_weights(step: ir.Value, column: int, half: int) -> ir.Value:
        def load(kind: ir.Type, offset: int) -> ir.Value:
            at = b.add(b.mul(step, I64(LINE)), I64(offset))
            return b.load(pointer(b, starts[column // STRIP], kind, at), align=2)

        lane = column % STRIP
        if weights is Format.FLOAT16:
            return widen_half(b, load(ir.VectorType(I16, isa.lanes), 2 * (half * STRIP + lane)), isa.widens_half)
        if weights is Format.FLOAT32 or native:
            return load(v.floats, 4 * lane)
        # The low halves are the high halves of the words two bytes earlier. A second load and a mask cost less than
        # a shift, which competes with fma for a port, and than a register that holds the words meanwhile.
        return b.bitcast(b.and_(load(v.ints, 4 * lane - 2 * half), v.int(HIGH_HALF)), v.floats)

    def add_product(total: ir.Value, x: ir.Value, w: ir.Value) -> None:
        if native:
            pairs = (b.bitcast(operand, ir.VectorType(BFloat(), 2 * isa.lanes)) for operand in (x, w))
            b.store(call(b, "llvm.x86.avx512bf16.dpbf16ps.512", v.floats, b.load(total), *pairs), total)
        else:
            b.store(v.fma(x, w, b.load(total)), total)

    with cgutils.for_range(b, a.steps) as loop:
        for ahead in aheads:
            line = pointer(b, ahead, I8, b.mul(loop.index, a.pace))
            call(b, "llvm.prefetch.p0", ir.VoidType(), line, I32(0), I32(2), I32(1))
        for half in range(1 if native else weights.per_step):
            if rows < len(columns):  # hold the smaller side in registers, and stream the other past it
                xs = [load_x(loop.index, r, half) for r in range(rows)]
                for c in columns:
                    w = load_weights(loop.index, c, half)
                    for r in range(rows):
                        add_product(sums[r, c], xs[r], w)
            else:
                ws = {c: load_weights(loop.index, c, half) for c in columns}
                for r in range(rows):
                    x = load_x(loop.index, r, half)
                    for c in columns:
                        add_product(sums[r, c], x, ws[c])

    for place, total in sums.items():
        b.store(b.load(total), out(*place), align=4)
    b.ret_void()
    return function
