"""Runs single ops on the back end under test."""

from functools import cache

import numpy as np
from hypothesis import strategies as st

from samebits.config import EngineConfig
from samebits.ops import choose_device
from samebits.ops.interface import Kind
from samebits.tensors import BFLOAT16, FLOAT16, FLOAT32
from tests.support import BACKEND, DEVICE, assert_same_bits

EXACT = BACKEND in ("cpu", "portable")  # tensor cores and Triton's interpreter add in other orders

dtypes = st.sampled_from([BFLOAT16, FLOAT16, FLOAT32])
rngs = st.integers(0, 2**32).map(np.random.default_rng)


def sizes(largest, *edges):
    return st.integers(1, largest) | st.sampled_from(edges)


@cache
def backend(dtype, threads=3):
    return choose_device(EngineConfig(**DEVICE, threads=threads)).create_ops(dtype)


def normal(rng, *shape, scale=1.0):
    return (scale * rng.standard_normal(shape)).astype(np.float32)


def filled(ops, values, rows=None):
    """An input with these values, and spare capacity that holds NaN. None stays None."""
    if values is None:
        return None
    rows = rows or ops.rows(len(values) + 3)
    is_float = values.dtype == np.float32
    buffer = ops.input(rows, values.shape[1], Kind.FLOAT if is_float else Kind.INT)
    if is_float:
        ops.write(buffer, np.full((rows.capacity, buffer.width), np.nan, np.float32))
    ops.write(buffer, values)
    return buffer


def as_floats(ops, buffer, rows):
    return ops.take(buffer, filled(ops, np.arange(rows, dtype=np.int32)[:, None]), Kind.FLOAT)


def assert_matches(actual, expected, dtype=FLOAT32):
    if EXACT:
        assert_same_bits(actual, expected)
    else:
        tolerance = {BFLOAT16: 2e-2, FLOAT16: 4e-3, FLOAT32: 1e-4}[dtype]
        largest = np.abs(expected[np.isfinite(expected)]).max(initial=0)
        np.testing.assert_allclose(actual, expected, rtol=tolerance, atol=tolerance * largest + 1e-30)
