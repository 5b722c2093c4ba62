"""Formulas written once for two namespaces: normcupy's, and a float64 oracle in torch."""

import functools
import random
from types import SimpleNamespace

import numpy as np
import torch
from checks import F32, F64, as_double, assert_close, normal, root_mean_square, same_bits
from masks import oracle_mask
from torch.nn import functional

import normcupy as nc
from normcupy.autodiff._transforms import vjp_without_copies

NAMED = (
    "rms_norm",
    "layer_norm",
    "swiglu",
    "reglu",
    "rope",
    "qk_norm_rope",
    "stop_gradient",
    "add_rms_norm",
    "softmax",
    "log_softmax",
    "logsumexp",
    "cross_entropy",
    "dropout",
)
OURS = SimpleNamespace(
    **{name: getattr(nc.math, name) for name in nc.math.__all__},
    **{name: getattr(nc, name) for name in NAMED},
)


def _norm(x, weight=None, bias=None, *, axis=-1, eps, centered):
    x = x - x.mean(axis, keepdim=True) if centered else x
    y = x / (x.square().mean(axis, keepdim=True) + eps).sqrt()
    return y * (1 if weight is None else weight) + (0 if bias is None else bias)


def _swiglu(x, up=None, *, alpha=1.0):
    x, up = x.chunk(2, -1) if up is None else (x, up)
    return x * torch.sigmoid(alpha * x) * up


def _rope(x, cos, sin, *, interleaved=False, rotary_dim=None, positions=None):
    """Channel by channel."""
    size = rotary_dim or x.shape[-1]
    if positions is not None:
        index = torch.as_tensor(positions).long()
        cos, sin = cos[index], sin[index]
    channels = list(x.unbind(-1))
    for pair in range(size // 2):
        i, j = (2 * pair, 2 * pair + 1) if interleaved else (pair, pair + size // 2)
        cos_i, cos_j, sin_i, sin_j = (
            table[..., channel if table.shape[-1] == size else pair]
            for table in (cos, sin)
            for channel in (i, j)
        )
        a, b = channels[i], channels[j]
        channels[i], channels[j] = a * cos_i - b * sin_i, b * cos_j + a * sin_j
    return torch.stack(torch.broadcast_tensors(*channels), -1)


def _qk_norm_rope(q, k, q_weight, k_weight, cos, sin, *, eps=1e-6, weight_offset=0.0, **options):
    def side(x, weight):
        if weight is not None:
            x = _norm(x, weight + weight_offset, eps=eps, centered=False)
        return _rope(x, cos, sin, **options)

    return side(q, q_weight), side(k, k_weight)


def _tensors(function):
    return lambda *given: function(*(torch.as_tensor(each, dtype=torch.float64) for each in given))


_SAME = ("abs", "clip", "exp", "log", "relu", "rsqrt", "sigmoid", "sqrt", "tanh")
_SAME += ("sin", "cos", "erf", "log1p", "expm1", "square", "sign", "floor", "round")
ORACLE = SimpleNamespace(
    **{name: getattr(torch, name) for name in _SAME},
    silu=functional.silu,
    softplus=lambda x: torch.logaddexp(x, torch.zeros_like(x)),
    gelu=lambda x, approximate="tanh": functional.gelu(x, approximate=approximate),
    maximum=_tensors(torch.maximum),
    minimum=_tensors(torch.minimum),
    where=_tensors(lambda condition, a, b: torch.where(condition != 0, a, b)),
    stop_gradient=torch.Tensor.detach,
    rms_norm=functools.partial(_norm, eps=1e-6, centered=False),
    layer_norm=functools.partial(_norm, eps=1e-5, centered=True),
    add_rms_norm=lambda x, r, w: (_norm(x + r, w, eps=1e-6, centered=False), x + r),
    softmax=lambda x, axis=-1: x.softmax(axis),
    log_softmax=lambda x, axis=-1: x.log_softmax(axis),
    logsumexp=lambda x, axis=-1: x.logsumexp(axis),
    dropout=lambda x, rate, key: x * torch.from_numpy(oracle_mask(tuple(x.shape), rate, key)),
    swiglu=_swiglu,
    rope=_rope,
    qk_norm_rope=_qk_norm_rope,
    reglu=lambda x, up: torch.relu(x) * up,
)


def sandwich(m, x, residual, w1, w2, eps=1e-6):
    total = residual + m.rms_norm(x, w1, eps=eps)
    return m.rms_norm(total, w2, eps=eps), total


def gated_residual(m, x, residual, gate, scale, shift):
    total = residual + gate * x
    return m.layer_norm(total) * (1 + scale) + shift, total


def add_norm(m, weight, x, residual, scale):
    y, total = m.add_rms_norm(x, residual, weight)
    return y * scale, total


def softmax(m, x, temperature):
    weights = m.exp(x * temperature)
    total = weights.sum(-1, keepdims=True)
    return weights / total, m.log(total)


def largest(m, *arrays):
    """At every limit, given 16 arrays."""
    results = [arrays[0]]
    for weight, bias in zip(arrays[:8], arrays[8:], strict=True):
        results.append(m.layer_norm(results[-1], eps=0.5) * m.tanh(weight) + bias)
    return tuple(results[1:])


def every_function(m, x, y):
    smooth = m.gelu(x, approximate="none") + m.sqrt(m.abs(y) + 1) + m.relu(x) * (y > 0)
    smooth += m.softplus(x) / m.exp(m.tanh(y)) - m.log(2 + m.sigmoid(x)) ** -1.5
    masks = m.where((x > y) & ~(y <= 0) | (x == 0), x, 0.5) + m.where(x != y, y, 3)
    return smooth, m.maximum(x, y) - m.minimum(x, 0.25), m.clip(x, -0.5, 1.0), masks


def further_functions(m, x, y):
    smooth = m.sin(x) * m.cos(y) + m.erf(x) + m.log1p(m.square(y)) - m.expm1(m.tanh(x))
    steps = m.sign(x) * y + m.floor(x * 2) * m.round(y * 2) * x
    spread = x.amax(-1, keepdims=True) - (x * y).amin(-1, keepdims=True)
    return smooth, steps, spread * x.var(-1, keepdims=True, correction=1), m.sigmoid(x) ** y


def row_summary(m, x):
    return m.logsumexp(x), x.mean(-1, keepdims=True)


def attention_weights(m, x, bias):
    return m.dropout(m.softmax(x + bias), 0.25, key=5), m.log_softmax(x), m.logsumexp(x * bias)


def ours(formula):
    return nc.fuse(functools.partial(formula, OURS))


def as_tuple(results):
    return results if isinstance(results, tuple) else (results,)


def expected(formula, arrays, cotangents=None, **options):
    """The results and, given cotangents, each array's gradient."""
    leaves = [as_double(array).requires_grad_() for array in arrays]
    results = as_tuple(formula(ORACLE, *leaves, **options))
    if cotangents is None:
        return results
    loss = sum((y * as_double(dy)).sum() for y, dy in zip(results, cotangents, strict=True))
    loss = loss + sum(0 * leaf.sum() for leaf in leaves)
    return results, torch.autograd.grad(loss, leaves)


def assert_near(actual, wanted, what, real, terms=1):
    """A formula may cancel anywhere, so an error counts against terms of size 1 at least. A sum of
    `terms` such terms may err by their L2 norm."""
    sizes = root_mean_square(wanted.detach().reshape(-1)).clamp(min=terms**0.5)
    assert_close(
        actual, wanted, what=what, terms=sizes[0] * wanted.numel() ** 0.5, sizes=sizes[0], real=real
    )


def plain_dtypes(formula, arrays, **options):
    """Those of the undecorated function's results. The named ops do not broadcast, so its arrays
    all have one small shape."""
    shape = (2,) * max(each.ndim for each in arrays)
    results = formula(OURS, *(np.ones(shape, each.dtype) for each in arrays), **options)
    return [each.dtype for each in as_tuple(results)]


def check(backend, formula, arrays, wrt=None, **options):
    """Checks the results, and the gradients of the arrays at the positions `wrt`. Returns both."""
    fused, placed = ours(formula), [backend.put(array) for array in arrays]
    wrt = range(len(arrays)) if wrt is None else wrt
    results, pullback = vjp_without_copies(
        lambda some: as_tuple(fused(*(dict(enumerate(placed)) | some).values(), **options)),
        {place: placed[place] for place in wrt},
    )
    results = [backend.get(each) for each in results]
    cotangents = [normal(y.shape, y.dtype, seed=9 + k) for k, y in enumerate(results)]
    (found,) = pullback(tuple(map(backend.put, cotangents)))
    wanted, gradients = expected(formula, arrays, cotangents, **options)

    real = F64 if all(array.dtype == F64 for array in arrays) else F32
    size = np.prod(np.broadcast_shapes(*(array.shape for array in arrays)))
    dtypes = plain_dtypes(formula, arrays, **options)
    for k, y in enumerate(results):
        assert y.dtype == dtypes[k]
        assert_near(y, wanted[k], f"result {k}", real, size / y.size)
    found = {place: backend.get(each) for place, each in found.items()}
    for place, gradient in found.items():
        assert gradient.dtype == arrays[place].dtype
        assert_near(gradient, gradients[place], f"gradient {place}", real, size / gradient.size)
    assert all(same_bits(backend.get(p), np.array(a)) for p, a in zip(placed, arrays, strict=True))
    return results, found


# Each keeps values and slopes near 1, so that one tolerance serves any chain of them.
_STEPS = (
    lambda m, a, b, axis: (a + b) * 0.7,
    lambda m, a, b, axis: (a - b) / 2,
    lambda m, a, b, axis: m.tanh(a) * b,
    lambda m, a, b, axis: a / (2 + m.sigmoid(b)),
    lambda m, a, b, axis: m.swiglu(a, m.tanh(b)),
    lambda m, a, b, axis: m.gelu(a) - m.softplus(-b),
    lambda m, a, b, axis: m.log(1 + a**2) + m.rsqrt(m.exp(m.tanh(b))),
    lambda m, a, b, axis: m.silu(a) + m.stop_gradient(b),
    lambda m, a, b, axis: m.rms_norm(a, axis=axis, eps=0.5) * m.tanh(b),
    lambda m, a, b, axis: m.layer_norm(a, axis=axis, eps=0.5) + b,
    lambda m, a, b, axis: a - (b * m.tanh(a)).mean(axis, keepdims=True),
    lambda m, a, b, axis: b * m.rsqrt(1 + (a * a).sum(axis, keepdims=True)),
    lambda m, a, b, axis: (1 + m.sigmoid(a)).mean(axis, keepdims=True) ** -1.5 + b,
)


def random_formula(seed):
    """A formula, and its arrays' shapes."""
    chance = random.Random(seed)
    shape = [chance.choice((1, 2, 3, 8, 20)) for _ in range(chance.randint(1, 3))]
    rank = len(shape)
    axis = tuple(sorted(chance.sample(range(-rank, 0), chance.choice((1, 1, rank)))))
    shape[axis[-1]] = chance.choice((1, 5, 24, 64, 200))
    shapes = [tuple(shape)] + [
        tuple(n if chance.random() < 0.6 else 1 for n in shape[chance.randint(0, rank + axis[0]) :])
        for _ in range(chance.randint(0, 4))
    ]
    chance.shuffle(shapes)
    steps = [
        (chance.choice(_STEPS), chance.randint(1, 2), chance.randrange(100))
        for _ in range(chance.randint(1, 6))
    ]
    second = chance.choice((None, chance.randrange(len(steps))))

    def formula(m, *arrays):
        values = list(arrays)
        for step, recent, other in steps:
            a, b = values[-min(recent, len(values))], values[other % len(values)]
            values.append(step(m, a, b, axis))
        return values[-1] if second is None else (values[-1], values[len(arrays) + second])

    return formula, shapes
