"""The one table of primitives: each one's traits, and how it is printed, evaluated and
differentiated."""

import math
import operator
from collections.abc import Callable, Collection, Iterable
from functools import partial
from typing import Any

from normcupy._base.dtypes import FLOATS, INTEGERS
from normcupy._formula import dropout, softmax
from normcupy._formula.activations import ACTIVATIONS, value_and_slope
from normcupy._formula.graph import (
    PRIMITIVES,
    Binding,
    Node,
    Pairing,
    Primitive,
    Results,
    apply,
    counter,
    fma,
    is_first,
    mean_share,
    partner,
    rewritten,
    rotate,
    row_mean,
    row_total,
    statistics,
    where,
)
from normcupy._formula.library import Library
from normcupy._formula.pairs import pair_mask, partners

MOST_COUNTERS = 8


def _normalized(node: Node) -> Node:
    x, found = node.inputs[0], statistics(node)
    return (x - found["mean"] if node.detail else x) * found["rstd"]


def _normalize_vjp(x_hat: Node, g: Node) -> tuple[Node]:
    along = row_mean(g * x_hat)
    correction = fma(x_hat, along, row_mean(g)) if x_hat.detail else x_hat * along
    return (statistics(x_hat)["rstd"] * (g - correction),)


def _bind_sum(node: Node, binding: Binding) -> Node:
    """A kernel would add a broadcast term more than once."""
    if binding.copies == 1:
        return node
    return row_mean(node.inputs[0]) * binding.number(float(binding.count))


def _bind_rope(node: Node, binding: Binding) -> Node:
    x, cos, sin, *positions = node.inputs
    y = rotate(x, cos, sin, node.detail.pairing(binding.last_axis))
    return y * positions[0] if positions else y


def _quarter_turn(x: Node, pairing: Pairing) -> Node:
    other = partner(x, pairing)
    return where(is_first(x, pairing), -other, other)


def _if_paired(node: Node, value: Node, otherwise: Node | float) -> Node:
    if node.detail.span == node.detail.period:
        return value
    return where(apply("is_paired", node.inputs[0], detail=node.detail), value, otherwise)


def _rotated(node: Node) -> Node:
    x, cos, sin = node.inputs
    return _if_paired(node, fma(_quarter_turn(x, node.detail), sin, x * cos), x)


def _rotate_vjp(node: Node, g: Node) -> tuple[Node, ...]:
    (x, cos, sin), pairing = node.inputs, node.detail
    back = fma(-_quarter_turn(g, pairing), partner(sin, pairing), g * cos)
    by_table = (_if_paired(node, g * each, 0) for each in (x, _quarter_turn(x, pairing)))
    return _if_paired(node, back, g), *by_table


def _where_vjp(node: Node, g: Node) -> tuple[Node | None, ...]:
    return None, where(node.inputs[0], g, 0), where(node.inputs[0], 0, g)


def _abs_vjp(node: Node, g: Node) -> tuple[Node]:
    x = node.inputs[0]
    return (where(x < 0, -g, where(x > 0, g, 0)),)


def _power_vjp(node: Node, g: Node) -> tuple[Node, Node]:
    """As in torch, x ** 0 has no slope in x, and 0 ** y has none in y unless y is negative."""
    x, exponent = node.inputs
    by_base = g * (exponent * apply("power", x, exponent - 1))
    by_exponent = g * (node * apply("log", x))
    at_zero = where(-exponent <= 0, 0, by_exponent)
    return (
        where(apply("abs", exponent) <= 0, 0, by_base),
        where(apply("abs", x) <= 0, at_zero, by_exponent),
    )


def _larger(node: Node) -> Node:
    """Gives the larger input. A tie gives the mean, so that a framework's own derivative
    splits evenly too. The mean must neither overflow nor lose a subnormal number's last bit."""
    a, b = node.inputs
    halves = where(a <= b, a * 0.5 + b * 0.5, a + b)
    mean = where(apply("abs", a + b) < 1, (a + b) * 0.5, halves)
    return where(a < b, b, where(b < a, a, mean))


def _maximum_vjp(node: Node, g: Node) -> tuple[Node, ...]:
    """As in torch, both inputs get the whole gradient if either is NaN."""
    both = (node.inputs, node.inputs[::-1])
    return tuple(where(a < b, 0, where(a <= b, g * 0.5, g)) for a, b in both)


def _sigmoid_slope(x: Node) -> Node:
    """Gives the sigmoid's slope. The usual form, s * (1 - s), would lose its digits where s is near
    1."""
    return apply("sigmoid", x) * apply("sigmoid", -x)


def _straight_through(xp: Library, x: Any, other: Any) -> Any:
    """A framework differentiates this itself, so `other` must take part without changing x."""
    finite = xp.where(abs(other) < math.inf, other, 0.0)
    return x - (xp.stop_gradient(finite) - finite)


def _words(names: Iterable[str]) -> dict[str, str]:
    return {name: name for name in names}


def _function(
    name: str, gradient: Callable[[Node, Node, Node], Node], *, is_special: bool = True
) -> Primitive:
    """Makes the row of a function that has this name in CUDA and in a `Library`. `gradient` takes
    x, y and y's cotangent."""
    return Primitive(
        f"{name}({{}})",
        lambda xp, x: getattr(xp, name)(x),
        lambda y, g: (gradient(y.inputs[0], y, g),),
        text_inputs=(1,),
        is_special=is_special,
    )


def _step_function(name: str) -> Primitive:
    """Makes the row of a function whose slope is 0."""
    row = _function(name, lambda x, y, g: g, is_special=False)
    return row._replace(vjp=lambda *_: (), passes_zero=True)


def _of_exponentials(lower: Callable[[Node], Node], vjp: Any, **traits: Any) -> Primitive:
    """Makes the row of a step that needs its row's shift and total."""
    saves = softmax.shift_and_total
    return Primitive(vjp=vjp, lower=lower, text_inputs=(1,), saves=saves, **traits)


def _linear(
    cuda: str | None, evaluate: Callable[..., Any], vjp: Any, inputs: int = 1, **traits: Any
) -> Primitive:
    """Makes the row of a primitive whose `vjp` takes only the cotangent."""
    return Primitive(
        cuda, evaluate, lambda _, g: vjp(g), passes_zero=True, text_inputs=(inputs,), **traits
    )


def _infix(sign: str, function: Callable[[Any, Any], Any], **traits: Any) -> Primitive:
    """Makes the row of an operator that has this sign in CUDA and in a listing."""
    cuda = f"({{}} {sign} {{}})"
    return Primitive(cuda, lambda _, a, b: function(a, b), text_inputs=(2,), sign=sign, **traits)


def _integer(cuda: str, evaluate: Callable[..., Any], **traits: Any) -> Primitive:
    return Primitive(cuda, evaluate, text_words=_words(INTEGERS), is_integer=True, **traits)


def _wrapping(sign: str, function: Callable[[Any, Any], Any]) -> Primitive:
    """Makes the row of an operator on integers. C++ leaves a signed overflow undefined, so the
    arithmetic is unsigned."""
    cuda = f"{{detail}}::Native(u64({{}}) {sign} u64({{}}))"
    return _integer(cuda, lambda _, a, b, dtype: function(a, b), text_inputs=(2,), sign=sign)


# Primitives with no vjp give integers, or appear only in a derivative, in a condition, or inside
# a lowered primitive.
PRIMITIVES |= {
    # ---- Leaves.
    "array": Primitive(text_inputs=(0,)),
    "number": Primitive(text_inputs=(0,)),
    "constant": Primitive(text_inputs=(0,)),
    # ---- Arithmetic.
    "add": _infix("+", operator.add, vjp=lambda _, g: (g, g), passes_zero=True),
    "subtract": _infix("-", operator.sub, vjp=lambda _, g: (g, -g), passes_zero=True),
    "multiply": _infix("*", operator.mul, vjp=lambda n, g: (g * n.inputs[1], g * n.inputs[0])),
    "divide": _infix(
        "/", operator.truediv, vjp=lambda n, g: (g / n.inputs[1], -(g / n.inputs[1]) * n)
    ),
    "power": Primitive(
        "pow({}, {})",
        lambda _, a, b: a**b,
        _power_vjp,
        text_inputs=(2,),
        sign="**",
        is_special=True,
    ),
    "negative": _linear("(-{})", lambda _, x: -x, lambda g: (-g,)),
    "fma": Primitive("math::fma({}, {}, {})", lambda _, a, b, c: a * b + c),
    "abs": Primitive("fabs({})", lambda _, x: abs(x), _abs_vjp, text_inputs=(1,)),
    "maximum": Primitive(vjp=_maximum_vjp, lower=_larger, passes_zero=True, text_inputs=(2,)),
    # ---- Functions.
    "exp": _function("exp", lambda x, y, g: g * y),
    "log": _function("log", lambda x, y, g: g / x),
    "sqrt": _function("sqrt", lambda x, y, g: g * 0.5 / y, is_special=False),
    "tanh": _function("tanh", lambda x, y, g: g * (_sigmoid_slope(x * 2) * 4)),
    "sigmoid": _function("sigmoid", lambda x, y, g: g * _sigmoid_slope(x)),
    "softplus": _function("softplus", lambda x, y, g: g * apply("sigmoid", x)),
    "gaussian": Primitive("gaussian({})", lambda xp, x: xp.exp(x * x * -0.5), is_special=True),
    "normal_cdf": _function(
        "normal_cdf", lambda x, y, g: g * (apply("gaussian", x) * (1 / math.sqrt(2 * math.pi)))
    ),
    "sin": _function("sin", lambda x, y, g: g * apply("cos", x)),
    "cos": _function("cos", lambda x, y, g: -g * apply("sin", x)),
    "erf": _function("erf", lambda x, y, g: g * (apply("exp", -x * x) * (2 / math.sqrt(math.pi)))),
    "log1p": _function("log1p", lambda x, y, g: g / (x + 1)),
    "expm1": _function("expm1", lambda x, y, g: g * apply("exp", x)),
    "floor": _step_function("floor"),
    "rint": _step_function("rint"),
    "exp_of_negative": Primitive("exp_of_negative({})", lambda xp, x: xp.exp(x), is_special=True),
    "activate": Primitive(
        vjp=lambda n, g: (g * value_and_slope(n)[1],),
        lower=lambda n: value_and_slope(n)[0],
        text_inputs=(1, 2),
        text_words=_words(ACTIVATIONS),
        takes_number=True,
    ),
    # ---- Conditions.
    "less": _infix("<", operator.lt, is_condition=True),
    "less_equal": _infix("<=", operator.le, is_condition=True),
    "where": Primitive(
        "({} ? {} : {})",
        lambda xp, *given: xp.where(*given),
        _where_vjp,
        passes_zero=True,
        text_inputs=(3,),
    ),
    # ---- Rounding, and the path of gradients.
    "round": _linear(
        "rounded<{detail}>({})",
        lambda xp, *given: xp.rounded(*given),
        lambda g: (g,),
        text_words=_words(FLOATS),
    ),
    "stop_gradient": _linear("{}", lambda xp, x: xp.stop_gradient(x), lambda _: ()),
    # It has the value of its first input, and the gradients of the sum of both.
    "straight_through": _linear("{}", _straight_through, lambda g: (g, g), inputs=2),
    # ---- Integers.
    "integer": _integer(
        "convert<{detail}::Native>({})", lambda xp, *given: xp.as_integer(*given), text_inputs=(1,)
    ),
    "integer_add": _wrapping("+", operator.add),
    "integer_subtract": _wrapping("-", operator.sub),
    "integer_multiply": _wrapping("*", operator.mul),
    "high_word": _integer(
        "{detail}::Native(i64({}) >> 32)",
        lambda _, x, dtype: dropout.high_word(x),
        text_inputs=(1,),
    ),
    "real": _linear("real({})", lambda xp, x: xp.as_real(x), lambda _: ()),
    # ---- Rows.
    "row_sum": _linear(
        None,
        lambda xp, x: xp.reduce_rows(x, "sum"),
        lambda g: (row_total(g),),
        bind=_bind_sum,
        reducer="RowSum<{number}>",
    ),
    "row_mean": _linear(
        None,
        lambda xp, x: xp.row_mean(x),
        lambda g: (mean_share(g),),
        reducer="RowSum<{number}>",
        averages=True,
    ),
    "row_max": Primitive(
        evaluate=lambda xp, x: xp.reduce_rows(x, "amax"),
        vjp=softmax.maximum_vjp,
        text_inputs=(1,),
        reducer="RowMax<{number}>",
    ),
    # It counts its input's elements in a row.
    "row_count": Primitive(
        bind=lambda _, binding: binding.number(float(binding.count)), text_inputs=(1,), by_row=True
    ),
    "normalize": Primitive(
        evaluate=lambda xp, *given: xp.normalize(*given),
        vjp=_normalize_vjp,
        lower=_normalized,
        text_inputs=(2,),
        text_words={"rms": False, "layer": True},
        saves=lambda node: statistics(node).values(),
        takes_number=True,
    ),
    "statistics": Primitive(
        evaluate=lambda xp, *given: xp.statistics(*given),
        reducer="RowStatistics<{detail}, {number}>",
        is_record=True,
    ),
    "mean": Primitive("{}.mean", lambda _, both: both[0]),
    "rstd": Primitive("{}.rstd", lambda _, both: both[1]),
    # It lets a kernel store a value of the row in each of the row's elements.
    "each_element": Primitive("{}", by_element=True),
    # ---- Softmax. The shift has no gradient, since nothing that uses it depends on its value.
    "exponentials": Primitive(
        evaluate=softmax.exponentials,
        reducer="RowExponentials<{number}>",
        is_record=True,
        state_numbers=2,
    ),
    "shift": Primitive("{}.shift", lambda _, both: both[0]),
    "total": Primitive("{}.total", lambda _, both: both[1]),
    "softmax": _of_exponentials(
        softmax.probabilities, softmax.softmax_vjp, bind=softmax.bind_softmax
    ),
    "row_shift": _of_exponentials(
        lambda node: softmax.shift_and_total(node)[0], lambda *_: (), by_row=True
    ),
    "log_total": _of_exponentials(
        softmax.log_of_total, softmax.log_total_vjp, bind=softmax.bind_log_total, by_row=True
    ),
    "logsumexp": _of_exponentials(
        softmax.log_sum_exp, softmax.log_total_vjp, bind=softmax.bind_log_total, by_row=True
    ),
    # It takes a row's element at a column, or 0 if there is none.
    "pick": Primitive(
        evaluate=softmax.picked,
        vjp=softmax.pick_vjp,
        bind=softmax.bind_pick,
        passes_zero=True,
        text_inputs=(2,),
        integer_inputs=(1,),
        reducer="RowPick<{number}>",
    ),
    "is_picked": Primitive(
        "coord.is_column(i, {1})",
        softmax.is_picked,
        text_inputs=(2,),
        integer_inputs=(1,),
        by_element=True,
        is_condition=True,
        needs_place=True,
    ),
    # ---- Dropout. In the text, a counter has an input, whose shape it takes.
    "counter": Primitive(
        bind=lambda node, _: counter(node.detail),
        text_inputs=(1,),
        text_words={str(place): f"counter{place}" for place in range(MOST_COUNTERS)},
        needs_place=True,
    ),
    "is_kept": Primitive(
        "is_kept({}, {}, {}, {})",
        dropout.is_kept,
        text_inputs=(4,),
        integer_inputs=(1, 2, 3),
        is_condition=True,
        is_special=True,
    ),
    "is_kept_at": Primitive(
        "is_kept(moved<{detail}>({0}, {4}, {5}), {1}, {2}, {3})",
        dropout.is_kept_at,
        text_inputs=(6,),
        text_words={"1": 1, str(dropout.GROUP): dropout.GROUP},
        integer_inputs=(1, 2, 3, 4, 5),
        is_condition=True,
        is_special=True,
    ),
    # ---- Pairs of columns.
    "partner": Primitive(
        evaluate=partners,
        vjp=lambda n, g: (partner(g, n.detail),),
        passes_zero=True,
        text_inputs=(1,),
        pairs=True,
    ),
    "is_first": Primitive(
        "coord.is_first(i)",
        partial(pair_mask, with_second=False),
        text_inputs=(1,),
        pairs=True,
        is_condition=True,
    ),
    "is_paired": Primitive(
        "coord.is_paired(i)", partial(pair_mask, with_second=True), pairs=True, is_condition=True
    ),
    "rotate": Primitive(vjp=_rotate_vjp, lower=_rotated, pairs=True),
    # ---- Steps of the text that are gone once a formula is parsed and its shapes are known.
    "rope": Primitive(bind=_bind_rope, text_inputs=(3, 4)),
    "linear": Primitive(text_inputs=(2,), text_words=_words(FLOATS), by_element=True),
    "quantize": Primitive(text_inputs=(1, 2)),
    "result": Primitive(text_inputs=(1,), text_words=_words((*FLOATS, *INTEGERS, "bool"))),
}


def lowered(results: Results, keep: Collection[str] = ()) -> dict[str, Node]:
    """Replaces each primitive that can be lowered, except those in `keep`."""

    def lower(node: Node) -> Node:
        rule = node.primitive.lower
        return rule(node) if rule and node.op not in keep else node

    return rewritten(results, lower)
