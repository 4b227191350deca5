"""The `samebits` command. Each module here with a `register` adds subcommands, which parse, call and print.

They import the engine only when they run, so that help is quick.
"""

import importlib
import logging
import os
import pkgutil
import signal
import sys
import warnings

import typer

from samebits.errors import SamebitsError

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None)
for _module in pkgutil.iter_modules(__path__):
    if _register := getattr(importlib.import_module(f"{__name__}.{_module.name}"), "register", None):
        _register(app)


@app.callback()
def _overview() -> None:
    """Run and evaluate language models, with the same bits every time."""


def main() -> None:
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")  # it would report that torch is absent, or a config odd
    os.environ.setdefault("HF_HUB_VERBOSITY", "error")
    warnings.filterwarnings("ignore", "Image size .* exceeds limit")  # Pillow's; our own limit is lower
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
