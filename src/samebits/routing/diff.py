"""Where two runs part."""

import tempfile
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import numpy as np

from samebits.errors import RequestError
from samebits.routing.arrays import read_routes
from samebits.routing.trace import id_text

_ROUTES_AT_ONCE = 2**20
_UNKNOWN = -(2**63)  # in place of a token id


class Name(NamedTuple):
    id: str | None
    sample: int  # the number of earlier ones with this id

    def __str__(self) -> str:
        return ("the array" if self.id is None else f"request {self.id!r}") + f", sample {self.sample}" * bool(
            self.sample
        )


@dataclass(frozen=True)
class Parting:
    request: Name
    token: int
    layer: int | None  # None if the inputs or the lengths part before any route does
    what: str  # "experts", "token id" or "length"
    values: tuple[object, object]


@dataclass
class Comparison:
    ordered: bool
    fingerprints_differ: bool
    first: Parting | None = None
    requests: int = 0  # those in both files
    different_requests: int = 0
    routes: int = 0  # (token, layer) pairs, as far as the inputs are the same
    different_routes: int = 0
    unpaired: tuple[list[Name], list[Name]] = field(default_factory=lambda: ([], []))

    @property
    def same(self) -> bool:
        return not self.first and not any(self.unpaired)


class _Side:
    """One file's routes, copied to temporary files, so that its requests can be read in any order."""

    def __init__(self, path: Path, request: str | None) -> None:
        self.header, runs = read_routes(path)
        self.spans: dict[Name, range] = {}
        seen: Counter[str | None] = Counter()
        shape, rows = None, 0
        with tempfile.TemporaryFile() as experts, tempfile.TemporaryFile() as tokens:
            for run in runs:
                text = None if run.id is None and not self.header else id_text(run.id)
                if request is not None and text not in (request, None):
                    continue
                if not run.start:
                    name, first = Name(text, seen[text]), rows
                    seen[text] += 1
                shape = shape or run.experts.shape[1:]
                if run.experts.shape[1:] != shape:
                    raise RequestError(f"{path}: {name} has other layers or another top_k than those before it")
                run.experts.astype(np.int16, order="C").tofile(experts)
                token_ids = np.full(len(run.experts), _UNKNOWN) if run.token_ids is None else run.token_ids
                token_ids.astype(np.int64).tofile(tokens)
                rows += len(run.experts)
                self.spans[name] = range(first, rows)
            if not shape or not rows:
                raise RequestError(f"{path} has no routes" + ("" if request is None else f" with the id {request!r}"))
            self.experts = np.memmap(experts, np.int16, "r", shape=(rows, *shape))
            self.tokens = np.memmap(tokens, np.int64, "r", shape=(rows,))
        self.layers = self.header.layers if self.header else tuple(range(shape[0]))
        self._columns = list(range(shape[0]))

    @property
    def shape(self) -> list[int]:
        return [len(self.layers), self.experts.shape[2]]

    def adopt_layers(self, other: "_Side") -> None:
        """An array has a trace's MoE layers, or all of the model's layers."""
        if other.header and not self.header:
            if len(self.layers) == other.header.depth:
                self._columns = list(other.layers)
            if len(self._columns) == len(other.layers):
                self.layers = other.layers

    def read(self, rows: range) -> tuple[np.ndarray, np.ndarray]:
        return self.tokens[rows.start : rows.stop], self.experts[rows.start : rows.stop, self._columns]


def compare(
    first: Path, second: Path, request: str | None = None, by_position: bool = False, ordered: bool | None = None
) -> Comparison:
    """Requests are paired by id, and taken in the first file's order.

    The order of a token's experts counts if `ordered`: by default only between traces, as others may not sort.
    """
    a, b = _Side(first, request), _Side(second, request)
    a.adopt_layers(b)
    b.adopt_layers(a)
    if a.shape != b.shape:
        raise RequestError(f"[layers, top_k] is {a.shape} in {first} and {b.shape} in {second}")
    if by_position or Name(None, 0) in a.spans or Name(None, 0) in b.spans:
        pairs = dict(zip(a.spans, b.spans, strict=False))
    elif not (pairs := {name: name for name in a.spans if name in b.spans}):
        raise RequestError(f"{first} and {second} have no id in common; --by-position pairs their requests in order")

    result = Comparison(
        ordered=bool(a.header and b.header) if ordered is None else ordered,
        fingerprints_differ=bool(a.header and b.header and a.header.fingerprint != b.header.fingerprint),
        requests=len(pairs),
    )
    for side, paired, unpaired in zip((a, b), (set(pairs), set(pairs.values())), result.unpaired, strict=True):
        unpaired.extend(name for name in side.spans if name not in paired)
    for ours, theirs in pairs.items():
        name = theirs if ours.id is None else ours
        if partings := list(_partings(name, a, a.spans[ours], b, b.spans[theirs], result)):
            result.first = result.first or partings[0]
            result.different_requests += 1
    return result


def _partings(name: Name, a: _Side, rows_a: range, b: _Side, rows_b: range, totals: Comparison) -> Iterator[Parting]:
    """The first in each stretch of a request. Routes are counted into `totals` until the inputs part."""
    common, step = min(len(rows_a), len(rows_b)), max(1, _ROUTES_AT_ONCE // a.experts[0].size)
    for start in range(0, common, step):
        stretch = slice(start, min(start + step, common))
        (tokens_a, experts_a), (tokens_b, experts_b) = a.read(rows_a[stretch]), b.read(rows_b[stretch])
        changed = np.flatnonzero((tokens_a != tokens_b) & (tokens_a != _UNKNOWN) & (tokens_b != _UNKNOWN))
        end = int(changed[0]) if len(changed) else None
        unequal = experts_a != experts_b if totals.ordered else np.sort(experts_a) != np.sort(experts_b)
        different = unequal[:end].any(2)
        totals.routes += different.size
        totals.different_routes += int(different.sum())
        if different.any():
            row, column = divmod(int(different.argmax()), len(a.layers))
            values = experts_a[row, column].tolist(), experts_b[row, column].tolist()
            yield Parting(name, start + row, a.layers[column], "experts", values)
        if end is not None:
            yield Parting(name, start + end, None, "token id", (int(tokens_a[end]), int(tokens_b[end])))
            return
    if len(rows_a) != len(rows_b):
        yield Parting(name, common, None, "length", (len(rows_a), len(rows_b)))
