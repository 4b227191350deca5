"""Memory for the results of ops, reused as soon as the recording code drops them.

Ops run one after another, so a result that Python no longer refers to is dead from that op on.
"""

import weakref
from collections import defaultdict
from collections.abc import Callable
from typing import Any

from samebits.ops.interface import Buffer, Kind, Rows


class Scratch:
    def __init__(self, allocate: Callable[[int, int, Kind], Any]) -> None:
        self._allocate = allocate
        self._free: defaultdict[tuple[int, int, Kind], list[Any]] = defaultdict(list)

    def buffer(self, rows: Rows, width: int, kind: Kind) -> Buffer:
        key = (rows.capacity, width, kind)
        free = self._free[key]
        buffer = Buffer(rows, width, kind, free.pop() if free else self._allocate(*key))
        weakref.finalize(buffer, free.append, buffer.memory)
        return buffer
