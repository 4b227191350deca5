"""One step's tokens, as the decoder reads them."""

from dataclasses import dataclass

from samebits.models.lora import RowAdapters
from samebits.ops.interface import AttentionPlan, Buffer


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
