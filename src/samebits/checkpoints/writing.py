"""Writes a checkpoint as a safetensors folder, a few rows at a time."""

import json
import math
import os
import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from samebits import progress
from samebits.checkpoints.source import Checkpoint
from samebits.errors import CheckpointError, RequestError
from samebits.memory import format_bytes
from samebits.tensors import Tensor

FORMAT_VERSION = 1
_VERSION_KEY = "samebits_format"  # in config.json
_TYPE_NAMES = {"bfloat16": "BF16", "float16": "F16", "float32": "F32"}
_PIECE_BYTES = 8 << 20
_COMPANIONS = (
    *("tokenizer*", "*tokens*.json", "vocab.*", "merges.txt", "*.model", "*.tiktoken", "chat_template.*"),
    *("generation_config.json", "*processor_config.json", "dict.txt", "encoder.json", "LICENSE*", "NOTICE*"),
)


def format_facts(checkpoint: Checkpoint) -> dict[str, str]:
    """Refuses a folder that a later release converted to a format that this one does not know."""
    version = checkpoint.config.get(_VERSION_KEY)
    if version not in (None, FORMAT_VERSION):
        raise CheckpointError(
            f"{checkpoint.name} was converted to format {version!r:.20}, and this release reads format "
            f"{FORMAT_VERSION}: upgrade samebits, or convert it again"
        )
    return {"layout": f"safetensors, from samebits convert (format {version})"} if version else {}


def check_target(folder: Path) -> None:
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise RequestError(f"{folder} already exists: name a new or empty folder")
    if not folder.resolve().parent.is_dir():
        raise RequestError(f"cannot write {folder}: the folder that would hold it does not exist")


def write_folder(
    folder: Path, checkpoint: Checkpoint, tensors: Mapping[str, Tensor], shard_bytes: int, show_progress: bool = False
) -> None:
    """A failure leaves nothing behind. The folder also gets the checkpoint's tokenizer, dictionary and licence."""
    check_target(folder)
    shards, size = _shards(tensors, shard_bytes), sum(tensor.nbytes for tensor in tensors.values())
    with _filling(folder) as partial:
        if size > (free := shutil.disk_usage(partial).free):
            raise RequestError(f"{folder} needs {format_bytes(size)}, and its disk has {format_bytes(free)} free")
        steps = (name for file, shard in shards.items() for name in _write_safetensors(partial / file, shard))
        for _ in progress.track(steps, len(tensors), "Converting") if show_progress else steps:
            pass
        if len(shards) > 1:
            places = {name: file for file, shard in shards.items() for name in shard}
            index = {"metadata": {"total_size": size}, "weight_map": places}
            _write_json(partial / "model.safetensors.index.json", index)
        _write_json(partial / "config.json", {**checkpoint.config, _VERSION_KEY: FORMAT_VERSION})
        for pattern in _COMPANIONS:
            for path in filter(Path.is_file, checkpoint.folder.glob(pattern) if checkpoint.folder else ()):
                shutil.copyfile(path, partial / path.name)


def _shards(tensors: Mapping[str, Tensor], limit: int) -> dict[str, dict[str, Tensor]]:
    """By file name. A tensor that is larger than the limit gets a file of its own."""
    shards: list[dict[str, Tensor]] = []
    size = 0
    for name, tensor in tensors.items():
        if not shards or size + tensor.nbytes > limit:
            shards.append({})
            size = 0
        shards[-1][name] = tensor
        size += tensor.nbytes
    if len(shards) == 1:
        return {"model.safetensors": shards[0]}
    return {f"model-{number:05}-of-{len(shards):05}.safetensors": shard for number, shard in enumerate(shards, 1)}


def _write_safetensors(path: Path, tensors: Mapping[str, Tensor]) -> Iterator[str]:
    """Yields each tensor's name once it is written. The library's writer would want them all in memory."""
    ordered = sorted(tensors.items(), key=lambda item: -item[1].dtype.itemsize)  # which keeps each one aligned
    header: dict[str, Any] = {"__metadata__": {"format": "pt"}}
    start = 0
    for name, tensor in ordered:
        offsets = [start, start := start + tensor.nbytes]
        header[name] = {"dtype": _TYPE_NAMES[tensor.dtype.name], "shape": tensor.shape, "data_offsets": offsets}
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    with path.open("xb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        for name, tensor in ordered:
            rows = _PIECE_BYTES // (math.prod(tensor.shape[1:]) * tensor.dtype.itemsize) + 1
            for row in range(0, tensor.shape[0], rows):
                file.write(tensor.read(slice(row, row + rows)).view("u1").data)
            yield name


def _write_json(path: Path, value: Any) -> None:
    path.write_text(json.dumps(value, indent=2, sort_keys=True) + "\n")


@contextmanager
def _filling(folder: Path) -> Iterator[Path]:
    """A place for files, which move into `folder` once all are whole. It lies inside, since that may be a mount."""
    is_new, partial = not folder.exists(), folder / "partial"
    try:
        partial.mkdir(parents=True)
        yield partial
        paths = sorted(partial.iterdir(), key=lambda path: path.name == "config.json")  # which makes it a model
        for path in paths:  # the user may delete the original next
            with path.open("rb+") as file:
                os.fsync(file.fileno())
        for path in paths:
            path.rename(folder / path.name)
    finally:
        shutil.rmtree(partial, ignore_errors=True)
        if is_new:
            with suppress(OSError):  # unless it is empty
                folder.rmdir()
