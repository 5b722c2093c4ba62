"""The one table of what a node can do: how each is printed, evaluated and differentiated."""

from collections.abc import Callable, Collection
from typing import Any, NamedTuple, Protocol

from normcupy._formula.activations import value_and_slope
from normcupy._formula.graph import Node, Results, fma, rewritten, row_mean, statistics, where


class Library(Protocol):
    """What evaluating needs of an array library, beyond its operators. It knows a row's axes.

    For a formula with a norm it also needs `normalize(x, eps, centered)`, or if that is lowered,
    `row_mean(x)` and `statistics(x, eps, centered)`, which gives the mean and rstd.
    """

    def where(self, condition: Any, a: Any, b: Any) -> Any: ...
    def exp(self, x: Any) -> Any: ...
    def sigmoid(self, x: Any) -> Any: ...
    def normal_cdf(self, x: Any) -> Any: ...
    def rounded(self, x: Any, dtype: str) -> Any: ...


class Primitive(NamedTuple):
    # A format of the inputs' expressions. Each kernel prints roundings and reductions its own way.
    cuda: str | None = None
    # Takes a `Library`, the inputs' values and the node's detail if it has one.
    evaluate: Callable[..., Any] | None = None
    # Takes the node and its cotangent. Gives the cotangents of the first inputs; None is zero.
    vjp: Callable[[Node, Node], tuple[Node | None, ...]] | None = None
    # A node with the same value, for a primitive that exists for the sake of its vjp.
    lower: Callable[[Node], Node] | None = None


def _normalized(node: Node) -> Node:
    x, found = node.inputs[0], statistics(node)
    return (x - found["mean"] if node.detail else x) * found["rstd"]


def _normalize_vjp(x_hat: Node, g: Node) -> tuple[Node]:
    along = row_mean(g * x_hat)
    correction = fma(x_hat, along, row_mean(g)) if x_hat.detail else x_hat * along
    return (statistics(x_hat)["rstd"] * (g - correction),)


def _where_vjp(node: Node, g: Node) -> tuple[Node | None, ...]:
    return None, where(node.inputs[0], g, 0), where(node.inputs[0], 0, g)


# Those with no vjp appear only in a derivative, in a condition, or inside a lowered primitive.
PRIMITIVES = {
    "add": Primitive("({} + {})", lambda _, a, b: a + b, lambda _, g: (g, g)),
    "multiply": Primitive(
        "({} * {})", lambda _, a, b: a * b, lambda n, g: (g * n.inputs[1], g * n.inputs[0])
    ),
    "where": Primitive("({} ? {} : {})", lambda xp, *given: xp.where(*given), _where_vjp),
    "round": Primitive(None, lambda xp, x, dtype: xp.rounded(x, dtype), lambda _, g: (g,)),
    "activate": Primitive(
        vjp=lambda n, g: (g * value_and_slope(n)[1],), lower=lambda n: value_and_slope(n)[0]
    ),
    "normalize": Primitive(
        evaluate=lambda xp, *given: xp.normalize(*given), vjp=_normalize_vjp, lower=_normalized
    ),
    "subtract": Primitive("({} - {})", lambda _, a, b: a - b),
    "negative": Primitive("(-{})", lambda _, x: -x),
    "fma": Primitive("math::fma({}, {}, {})", lambda _, a, b, c: a * b + c),
    "abs": Primitive("fabs({})", lambda _, x: abs(x)),
    "less": Primitive("({} < {})", lambda _, a, b: a < b),
    "less_equal": Primitive("({} <= {})", lambda _, a, b: a <= b),
    "sigmoid": Primitive("sigmoid({})", lambda xp, x: xp.sigmoid(x)),
    "gaussian": Primitive("gaussian({})", lambda xp, x: xp.exp(x * x * -0.5)),
    "normal_cdf": Primitive("normal_cdf({})", lambda xp, x: xp.normal_cdf(x)),
    "row_mean": Primitive(None, lambda xp, x: xp.row_mean(x)),
    "statistics": Primitive(None, lambda xp, *given: xp.statistics(*given)),
    "mean": Primitive("{}.mean", lambda _, both: both[0]),
    "rstd": Primitive("{}.rstd", lambda _, both: both[1]),
}


def lowered(results: Results, keep: Collection[str] = ()) -> dict[str, Node]:
    """With each primitive that can be lowered replaced, but for those to `keep`."""

    def lower(node: Node) -> Node:
        rule = PRIMITIVES[node.op].lower if node.inputs and node.op not in keep else None
        return rule(node) if rule else node

    return rewritten(results, lower)
