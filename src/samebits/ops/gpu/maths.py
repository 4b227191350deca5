"""What kernels share: the elementary functions, rounding, and sums in a stated order.

EXACT is the portable mode, in which every step is the CPU's. Kernels are compiled without contraction in both modes.
"""

import math
from typing import TypeAlias

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from samebits import numerics
from samebits.spec import Activation

Tile: TypeAlias = tl.tensor  # in annotations: a block of values, a scalar or a pointer

# Triton's interpreter cannot round to bfloat16 or multiply in it, so there both go through float32.
INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)

INFINITY, LOWEST = tl.constexpr(math.inf), tl.constexpr(numerics.LOWEST)
LANES, BLOCK, SPAN = tl.constexpr(numerics.LANES), tl.constexpr(numerics.BLOCK), tl.constexpr(numerics.SPAN)
_TINY = tl.constexpr(numerics.TINY)
_EXP_MIN, _EXP_MAX = tl.constexpr(numerics.EXP_MIN), tl.constexpr(numerics.EXP_MAX)
_LOG2_E, _ROUNDER = tl.constexpr(numerics.LOG2_E), tl.constexpr(numerics.ROUNDER)
_LN2_HIGH, _LN2_LOW = tl.constexpr(numerics.LN2_HIGH), tl.constexpr(numerics.LN2_LOW)
_EXP, _EXP_TERMS = tl.constexpr(numerics.EXP_POLYNOMIAL), tl.constexpr(len(numerics.EXP_POLYNOMIAL))
_ERFC, _ERFC_TERMS = tl.constexpr(numerics.ERFC_POLYNOMIAL), tl.constexpr(len(numerics.ERFC_POLYNOMIAL))
_SQRT_HALF, _QUICK_SLOPE = tl.constexpr(numerics.SQRT_HALF), tl.constexpr(numerics.QUICK_GELU)
_GELU_LINEAR, _GELU_CUBIC = tl.constexpr(numerics.GELU_LINEAR), tl.constexpr(numerics.GELU_CUBIC)
_SILU, _GELU, _GELU_TANH, _QUICK_GELU, _RELU, _SIGMOID = (
    tl.constexpr(Activation[name].value) for name in ("SILU", "GELU", "GELU_TANH", "QUICK_GELU", "RELU", "SIGMOID")
)


@triton.jit
def begin(OVERLAP: tl.constexpr) -> None:
    """Every kernel starts here. With OVERLAP it was launched early, and waits for the one before it to finish."""
    if OVERLAP:
        gdc_wait()
        gdc_launch_dependents()


@triton.jit
def filled(like: Tile, value: Tile) -> Tile:
    return tl.full(like.shape, value, tl.float32)


@triton.jit
def nan_like(x: Tile) -> Tile:
    return tl.full(x.shape, 0x7FC00000, tl.int32).to(tl.float32, bitcast=True)


@triton.jit
def divide(x: Tile, y: Tile) -> Tile:
    """Correctly rounded, which `/` is not."""
    x, y = tl.broadcast(x, y)
    return tl.div_rn(x, y)


@triton.jit
def exp(x: Tile) -> Tile:
    shifted = tl.fma(x, filled(x, _LOG2_E), filled(x, _ROUNDER))
    n = shifted - _ROUNDER
    rest = tl.fma(n, filled(x, -_LN2_LOW), tl.fma(n, filled(x, -_LN2_HIGH), x))
    total = filled(x, _EXP[0])
    for i in tl.static_range(1, _EXP_TERMS):
        total = tl.fma(total, rest, filled(x, _EXP[i]))
    two_to_n = ((shifted.to(tl.int32, bitcast=True) << 23) + (127 << 23)).to(tl.float32, bitcast=True)
    return tl.where(x < _EXP_MIN, 0.0, total * two_to_n)


@triton.jit
def _times_sigmoid(value: Tile, argument: Tile) -> Tile:
    return divide(value, 1.0 + tl.where(-argument > _EXP_MAX, INFINITY, exp(-argument)))


@triton.jit
def activate(x: Tile, ACTIVATION: tl.constexpr) -> Tile:
    if ACTIVATION == _SILU:
        x = _times_sigmoid(x, x)
    elif ACTIVATION == _SIGMOID:
        x = _times_sigmoid(filled(x, 1.0), x)
    elif ACTIVATION == _QUICK_GELU:
        x = _times_sigmoid(x, x * _QUICK_SLOPE)
    elif ACTIVATION == _GELU_TANH:
        x = _times_sigmoid(x, x * tl.fma(x * x, filled(x, _GELU_CUBIC), filled(x, _GELU_LINEAR)))
    elif ACTIVATION == _RELU:
        x = tl.where(x < 0, 0.0, x)
    elif ACTIVATION == _GELU:
        z = tl.abs(x) * _SQRT_HALF
        t = divide(filled(x, 1.0), tl.fma(z, filled(x, 0.5), filled(x, 1.0)))
        total = filled(x, _ERFC[0])
        for i in tl.static_range(1, _ERFC_TERMS):
            total = tl.fma(total, t, filled(x, _ERFC[i]))
        tail = t * exp(tl.fma(-z, z, total))
        x = x * tl.where(x < 0, tail, 1.0 - tail)
    return x


@triton.jit
def widen(x: Tile, EXACT: tl.constexpr) -> Tile:
    """A stored weight or operand as float32."""
    wide = x.to(tl.float32)
    if EXACT and x.dtype == tl.bfloat16:
        wide = tl.where(tl.abs(wide) < _TINY, 0.0, wide)
    return wide


@triton.jit
def narrow(x: Tile, DTYPE: tl.constexpr, EXACT: tl.constexpr) -> Tile:
    """float32 as an operand of this type."""
    if DTYPE == tl.bfloat16 and (EXACT or INTERPRETED):
        bits = x.to(tl.int32, bitcast=True)
        rounded = (bits + 0x7FFF + ((bits >> 16) & 1)) & -0x10000
        rounded = tl.where(tl.abs(rounded.to(tl.float32, bitcast=True)) < _TINY, 0, rounded)
        result = (tl.where(x != x, 0x7FC00000, rounded) >> 16).to(tl.int16).to(tl.bfloat16, bitcast=True)
    else:
        result = x.to(DTYPE)
    return result


@triton.jit
def dot(x: Tile, w: Tile, total: Tile, EXACT: tl.constexpr) -> Tile:
    """total + x @ w, in ascending k: one fma at a time, or 16 products at a time on tensor cores."""
    if EXACT or INTERPRETED or w.dtype == tl.float32:
        total = tl.dot(widen(x, False), widen(w, EXACT), total, input_precision="ieee")
    else:
        total = tl.dot(x, w, total)
    return total


@triton.jit
def fold(partials: Tile) -> Tile:
    """[rows, LANES] to [rows], by halves. A sum of two has only one order, whatever the layout."""
    for level in tl.static_range(1, 5):
        partials = tl.sum(tl.reshape(partials, [partials.shape[0], 2, LANES >> level]), 1)
    return tl.reshape(partials, [partials.shape[0]])


@triton.jit
def sum_of(partials: Tile) -> Tile:
    """The end of a row sum. More than LANES partial sums add in an order that the compiled kernel fixes."""
    if partials.shape[0] == LANES:
        partials = fold(partials[None, :])
    return tl.sum(partials, 0)


@triton.jit
def order_key(x: Tile) -> Tile:
    """An int32 that orders as the float does, with -0 equal to +0."""
    bits = x.to(tl.int32, bitcast=True)
    return tl.where(bits >= 0, bits, -(bits & 0x7FFFFFFF))


@triton.jit
def ranked(x: Tile, index: Tile) -> Tile:
    """An int64 whose maximum is at the largest x, with ties to the lowest index. NaN counts as minus infinity."""
    return (order_key(tl.where(x == x, x, -INFINITY)).to(tl.int64) << 32) | (0x7FFFFFFF - index)


@triton.jit
def index_of(rank: Tile) -> Tile:
    return 0x7FFFFFFF - (rank & 0x7FFFFFFF).to(tl.int32)
