import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from samebits.ops.interface import Kind
from samebits.spec import Activation
from samebits.tensors import BFLOAT16, FLOAT16, FLOAT32, Tensor
from tests import reference_ops as reference
from tests.ops.harness import EXACT, as_floats, assert_matches, backend, dtypes, filled, normal, rngs, sizes
from tests.support import assert_same_bits

flags = st.booleans()


def product(ops, x, w, **options):
    with ops.record() as program:
        y = ops.linear(filled(ops, x), ops.matrices([[Tensor.of(w)]]), **options)
    program.run()
    return ops.read(y, slice(len(x)))


@given(rngs, dtypes, sizes(20, 97, 200), sizes(70, 64, 256, 300), sizes(70, 128, 801), st.sampled_from([1, 3]))
@example(np.random.default_rng(0), BFLOAT16, 200, 300, 801, 3)
def test_product(rng, dtype, rows, outputs, inputs, threads):
    x, w = normal(rng, rows, inputs), normal(rng, outputs, inputs).astype(dtype)
    assert_matches(product(backend(dtype, threads), x, w), reference.linear(x, w), dtype)


@given(rngs, dtypes, dtypes, sizes(9, 33), sizes(40, 64), st.sampled_from(Activation), *[flags] * 6)
def test_everything_after_the_product(
    rng, dtype, model_dtype, rows, outputs, activation, gated, biased, added, residual, rounded, three_parts
):
    ops, inputs = backend(model_dtype), 24
    heights = [outputs, outputs] if gated else [outputs, 5, 5] if three_parts else [outputs]
    width = outputs if gated else sum(heights)
    x, parts = normal(rng, rows, inputs), [normal(rng, height, inputs, scale=0.5).astype(dtype) for height in heights]
    biases = [normal(rng, height).astype(dtype) for height in heights]
    addend, base = normal(rng, rows, sum(heights)) if added else None, normal(rng, rows, width) if residual else None
    with ops.record() as program:
        matrix = ops.matrices([list(map(Tensor.of, parts))], [list(map(Tensor.of, biases))] if biased else None, gated)
        options = {"addend": filled(ops, addend), "residual": filled(ops, base), "activation": activation, "scale": 0.3}
        y = ops.linear(filled(ops, x), matrix, kind=Kind.OPERAND if rounded else Kind.FLOAT, **options)
        y = as_floats(ops, y, rows)
    program.run()
    bias = np.concatenate(biases) if biased else None
    expected = reference.linear(x, np.concatenate(parts), bias, addend, activation, gated, 0.3, base)
    assert_matches(
        ops.read(y, slice(rows)), reference.operand(expected, model_dtype) if rounded else expected, BFLOAT16
    )


@given(rngs, dtypes, sizes(12, 150), st.integers(1, 4), sizes(9, 70), flags, flags)
def test_groups(rng, dtype, rows, slots, count, complete, chained):
    ops, x = backend(dtype), normal(rng, rows, 21)
    ids = rng.integers(0 if complete else -1, count, (rows, slots)).astype(np.int32)
    up, down, bias = (
        normal(rng, count, 2, 19, 21).astype(dtype),
        normal(rng, count, 70, 19).astype(dtype),
        normal(rng, count, 70),
    )
    with ops.record() as program:
        x_buffer = filled(ops, x)
        groups = ops.group(filled(ops, ids, x_buffer.rows), count, complete)
        matrix = ops.matrices([list(map(Tensor.of, parts)) for parts in up], gated=True)
        y = ops.linear(x_buffer, matrix, groups=groups, kind=Kind.OPERAND)
        if chained:
            y = ops.linear(
                y, ops.matrices([[Tensor.of(w)] for w in down], [[Tensor.of(b)] for b in bias]), groups=groups
            )
        y = as_floats(ops, y, ids.size)
    program.run()
    expected = np.zeros((ids.size, y.width), np.float32)
    for group in range(count):
        chosen = np.flatnonzero(ids.ravel() == group)
        inner = reference.operand(reference.linear(x[chosen // slots], up[group].reshape(-1, 21), gated=True), dtype)
        expected[chosen] = reference.linear(inner, down[group], bias[group]) if chained else inner
    assert_matches(ops.read(y, slice(ids.size)), expected, dtype)


@given(rngs, dtypes, sizes(40, 64), sizes(40, 64), flags)
def test_embed(rng, dtype, vocabulary, width, added):
    ops, table, ids = backend(dtype), normal(rng, vocabulary, width).astype(dtype), rng.integers(0, vocabulary, (11, 1))
    addend = normal(rng, 11, width) if added else None
    with ops.record() as program:
        y = ops.embed(filled(ops, ids.astype(np.int32)), ops.matrices([[Tensor.of(table)]]), 1.7, filled(ops, addend))
    program.run()
    expected = reference.operand(table[ids[:, 0]], dtype) * np.float32(1.7)
    assert_matches(ops.read(y, slice(11)), expected + addend if added else expected)


@pytest.mark.skipif(not EXACT, reason="tensor cores treat extreme values in their own way")
class TestExtremeValues:
    @pytest.mark.parametrize(("dtype", "scale"), [(BFLOAT16, 2.0**-54), (BFLOAT16, 2.0**63), (FLOAT32, 2.0**-68)])
    def test_tiny_and_huge_products(self, dtype, scale):
        rng = np.random.default_rng(0)
        x, w = normal(rng, 7, 130, scale=scale), normal(rng, 70, 130, scale=scale).astype(dtype)
        expected = reference.linear(x, w)
        assert expected.any()
        assert_same_bits(product(backend(dtype), x, w) + 0, expected + 0)

    @pytest.mark.parametrize("dtype", [BFLOAT16, FLOAT16])
    def test_every_weight_pattern(self, dtype):
        w, x = np.arange(65536, dtype=np.uint16).view(dtype)[:, None], np.ones((1, 1), np.float32)
        assert_same_bits(product(backend(dtype), x, w), reference.linear(x, w))

    def test_rounding_of_inputs(self):
        bits = np.arange(65536, dtype=np.uint32)[::7, None] << 16 | np.array(
            [0, 0x7FFF, 0x8000, 0x8001, 0xFFFF], np.uint32
        )
        x = np.append(bits, np.uint32(0x7FFFFFFF)).view(np.float32)[:, None]
        assert_same_bits(product(backend(BFLOAT16), x, np.ones((1, 1), BFLOAT16)), reference.operand(x, BFLOAT16) + 0)

    @pytest.mark.parametrize("activation", Activation)
    def test_activations(self, activation):
        x = np.concatenate([np.linspace(-120, 120, 4001), [1e30, -1e30, 1e-40, np.inf, -np.inf, np.nan]])
        x, w = x.astype(np.float32)[:, None], np.ones((1, 1), np.float32)
        assert_same_bits(product(backend(FLOAT32), x, w, activation=activation), reference.activate(activation, x + 0))
