"""A hash of everything but the request that decides the bits."""

import contextlib
import dataclasses
import hashlib
import json
import os
import re
from collections.abc import Collection, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from pathlib import Path
from typing import Any

from samebits import files, memory, numerics
from samebits.errors import CheckpointError, SamebitsError
from samebits.models.weights import Weights
from samebits.tensors import Tensor


class Fingerprint:
    """Made when the weights are loaded, and computed when first asked for."""

    def __init__(self, weights: Weights, end_ids: Collection[int], sources: Sequence[Path], device_class: str) -> None:
        self._weights, self._sources, self._device_class = weights, sources, device_class
        self._config = _hash([_settings(weights.spec), sorted(end_ids)])
        self._stamps = _stamps(sources)

    @cached_property
    def value(self) -> str:
        """sb<numerics version>-<device class>-<hash of the config and the weights>"""
        return f"sb{numerics.VERSION}-{self._device_class}-{_hash([self._config, self._contents()])[:32]}"

    def _contents(self) -> str:
        tensors = self._weights.tensors
        layout = [[*key, tensor.dtype.name] for key, tensor in tensors.items()]
        memo = _cache_folder() / _hash([self._stamps, self._config, layout])
        if self._sources:
            with contextlib.suppress(OSError, UnicodeError):
                if re.fullmatch("[0-9a-f]{64}", known := memo.read_text()):
                    return known
        self._check_unchanged()
        with ThreadPoolExecutor(memory.usable_cores()) as pool:
            contents = _hash([layout, list(pool.map(_hash_tensor, tensors.values()))])
        self._check_unchanged()
        if self._sources:
            with contextlib.suppress(OSError, SamebitsError):  # without a writable cache, the cost is paid again
                memo.parent.mkdir(parents=True, exist_ok=True)
                with files.replacing(memo) as file:
                    file.write(contents)
        return contents

    def _check_unchanged(self) -> None:
        if _stamps(self._sources) != self._stamps:
            raise CheckpointError(f"the files in {self._sources[0].parent} changed after loading; load the model again")


def _settings(value: Any) -> Any:
    """Leaves out fields at their defaults, so that a new option does not change older models' fingerprints."""
    if dataclasses.is_dataclass(value):
        fields = ((field, getattr(value, field.name)) for field in dataclasses.fields(value))
        return [type(value).__name__, {field.name: _settings(item) for field, item in fields if item != field.default}]
    if isinstance(value, frozenset):
        return sorted(value)
    if isinstance(value, tuple):
        return [_settings(item) for item in value]
    return float(value) if isinstance(value, int | float) else value  # a config may spell 12.0 as 12


def _hash(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()


def _hash_tensor(tensor: Tensor) -> str:
    digest, rows = hashlib.sha256(), (8 << 20) * tensor.shape[0] // tensor.nbytes + 1
    for row in range(0, tensor.shape[0], rows):
        digest.update(tensor.read(slice(row, row + rows)).view("u1").data)
    return digest.hexdigest()


def _stamps(paths: Sequence[Path]) -> list[Any]:
    stats = [(path.resolve(), path.stat()) for path in paths if path.exists()]
    return [[str(path), stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns] for path, stat in stats]


def _cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser() / "samebits" / "fingerprints"
