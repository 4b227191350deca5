"""Traces with known contents."""

import numpy as np
from typer.testing import CliRunner

from samebits.cli import app
from samebits.routing.trace import Header, TraceWriter

HEADER = Header(experts=6, top_k=2, layers=(1, 3, 4), depth=5, model="made up", fingerprint="f00d")


def random_experts(seed, tokens, header=HEADER):
    scores = np.random.default_rng(seed).random((tokens, len(header.layers), header.experts))
    return scores.argsort(-1)[..., : header.top_k]


def save_trace(path, runs, header=HEADER):
    with path.open("w") as file:
        writer = TraceWriter(file, header).begin()
        for routes in runs:
            writer.write(routes)
    return path


def command(*arguments):
    """The exit code and standard output. An error that the command would print is raised."""
    result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    return result.exit_code, result.stdout
