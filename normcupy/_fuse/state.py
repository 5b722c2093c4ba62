"""What one trace of a fused function has found so far."""

import math
from collections.abc import Mapping
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

from normcupy._base.arguments import Symbolic, axes
from normcupy._formula.graph import (
    Node,
    apply,
    constant,
    in_order,
    number,
)
from normcupy._formula.primitives import MOST_COUNTERS
from normcupy._formula.text import check_limit
from normcupy._fuse import grad_mode
from normcupy._fuse.outside import Snapshot
from normcupy._fuse.promotion import (
    Promotion,
    TorchPromotion,
)

LARGEST_INT = 2**31  # A larger int is a constant, so that arithmetic on it is Python's own.
# This holds the function's own names for the latest call's arrays, which `explain` shows.
array_names: ContextVar[Mapping[str, str]] = ContextVar("array_names")


@dataclass
class Trace:
    promotion: Promotion
    outside: Snapshot
    axis: tuple[int, ...] | None = None  # counted from the last
    steps: int = 0
    needs_last_axis: bool = False  # whether the reduced axes must include the last
    counters: int = 0
    # The places of the arguments that JAX narrows to 32 bits, and the plain function would not.
    narrowed: set[int] = field(default_factory=set)
    products: list[Node] = field(default_factory=list)
    # The number arguments that have a range: each one's position, its name, and that range.
    ranges: list[tuple[int, str, float, float]] = field(default_factory=list)
    # The numbers that are passed at launch though they are not arguments, by their nodes.
    lifted: dict[Node, Any] = field(default_factory=dict)

    def reduce_over(self, axis: Any, ndim: int) -> None:
        given = tuple(range(ndim)) if axis is None else axes(axis)
        if not given or not all(-ndim <= each < ndim for each in given):
            raise ValueError(f"axis {axis} is out of range for a value with {ndim} axes")
        found = tuple(sorted({each % ndim - ndim for each in given}))
        if len(found) < len(given):
            raise ValueError(f"axis {axis} names an axis twice; name each once")
        if self.axis not in (None, found):
            raise ValueError(
                f"this reduces over the axes {found}, and an earlier step over {self.axis}; all of "
                "a formula's norms and sums must use the same, so split it in two"
            )
        self.axis = found

    def is_without_gradient(self) -> bool:
        """Whether the function has turned off torch's grad mode."""
        may_change = self.outside.uses_autograd or not self.outside.is_complete
        if not (may_change and isinstance(self.promotion, TorchPromotion)):
            return False
        return grad_mode.is_turned_off(self.promotion)

    def require_between(self, name: str, value: Any, low: float, high: float = math.inf) -> None:
        """Has each call check a number argument's range."""
        if isinstance(value, Symbolic) and value.node.op == "number":
            self.ranges.append((value.node.detail, name, low, high))

    def node_of(self, value: Any) -> Node:
        """Gives a number's node. One that may change is passed at launch, so that a new value
        compiles nothing."""
        is_negative_zero = not value and math.copysign(1, value) < 0
        if isinstance(value, bool) or is_negative_zero or not self.outside.may_change(value):
            return constant(float(value))
        return self.at_launch(value)

    def at_launch(self, value: Any) -> Node:
        self.lifted[node := number(("lifted", float(value).hex()))] = value
        return node

    def new_counter(self, like: Node) -> Node:
        self.counters += 1
        check_limit(self.counters, MOST_COUNTERS, "dropouts")
        return apply("counter", like, detail=f"counter{self.counters - 1}")

    def largest(self, node: Node) -> float:
        """Gives a bound on the magnitude of each step of arithmetic on Python ints."""
        sizes: dict[Node, float] = {}
        for each in in_order([node]):
            inputs = [sizes[n] for n in each.inputs]
            if each.op == "number":
                sizes[each] = abs(self.lifted.get(each, LARGEST_INT))
            elif each.op == "constant":
                sizes[each] = abs(each.detail)
            else:
                sizes[each] = math.prod(inputs) if each.op == "multiply" else sum(inputs)
        return max(sizes.values())
