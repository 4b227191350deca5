"""Tile shapes for the matmul. They decide only its speed."""

from typing import NamedTuple


class Tiles(NamedTuple):
    rows: int
    columns: int
    depth: int
    warps: int
    stages: int


def tile_rows(rows: int, tensor_cores: bool) -> int:
    """For about this many rows of one matrix."""
    return next((height for height in (16, 32, 64) if rows <= height), 128) if tensor_cores else 16


def choose_tiles(
    height: int, row_tiles: int, columns: int, inputs: int, tensor_cores: bool, processors: int, shared: int
) -> Tiles:
    """The widest tile that still gives every processor work, with as deep a pipeline as `shared` bytes hold."""
    if not tensor_cores:
        return Tiles(height, 32, 16, 2, 2)
    widths = {16: (64, 32), 32: (64, 32), 64: (128, 64, 32), 128: (256, 128, 64, 32)}[height]
    width = next((w for w in widths if row_tiles * -(-columns // w) >= 0.9 * processors), widths[-1])
    depth = 64 if height + width > 192 else 128 if height + width > 64 else 256
    depth = min(depth, max(32, 1 << (inputs - 1).bit_length()))
    stages = min(4, shared // (2 * depth * (height + width)))
    return Tiles(height, width, depth, 8 if height * width >= 128 * 128 else 4, stages)
