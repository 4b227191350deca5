"""A corpus as lines of token ids, and the .idx and .bin files in which fairseq stores one."""

import itertools
import struct
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from samebits.errors import RequestError

_MAPPED, _LEGACY = b"MMIDIDX\0\0", b"TNTIDX\0\0"
_MAPPED_HEADER, _LEGACY_HEADER = struct.Struct("<9sQBQ"), struct.Struct("<8s5Q")
_TYPES = {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2", 9: "<u4", 10: "<u8"}


@dataclass(frozen=True)
class Corpus:
    tokens: np.ndarray  # all lines, back to back; it may be mapped from a file
    sizes: np.ndarray  # int64: the tokens of each line

    @classmethod
    def join(cls, batches: Iterable[list[list[int]]]) -> "Corpus":
        tokens, sizes = [np.zeros(0, np.int32)], [np.zeros(0, np.int64)]
        for lines in batches:
            tokens.append(np.fromiter(itertools.chain.from_iterable(lines), np.int32))
            sizes.append(np.fromiter(map(len, lines), np.int64))
        return cls(np.concatenate(tokens), np.concatenate(sizes))

    def lines(self) -> Iterator[list[int]]:
        for start, end in itertools.pairwise(itertools.accumulate(self.sizes.tolist(), initial=0)):
            yield self.tokens[start:end].tolist()


def read_data_bin(index: Path) -> Corpus:
    """From an .idx file and the .bin beside it."""
    data, raw = index.with_suffix(".bin"), index.read_bytes()
    if not raw.startswith((_MAPPED, _LEGACY)):
        raise RequestError(f"{index} is not an index that fairseq-preprocess wrote")
    try:
        dtype, sizes = _mapped_index(raw) if raw.startswith(_MAPPED) else _legacy_index(raw)
    except (struct.error, ValueError, OverflowError):
        raise RequestError(f"{index} is truncated or corrupt; run fairseq-preprocess again") from None
    expected, found = int(sizes.sum()) * dtype.itemsize, data.stat().st_size
    if found != expected:
        raise RequestError(f"{data} has {found:,} bytes, and {index.name} describes {expected:,}; one is damaged")
    tokens = np.memmap(data, dtype, "r") if found else np.zeros(0, dtype)
    return Corpus(tokens if raw.startswith(_MAPPED) else tokens.astype(np.int64) - 1, sizes)


def _mapped_index(raw: bytes) -> tuple[np.dtype, np.ndarray]:
    _, version, code, lines = _MAPPED_HEADER.unpack_from(raw)
    _require(version == 1 and code in _TYPES and len(raw) == _MAPPED_HEADER.size + 12 * lines)
    dtype, sizes = np.dtype(_TYPES[code]), np.frombuffer(raw, "<i4", lines, _MAPPED_HEADER.size).astype(np.int64)
    offsets = np.frombuffer(raw, "<i8", lines, _MAPPED_HEADER.size + 4 * lines)
    _require((sizes >= 0).all() and np.array_equal(offsets, (sizes.cumsum() - sizes) * dtype.itemsize))
    return dtype, sizes


def _legacy_index(raw: bytes) -> tuple[np.dtype, np.ndarray]:
    _, version, code, item_size, lines, dimensions = _LEGACY_HEADER.unpack_from(raw)
    _require(version == 1 and code in _TYPES and dimensions == lines)
    dtype, table = np.dtype(_TYPES[code]), np.frombuffer(raw, "<i8", offset=_LEGACY_HEADER.size)
    _require(dtype.itemsize == item_size and len(table) == 3 * lines + 2)
    _, offsets, sizes = np.split(table, [lines + 1, 2 * lines + 2])
    _require((sizes >= 0).all() and offsets[0] == 0 and np.array_equal(np.diff(offsets), sizes))
    return dtype, sizes


def _require(condition: object) -> None:
    if not condition:
        raise ValueError
