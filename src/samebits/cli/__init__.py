"""The `samebits` command. Subcommands parse, call and print; they import the engine only when they run."""

import logging
import os
import signal
import sys

import typer

from samebits.cli import generate
from samebits.errors import SamebitsError

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None)
app.command()(generate.generate)


@app.callback()
def _overview() -> None:
    """Run and evaluate language models, with the same bits every time."""


def main() -> None:
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")  # it would report that torch is absent, or a config odd
    os.environ.setdefault("HF_HUB_VERBOSITY", "error")
    logging.basicConfig(format="%(message)s")
    sys.stdout.reconfigure(encoding="utf-8")  # type: ignore[union-attr]
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))  # so that partial files are removed
    try:
        app()
    except SamebitsError as error:
        sys.exit(f"error: {error}")
    except OSError as error:
        sys.exit(f"error: {error.filename}: {error.strerror}" if error.filename else f"error: {error}")
    except MemoryError:
        sys.exit("error: out of memory; lower --max-num-batched-tokens, --max-num-seqs or --kv-cache-tokens")
