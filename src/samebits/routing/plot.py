"""A picture of the load on experts and on ranks."""

from pathlib import Path
from typing import Any

import numpy as np

from samebits import files
from samebits.errors import RequestError, import_extra
from samebits.routing.counts import Counts, imbalance, relative
from samebits.routing.placement import Placement

# Without dates, the same trace gives the same file.
_METADATA: dict[str, dict[str, None]] = {"png": {}, "svg": {"Date": None}, "pdf": {"CreationDate": None}}
_RANGE = 4  # colours run from a quarter of an even share to four times it


def check_picture(path: Path) -> str:
    """The format, if it can be drawn."""
    kind = path.suffix.lower().removeprefix(".")
    if kind not in _METADATA:
        raise RequestError(f"the picture's name must end in .png, .svg or .pdf, and {path} does not")
    import_extra("matplotlib", "plot")
    return kind


def save_picture(path: Path, counts: Counts, placement: Placement, title: str) -> None:
    kind = check_picture(path)
    with import_extra("matplotlib", "plot").rc_context({"svg.hashsalt": "samebits"}), files.replacing(path) as file:
        draw(counts, placement, title).savefig(file.buffer, format=kind, dpi=100, metadata=_METADATA[kind])  # type: ignore[attr-defined]


def draw(counts: Counts, placement: Placement, title: str) -> Any:
    """A matplotlib figure. Its panels share the layers, which run downwards."""
    from matplotlib import colormaps, colors, ticker
    from matplotlib.figure import Figure

    layers, loads = counts.header.layers, placement.loads(counts)
    figure = Figure(figsize=(11, min(10, 2.4 + 0.12 * len(layers))), layout="constrained")
    figure.suptitle(title, parse_math=False, fontsize="medium")
    experts, ranks, busiest = figure.subplots(1, 3, sharey=True, width_ratios=[5, 2, 1.5])
    palette, scale = colormaps["RdBu_r"].with_extremes(bad="0.55"), colors.LogNorm(1 / _RANGE, _RANGE)
    for axes, table, name in ((experts, counts.table, "expert"), (ranks, loads, "rank")):
        shares = np.ma.masked_equal(relative(table), 0)
        image = axes.imshow(shares, cmap=palette, norm=scale, aspect="auto", interpolation="nearest")
        axes.set(title=f"Load of each {name}", xlabel=name)
        axes.xaxis.set_major_locator(ticker.MaxNLocator("auto", integer=True, min_n_ticks=1, steps=[1, 2, 4, 8, 10]))
    ticks = range(0, len(layers), -(-len(layers) // 16))
    experts.set_yticks(ticks, [str(layers[row]) for row in ticks])
    experts.set_ylabel("layer")

    peaks = imbalance(loads)
    busiest.barh(range(len(layers)), peaks - 1, left=1, color=palette(0.85))
    busiest.set(title="Busiest rank", xlabel="load / even share", xlim=(1, max(1.1, 1.05 * peaks.max() - 0.05)))
    bar = figure.colorbar(image, ax=[experts, ranks], extend="both", pad=0.02, aspect=30)
    bar.set_label("load / even share (grey: unused)")
    bar.set_ticks([1 / 4, 1 / 2, 1, 2, 4], labels=["¼", "½", "1", "2", "4"])
    bar.minorticks_off()
    return figure
