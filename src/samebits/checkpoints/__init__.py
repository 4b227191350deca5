"""Readers of checkpoint formats. They know files, and nothing of families."""

import os
from dataclasses import replace
from pathlib import Path

from samebits.checkpoints import fairseq, huggingface, llava, writing
from samebits.checkpoints.source import Checkpoint


def open_checkpoint(model: str | os.PathLike[str], revision: str | None = None) -> Checkpoint:
    """From a hub name, a folder, a file in such a folder, or the common name of fairseq's shards."""
    name = os.fspath(model)
    path = Path(name).expanduser()
    if name:
        llava.refuse_deepspeed_folder(path)
    if name and fairseq.claims(path):
        return fairseq.open_checkpoint(path)
    checkpoint = llava.completed(huggingface.open_checkpoint(name, revision))
    facts = {**checkpoint.facts, **writing.format_facts(checkpoint)}
    if checkpoint.folder and checkpoint.config.get("model_type") == fairseq.MODEL_TYPE:
        facts |= fairseq.training_facts(checkpoint.config, checkpoint.folder)
    return replace(checkpoint, facts=facts)
