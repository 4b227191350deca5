"""Times samebits beside transformers and llama.cpp, taking turns, and prints the medians.

python -m benchmarks.peers --llama-cpp PATH
"""

import argparse
import importlib.util
import statistics
import sys
import time
from collections import defaultdict

from benchmarks.engines import LlamaCpp, Samebits, Transformers
from benchmarks.jobs import JOBS, MODELS, WARM_UP
from benchmarks.limits import Limits, measure_cpu
from benchmarks.patched import Patched
from samebits.memory import usable_cores

OURS = ["samebits", "patched transformers"]
PEERS = ["transformers", "llama.cpp", "llama.cpp -fa"]


def load_engines(model, options):
    engines = {"samebits": Samebits(model, device="cpu", threads=options.threads, dtype=options.dtype)}
    if "transformers" in options.peers and importlib.util.find_spec("torch"):
        engines["transformers"] = Transformers(model, options.threads, options.dtype)
        engines["patched transformers"] = Patched(model, options.threads, options.dtype)
    for name in PEERS[1:]:
        if name in options.peers and options.llama_cpp and options.dtype == "auto":
            engines[name] = LlamaCpp(model, options.llama_cpp, options.threads, flash_attention=name.endswith("-fa"))
    for engine in engines.values():
        engine.time(WARM_UP)
    return engines


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", default=list(MODELS), help="MoE, dense, or any model's name")
    parser.add_argument("--jobs", nargs="+", default=["batch", "single", "long"], choices=JOBS)
    parser.add_argument("--peers", nargs="*", default=PEERS, choices=PEERS)
    parser.add_argument("--llama-cpp", help="a llama.cpp source tree with build/bin/llama-batched-bench")
    parser.add_argument("--dtype", default="auto")
    parser.add_argument("--threads", type=int, default=usable_cores())
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--patience", type=float, default=15, help="seconds on a job after which a peer runs no more")
    options = parser.parse_args()

    limits = Limits(*map(max, *(measure_cpu(options.threads) for _ in range(3))))
    print(f"Limits on {options.threads} threads: {limits}\n")
    print(f"| model | job | unit | {' | '.join(OURS + PEERS)} | speed-up | share of limit |")
    print("|---" * (5 + len(OURS + PEERS)) + "|")
    for model in options.models:
        engines = load_engines(MODELS.get(model, model), options)
        llm = engines["samebits"].llm
        for name in options.jobs:
            job, runs = JOBS[name], defaultdict(list)
            for _ in range(options.rounds):
                for engine in engines:
                    if engine == "samebits" or sum(runs[engine]) < options.patience:
                        time.sleep(0.3)  # the last engine's threads stop spinning
                        runs[engine].append(job.seconds(engines[engine].time(job)))
            print(
                model, name, {engine: [round(s, 3) for s in times] for engine, times in runs.items()}, file=sys.stderr
            )
            seconds = {engine: statistics.median(times) for engine, times in runs.items() if times}
            cells = [f"{job.figure(seconds[e]):.4g}" if e in seconds else "missing" for e in OURS + PEERS]
            ours, peers = seconds["samebits"], [seconds[peer] for peer in PEERS if peer in seconds]
            ratio = f"{min(peers) / ours:.2f}x" if peers else "-"
            share = limits.least_seconds(llm.engine.spec, job, llm.model.dtype.itemsize) / ours
            print(f"| {model} | `{name}` | {job.unit} | {' | '.join(cells)} | {ratio} | {share:.0%} |", flush=True)


if __name__ == "__main__":
    main()
