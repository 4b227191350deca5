"""Readers of checkpoint formats. They know files, and nothing of families."""

import os

from samebits.checkpoints import huggingface
from samebits.checkpoints.source import Checkpoint


def open_checkpoint(model: str | os.PathLike[str], revision: str | None = None) -> Checkpoint:
    """From a hub name, a folder, or a file in such a folder."""
    return huggingface.open_checkpoint(os.fspath(model), revision)
