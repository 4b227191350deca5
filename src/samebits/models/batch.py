"""One step's tokens, as the decoder reads them."""

from dataclasses import dataclass

from samebits.ops.interface import AttentionPlan, Buffer


@dataclass(frozen=True)
class Batch:
    """Sequences lie one after another, without padding. Each buffer but `wanted` has a row for each token."""

    tokens: Buffer
    positions: Buffer  # as PositionEncoder.encode gives them
    slots: Buffer  # where keys and values go: page * BLOCK + offset
    plan: AttentionPlan
    wanted: Buffer  # the rows whose logits are needed
