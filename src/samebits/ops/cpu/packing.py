"""Lays weights out in the strips that tiles read (see tile.py)."""

from collections.abc import Sequence
from concurrent.futures import Executor
from dataclasses import dataclass

import numpy as np

from samebits import numerics
from samebits.ops.cpu.jit import Native, inline
from samebits.ops.cpu.simd import as_float, half_as_float, halves, ints
from samebits.ops.cpu.storage import Array, aligned_zeros, float_bits, round_up
from samebits.ops.cpu.tile import LINE, STRIP, Format
from samebits.tensors import BFLOAT16, FLOAT16, FLOAT32, Tensor

FORMATS = {BFLOAT16: Format.BFLOAT16, FLOAT16: Format.FLOAT16, FLOAT32: Format.FLOAT32}
_BFLOAT16, _FLOAT16 = int(Format.BFLOAT16), int(Format.FLOAT16)
_TINY = float_bits(numerics.TINY) >> 16
_PIECE_BYTES = 8 << 20  # of a large tensor, what one thread maps and packs at a time


@dataclass(frozen=True)
class PackedMatrices:
    """In a gated matrix, strips of gate and up alternate."""

    strips: Array  # bytes: [matrices, strips, steps, LINE]
    bias: Array  # [matrices, columns of all parts], or None
    format: Format
    inputs: int
    outputs: int  # after gating
    gated: bool


@inline
def _flush(bits: int) -> int:
    return bits if bits & 0x7FFF >= _TINY else 0


@Native
def _pack(weight_format: int, source: int, rows: int, inputs: int, target: int, stride: int, column: int) -> int:
    """Write source[rows, inputs] from `column` on, into strips that are `stride` bytes apart."""
    for row in range(rows):
        strip, lane = target + ((column + row) >> 4) * stride, (column + row) & 15
        if weight_format == _BFLOAT16:
            values = halves(source + 2 * row * inputs)
            for step in range(inputs >> 1):
                ints(strip)[step * STRIP + lane] = _flush(values[2 * step]) << 16 | _flush(values[2 * step + 1])
            if inputs & 1:
                ints(strip)[(inputs >> 1) * STRIP + lane] = _flush(values[inputs - 1]) << 16
        elif weight_format == _FLOAT16:
            for k in range(inputs):
                halves(strip)[k * STRIP + lane] = halves(source)[row * inputs + k]
        else:
            for k in range(inputs):
                ints(strip)[k * STRIP + lane] = ints(source)[row * inputs + k]
    return 0


@inline
def packed_value(weight_format: int, strip: int, lane: int, k: int) -> float:
    if weight_format == _BFLOAT16:
        return as_float(halves(strip)[(k >> 1) * 2 * STRIP + 2 * lane + 1 - (k & 1)] << 16)
    if weight_format == _FLOAT16:
        return half_as_float(halves(strip)[k * STRIP + lane])
    return as_float(ints(strip)[k * STRIP + lane])


def pack(
    groups: Sequence[Sequence[Tensor]], biases: Sequence[Sequence[Tensor]] | None, gated: bool, pool: Executor
) -> PackedMatrices:
    parts = groups[0]
    weight_format, inputs = FORMATS[parts[0].dtype], parts[0].shape[1]
    outputs = parts[0].shape[0] if gated else sum(part.shape[0] for part in parts)
    shape = (len(groups), round_up(outputs, STRIP) // STRIP * (1 + gated), -(-inputs // weight_format.per_step), LINE)
    strips = aligned_zeros(int(np.prod(shape))).reshape(shape)

    def pack_part(tensor: Tensor, target: np.ndarray, column: int, rows: slice) -> None:
        values = tensor.read(rows)
        source, start = values.ctypes.data, column + rows.start
        _pack(weight_format, source, len(values), inputs, target.ctypes.data, target.strides[0], start)

    jobs = []
    for matrix, tensors in zip(strips, groups, strict=True):
        column = 0
        for index, tensor in enumerate(tensors):
            target, start = (matrix[index::2], 0) if gated else (matrix, column)
            height = tensor.shape[0]
            piece = round_up(_PIECE_BYTES * height // tensor.nbytes + 1, STRIP)
            jobs += [
                pool.submit(pack_part, tensor, target, start, slice(r, r + piece)) for r in range(0, height, piece)
            ]
            column += height
    for job in jobs:
        job.result()

    bias = None
    if biases:
        bias = aligned_zeros(4 * len(groups) * outputs * (1 + gated)).view(np.float32).reshape(len(groups), -1)
        bias[:] = [np.concatenate([tensor.read().astype(np.float32) for tensor in tensors]) for tensors in biases]
    return PackedMatrices(strips, bias, weight_format, inputs, outputs, gated)
