"""Files written by `torch.save`, read without torch.

Every class and function that the pickle names becomes an inert record, so nothing is imported and no code runs.
A tensor is only a place in the file until it is used, so those that are not wanted cost no memory.
"""

import io
import math
import pickle
import struct
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np

from samebits.errors import CheckpointError, SamebitsError, first_line
from samebits.tensors import BFLOAT16, FLOAT16, FLOAT32, Tensor

_LEGACY_MAGIC = 0x1950A86A20F9469CFC6C  # of the format before torch 1.6
_TYPES = {"BFloat16": BFLOAT16, "Half": FLOAT16, "Float": FLOAT32, "Double": "f8"}
_TYPES |= {"Long": "i8", "Int": "i4", "Short": "i2", "Char": "i1", "Byte": "u1", "Bool": "?"}
_STORAGES = {f"{name}Storage": np.dtype(dtype) for name, dtype in _TYPES.items()}
_OTHER = np.dtype(np.uint8)  # quantised and complex values, which are never read


class Inert:
    """Stands for any pickled object. It keeps what the object would have been made from."""

    name = ""  # of the class or function, without its module
    arguments: tuple[Any, ...]
    entries: dict[Any, Any]
    state: Any = None

    def __new__(cls, *arguments: Any, **_: Any) -> "Inert":
        self = super().__new__(cls)
        self.arguments, self.entries = arguments, {}
        return self

    def __call__(self, *arguments: Any) -> "Inert":
        return Inert(*arguments)

    def __setstate__(self, state: Any) -> None:
        self.state = state

    def __setitem__(self, key: Any, value: Any) -> None:
        self.entries[key] = value

    def append(self, value: Any) -> None:
        self.entries[len(self.entries)] = value


def as_dict(value: Any) -> dict[Any, Any]:
    """The items of a dict of any class, or else the attributes of an object. Anything else has none."""
    if isinstance(value, Inert):
        value = value.entries or value.state
    return value if isinstance(value, dict) else {}


class _Storage(NamedTuple):
    key: str
    dtype: np.dtype
    length: int


class _Unpickler(pickle.Unpickler):
    def __init__(self, file: IO[bytes]) -> None:
        super().__init__(file, encoding="latin-1")
        self.storages: dict[str, _Storage] = {}

    def find_class(self, module: str, name: str) -> type:
        return type("Inert", (Inert,), {"name": name})  # a new class each time, since a pickle can alter a class

    def persistent_load(self, saved_id: Any) -> _Storage:
        _, kind, key, _, length, *_ = saved_id
        return self.storages.setdefault(key, _Storage(key, _STORAGES.get(kind.name, _OTHER), length))


@contextmanager
def naming_damage(path: Path) -> Iterator[None]:
    """A file can hold any structure, so taking it apart can fail in any way. Name the file when it does."""
    try:
        yield
    except SamebitsError:
        raise
    except Exception as error:
        if isinstance(error, OSError) and error.filename:
            raise CheckpointError(f"{path} cannot be read: {error.strerror}") from None
        raise CheckpointError(f"{path} is truncated or damaged ({first_line(error)})") from None


class TorchFile:
    def __init__(self, path: Path) -> None:
        self.path = path
        with naming_damage(path), path.open("rb") as file:
            start = file.read(32)
            file.seek(0)
            if start.startswith(b"version https://git-lfs"):
                raise CheckpointError(f"{path} is a Git LFS pointer, not the file itself: run git lfs pull")
            self.root, self._places = _read_zip(file) if start.startswith(b"PK") else _read_legacy(file)

    def tensors(self, state_dict: Any) -> dict[str, Tensor]:
        """The tensors of a dict that is somewhere in `root`. Its other values are left out."""
        with naming_damage(self.path):
            found = {name: self._tensor(value) for name, value in as_dict(state_dict).items()}
        return {name: tensor for name, tensor in found.items() if tensor and isinstance(name, str)}

    def _tensor(self, value: Any) -> Tensor | None:
        if isinstance(value, Inert) and value.name.startswith("_rebuild_parameter"):
            value = value.arguments[0]
        if not (isinstance(value, Inert) and value.name.startswith("_rebuild_tensor")):
            return None
        storage, first, shape, strides = value.arguments[:4]
        start, size = self._places[storage.key]
        span = 1 + sum((extent - 1) * stride for extent, stride in zip(shape, strides, strict=True))
        if not math.prod(shape):
            return Tensor.of(np.empty(shape, storage.dtype))
        if min(first, span, *shape, *strides) < 0 or (first + span) * storage.dtype.itemsize > size:
            raise ValueError("a tensor lies outside its storage")
        offset = start + first * storage.dtype.itemsize
        return Tensor(
            tuple(shape), storage.dtype, partial(_map, self.path, storage.dtype, offset, span, shape, strides)
        )


def read_state_dict(path: Path) -> dict[str, Tensor]:
    """A file that holds one dict of tensors."""
    file = TorchFile(path)
    return file.tensors(file.root)


def _map(path: Path, dtype: np.dtype, offset: int, span: int, shape: list[int], strides: list[int]) -> np.ndarray:
    values = np.memmap(path, np.uint8, "r", offset, (span * dtype.itemsize,))
    return np.ndarray(shape, dtype, values, strides=[stride * dtype.itemsize for stride in strides])


_Places = dict[str, tuple[int, int]]  # where each storage starts in the file, and its size in bytes


def _read_zip(file: IO[bytes]) -> tuple[Any, _Places]:
    try:
        members = zipfile.ZipFile(file).infolist()
    except zipfile.BadZipFile:
        raise ValueError("its table of contents is missing") from None
    places, end = {}, file.seek(0, io.SEEK_END)
    for member in members:
        if member.compress_type != zipfile.ZIP_STORED:
            raise ValueError("it is a compressed archive, which torch.save does not write")
        file.seek(member.header_offset)
        signature, name_size, extra_size = struct.unpack("<4s22xHH", file.read(30))
        start = member.header_offset + 30 + name_size + extra_size
        if signature != b"PK\3\4" or start + member.file_size > end:
            raise ValueError(f"its part {member.filename!r} is not where it should be")
        places[member.filename.partition("/")[2].removeprefix("data/")] = (start, member.file_size)

    def read(name: str) -> bytes:
        file.seek(places[name][0])
        return file.read(places[name][1])

    if "byteorder" in places and read("byteorder") != b"little":
        raise ValueError("it was written on a big-endian machine")
    return _Unpickler(io.BytesIO(read("data.pkl"))).load(), places


def _read_legacy(file: IO[bytes]) -> tuple[Any, _Places]:
    """Five pickles (a magic number, a version, the machine, the object, storage keys), then each storage."""
    if _Unpickler(file).load() != _LEGACY_MAGIC:
        raise ValueError("torch.save did not write it")
    _Unpickler(file).load()
    _Unpickler(file).load()
    unpickler = _Unpickler(file)
    root, keys = unpickler.load(), _Unpickler(file).load()
    places, start = {}, file.tell()
    for key in keys:
        storage = unpickler.storages[key]
        places[key] = (start + 8, storage.length * storage.dtype.itemsize)  # after its length
        start = sum(places[key])
    if start > file.seek(0, io.SEEK_END):
        raise ValueError(f"it should have {start:,} bytes")
    return root, places
