"""Where a job's time goes on the CPU, kernel by kernel. Timing each alone adds a few microseconds to it.

python -m benchmarks.cpu_profile MoE batch
"""

import sys
import time
from collections import Counter
from unittest import mock

import numpy as np

from benchmarks.engines import Samebits
from benchmarks.jobs import JOBS, MODELS, WARM_UP
from samebits.ops.cpu.program import CpuProgram
from samebits.ops.cpu.threads import ThreadPool


def profile(load, job):
    labels, seconds, calls = {}, Counter(), Counter()
    add, run = CpuProgram.add, ThreadPool.run

    def labelled_add(program, kernel, arguments, *rest, **options):
        add(program, kernel, arguments, *rest, **options)
        shape = f" {arguments.steps} steps x {arguments.strips} strips" if kernel.name == "matmul" else ""
        labels[program._open[-1].arguments] = kernel.name + shape

    def timed_run(pool, program):
        alone = np.zeros_like(program[:2])
        for alone[0] in program[:-1]:
            start = time.perf_counter()
            run(pool, alone)
            seconds[labels[alone[0, 1]]] += time.perf_counter() - start
            calls[labels[alone[0, 1]]] += 1

    with mock.patch.object(CpuProgram, "add", labelled_add):
        engine = load()
        engine.time(WARM_UP)
    whole = engine.time(job).total
    with mock.patch.object(ThreadPool, "run", timed_run):
        engine.time(job)
    print(f"{whole:9.3f} s in all, unprofiled")
    for label, total in seconds.most_common():
        print(f"{total:9.3f} s {1e6 * total / calls[label]:10.1f} us each  {label}")


if __name__ == "__main__":
    profile(lambda: Samebits(MODELS.get(sys.argv[1], sys.argv[1]), device="cpu"), JOBS[sys.argv[2]])
