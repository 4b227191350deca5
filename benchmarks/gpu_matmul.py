"""Dense matmuls beside cuBLAS, at Llama-8B's shapes, and the GPU's own limits. Everything is timed as graph replays."""

import statistics

import numpy as np
import torch

from benchmarks.limits import Limits
from samebits.config import EngineConfig
from samebits.interop.torch_tensors import as_tensor
from samebits.ops import choose_device
from samebits.ops.interface import Kind
from samebits.tensors import BFLOAT16

SHAPES = [(6144, 4096), (4096, 4096), (28672, 4096), (4096, 14336)]  # [outputs, inputs]
ROWS = [1, 16, 32, 64, 128, 256, 1024, 4096]


def seconds(function, rounds=7):
    times = []
    for _ in range(2 + rounds):
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        start.record()
        function()
        end.record()
        end.synchronize()
        times.append(start.elapsed_time(end) / 1e3)
    return statistics.median(times[2:])


def measure_gpu():
    data, square = torch.randn(1 << 30, device="cuda"), torch.randn(8192, 8192, device="cuda", dtype=torch.bfloat16)
    copy = torch.empty_like(data)
    bandwidth = max(data.nbytes / seconds(data.sum), 2 * data.nbytes / seconds(lambda: copy.copy_(data)))
    return Limits(bandwidth, 2 * 8192**3 / seconds(lambda: square @ square))


def rotating_weights(shape):
    """Many times what the L2 cache holds."""
    return list(torch.randn(max(4, 400_000_000 // np.prod(shape)), *shape, device="cuda", dtype=torch.bfloat16))


def our_program(weights, rows):
    ops = choose_device(EngineConfig(device="cuda")).create_ops(BFLOAT16)
    with ops.record() as program:
        source, index = ops.input(ops.rows(64), weights[0].shape[1], Kind.FLOAT), ops.input(ops.rows(rows), 1, Kind.INT)
        x = ops.take(source, index, Kind.OPERAND)
        for weight in weights:
            ops.linear(x, ops.matrices([[as_tensor(weight)]]), kind=Kind.OPERAND)
    ops.write(source, np.random.default_rng(0).standard_normal((64, source.width)))
    ops.write(index, np.arange(rows)[:, None] % 64)
    return program


def cublas_graph(weights, rows):
    x, graph = torch.randn(rows, weights[0].shape[1], device="cuda", dtype=torch.bfloat16), torch.cuda.CUDAGraph()
    out = x @ weights[0].T
    with torch.cuda.graph(graph):
        for weight in weights:
            torch.matmul(x, weight.T, out=out)
    graph.operands = x, out
    return graph


def report():
    print("Our time over cuBLAS's:\n")
    print(f"| outputs x inputs | {' | '.join(map(str, ROWS))} rows |\n" + "|---" * (1 + len(ROWS)) + "|")
    for shape in SHAPES:
        weights = rotating_weights(shape)
        ratios = (seconds(our_program(weights, n).run) / seconds(cublas_graph(weights, n).replay) for n in ROWS)
        print(f"| {shape[0]} x {shape[1]} | {' | '.join(f'{ratio:.2f}' for ratio in ratios)} |", flush=True)
