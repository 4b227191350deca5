"""Routes in the forms that other engines give them: arrays [tokens, layers, top_k], alone or inside JSON Lines."""

import base64
import io
import itertools
import tokenize
import zipfile
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

import numpy as np

from samebits import files
from samebits.errors import RequestError, first_line
from samebits.routing.trace import MAX_EXPERTS, Header, Lines, Routes, integer_array, parse_trace

_MAX_ARRAY_BYTES = 2**32  # of one in a .npz file, unpacked
_UNREADABLE = ValueError, EOFError, MemoryError, RuntimeError, zipfile.BadZipFile, zlib.error, tokenize.TokenError


def read_routes(path: Path) -> tuple[Header | None, Iterator[Routes]]:
    """Of a trace, or of plain arrays, which have no header. The one array of a .npy file has the id None."""
    if path.suffix.lower() in (".npy", ".npz"):
        return None, _npy(path) if path.suffix.lower() == ".npy" else _npz(path)
    lines = files.read_json_lines(path)
    first = list(itertools.islice(lines, 1))
    if first and first[0][1].keys() & {"routed_experts", "choices"}:
        return None, _results(path, itertools.chain(first, lines))
    return parse_trace(path, itertools.chain(first, lines))


@contextmanager
def _reading(name: object) -> Iterator[None]:
    try:
        yield
    except _UNREADABLE as error:
        raise RequestError(f"cannot read {name} as routes: {first_line(error)}") from None


def _checked(values: Any) -> np.ndarray:
    experts = integer_array(values, "the array [tokens, layers, top_k]", 3)
    if 0 in experts.shape[1:] or experts.min(initial=0) < -1 or experts.max(initial=0) >= MAX_EXPERTS:
        raise RequestError(f"each token needs expert ids from -1 to {MAX_EXPERTS - 1:,}")
    return experts


def _load(file: IO[bytes]) -> np.ndarray:
    return _checked(np.lib.format.read_array(file, allow_pickle=False))


def _npy(path: Path) -> Iterator[Routes]:
    with _reading(path):
        experts = _checked(np.lib.format.open_memmap(path, "r"))
    yield Routes(None, experts)


def _npz(path: Path) -> Iterator[Routes]:
    """An array's name is its id. Those that np.savez named arr_0, arr_1 and so on get 0, 1 and so on."""
    with _reading(path), zipfile.ZipFile(path) as archive:
        for entry in archive.infolist():
            if entry.file_size > _MAX_ARRAY_BYTES:
                raise RequestError(f"{entry.filename!r} is larger than the limit of {_MAX_ARRAY_BYTES:,} bytes")
            with archive.open(entry) as file:
                yield Routes(entry.filename.removesuffix(".npy").removeprefix("arr_"), _load(file))


def _results(path: Path, lines: Lines) -> Iterator[Routes]:
    """Our result lines, or a server's replies. A line without an id gets its index."""
    for index, (number, fields) in enumerate(lines):
        with files.at_line(path, number):
            choices = fields.get("choices", [fields])
            if not isinstance(choices, list) or not all(isinstance(choice, dict) for choice in choices):
                raise RequestError("choices must be a list of objects")
            runs = [_result(fields.get("id", index), fields | choice) for choice in choices]
        yield from runs


def _result(request_id: Any, fields: Mapping[str, Any]) -> Routes:
    values = fields.get("routed_experts")
    if values is None:
        raise RequestError("it has no routed_experts")
    with _reading("routed_experts"):
        experts = _load(io.BytesIO(base64.b64decode(values))) if isinstance(values, str) else _checked(values)
    prompt, output = fields.get("prompt_token_ids"), fields.get("token_ids")
    if isinstance(prompt, list) and isinstance(output, list) and len(prompt + output) == len(experts) + 1:
        return Routes(request_id, experts, integer_array(prompt + output, "the token ids", 1)[:-1])
    return Routes(request_id, experts)
