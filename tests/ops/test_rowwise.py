import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from samebits.ops.interface import DRAW, EDIT, Norm
from samebits.spec import Router, Weighting
from samebits.tensors import FLOAT32, Tensor
from tests import reference_ops as reference
from tests.ops.harness import as_floats, assert_matches, backend, dtypes, filled, normal, rngs, sizes

flags = st.booleans()


def make_norm(ops, rng, width, size, biased, centered):
    weight, bias = normal(rng, width), normal(rng, width) if biased else None
    loaded = Norm(ops.vector(Tensor.of(weight)), ops.vector(Tensor.of(bias)) if biased else None, size, 1e-5, centered)
    return loaded, (weight, bias, size, 1e-5, centered)


@given(rngs, dtypes, sizes(12, 20), sizes(70, 256, 1000), flags, flags)
def test_norm(rng, dtype, rows, width, biased, centered):
    ops, x = backend(dtype), normal(rng, rows, width) + np.float32(0.5)
    norm, definition = make_norm(ops, rng, width, width, biased, centered)
    with ops.record() as program:
        y = as_floats(ops, ops.norm(filled(ops, x), norm), rows)
    program.run()
    assert_matches(ops.read(y, slice(rows)), reference.operand(reference.norm(x, *definition), dtype), dtype)


@given(rngs, dtypes, sizes(40, 64), st.integers(1, 4), st.integers(0, 20), flags, flags)
def test_norm_in_place(rng, dtype, size, runs, first, biased, centered):
    ops, x, part = backend(dtype), normal(rng, 5, first + size * runs + 7), slice(first, first + size * runs)
    norm, definition = make_norm(ops, rng, size * runs, size, biased, centered)
    with ops.record() as program:
        ops.norm_in_place(buffer := filled(ops, x), norm, first)
    program.run()
    x[:, part] = reference.norm(x[:, part], *definition)
    assert_matches(ops.read(buffer, slice(5)), x)


def routed(logits, router):
    ops = backend(FLOAT32)
    with ops.record() as program:
        results = ops.route(filled(ops, logits), router)
    program.run()
    return [ops.read(result, slice(len(logits))) for result in results]


@given(rngs, sizes(40, 64, 512), st.integers(1, 9), st.sampled_from(Weighting), flags)
def test_route(rng, experts, top_k, weighting, with_ties):
    router, logits = Router(experts, min(top_k, experts), weighting, 0.4), normal(rng, 10, experts, scale=2)
    logits = np.round(logits) if with_ties else logits
    ids, weights = routed(logits, router)
    expected = [reference.route(row, router) for row in logits]
    assert ids.tolist() == [row[0].tolist() for row in expected]
    assert_matches(weights, np.array([row[1] for row in expected]))


@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
def test_a_router_logit_that_is_not_finite_gives_valid_ids_and_no_weights(value):
    logits = np.array([[1, value, 3, 2], [value] * 4], np.float32)
    ids, weights = routed(logits, Router(4, 2))
    assert np.isnan(weights).all() and ((ids >= 0) & (ids < 4)).all() and (ids[:, 0] != ids[:, 1]).all()


@given(rngs, st.integers(1, 9), sizes(70, 256, 1100))
def test_combine(rng, top_k, width):
    ops, rows = backend(FLOAT32), 10
    slots, weights, residual = normal(rng, rows, top_k, width), normal(rng, rows, top_k), normal(rng, rows, width)
    ids = np.array([rng.permutation(20)[:top_k] for _ in range(rows)], np.int32)
    with ops.record() as program:
        buffers = filled(ops, slots.reshape(-1, width)), filled(ops, ids) if top_k > 1 else None, filled(ops, weights)
        y = ops.combine(*buffers, 0.3, filled(ops, residual))
    program.run()
    expected = [reference.combine(slots[r], ids[r], weights[r], 0.3, residual[r]) for r in range(rows)]
    assert_matches(ops.read(y, slice(rows)), np.array(expected))


def assessed(logits, tokens):
    ops = backend(FLOAT32)
    with ops.record() as program:
        verdicts = ops.assess(filled(ops, logits), filled(ops, np.array(tokens, np.int32)[:, None]))
    program.run()
    return ops.read(verdicts, slice(len(logits)))


@given(rngs, sizes(70, 1024, 9001), flags)
def test_assess(rng, width, with_ties):
    logits, tokens = normal(rng, 4, width, scale=4), [-1, -1, *rng.integers(0, width, 2)]
    logits = np.round(logits / 4) + np.float32(0) if with_ties else logits
    expected, actual = np.array(list(map(reference.assess, logits, tokens))), assessed(logits, tokens)
    assert actual[:, 3:].tolist() == expected[:, 3:].tolist()
    assert_matches(actual[:, :3], expected[:, :3])


@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
def test_a_logit_that_is_not_finite_spoils_its_own_row(value):
    logits = np.zeros((3, 40), np.float32)
    logits[1, 37] = logits[2, :] = value
    totals = assessed(logits, [-1] * 3)[:, 1]
    assert totals[0] == 40 and np.isnan(totals[1:]).all()


@given(rngs, sizes(70, 5000), flags)
def test_sample(rng, width, with_ties):
    ops, rows = backend(FLOAT32), 12
    logits = normal(rng, rows, width, scale=3)
    logits = np.round(logits) if with_ties else logits
    draws, edits = np.zeros(rows, DRAW), []
    for row in range(rows):
        edited = rng.permutation(width)[: rng.choice([0, 3, 40])]
        top_p = rng.choice([0, 1, 2**30, 2**31 - 2**27])
        settings = rng.choice([0, 0.3, 1, 20]), rng.choice([0, 0, 0.1, 1]), row > 0, rng.choice([0, 1, 5, 9999]), top_p
        draws[row] = (*settings, rng.choice([0, 2**31 - 1, *rng.integers(0, 2**31, 6)]), len(edits), len(edited))
        edits += [(t, -np.inf if i == 2 else rng.normal(), 1.3, rng.normal()) for i, t in enumerate(edited)]
    edits = np.array([*edits, (0, 0, 1, 0)], EDIT)
    with ops.record() as program:
        tables = (filled(ops, table.view(np.int32).reshape(len(table), -1)) for table in (draws, edits))
        ops.sample(
            logit_buffer := filled(ops, logits), *tables, tokens := filled(ops, np.full((rows, 1), -7, np.int32))
        )
    program.run()
    expected = [
        reference.sample(z, d, edits[d["first_edit"] :][: d["edits"]]) for z, d in zip(logits, draws, strict=True)
    ]
    assert ops.read(tokens, slice(rows))[:, 0].tolist() == [-7, *expected[1:]]
    assert_matches(ops.read(logit_buffer, slice(rows)), logits)


def test_offset_ids():
    ops, ids = backend(FLOAT32), np.array([[0, 4], [2, -1], [3, 1]], np.int32)
    with ops.record() as program:
        out = ops.offset_ids(filled(ops, ids), filled(ops, np.array([[0], [2], [1]], np.int32)), 5)
    program.run()
    assert ops.read(out, slice(3)).tolist() == [[0, 4], [12, -1], [8, 6]]
