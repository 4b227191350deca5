"""Tile shapes for the matmul. They decide only its speed, and were chosen from sweeps on an H100."""

from typing import NamedTuple

from triton import cdiv, next_power_of_2

from samebits.ops.gpu.device import Gpu

_WIDTHS = {16: (32, 64), 32: (32, 64), 64: (32, 64, 128), 128: (64, 128, 256)}
_LOAD_COST = 40  # of a row or column of a tile, in units of one output's arithmetic


class Tiles(NamedTuple):
    rows: int
    columns: int
    depth: int
    warps: int
    stages: int


def group_height(rows: int) -> int:
    """For experts with about this many rows each."""
    return next((height for height in (16, 32, 64) if rows <= height), 128)


def dense_heights(rows: int) -> dict[int, int]:
    """Each height worth trying, with its number of tiles."""
    return {height: cdiv(rows, height) for height in ((16,) if rows <= 16 else (64,) if rows <= 64 else (64, 128))}


def choose_tiles(gpu: Gpu, heights: dict[int, int], columns: int, inputs: int, x_bytes: int) -> Tiles:
    """On tensor cores: the shape whose waves of programs cost least, with as deep a pipeline as shared memory holds."""

    def waves(height: int, width: int) -> int:
        return cdiv(heights[height] * cdiv(columns, width), gpu.processors)

    shapes = ((height, width) for height in heights for width in _WIDTHS[height])
    height, width = min(shapes, key=lambda s: waves(*s) * (s[0] * s[1] + _LOAD_COST * (s[0] + s[1])))
    depth = min(64 if height + width > 192 else 128 if height + width > 64 else 256, max(32, next_power_of_2(inputs)))
    # Low tiles in several waves share a processor, and hide each other's start.
    room = gpu.shared_bytes // (2 if height < 64 and waves(height, width) > 1 else 1)
    stages = max(1, min(8, cdiv(inputs, depth), room // (depth * (x_bytes * height + 2 * width))))
    return Tiles(height, width, depth, 8 if height * width >= 128 * 128 else 4, stages)


def plain_tiles(height: int) -> Tiles:
    """Without tensor cores."""
    return Tiles(height, 32, 16, 2 if height == 16 else 4, 2)
