"""The `Ops` interface, and the choice of a back end. Only the chosen one is imported."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np

from samebits import memory
from samebits.config import EngineConfig
from samebits.ops.interface import Ops


@dataclass(frozen=True)
class Device:
    name: str
    free_bytes: Callable[[], int]
    create_ops: Callable[[np.dtype], Ops]  # for a model whose weights are mostly of this type


def choose_device(config: EngineConfig) -> Device:
    from samebits.ops.cpu.backend import CpuOps

    return Device("main", memory.available_bytes, partial(CpuOps, threads=config.threads))
