"""The attention of a block."""

from samebits.models.batch import Batch
from samebits.models.linear import Linear, Scope
from samebits.ops.interface import Buffer, KVCache, Norm
from samebits.spec import Rotary


class Attention:
    """Up to the output projection, which the block applies to the rows that it still needs."""

    def __init__(self, scope: Scope, layer: int) -> None:
        self._ops, self._spec, self._layer = scope.ops, scope.weights.spec, layer
        self._qkv = Linear(scope, ["q", "k", "v"])
        self._head_norms: list[tuple[Norm, int]] = []  # each with its first channel
        spec, head_norm = self._spec, self._spec.head_norm
        if head_norm and head_norm.whole:
            self._head_norms = [(scope.norm("q_norm"), 0), (scope.norm("k_norm"), spec.heads * spec.head_size)]
        elif head_norm:
            q_repeats, k_repeats = (1, 1) if head_norm.per_head_weights else (spec.heads, spec.kv_heads)
            self._head_norms = [(scope.joined_norm([("q_norm", q_repeats), ("k_norm", k_repeats)], spec.head_size), 0)]

    def __call__(self, x: Buffer, batch: Batch, cache: KVCache) -> Buffer:
        ops, spec = self._ops, self._spec
        qkv = self._qkv(x, batch.adapters)
        for norm, first in self._head_norms:
            ops.norm_in_place(qkv, norm, first)
        waves = batch.positions if isinstance(spec.positions, Rotary) else None
        queries = ops.store_kv(qkv, cache, self._layer, batch.slots, waves)
        return ops.attend(
            queries, cache, self._layer, batch.plan, spec.attention_scale, spec.layers[self._layer].window
        )
