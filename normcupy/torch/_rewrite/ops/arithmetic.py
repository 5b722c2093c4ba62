"""torch's elementwise functions, norms and sums, as steps of a formula.

Each function here has the signature of torch's of that name, so a call with any other argument is
not understood. It gives None for arguments that it cannot serve.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch

from normcupy._base.dtypes import NUMPY_DTYPES
from normcupy._formula import functions, graph
from normcupy._formula.activations import activate
from normcupy._formula.dropout import dropout_factor
from normcupy._formula.functions import length, relu, rsqrt
from normcupy._formula.graph import Node, Varies, apply, normalize, row_mean, where
from normcupy._formula.softmax import log_softmax
from normcupy._frameworks.lazy_torch import clamp_passes_at_bound
from normcupy.torch._rewrite.graph.sizes import is_static
from normcupy.torch._rewrite.graph.tensors import TensorMeta, example, float_meta, holds, meta

_LARGEST_PRODUCT = 8  # A whole power up to this is multiplied out.
_ROOT_TWO = graph.constant(math.sqrt(2))


class Arithmetic(NamedTuple):
    compute: Callable[..., Node]
    operands: tuple[Any, ...]  # fx nodes of tensors, and numbers
    axes: tuple[int, ...] = ()  # the first operand's axes that it reduces
    is_copy: bool = False  # a cast or a copy, which leaves zeros as they are
    draws: bool = False  # whether `compute` also takes a counter of the first operand's elements


def _number(value: Any) -> float | None:
    is_number = isinstance(value, int | float) and abs(value) <= torch.finfo(torch.float32).max
    return float(value) if is_number else None


def _step(compute: Callable[..., Node], *operands: Any, axes: Any = ()) -> Arithmetic | None:
    found = tuple(each if float_meta(each) else _number(each) for each in operands)
    return None if None in found or axes is None else Arithmetic(compute, found, axes)


def _is(node: Node, value: float) -> bool:
    return node.op == "constant" and node.detail == value


def _is_negative_zero(node: Node) -> bool:
    return _is(node, 0) and math.copysign(1, node.detail) < 0


def _sum(a: Node, b: Node) -> Node:
    """Gives a + b. Adding +0 turns -0 into +0, so only -0 can be left out."""
    return a if _is_negative_zero(b) else b if _is_negative_zero(a) else a + b


def _variance(x: Node, share: Node) -> Node:
    """Gives each row's variance. Each square is multiplied by its `share` before the sum, which
    then overflows only if the variance does."""
    deviation = functions.centered(x)
    return apply("row_sum", deviation * share * deviation)


def _is_variance(node: Node, x: Node) -> bool:
    """Whether the node is x's variance. Only `_var` makes a `share` of this form, and its value is
    one over the row's width."""
    held = graph.leaves([node], "stop_gradient")
    return any(node is _variance(x, each) for each in held if each.varies == Varies.NEVER)


def _scaled(a: Node, x: Node) -> Node:
    if a.op == x.op == "constant":
        return graph.constant(a.detail * x.detail)
    return x if _is(a, 1) else _product(x, a)


def _root_of(node: Node) -> Node | None:
    """Gives v if the node is 1 / sqrt(v), and otherwise None."""
    is_inverse = node.op == "divide" and _is(node.inputs[0], 1) and node.inputs[1].op == "sqrt"
    return node.inputs[1].inputs[0] if is_inverse else None


def _as_norm(x: Node, factor: Node) -> Node | None:
    """Gives x * factor as one `normalize` step, if it spells out a norm. That step's sums are
    faster and more stable."""
    if (variance := _root_of(factor)) is None:
        return None
    eps = graph.constant(0)
    if variance.op == "add":
        variance, eps = sorted(variance.inputs, key=lambda each: each.op == "constant")
    if eps.op != "constant" or eps.detail <= 0:
        return None
    centered = x.op == "subtract" and x.inputs[1] is row_mean(x.inputs[0])
    if variance is not row_mean(x * x) and not (centered and _is_variance(variance, x.inputs[0])):
        return None
    return normalize(x.inputs[0] if centered else x, eps, centered=centered)


def _product(a: Node, b: Node) -> Node:
    return _as_norm(a, b) or _as_norm(b, a) or (b if _is(a, 1) else a * b)


def _quotient(by_inverse: bool, a: Node, b: Node) -> Node:
    if by_inverse and b.op == "constant" and 1e-30 < abs(b.detail) < 1e30:
        return _product(a, graph.constant(1 / b.detail))
    norm = _as_norm(a, graph.ONE / b)
    return norm or a / b


def _power(x: Node, exponent: Node) -> Node:
    power = exponent.detail
    if power in (0.5, -0.5):
        return apply("sqrt", x) if power > 0 else rsqrt(x)
    if power in range(1, _LARGEST_PRODUCT + 1):
        return math.prod([x] * (int(power) - 1), start=x)
    return graph.ONE / x if power == -1 else apply("power", x, exponent)


def _clamped(x: Node, low: Node | None, high: Node | None) -> Node:
    return functions.clamp(x, low, high, passes_at_bound=clamp_passes_at_bound())


def _axes(input: Any, dim: Any, keepdim: Any = True) -> tuple[int, ...] | None:
    dims = tuple(dim) if isinstance(dim, Sequence) else (dim,)
    if keepdim is not True or not dims or not all(type(each) is int for each in dims):
        return None
    return tuple(each % meta(input).ndim for each in dims) if meta(input).ndim else None


def _norm(centered: bool, input: Any, shape: Any, weight: Any, bias: Any, eps: Any) -> Any:
    def compute(x: Node, weight: Node, bias: Node, eps: Node) -> Node:
        return _sum(_product(normalize(x, eps, centered=centered), weight), bias)

    count = len(example(shape))
    operands = (
        input,
        1 if weight is None else weight,
        -0.0 if bias is None else bias,
        _number(eps),
    )
    return _step(compute, *operands, axes=_axes(input, range(-count, 0)))


def _rms_norm(input: Any, normalized_shape: Any, weight: Any = None, eps: Any = None) -> Any:
    arithmetic = torch.float64 if meta(input).dtype == "float64" else torch.float32
    eps = torch.finfo(arithmetic).eps if eps is None else eps
    return _norm(False, input, normalized_shape, weight, None, eps)


def _var(input: Any, dim: Any, unbiased: Any = True, keepdim: Any = False, **more: Any) -> Any:
    axes, correction = _axes(input, dim, keepdim), more.pop("correction", None)
    correction = _number(unbiased if correction is None else correction)
    count = math.prod(meta(input).shape[axis] for axis in axes or ())
    if more or correction is None or not is_static(count) or count <= correction:
        return None

    def compute(x: Node) -> Node:
        return _variance(x, apply("stop_gradient", 1 / count)) * (count / (count - correction))

    return _step(compute, input, axes=axes)


def _vector_norm(input: Any, p: Any, dim: Any, keepdim: Any, dtype: Any = None) -> Any:
    is_euclidean = p in (2, "fro", None) and isinstance(dim, int) and dtype is None
    return _step(length, input, axes=_axes(input, dim, keepdim)) if is_euclidean else None


def _normalize(input: Any, p: Any = 2.0, dim: Any = 1, eps: Any = 1e-12) -> Any:
    def compute(x: Node, eps: Node) -> Node:
        return x * (graph.ONE / _clamped(length(x), eps, None))

    fits = p == 2 and (_number(eps) or 0) > 1e-30
    return _step(compute, input, _number(eps), axes=_axes(input, dim)) if fits else None


def _clamp(input: Any, min: Any = None, max: Any = None) -> Any:
    def compute(x: Node, *limits: Node) -> Node:
        return _clamped(x, None if min is None else limits[0], None if max is None else limits[-1])

    limits = [_number(each) for each in (min, max) if each is not None]
    is_ordered = None not in limits and limits == sorted(limits)  # type: ignore[type-var]
    if not is_ordered:
        return None
    with np.errstate(over="ignore"):  # torch compares with the limits in x's dtype.
        held = np.array(limits).astype(NUMPY_DTYPES[meta(input).dtype])
    return _step(compute, input, *map(float, held))


def _div(input: Any, other: Any) -> Any:
    """On a GPU, and only there, torch multiplies by a number's inverse."""
    is_on_gpu = float_meta(input) is not None and meta(input).device.type == "cuda"
    return _step(partial(_quotient, is_on_gpu), input, other)


def _softplus(input: Any, beta: Any = 1.0, threshold: Any = 20.0) -> Any:
    """Past the threshold torch returns x itself. Only float64 can tell that from our result."""
    is_usual = (beta, threshold) == (1, 20) and meta(input).dtype != "float64"
    return _step(partial(apply, "softplus"), input) if is_usual else None


def dropped(x: Node, rate: Node, low: Node, high: Node, counter: Node) -> Node:
    """Gives x after dropout. The key's two words come as fractions."""
    words = (apply("integer", each * 2.0**31, detail="int64") for each in (low, high))
    return x * dropout_factor(counter, rate, *words)


def _dropout(input: Any, rate: Any, low: Any, high: Any) -> Any:
    step = _step(dropped, input, rate, low, high)
    return step and step._replace(draws=True)


def _softmax(compute: Callable[[Node], Node]) -> Callable[..., Any]:
    """torch casts x to `dtype` first, which changes nothing if that is float32 or x's own."""

    def step(input: Any, dim: Any, dtype: Any = None, *, _stacklevel: Any = None) -> Any:
        own = meta(input)
        is_exact = dtype in (None, torch.float32, getattr(torch, own.dtype))
        is_last = _axes(input, dim) == (own.ndim - 1,) and is_static(own.shape[-1])
        return _step(compute, input, axes=(own.ndim - 1,)) if is_exact and is_last else None

    return step


def _unary(compute: Callable[[Node], Node]) -> Callable[..., Any]:
    return lambda input: _step(compute, input)


def _activation(name: str) -> Callable[..., Any]:
    return lambda input, inplace=False: _step(partial(activate, name), input)


def _reduction(op: str) -> Callable[..., Any]:
    return lambda input, dim, keepdim=False: _step(
        partial(apply, op), input, axes=_axes(input, dim, keepdim)
    )


def copy(input: Any, result: TensorMeta) -> Arithmetic:
    """Makes the step of a cast or a copy. A cast that the model spells out is kept, since its
    rounding may be meant."""
    is_exact = holds(result, meta(input))

    def compute(x: Node) -> Node:
        return x if is_exact or x.varies == Varies.NEVER else graph.rounded(x, result.dtype)

    return Arithmetic(compute, (input,), is_copy=True)


_GELUS = {"none": "gelu", "tanh": "gelu_tanh"}
ARITHMETIC: dict[str, Callable[..., Arithmetic | None]] = {
    "add": lambda input, other, *, alpha=1: _step(
        lambda a, b, c: _sum(a, _scaled(c, b)), input, other, _number(alpha)
    ),
    "sub": lambda input, other, *, alpha=1: _step(
        lambda a, b, c: a - _scaled(c, b), input, other, _number(alpha)
    ),
    "biased": lambda x, bias: _step(_sum, x, bias),
    "filled": lambda x, mask, value: _step(lambda a, b, c: where(b > 0, c, a), x, mask, value),
    "mul": lambda input, other: _step(_product, input, other),
    "div": _div,
    "addcmul": lambda input, tensor1, tensor2, *, value=1: _step(
        lambda a, b, c, d: a + _scaled(d, b * c), input, tensor1, tensor2, _number(value)
    ),
    "pow": lambda input, exponent: _step(_power, input, _number(exponent) or None),
    "one_plus_erf": _unary(lambda x: apply("normal_cdf", _product(x, _ROOT_TWO)) * 2),
    "with_bias_gradient": lambda x, bias: _step(partial(apply, "straight_through"), x, bias),
    "neg": _unary(lambda x: -x),
    "square": _unary(lambda x: x * x),
    "reciprocal": _unary(lambda x: graph.ONE / x),
    "rsqrt": _unary(rsqrt),
    **{op: _unary(partial(apply, op)) for op in ("abs", "exp", "log", "sqrt", "tanh", "sigmoid")},
    "silu": _activation("silu"),
    "relu": lambda input, inplace=False: _step(relu, input),
    "gelu": lambda input, approximate="none": _activation(_GELUS[approximate])(input),
    "leaky_relu": lambda input, negative_slope=0.01, inplace=False: _step(
        lambda x, slope: x * where(x > 0, 1, slope), input, _number(negative_slope)
    ),
    "softplus": _softplus,
    "softmax": _softmax(partial(apply, "softmax")),
    "log_softmax": _softmax(log_softmax),
    "keyed_dropout": _dropout,
    "clamp": _clamp,
    "clamp_min": lambda input, min: _clamp(input, min),
    "clamp_max": lambda input, max: _clamp(input, None, max),
    "mean": _reduction("row_mean"),
    "sum": _reduction("row_sum"),
    "var": _var,
    "norm": lambda input, p="fro", dim=None, keepdim=False: _vector_norm(input, p, dim, keepdim),
    "vector_norm": lambda input, ord=2, dim=None, keepdim=False: _vector_norm(
        input, ord, dim, keepdim
    ),
    "normalize": _normalize,
    "rms_norm": _rms_norm,
    "layer_norm": lambda input, normalized_shape, weight=None, bias=None, eps=1e-5, _=True: _norm(
        True, input, normalized_shape, weight, bias, eps
    ),
}
