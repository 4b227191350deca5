import itertools

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from samebits.numerics import BLOCK
from samebits.ops.interface import Chunk, Kind
from samebits.tensors import BFLOAT16, FLOAT16, FLOAT32
from tests import reference_ops as reference
from tests.ops.harness import assert_matches, backend, dtypes, normal, rngs
from tests.support import BACKEND, assert_same_bits

PAGES, SCALE = 24, 0.4
INTERPRETED = BACKEND == "interpreter"  # which takes 20 ms for each row


class Layer:
    """The second of two layers, on a cache that starts full of rubbish."""

    def __init__(self, ops, heads, kv_heads, size, frequencies, window, causal=True):
        self.ops, self.window, cache = ops, window, ops.kv_cache(PAGES, 2, kv_heads, size)
        with ops.record() as self.program:
            rows = ops.rows(272 if INTERPRETED else PAGES * BLOCK)
            self.qkv, self.slots = (
                ops.input(rows, (heads + 2 * kv_heads) * size, Kind.FLOAT),
                ops.input(rows, 1, Kind.INT),
            )
            self.waves = ops.input(rows, 2 * frequencies, Kind.FLOAT) if frequencies else None
            self.plan, self.every = (
                ops.attention_plan(rows, heads, kv_heads, size, PAGES, causal),
                ops.input(rows, 1, Kind.INT),
            )
            queries = ops.store_kv(self.qkv, cache, 1, self.slots, self.waves)
            self.out = ops.take(ops.attend(queries, cache, 1, self.plan, SCALE, window), self.every, Kind.FLOAT)
        rubbish = np.random.default_rng(0).choice([np.nan, np.inf, -3e38, -6e4, -1.0], (PAGES * BLOCK, self.qkv.width))
        rubbish = rubbish[:1] if INTERPRETED else rubbish
        self._run(rubbish.astype(np.float32), np.ones((len(rubbish), 2 * frequencies)), range(len(rubbish)), [])

    def step(self, pieces):
        """Each piece is (qkv, waves, pages, start, end) of a sequence. Returns the rows of each."""
        chunks, slots, row = [], [], 0
        for _, _, pages, start, end in pieces:
            chunks.append(Chunk(row, end - start, start, pages))
            slots += [pages[p // BLOCK] * BLOCK + p % BLOCK for p in range(start, end)]
            row += end - start
        self._run(*(np.concatenate([piece[i][piece[3] : piece[4]] for piece in pieces]) for i in (0, 1)), slots, chunks)
        return np.split(self.ops.read(self.out, slice(row)), [chunk.row for chunk in chunks[1:]])

    def _run(self, qkv, waves, slots, chunks):
        self.ops.write(self.qkv, qkv)
        if self.waves:
            self.ops.write(self.waves, waves.astype(np.float32))
        self.ops.write(self.slots, np.array(slots, np.int32)[:, None])
        self.ops.write(self.every, np.arange(len(qkv), dtype=np.int32)[:, None])
        self.ops.write_plan(self.plan, chunks, self.window)
        self.program.run()


def by_definition(qkv, waves, heads, kv_heads, window, dtype):
    q, k, v = np.split(qkv.reshape(len(qkv), heads + 2 * kv_heads, -1), [heads, heads + kv_heads], axis=1)
    q, k, group = reference.rotate(q, waves), reference.rotate(k, waves), heads // kv_heads
    return np.hstack(
        [reference.attention(q[:, h], k[:, h // group], v[:, h // group], SCALE, window, dtype) for h in range(heads)]
    )


@pytest.mark.parametrize(
    "case",
    [
        (BFLOAT16, (2, 1), 16, 1, None, 260 if INTERPRETED else 600),
        (FLOAT32, (1, 1), 7, 1, 20 if INTERPRETED else 200, 90 if INTERPRETED else 600),
        (BFLOAT16, (71, 1), 3, 0, None, 5),
        (FLOAT16, (4, 2), 96, 0.5, None, 9),
    ],
)
def test_chosen_shapes(case):
    check_any_cut_and_any_pages_give_the_definition(np.random.default_rng(0), *case)


@pytest.mark.skipif(INTERPRETED, reason="too slow")
@settings(max_examples=max(2, settings().max_examples // 3))
@given(
    rngs,
    dtypes,
    st.sampled_from([(1, 1), (3, 1), (4, 2), (2, 2)]),
    st.sampled_from([7, 8, 16, 20, 64, 80]),
    st.sampled_from([0, 0.5, 1]),
    st.sampled_from([None, None, 1, 5, 63, 64, 65, 257]),
    st.sampled_from([1, 2, 63, 64, 65, 130, 256, 257, 300]),
)
def test_random_shapes(rng, dtype, head_counts, size, rotated, window, length):
    check_any_cut_and_any_pages_give_the_definition(rng, dtype, head_counts, size, rotated, window, length)


def check_any_cut_and_any_pages_give_the_definition(rng, dtype, head_counts, size, rotated, window, length):
    (heads, kv_heads), frequencies = head_counts, int(size * rotated) // 2
    layer, pages = Layer(backend(dtype), heads, kv_heads, size, frequencies, window), rng.permutation(PAGES).tolist()
    qkv, waves = normal(rng, length, (heads + 2 * kv_heads) * size), normal(rng, length, 2 * frequencies, scale=0.7)
    mate = (normal(rng, 9, qkv.shape[1]), normal(rng, 9, 2 * frequencies), pages[-1:], 0, 9)

    cuts = sorted({0, *rng.integers(0, length, 3).tolist(), *range(max(0, length - 2), length + 1)})
    pieces = [layer.step([(qkv, waves, pages[:10], *cut)])[0] for cut in itertools.pairwise(cuts)]
    whole = layer.step([mate, (qkv, waves, pages[10:20], 0, length)])[1]
    if not INTERPRETED:  # its products are NumPy's, which depend on a row's place
        assert_same_bits(np.concatenate(pieces), whole)
    assert_matches(np.concatenate(pieces), whole, dtype)
    assert_matches(whole, by_definition(qkv, waves, heads, kv_heads, window, dtype), dtype)


@pytest.mark.parametrize("dtype", [BFLOAT16, FLOAT32])
@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_a_value_that_is_not_finite_spoils_only_the_rows_that_see_it(dtype, value):
    layer, qkv, waves = (
        Layer(backend(dtype), 1, 1, 16, 0, 10),
        normal(np.random.default_rng(0), 60, 48),
        np.zeros((60, 0)),
    )
    clean = layer.step([(qkv, waves, [3], 0, 60)])[0]
    qkv[30, 40] = value
    clean[30:40] = np.nan
    assert_same_bits(layer.step([(qkv, waves, [3], 0, 60)])[0], clean)


@pytest.mark.parametrize("length", [1, 50] if INTERPRETED else [1, 50, 257])
def test_without_the_causal_mask_each_row_attends_as_the_last_does(length):
    layer = Layer(backend(BFLOAT16), 1, 1, 16, 0, None, causal=False)
    qkv, waves = normal(np.random.default_rng(0), length, 48), np.zeros((length, 0), np.float32)
    actual = layer.step([(qkv, waves, [5, 2, 7, 1, 0], 0, length)])[0]
    for row in (0, length // 2, length - 1):
        moved = np.vstack([qkv[:-1], np.append(qkv[row, :16], qkv[-1, 16:])])
        assert_matches(actual[row], by_definition(moved, waves, 1, 1, None, BFLOAT16)[-1], BFLOAT16)


@pytest.mark.skipif(INTERPRETED, reason="too slow")
@pytest.mark.parametrize("window", [None, 700])
def test_a_long_decode_split_among_threads_equals_its_prefill(window):
    rng = np.random.default_rng(0)
    layer, qkv, waves = Layer(backend(BFLOAT16, 1), 8, 8, 16, 0, window), normal(rng, 1400, 384), np.zeros((1400, 0))
    pages = rng.permutation(PAGES).tolist()
    whole = layer.step([(qkv, waves, pages, 0, 1400)])[0]
    for start in (1399, 1279, 1023):
        assert_same_bits(layer.step([(qkv, waves, pages, start, start + 1)])[0], whole[start : start + 1])
    assert_same_bits(layer.step([(qkv, waves, pages, 1270, 1290)])[0], whole[1270:1290])
