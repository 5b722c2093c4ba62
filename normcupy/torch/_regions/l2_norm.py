"""`functional.normalize`, times a number and a weight, plus a bias: the video VAEs' RMSNorm."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from torch.fx import Node

from normcupy import math
from normcupy._fuse.function import fuse
from normcupy._ops.shapes import broadcasts
from normcupy.torch._regions import layout
from normcupy.torch._regions.nodes import either_way, is_number, parse, plus_number, uncast
from normcupy.torch._regions.region import ROUNDS_ON_THE_WAY, Dtypes, Pattern, rounds_only_to

_EPS_RANGE = (1e-18, 1e18)  # its square is a normal float32


@fuse
def _l2_norm(x: Any, weight: Any, bias: Any, eps: float, scale: float, options: Any) -> Any:
    axis, rounds, dtype = options
    y = x * math.rsqrt(math.maximum((x * x).sum(axis, keepdims=True), eps * eps))
    y = (y.astype(x.dtype) if rounds else y) * scale * weight
    return (y if bias is None else y + bias).astype(dtype)


@dataclass(frozen=True)
class _L2Norm:
    axis: int
    eps: float
    scale: float

    def describe(self, dtypes: Dtypes) -> str:
        return f"l2_norm(axis={self.axis}) with its weight"

    def prepare(self, dtypes: Dtypes, *operands: Any) -> Callable[..., Any] | str:
        x, weight, bias = operands
        if not rounds_only_to(dtypes, x.dtype):
            return ROUNDS_ON_THE_WAY
        fits = [each is None or broadcasts(each.shape, x.shape) for each in (weight, bias)]
        if not -x.ndim <= self.axis < x.ndim or not all(fits):
            return "its operands' shapes are not those of a norm"
        if (order := layout.common_order(x, x.ndim, (weight, bias))) is None:
            return layout.MIXED_LAYOUTS
        there, back = layout.there_and_back(order)
        rounds = x.dtype != dtypes.result and x.dtype in dtypes.roundings
        options = order.index(self.axis % x.ndim) - x.ndim, rounds, dtypes.result

        def run(x: Any, weight: Any, bias: Any, *_: Any) -> Any:
            x, weight, bias = (layout.permuted(each, there) for each in (x, weight, bias))
            y = _l2_norm(x, weight, bias, self.eps, self.scale, options)
            return y.permute(back) if back else y

        return run


def _weighted(node: Any) -> Iterator[tuple[_L2Norm, Node, Node]]:
    for scaled, weight in either_way(uncast(node), "mul"):
        for normalized, scale in (*either_way(scaled, "mul"), (scaled, 1)):
            arguments = parse(uncast(normalized), "normalize")
            if arguments and is_number(scale) and isinstance(weight, Node):
                x, power, axis, eps = arguments
                in_range = is_number(eps) and _EPS_RANGE[0] <= eps <= _EPS_RANGE[1]
                if power == 2 and type(axis) is int and in_range:
                    yield _L2Norm(axis, float(eps), float(scale)), uncast(x), uncast(weight)


def patterns(root: Node) -> Iterator[Pattern]:
    """The larger come first."""

    def pattern(norm: _L2Norm, *tensors: Any) -> Pattern:
        return Pattern(lambda _: norm, tensors)

    for weighted, bias in either_way(uncast(root), "add"):
        for found in _weighted(weighted) if isinstance(bias, Node) else ():
            yield pattern(*found, uncast(bias))
    weighted, offset = plus_number(uncast(root))  # a norm with no bias adds 0.0
    for found in () if offset else _weighted(weighted):
        yield pattern(*found, None)
