"""Memory and speed at long context, and speed at the widths of larger models.

python -m benchmarks.long_context memory|deep|wide
"""

import argparse
import math
import multiprocessing
import resource
import statistics
from concurrent.futures import ProcessPoolExecutor

import numpy as np

from benchmarks.engines import Samebits
from benchmarks.jobs import JOBS, MODELS, WARM_UP, Job
from benchmarks.limits import Limits, measure_cpu
from samebits.memory import usable_cores
from samebits.tensors import WEIGHT_TYPES, Tensor
from tests.models.published import MIXTRAL, PHI3_4K, PHI3_128K
from tests.synthetic import synthetic_checkpoint

WIDE = {"Mixtral": MIXTRAL, "Phi-3": PHI3_4K}
# Real attention, with little else, so that 20k tokens take seconds.
_THIN = {"hidden_size": 768, "num_attention_heads": 8, "num_key_value_heads": 8, "intermediate_size": 1024}
GROWING = {
    "full attention": PHI3_128K | _THIN,
    "window of 2,047": PHI3_4K | _THIN | {"max_position_embeddings": 131072},
}


def overlapping_rows(name, shape, dtype):
    """Rows are overlapping views of one run of noise, so the checkpoint takes little memory. The engine copies them."""
    noise = np.random.default_rng(list(name.encode())).standard_normal(17 * shape[0] + shape[-1], np.float32)
    values = (1 + 0.1 * noise if len(shape) == 1 else noise / math.sqrt(shape[-1])).astype(WEIGHT_TYPES[dtype])
    strides = (values.itemsize * 17, values.itemsize)[-len(shape) :]
    return Tensor.of(np.lib.stride_tricks.as_strided(values, shape, strides, writeable=False))


def two_layers(config, **options):
    checkpoint = synthetic_checkpoint(config | {"num_hidden_layers": 2}, make=overlapping_rows)
    return Samebits(checkpoint, device="cpu", **options)


def peak_memory(config, length):
    """In a process of its own: its peak size, and the size of the KV pages that it touched."""
    engine = two_layers(config, enable_prefix_caching=False)  # which would keep up to 128 MB of released pages
    engine.time(Job(1, length, 8))
    spec, llm = engine.llm.engine.spec, engine.llm
    page_bytes = llm.model.decoder.ops.page_bytes(len(spec.layers), spec.kv_heads, spec.head_size)
    return 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss, page_bytes * llm.engine.pool.touched


def memory(options):
    print(
        "| model | tokens | peak MB | KV pages, MB | the rest, MB | one head's whole scores, MB |\n" + "|---" * 6 + "|"
    )
    context = multiprocessing.get_context("spawn")
    for name, config in GROWING.items():
        for length in options.lengths:
            with ProcessPoolExecutor(1, context) as process:
                peak, pages = process.submit(peak_memory, config, length).result()
            sizes = " | ".join(f"{size / 1e6:,.0f}" for size in (peak, pages, peak - pages, 4 * length**2))
            print(f"| {name} | {length:,} | {sizes} |", flush=True)


def measured_limits():
    limits = Limits(*map(max, *(measure_cpu(usable_cores()) for _ in range(2))))
    print(f"Limits: {limits}\n\n| model | job | figure | share of limit |\n|---|---|---|---|")
    return limits


def report(limits, model, name, job, engine, runs):
    seconds = statistics.median(job.seconds(timing) for timing in runs)
    share = limits.least_seconds(engine.llm.engine.spec, job) / seconds
    print(f"| {model} | `{name}` | {job.figure(seconds):.4g} {job.unit} | {share:.0%} |", flush=True)


class _SamePrompt(Job):
    """Only decoding is timed, so later rounds may take the prompt from the prefix cache."""

    def prompts(self, vocab_size):
        return [np.random.default_rng(0).integers(10, vocab_size, self.prompt).tolist()]


def deep(options):
    limits, job = measured_limits(), _SamePrompt(*JOBS["deep"])
    for model in options.models or MODELS:
        engine = two_layers(PHI3_128K) if model == "Phi-3" else load(model)
        report(limits, model, "deep", job, engine, [engine.time(job) for _ in range(options.rounds)])


def wide(options):
    limits = measured_limits()
    for model in options.models or [*WIDE, *MODELS]:
        engine = load(model)
        engine.time(WARM_UP)
        for name in options.jobs:
            report(limits, model, name, JOBS[name], engine, [engine.time(JOBS[name]) for _ in range(options.rounds)])
        del engine


def load(model):
    return two_layers(WIDE[model]) if model in WIDE else Samebits(MODELS.get(model, model), device="cpu")


def main():
    parts = {part.__name__: part for part in (memory, deep, wide)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=parts)
    parser.add_argument("--models", nargs="+", help="MoE, dense, Mixtral, Phi-3, or any model's name")
    parser.add_argument("--jobs", nargs="+", default=["batch", "single", "long"], choices=JOBS)
    parser.add_argument("--lengths", nargs="+", type=int, default=[2000, 10000, 20000])
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    parts[options.part](options)


if __name__ == "__main__":
    main()
