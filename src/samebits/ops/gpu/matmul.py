"""Linear layers and experts. One program sums the whole of k for its outputs, so tiles may follow the batch."""

import triton
import triton.language as tl

from samebits.ops.gpu.maths import Tile, activate, begin, dot, narrow

# How a program finds its rows.
DENSE = tl.constexpr(0)  # a run of rows
SORTED = tl.constexpr(1)  # an entry (group, first, rows) of `blocks`, where `first` is a place in `order`
SINGLE = tl.constexpr(2)  # one slot, whose group is in `blocks`: too few slots to be worth sorting

_BAND = tl.constexpr(8)  # tiles of rows that run together, so that they share weights in the L2 cache


@triton.jit
def matmul(
    count: Tile, blocks: Tile, order: Tile, x: Tile, x_map: Tile, weights: Tile, w_map: Tile, offsets: Tile,
    bias: Tile, addend: Tile, residual: Tile, out: Tile, scale: Tile,
    MODE: tl.constexpr, REPEAT: tl.constexpr, SLOTS_PER_X: tl.constexpr, INPUTS: tl.constexpr, OUTPUTS: tl.constexpr,
    HEIGHTS: tl.constexpr, GATED: tl.constexpr, ROW_STRIDE: tl.constexpr, K_STRIDE: tl.constexpr, ALIGN: tl.constexpr,
    ACTIVATION: tl.constexpr, BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr,
    EXACT: tl.constexpr, OVERLAP: tl.constexpr,
) -> None:  # fmt: skip
    """Part p of matrix g starts ALIGN * offsets[g, p] elements from `weights`, and has HEIGHTS[p] rows.

    A map, where there is one, is a tensor descriptor of the same values.
    """
    begin(OVERLAP)
    COLUMNS: tl.constexpr = 2 * OUTPUTS if GATED else OUTPUTS
    N_TILES: tl.constexpr = (COLUMNS + BN - 1) // BN
    total_rows = tl.load(count) * REPEAT
    m_tiles = tl.cdiv(total_rows, BM) if MODE == DENSE else total_rows
    program = tl.program_id(0)
    if program >= m_tiles * N_TILES:
        return
    band = program // (_BAND * N_TILES) * _BAND
    band_height = tl.minimum(m_tiles - band, _BAND)
    m_tile, n_tile = band + (program - band * N_TILES) % band_height, (program - band * N_TILES) // band_height

    lanes = tl.arange(0, BM)
    if MODE == DENSE:
        group, height, slots = 0, total_rows - m_tile * BM, m_tile * BM + lanes
    elif MODE == SORTED:
        group, height = tl.load(blocks + 3 * m_tile), tl.load(blocks + 3 * m_tile + 2)
        slots = tl.load(order + tl.load(blocks + 3 * m_tile + 1) + lanes, lanes < height, 0)
    else:
        group = tl.load(blocks + m_tile)
        height, slots = (group >= 0).to(tl.int32), m_tile + 0 * lanes
    if height == 0:
        return
    live, slots = lanes < height, slots.to(tl.int64)

    # A gated tile alternates the columns of gate and up. Columns past the end repeat the last, and are not stored.
    columns = tl.minimum(n_tile * BN + tl.arange(0, BN), COLUMNS - 1)
    starts = offsets + len(HEIGHTS) * group
    if GATED:
        start, row = tl.where(columns % 2 == 0, tl.load(starts), tl.load(starts + 1)), columns // 2
    else:
        start, row, rest = tl.load(starts) + tl.zeros([BN], tl.int64), columns, columns
        for part in tl.static_range(1, len(HEIGHTS)):
            rest -= HEIGHTS[part - 1]
            start, row = tl.where(rest >= 0, tl.load(starts + part), start), tl.where(rest >= 0, rest, row)

    k = tl.arange(0, BK)
    x_tile = x + (slots // SLOTS_PER_X * INPUTS)[:, None] + k[None, :]
    w_tile = weights + (start * ALIGN + row.to(tl.int64) * ROW_STRIDE)[None, :] + k[:, None] * K_STRIDE
    total = tl.zeros([BM, BN], tl.float32)
    for done in range(0, INPUTS, BK):
        inside = k < INPUTS - done
        if x_map is not None:
            xs = x_map.load([m_tile * BM, done])
        elif INPUTS % BK == 0:
            xs = tl.load(x_tile, live[:, None], 0.0)
        else:
            xs = tl.load(x_tile, live[:, None] & inside[None, :], 0.0)
        if w_map is not None:
            ws = tl.trans(w_map.load([group * COLUMNS + n_tile * BN, done]))
        elif INPUTS % BK == 0:
            ws = tl.load(w_tile)
        else:
            ws = tl.load(w_tile, inside[:, None], 0.0)
        if xs.dtype != ws.dtype and not (EXACT and ws.dtype == tl.float16):
            xs = narrow(xs.to(tl.float32), ws.dtype, EXACT)
        total = dot(xs, ws, total, EXACT)
        x_tile += BK
        w_tile += BK * K_STRIDE

    WIDTH: tl.constexpr = BN // 2 if GATED else BN
    outputs = n_tile * WIDTH + tl.arange(0, WIDTH)
    stored = live[:, None] & (outputs < OUTPUTS)[None, :]
    if GATED:
        total, up = tl.split(tl.reshape(total, [BM, WIDTH, 2]))
    value = activate(_biased(total, bias, addend, group, slots, outputs, stored, COLUMNS), ACTIVATION)
    if GATED:
        value *= _biased(up, bias, addend, group, slots, OUTPUTS + outputs, stored, COLUMNS)
    value *= scale
    places = slots[:, None] * OUTPUTS + outputs[None, :]
    if residual is not None:
        value += tl.load(residual + places, stored, 0.0)
    tl.store(out + places, narrow(value, out.dtype.element_ty, EXACT), stored)


@triton.jit
def _biased(
    total: Tile, bias: Tile, addend: Tile, group: Tile, slots: Tile, columns: Tile, stored: Tile, COLUMNS: tl.constexpr
) -> Tile:
    # Written as fma, because the compiler would turn `dot + c` into a sum that starts from c.
    one = tl.full(total.shape, 1.0, tl.float32)
    if bias is not None:
        values = tl.load(bias + group * COLUMNS + columns, columns < COLUMNS, 0.0)
        total = tl.fma(total, one, tl.broadcast_to(values[None, :], total.shape))
    if addend is not None:
        total = tl.fma(total, one, tl.load(addend + slots[:, None] * COLUMNS + columns[None, :], stored, 0.0))
    return total
