"""One step's tokens, as the decoder reads them."""

from dataclasses import dataclass
from typing import NamedTuple

from samebits.models.gating import Gating
from samebits.models.lora import RowAdapters
from samebits.ops.interface import AttentionPlan, Buffer


class ImageRows(NamedTuple):
    """A row's input is is_text * its token's embedding + features."""

    is_text: Buffer
    features: Buffer  # zero in the rows of text


@dataclass(frozen=True)
class Batch:
    """Sequences lie one after another, without padding. `tokens`, `positions` and `slots` have a row for each token."""

    tokens: Buffer
    positions: Buffer  # as PositionEncoder.encode gives them
    slots: Buffer  # where keys and values go: page * BLOCK + offset
    plan: AttentionPlan
    wanted: Buffer  # the rows whose logits are needed
    adapters: RowAdapters | None = None
    wanted_adapters: RowAdapters | None = None  # the same, for the wanted rows
    routes: list[Buffer] | None = None  # if given, it receives each MoE layer's expert ids, for every row
    gating: Gating | None = None  # only if some row samples its second expert, or there is a capacity
    images: ImageRows | None = None  # only if some row is a picture's

    @property
    def routes_every_row(self) -> bool:
        """Whether even the last layer must route the rows that are not wanted."""
        return self.routes is not None or self.gating is not None
