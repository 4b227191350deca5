"""Which ranks hold which experts. docs/routing.md describes the file."""

import json
import math
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from samebits import files
from samebits.errors import RequestError, check_integer
from samebits.routing.balancer import MAX_SLOTS, rebalance_experts
from samebits.routing.counts import Counts
from samebits.routing.trace import Header, check_format

FORMAT, VERSION = "samebits-placement", 1
MAX_RANKS = 4096
_MAX_BYTES = 64_000_000


@dataclass(frozen=True)
class Placement:
    header: Header
    slots: list[list[list[int]]]  # for each MoE layer and rank, its experts; each copy takes an equal share

    @classmethod
    def in_order(cls, header: Header, ranks: int) -> "Placement":
        """Consecutive experts and no copies. The first ranks take any remainder."""
        check_integer("--ranks", ranks, 1, MAX_RANKS)
        layer = [part.tolist() for part in np.array_split(np.arange(header.experts), ranks)]
        return cls(header, [layer] * len(header.layers))

    @classmethod
    def balanced(
        cls, counts: Counts, ranks: int, slots_per_rank: int | None = None, groups: int = 1, nodes: int = 1
    ) -> "Placement":
        """By default, with the fewest slots that leave room for a copy."""
        experts = counts.header.experts
        check_integer("--ranks", ranks, 1, MAX_RANKS)
        if slots_per_rank is None:
            slots_per_rank = experts // ranks + (ranks > 1)
        check_integer("--slots-per-rank", slots_per_rank, math.ceil(experts / ranks), min(experts, MAX_SLOTS // ranks))
        slots, _, _ = rebalance_experts(counts.table, ranks * slots_per_rank, groups, nodes, ranks)
        return cls(counts.header, slots.reshape(len(slots), ranks, slots_per_rank).tolist())

    @classmethod
    def read(cls, path: Path, header: Header) -> "Placement":
        """It may come from another model with the same layers and experts."""
        with path.open("rb") as file:
            contents = file.read(_MAX_BYTES)
        try:
            fields = json.loads(contents)
        except (ValueError, RecursionError) as error:
            raise RequestError(f"{path}: not a placement, which is JSON under {_MAX_BYTES:,} bytes ({error})") from None
        try:
            check_format(fields if isinstance(fields, dict) else {}, FORMAT, VERSION, "a placement")
            if (fields.get("experts"), fields.get("layers")) != (header.experts, list(header.layers)):
                raise RequestError(f"it is not for {header.experts} experts in the layers {list(header.layers)}")
            check_integer("ranks", fields.get("ranks"), 1, MAX_RANKS)
            _check_slots(fields.get("slots"), header, fields["ranks"])
        except RequestError as error:
            raise RequestError(f"{path}: {error}") from None
        return cls(header, fields["slots"])

    @property
    def ranks(self) -> int:
        return len(self.slots[0])

    def write(self, path: Path) -> None:
        """JSON, with a line for each layer."""
        fields = {name: getattr(self.header, name) for name in ("model", "experts", "layers")}
        opening = json.dumps({"format": FORMAT, "version": VERSION, **fields, "ranks": self.ranks})[:-1]
        with files.replacing(path) as file:
            file.write(opening + ', "slots": [\n' + ",\n".join(map(json.dumps, self.slots)) + "\n]}\n")

    def loads(self, counts: Counts) -> np.ndarray:
        """[layers, ranks]: the (token, expert) pairs that each rank computes."""
        loads = []
        for layer, row in zip(self.slots, counts.table.tolist(), strict=True):
            copies = Counter(expert for rank in layer for expert in rank)
            loads.append([math.fsum(row[expert] / copies[expert] for expert in rank) for rank in layer])
        return np.array(loads)


def _check_slots(slots: object, header: Header, ranks: int) -> None:
    if not isinstance(slots, list) or len(slots) != len(header.layers):
        raise RequestError(f"slots must be a list with an entry for each of {len(header.layers)} layers")
    for number, layer in zip(header.layers, slots, strict=True):
        if not isinstance(layer, list) or len(layer) != ranks or not all(isinstance(rank, list) for rank in layer):
            raise RequestError(f"layer {number} must have a list of experts for each of {ranks} ranks")
        held = [expert for rank in layer for expert in rank]
        for expert in held:
            check_integer(f"an expert of layer {number}", expert, 0, header.experts - 1)
        if missing := set(range(header.experts)).difference(held):
            raise RequestError(f"no rank holds expert {min(missing)} of layer {number}")
