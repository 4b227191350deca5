"""The quality of the skewed scores and of the balancer. Nothing here is timed.

python -m benchmarks.routing grid       DeepEP's whole grid, as its test measures it
python -m benchmarks.routing balancer   the busiest GPU's load over the mean, beside EPLB's method
"""

import statistics

import numpy as np
import typer

from samebits import progress
from samebits.routing import rebalance_experts
from tests.routing import deepep, eplb

app = typer.Typer(add_completion=False)
# (experts, slots, groups, nodes, GPUs)
SHAPES = [(12, 16, 1, 1, 8), (32, 40, 1, 1, 8), (64, 80, 1, 1, 16), (256, 288, 8, 4, 32), (256, 288, 1, 1, 144)]


@app.command()
def grid() -> None:
    results = {}
    for cell in progress.track(deepep.FEASIBLE, len(deepep.FEASIBLE), "Cells"):
        results[cell] = deepep.measure(cell)
        deepep.measure(cell, precise=False, calls=1)  # DeepEP asks only that this runs
    print(f"{len(results)} cells of (experts on a rank, ranks, top_k, ratio)")
    for index, name in enumerate(("error of the ratio", "inequality of the other ranks")):
        worst, cell = max((result[index], cell) for cell, result in results.items())
        print(f"largest {name}: {worst:.4f}, at {cell}")
    if any(error >= 0.02 or inequality >= 1.02 for error, inequality in results.values()):
        raise typer.Exit(1)


@app.command()
def balancer(layers: int = 60, seed: int = 1) -> None:
    rng = np.random.default_rng(seed)
    print("| experts | slots | groups | nodes | GPUs | EPLB's method | samebits | better | worse |")
    for shape in SHAPES:
        (experts, *layout), gpus = shape, shape[-1]
        weight, peaks = [eplb.skewed_loads(rng, experts) for _ in range(layers)], []
        for loads, ours in zip(weight, rebalance_experts(weight, *layout)[0].tolist(), strict=True):
            placements = eplb.greedy_slots(loads, *layout), ours
            peaks.append([eplb.peak(loads, slots, gpus) * gpus / sum(loads) for slots in placements])
        means = [f"{statistics.fmean(column):.3f}" for column in zip(*peaks, strict=True)]
        tally = sum(ours < theirs for theirs, ours in peaks), sum(ours > theirs for theirs, ours in peaks)
        print("|", " | ".join(map(str, (*shape, *means, *tally))), "|")


if __name__ == "__main__":
    app()
