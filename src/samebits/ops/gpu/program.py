"""A recorded list of kernel launches. From its second run on, it replays as a CUDA graph."""

import gc
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

import torch

from samebits.ops.gpu.cache import Cache
from samebits.ops.gpu.device import Gpu
from samebits.ops.gpu.staging import Staging


@dataclass(frozen=True)
class Launch:
    kernel: Any
    grid: tuple[int, ...]
    arguments: tuple[Any, ...]
    options: dict[str, Any]

    @property
    def values(self) -> list[Any]:
        return [argument.tensor if isinstance(argument, Cache) else argument for argument in self.arguments]

    def __call__(self) -> None:
        self.kernel[self.grid](*self.values, **self.options)


class _Stage:
    """The launches between two calls to the host."""

    def __init__(self, gpu: Gpu) -> None:
        self.launches: list[Launch] = []
        self._gpu, self._compiled = gpu, False
        self._graph: torch.cuda.CUDAGraph | None = None
        self._caches: dict[Cache, int] = {}  # the address that the graph holds for each

    def __call__(self) -> None:
        if any(cache.tensor.data_ptr() != address for cache, address in self._caches.items()):
            self._graph = None
        if self._graph is None and self._compiled and self._gpu.is_real and self.launches:
            self._graph = self._capture()
        if self._graph is None:
            self._launch()
        else:
            self._graph.replay()
        self._compiled = True

    def _launch(self) -> None:
        for launch in self.launches:
            launch()

    def _capture(self) -> torch.cuda.CUDAGraph:
        graph, arguments = torch.cuda.CUDAGraph(), (value for launch in self.launches for value in launch.arguments)
        self._caches = {value: value.tensor.data_ptr() for value in arguments if isinstance(value, Cache)}
        collects = gc.isenabled()
        gc.disable()  # freeing an older graph in the middle would void the capture
        try:
            with torch.cuda.stream(torch.cuda.Stream()):
                graph.capture_begin(capture_error_mode="thread_local")
                try:
                    self._launch()
                finally:
                    graph.capture_end()
        finally:
            if collects:
                gc.enable()
        return graph


class GpuProgram:
    def __init__(self, gpu: Gpu, staging: Staging) -> None:
        self._gpu, self._staging, self._open = gpu, staging, _Stage(gpu)
        self._stages: list[Callable[[], None]] = [self._open]
        self.referenced: list[object] = []  # memory that kernels reach by offsets, and so must outlive them

    @property
    def launches(self) -> list[Launch]:
        return [launch for stage in self._stages if isinstance(stage, _Stage) for launch in stage.launches]

    def add(self, launch: Launch) -> None:
        self._open.launches.append(launch)

    def add_action(self, action: Callable[[], None]) -> None:
        self._open = _Stage(self._gpu)
        self._stages += [action, self._open]

    def run(self) -> None:
        with torch.cuda.device(self._gpu.place) if self._gpu.is_real else nullcontext():
            for stage in self._stages:
                self._staging.send()
                stage()
