"""Inputs. The host writes them to a pinned mirror, and a program's small ones travel in a single copy."""

from dataclasses import dataclass

import numpy as np
import torch

from samebits.ops.gpu.device import Gpu

_ARENA_WORDS = 1 << 16
_ALIGNMENT = 4  # words


class _Arena:
    def __init__(self, gpu: Gpu, words: int) -> None:
        self.device = torch.zeros(words, dtype=torch.int32, device=gpu.place)
        self.host = torch.zeros(words, dtype=torch.int32, pin_memory=gpu.is_real)
        self.used = 0


@dataclass(frozen=True)
class Staged:
    tensor: torch.Tensor
    mirror: np.ndarray
    arena: _Arena
    start: int


class Staging:
    def __init__(self, gpu: Gpu) -> None:
        self._gpu = gpu
        self._arena: _Arena | None = None
        self._written: dict[_Arena, tuple[int, int]] = {}
        self._sent = torch.cuda.Event() if gpu.is_real else None
        self._sending = False

    def new_program(self) -> None:
        self._arena = None

    def allocate(self, rows: int, width: int, dtype: torch.dtype) -> Staged:
        words = rows * width
        if words > _ARENA_WORDS // 2:  # mostly unused capacity, which should not lie between small inputs
            arena = _Arena(self._gpu, words)
        else:
            if self._arena is None or self._arena.used + words > _ARENA_WORDS:
                self._arena = _Arena(self._gpu, _ARENA_WORDS)
            arena = self._arena
        start, arena.used = arena.used, arena.used + words + -words % _ALIGNMENT
        device, host = (
            memory[start : start + words].view(dtype).view(rows, width) for memory in (arena.device, arena.host)
        )
        return Staged(device, host.numpy(), arena, start)

    def write(self, staged: Staged, values: np.ndarray | list[int]) -> None:
        if self._sending and self._sent:
            self._sent.synchronize()
            self._sending = False
        staged.mirror[: len(values)] = values
        start, end = staged.start, staged.start + len(values) * staged.mirror.shape[1]
        low, high = self._written.get(staged.arena, (start, end))
        self._written[staged.arena] = (min(low, start), max(high, end))

    def send(self) -> None:
        for arena, (low, high) in self._written.items():
            arena.device[low:high].copy_(arena.host[low:high], non_blocking=True)
        if self._written and self._sent:
            self._sent.record()
            self._sending = True
        self._written.clear()
