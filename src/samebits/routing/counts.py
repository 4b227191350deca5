"""How often each expert was chosen."""

import math
import os
from dataclasses import dataclass
from typing import Literal

import numpy as np

from samebits.errors import RequestError, check_choice
from samebits.routing.trace import Header, id_text, read_trace

Tokens = Literal["all", "prompt", "output"]


@dataclass(frozen=True)
class Counts:
    header: Header
    table: np.ndarray  # int64 [layers, experts]
    requests: int  # each sample is one
    tokens: int


def count_routes(
    path: str | os.PathLike[str], request: str | None = None, first_choice: bool = False, tokens: Tokens = "all"
) -> Counts:
    """Over a whole trace, or the samples whose id is `request`."""
    check_choice("tokens", tokens, ("all", "prompt", "output"))
    header, runs = read_trace(path)
    table = np.zeros((len(header.layers), header.experts), np.int64)
    offsets, requests, total = np.arange(len(table))[:, None] * header.experts, 0, 0
    for run in runs:
        if request is not None and id_text(run.id) != request:
            continue
        split = max(0, (run.end if run.prompt_tokens is None else run.prompt_tokens) - run.start)
        rows = {"all": run.experts, "prompt": run.experts[:split], "output": run.experts[split:]}[tokens]
        np.add.at(table.reshape(-1), (offsets + (rows[..., :1] if first_choice else rows)).ravel(), 1)
        requests, total = requests + (run.start == 0), total + len(rows)
    if request is not None and not requests:
        raise RequestError(f"{path} has no request with the id {request!r}")
    if not total:
        raise RequestError(f"{path} has no {'' if tokens == 'all' else tokens + ' '}tokens to count")
    return Counts(header, table, requests, total)


def relative(loads: np.ndarray) -> np.ndarray:
    """Each load over its row's mean."""
    totals = np.array([math.fsum(row) for row in loads.tolist()])
    return loads * loads.shape[1] / totals[:, None]


def imbalance(loads: np.ndarray) -> np.ndarray:
    """Each row's largest load over its mean."""
    return relative(loads).max(1)
