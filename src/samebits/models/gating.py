"""The two ways in which a request can change a top-1 or top-2 router, to reproduce a published figure.

It can sample the second expert, and it can limit the routes that an expert takes from one block. Both are decided on
the host, between ops. The weights still come from the `route` op, so a row that neither touches keeps its bits.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from samebits import numerics
from samebits.ops.interface import Buffer, Kind, Ops
from samebits.spec import ModelSpec, Router, Weighting

_EPSILON = 2.0**-23  # the least that weights are divided by, as in fairseq and DeepSpeed
_GOLDEN = np.uint64(0x9E3779B97F4A7C15)


def steerable_router(spec: ModelSpec) -> Router | None:
    """The model's router, if it is one that these options are defined for."""
    router = next((layer.router for layer in spec.layers if layer.router), None)
    if router is None or spec.switch:  # a block that crosses the switch cannot run whole
        return None
    return router if (router.top_k, router.weighting) in ((1, Weighting.ALL), (2, Weighting.CHOSEN)) else None


@dataclass
class Gating:
    """Shared by a program's MoE layers. Its fields are set before each run."""

    sampled_rows: np.ndarray = field(default_factory=lambda: np.zeros(0, np.intp))
    keys: np.ndarray = field(default_factory=lambda: np.zeros(0, np.uint64))  # for each of those, from `noise_keys`
    rows: int = 0
    slots: int | None = None  # the capacity of an expert
    counted_rows: int = 0  # the rest are pads
    routes: int = 0  # of the counted rows, summed over layers
    dropped: int = 0

    def route(self, ops: Ops, logits: Buffer, router: Router, layer: int) -> tuple[Buffer, Buffer, Buffer]:
        """The chosen ids, the same with -1 for each dropped route, and the weights."""
        steered = ops.input(logits.rows, router.experts, Kind.FLOAT)
        ops.on_host(lambda: ops.write(steered, self._sample(ops.read(logits, slice(self.rows)), router, layer)))
        ids, weights = ops.route(steered, router)
        _, best = ops.route(logits, Router(router.experts, 1, Weighting.ALL))
        outputs = ops.input(logits.rows, router.top_k, Kind.INT), ops.input(logits.rows, router.top_k, Kind.FLOAT)

        def drop() -> None:
            chosen = (ops.read(buffer, slice(self.rows)) for buffer in (ids, weights, best))
            with np.errstate(invalid="ignore"):
                for buffer, values in zip(outputs, self._drop(router, layer, *chosen), strict=True):
                    ops.write(buffer, values)

        ops.on_host(drop)
        return ids, *outputs

    def _sample(self, logits: np.ndarray, router: Router, layer: int) -> np.ndarray:
        """In each sampled row, leave only the best expert and the best of the rest under Gumbel noise."""
        if router.thinned or not len(self.keys):
            return logits
        own, rows = logits[self.sampled_rows], np.arange(len(self.keys))
        noisy = own - numerics.log(-numerics.log(uniform(self.keys, layer, router.experts)))
        first = own.argmax(axis=1)
        noisy[rows, first] = -np.inf
        kept = ~np.isfinite(own)  # so that such a row still fails
        kept[rows, first] = kept[rows, noisy.argmax(axis=1)] = True
        logits[self.sampled_rows] = np.where(kept, own, np.float32(numerics.LOWEST))
        return logits

    def _drop(
        self, router: Router, layer: int, ids: np.ndarray, weights: np.ndarray, best: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """`best` is the first choice's probability among all experts."""
        probabilities = best.astype(np.float64) * weights / weights[:, :1]
        asked = np.ones(ids.shape, bool)
        if router.thinned:
            odds = (probabilities if router.renormalized else weights)[self.sampled_rows, 1]
            asked[self.sampled_rows, 1] = 2 * odds > uniform(self.keys, layer, 1)[:, 0]
        kept = asked
        if self.slots is not None:
            order = np.argsort(-best[:, 0], kind="stable") if router.prioritized else np.arange(len(ids))
            kept = np.empty_like(asked)
            kept[order] = asked[order] & (places_in_line(np.where(asked, ids, -1)[order]) < self.slots)
            self.routes += int(asked[: self.counted_rows].sum())
            self.dropped += int((asked & ~kept)[: self.counted_rows].sum())
        if router.top_k == 2 and router.renormalized:
            alone = ~kept.all(axis=1, keepdims=True)
            weights = np.where(alone, np.minimum(1, probabilities / _EPSILON), weights)
        return np.where(kept, ids, -1).astype(np.int32), (weights * kept).astype(np.float32)


def places_in_line(ids: np.ndarray) -> np.ndarray:
    """For each of [rows, top_k] routes, how many come before it at its expert. All first choices go first."""
    line = ids.T.ravel()
    order = np.argsort(line, kind="stable")
    places = np.empty(len(line), np.intp)
    places[order] = np.arange(len(line)) - np.searchsorted(line[order], line[order])
    return places.reshape(ids.shape[::-1]).T


def noise_keys(seed: int, tokens: Sequence[int]) -> np.ndarray:
    """For each token, a hash of the seed and of all tokens up to it."""
    places = _mix(_mix(np.array([int(seed) % 2**64], np.uint64)) + np.arange(len(tokens), dtype=np.uint64) * _GOLDEN)
    return np.cumsum(_mix(places + np.array(tokens, np.uint64) * _GOLDEN), dtype=np.uint64)


def uniform(keys: np.ndarray, layer: int, count: int) -> np.ndarray:
    """[keys, count] numbers strictly between 0 and 1."""
    counters = np.arange(count, dtype=np.uint64) + np.uint64(layer << 32)
    return ((_mix(_mix(keys)[:, None] + counters * _GOLDEN) >> np.uint64(12)) + 0.5) * 2.0**-52


def _mix(values: np.ndarray) -> np.ndarray:
    """A step of SplitMix64."""
    values = values + _GOLDEN
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        values = (values ^ (values >> np.uint64(shift))) * np.uint64(factor)
    return values ^ (values >> np.uint64(31))
