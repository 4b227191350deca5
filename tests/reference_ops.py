"""Each op as plain, slow NumPy: the definition that every back end is held to. All values are float32."""

import numpy as np

from samebits import numerics as n
from samebits.spec import Activation, Weighting
from samebits.tensors import BFLOAT16

f32 = np.float32


def fma(a, b, c):
    """Rounded once. The float64 sum is rounded to odd, so that rounding it again gives the right result."""
    product, c = np.asarray(a, f32).astype(np.float64) * np.asarray(b, f32), np.asarray(c, f32).astype(np.float64)
    total = np.asarray(product + c)
    c_part = total - product
    error = (product - (total - c_part)) + (c - c_part)
    nudge = np.isfinite(total) & (error != 0) & (total.view(np.int64) % 2 == 0)
    return np.where(nudge, np.nextafter(total, np.where(error > 0, np.inf, -np.inf)), total).astype(f32)


def operand(x, dtype):
    """As it enters a product with weights of this type."""
    if dtype != BFLOAT16:
        return x.astype(f32)
    rounded = x.astype(BFLOAT16).astype(f32)
    return np.where(np.abs(rounded) < 2.0**-55, f32(0), rounded)


def matmul(x, w):
    total = np.zeros((len(x), len(w)), f32)
    for k in range(x.shape[1]):
        total = fma(x[:, k, None], w[None, :, k], total)
    return total


def row_sum(x):
    partial = np.zeros((*x.shape[:-1], 16), f32)
    for i in range(x.shape[-1]):
        partial[..., i % 16] += x[..., i]
    for half in (8, 4, 2, 1):
        partial = partial[..., :half] + partial[..., half:]
    return partial


def polynomial(coefficients, x):
    total = f32(coefficients[0])
    for coefficient in coefficients[1:]:
        total = fma(total, x, coefficient)
    return total


def exp(x):
    whole = fma(x, n.LOG2_E, n.ROUNDER) - f32(n.ROUNDER)
    rest = fma(whole, -n.LN2_LOW, fma(whole, -n.LN2_HIGH, x))
    result = np.ldexp(polynomial(n.EXP_POLYNOMIAL, rest), np.clip(np.nan_to_num(whole), -200, 200).astype(np.int32))
    return np.where(x < n.EXP_MIN, f32(0), np.where(x > n.EXP_MAX, f32(np.inf), result))


def activate(activation, x):
    match activation:
        case Activation.NONE:
            return x
        case Activation.RELU:
            return np.where(x < 0, f32(0), x)
        case Activation.SIGMOID:
            return 1 / (1 + exp(-x))
        case Activation.SILU:
            return x / (1 + exp(-x))
        case Activation.QUICK_GELU:
            return x / (1 + exp(-(x * f32(n.QUICK_GELU))))
        case Activation.GELU_TANH:
            return x / (1 + exp(-(x * fma(n.GELU_CUBIC, x * x, n.GELU_LINEAR))))
        case Activation.GELU:
            z = np.abs(x) * f32(n.SQRT_HALF)
            t = 1 / fma(z, 0.5, 1)
            tail = t * exp(fma(-z, z, polynomial(n.ERFC_POLYNOMIAL, t)))
            return x * np.where(x < 0, tail, 1 - tail)


def linear(x, w, bias=None, addend=None, activation=Activation.NONE, gated=False, scale=1.0, residual=None):
    y = matmul(operand(x, w.dtype), operand(w, w.dtype))
    for term in (bias, addend):
        y = y if term is None else y + term.astype(f32)
    half = y.shape[1] // 2
    y = activate(activation, y[:, :half]) * y[:, half:] if gated else activate(activation, y)
    return y * f32(scale) if residual is None else y * f32(scale) + residual


def norm(x, weight, bias, size, eps, centered):
    runs = x.reshape(len(x), -1, size)
    if centered:
        runs = runs - row_sum(runs) / f32(size)
    y = (runs * (1 / np.sqrt(row_sum(runs * runs) / f32(size) + f32(eps)))).reshape(x.shape) * weight
    return y if bias is None else y + bias


def rotate(heads, waves):
    """heads is [tokens, heads, size]."""
    half = waves.shape[1] // 2
    cos, sin, x, y = waves[:, None, :half], waves[:, None, half:], heads[..., :half], heads[..., half : 2 * half]
    return np.concatenate([x * cos - y * sin, y * cos + x * sin, heads[..., 2 * half :]], axis=-1)


def attention(q, k, v, scale, window, dtype):
    """One whole sequence and one head: q, k and v are [tokens, size]. A row touches only the keys that it can see."""
    q, k, v = (operand(x, dtype) for x in (q, k, v))
    distance = np.arange(len(q))[:, None] - np.arange(len(k))
    visible = (distance >= 0) & (distance < (window or len(k)))

    def block_state(keys):
        scores, seen = matmul(q, k[keys]) * f32(scale), visible[:, keys]
        top = np.where(seen, scores, f32(n.LOWEST)).max(axis=1, keepdims=True)
        p = np.where(seen, operand(exp(scores - top), dtype), f32(0))
        values = np.zeros_like(q)
        for j, value in enumerate(v[keys]):
            values = np.where(seen[:, j, None], fma(p[:, j, None], value, values), values)
        return top, row_sum(p), values, seen.any(axis=1, keepdims=True)

    def merged(states):
        top, total, values, any_seen = np.full((len(q), 1), f32(n.LOWEST)), f32(0), f32(0), False
        for part_top, part_total, part_values, seen in states:
            new_top = np.maximum(top, part_top)
            keep, add = exp(top - new_top), exp(part_top - new_top)
            total = np.where(seen, fma(part_total, add, total * keep), total)
            values = np.where(seen, fma(part_values, add, values * keep), values)
            top, any_seen = new_top, any_seen | seen
        return top, total, values, any_seen

    def span_state(start):
        return merged(block_state(slice(b, b + n.BLOCK)) for b in range(start, min(start + n.SPAN, len(k)), n.BLOCK))

    _, total, values, _ = merged(span_state(start) for start in range(0, len(k), n.SPAN))
    return operand(values / total + f32(0), dtype)


def route(logits, router):
    """One row."""
    ids, weights = np.argsort(-logits, kind="stable")[: router.top_k], []
    for place, expert in enumerate(ids):
        top, pool = logits[ids[0]], np.ones(len(logits), bool)
        if router.weighting == Weighting.CHOSEN:
            pool = np.isin(np.arange(len(logits)), ids)
        elif router.weighting == Weighting.NEAR:
            top = logits[expert]
            pool = ~((top - logits) / np.maximum(np.abs(logits), top) > f32(router.margin))
            pool[ids[:place]] = False
        weights.append(exp(logits[expert] - top) / row_sum(np.where(pool, exp(logits - top), f32(0)))[0])
    return ids, np.array(weights, f32)


def combine(slots, ids, weights, scale, residual):
    """One row."""
    total = np.zeros_like(residual)
    for j in np.argsort(ids, kind="stable"):
        total = fma(weights[j], slots[j], total)
    return total * f32(scale) + residual


def assess(logits, token):
    token = int(np.argmax(logits)) if token < 0 else token
    top = logits.max()
    return np.array([top, row_sum(exp(logits - top))[0], logits[token], token, 1 + (logits > logits[token]).sum()], f32)


def sample(logits, draw, edits):
    z = logits.copy()
    for token, bias, repetition, penalty in edits:
        value = z[token] + bias
        z[token] = (value / repetition if value > 0 else value * repetition) - penalty
    if draw["temperature"] == 0:
        return int(np.argmax(z))
    p = exp((z - z.max()) / draw["temperature"])
    mass = {token: int(p[token] * 2.0**40) for token in range(len(z)) if p[token] >= draw["min_p"]}
    ranked = sorted((token for token in mass if mass[token]), key=lambda token: (-z[token], token))
    ranked = ranked[: draw["top_k"] or None]
    if draw["top_p"]:
        need = max(1, sum(mass[token] for token in ranked) * int(draw["top_p"]) >> 31)
        ranked = ranked[: 1 + int(np.searchsorted(np.cumsum([mass[token] for token in ranked]), need))]
    remaining = sum(mass[token] for token in ranked) * int(draw["random"]) >> 31
    for token in sorted(ranked):
        remaining -= mass[token]
        if remaining < 0:
            return token
