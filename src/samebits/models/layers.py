"""The parts of a block. Each loads its weights by role, and records its ops."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from samebits.models.batch import Batch
from samebits.models.manifest import Key
from samebits.models.weights import Weights
from samebits.ops.interface import Buffer, Groups, Kind, KVCache, Norm, Ops
from samebits.spec import Activation, Rotary, Router
from samebits.tensors import FLOAT32, Tensor


@dataclass(frozen=True)
class Scope:
    """The weights of one layer, or those outside any."""

    ops: Ops
    weights: Weights
    layer: int | None = None

    def tensor(self, role: str, expert: int | None = None, part: str = "weight") -> Tensor | None:
        return self.weights.tensors.get(Key(role, self.layer, expert, part))

    def weight(self, role: str, expert: int | None = None) -> Tensor:
        tied = role == "head" and self.weights.spec.tied_head
        return self.weights.tensors[Key("embedding" if tied else role, self.layer, expert)]

    def norm(self, role: str) -> Norm:
        return self.joined_norm([(role, 1)], self.weight(role).shape[0])

    def joined_norm(self, repeats: Sequence[tuple[str, int]], size: int) -> Norm:
        """A norm over runs of `size` channels, whose weights are each role's, repeated."""

        def load(part: str) -> Any:
            tensors = [
                tensor for role, times in repeats for tensor in [self.tensor(role, None, part)] * times if tensor
            ]
            if len(tensors) > 1:
                tensors = [Tensor.of(np.concatenate([tensor.read().astype(FLOAT32) for tensor in tensors]))]
            return self.ops.vector(tensors[0]) if tensors else None

        spec = self.weights.spec
        return Norm(load("weight"), load("bias"), size, spec.norm_eps, spec.centered_norm)


class Linear:
    """One or more roles that read the same input, as one product. With experts, a stack of such products."""

    def __init__(self, scope: Scope, roles: Sequence[str], experts: int = 0, gated: bool = False) -> None:
        self._ops = scope.ops
        members: Sequence[int | None] = range(experts) if experts else [None]
        groups = [[scope.weight(role, e) for role in roles] for e in members]
        if len({tensor.dtype for group in groups for tensor in group}) > 1:
            groups = [[tensor.astype(FLOAT32) for tensor in group] for group in groups]
        biases = None
        if any(role in scope.weights.spec.biases for role in roles):
            zeros = [Tensor.of(np.zeros(tensor.shape[0], FLOAT32)) for tensor in groups[0]]
            biases = [[scope.tensor(r, e, "bias") or z for r, z in zip(roles, zeros, strict=True)] for e in members]
        self.matrix = scope.ops.matrices(groups, biases, gated)

    def __call__(self, x: Buffer, **options: Any) -> Buffer:
        return self._ops.linear(x, self.matrix, **options)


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
        qkv = self._qkv(x)
        for norm, first in self._head_norms:
            ops.norm_in_place(qkv, norm, first)
        waves = batch.positions if isinstance(spec.positions, Rotary) else None
        queries = ops.store_kv(qkv, cache, self._layer, batch.slots, waves)
        return ops.attend(
            queries, cache, self._layer, batch.plan, spec.attention_scale, spec.layers[self._layer].window
        )


class FeedForward:
    """A dense feed-forward, a shared expert, or all routed experts at once."""

    def __init__(self, scope: Scope, prefix: str = "", experts: int = 0) -> None:
        spec = scope.weights.spec
        self._activation = spec.activation
        roles = ["gate", "up"] if spec.gated else ["up"]
        self._up = Linear(scope, [prefix + role for role in roles], experts, spec.gated)
        self._down = Linear(scope, [f"{prefix}down"], experts)

    def __call__(
        self, x: Buffer, scale: float = 1.0, residual: Buffer | None = None, groups: Groups | None = None
    ) -> Buffer:
        inner = self._up(x, groups=groups, activation=self._activation, kind=Kind.OPERAND)
        return self._down(inner, groups=groups, scale=scale, residual=residual)


class MixtureOfExperts:
    def __init__(self, scope: Scope, router: Router, has_shared_expert: bool) -> None:
        self._ops, self._router = scope.ops, router
        self._gate = Linear(scope, ["router"])
        self._experts = FeedForward(scope, "expert_", router.experts)
        self._shared = (FeedForward(scope, "shared_"), Linear(scope, ["shared_weight"])) if has_shared_expert else None

    def __call__(self, x: Buffer, scale: float, residual: Buffer) -> Buffer:
        ops = self._ops
        ids, weights = ops.route(self._gate(x), self._router)
        slots = self._experts(x, groups=ops.group(ids, self._router.experts))  # [tokens * top_k, hidden]
        hidden = ops.combine(slots, ids, weights, scale, residual)
        if self._shared:
            expert, gate = self._shared
            hidden = ops.combine(expert(x), None, gate(x, activation=Activation.SIGMOID), scale, hidden)
        return hidden
