"""The values that a fused function sees while it is traced."""

import math
import numbers
import sys
from dataclasses import dataclass, field
from typing import Any, NoReturn

from normcupy._arguments import Symbolic, axes, float_dtype
from normcupy._dtypes import NUMPY_DTYPES, arithmetic_dtype, dtype_name
from normcupy._formula.graph import Node, Varies, apply, constant, rounded, where
from normcupy._formula.text import CONDITIONS, MOST_STEPS, check_limit

_LARGEST_PRODUCT = 16  # a whole power up to this is multiplied out


@dataclass
class Trace:
    dtype: Any  # of the first float array, as its framework has it
    axis: tuple[int, ...] | None = None  # counted from the last
    steps: int = 0
    needs_last_axis: bool = False  # among those that it reduces
    # The positions of the float arguments that must not be negative, and what each is.
    non_negative: dict[int, str] = field(default_factory=dict)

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


def _refusal(what: str, advice: str) -> Any:
    def refuse(*_: Any, **__: Any) -> NoReturn:
        raise TypeError(f"a formula cannot {what}; {advice}")

    return refuse


def _binary(op: str, reflected: bool = False) -> Any:
    def method(self: "Symbol", other: Any) -> "Symbol":
        operands = (other, self) if reflected else (self, other)
        return self.step(apply(op, *map(self.value_of, operands)), self, other)

    return method


class Symbol(Symbolic):
    """Stands for an array, a float argument, or a value computed from them.

    `promoted` names the dtype that it would have outside a formula; numbers and masks have none.
    `stored` names the dtype that it has as a result, if the step that made it set one.
    """

    def __init__(
        self, trace: Trace, node: Node, ndim: int, promoted: str | None, stored: str | None = None
    ) -> None:
        trace.steps += 1
        check_limit(trace.steps, 16 * MOST_STEPS, "steps, counting unused ones")
        self.trace, self.node, self.ndim = trace, node, ndim
        self.promoted, self.stored = promoted, stored

    def __repr__(self) -> str:
        return f"<a formula's value, with {self.ndim} axes>"

    @property
    def dtype(self) -> Any:
        name = self.promoted or dtype_name(self.trace.dtype)
        is_torch = type(self.trace.dtype).__module__ == "torch"
        return getattr(sys.modules["torch"], name) if is_torch else NUMPY_DTYPES[name]

    def step(self, node: Node, *operands: Any, stored: str | None = None) -> "Symbol":
        symbols = [each for each in operands or (self,) if isinstance(each, Symbol)]
        dtypes = {each.promoted for each in symbols if each.promoted}
        promoted = arithmetic_dtype(*dtypes) if len(dtypes) > 1 else next(iter(dtypes), None)
        promoted = None if node.op in CONDITIONS else stored or promoted
        ndim = max(each.ndim for each in (self, *symbols))
        return Symbol(self.trace, node, ndim, promoted, stored)

    def value_of(self, operand: Any) -> Node:
        """A comparison counts as 0 or 1."""
        if isinstance(operand, Quantized):
            raise TypeError("a formula cannot compute with what it has quantised; return that")
        if isinstance(operand, Symbol) and operand.trace is self.trace:
            node = operand.node
            return where(node, 1, 0) if node.op in CONDITIONS else node
        if isinstance(operand, numbers.Real):
            return constant(float(operand))
        raise TypeError(
            f"a formula cannot use a {type(operand).__name__} from outside; pass it as an argument"
        )

    def choose(self, condition: Any, a: Any, b: Any) -> "Symbol":
        """a where the condition is not 0, as in NumPy."""
        test, first, second = map(self.value_of, (condition, a, b))
        if test.op == "where" and test.inputs[1:] == (constant(1), constant(0)):
            node = where(test.inputs[0], first, second)
        else:
            node = where(apply("abs", test) <= 0, second, first)
        chosen = self.step(node, a, b)
        chosen.ndim = max(chosen.ndim, getattr(condition, "ndim", 0))
        return chosen

    __add__, __radd__ = _binary("add"), _binary("add", True)
    __sub__, __rsub__ = _binary("subtract"), _binary("subtract", True)
    __mul__, __rmul__ = _binary("multiply"), _binary("multiply", True)
    __truediv__, __rtruediv__ = _binary("divide"), _binary("divide", True)
    __lt__, __gt__ = _binary("less"), _binary("less", True)
    __le__, __ge__ = _binary("less_equal"), _binary("less_equal", True)

    def __eq__(self, other: object) -> Any:
        return (self <= other) & (self >= other)

    def __ne__(self, other: object) -> Any:
        return ~(self == other)

    def __and__(self, other: Any) -> "Symbol":
        return self.choose(self, self.choose(other, 1, 0), 0)

    def __or__(self, other: Any) -> "Symbol":
        return self.choose(self, 1, self.choose(other, 1, 0))

    __rand__, __ror__ = __and__, __or__

    def __invert__(self) -> "Symbol":
        return self.choose(self, 0, 1)

    def unary(self, op: str, detail: Any = None) -> "Symbol":
        return self.step(apply(op, self.value_of(self), detail=detail))

    def __neg__(self) -> "Symbol":
        return self.unary("negative")

    def __pos__(self) -> "Symbol":
        return self

    def __abs__(self) -> "Symbol":
        return self.unary("abs")

    def __pow__(self, exponent: Any) -> Any:
        power = self.value_of(exponent)
        if power.varies != Varies.NEVER:
            raise TypeError("a formula's exponent must be a number; use exp and log for an array")
        if power.op == "constant" and power.detail == 0.5:
            return self.unary("sqrt")
        if power.op == "constant" and power.detail in range(1, _LARGEST_PRODUCT + 1):
            half, is_odd = divmod(int(power.detail), 2)
            if not half:
                return self.step(self.value_of(self))
            square = (self * self) ** half
            return square * self if is_odd else square
        return self.step(apply("power", self.value_of(self), power))

    def __rpow__(self, base: Any) -> "Symbol":
        if not isinstance(base, numbers.Real) or not float(base) > 0:
            raise TypeError("in a formula, the base of an array's power must be a positive number")
        return self.step(apply("exp", self.value_of(self) * math.log(base)))

    def astype(self, dtype: Any) -> "Symbol":
        """Rounds to a dtype. The gradient passes through unchanged."""
        name = float_dtype(dtype)
        if name is None:
            raise TypeError("dtype is None; name the dtype to round to")
        return self.step(rounded(self.value_of(self), name), stored=name)

    def detach(self) -> "Symbol":
        return self.step(apply("stop_gradient", self.value_of(self)), stored=self.stored)

    def _reduced(self, op: str, axis: Any, keepdims: bool) -> "Symbol":
        if not keepdims or self.node.varies == Varies.NEVER:
            raise ValueError("a formula's sums and means take an array, and need keepdims=True")
        self.trace.reduce_over(axis, self.ndim)
        return self.unary(op)

    def sum(self, axis: Any = None, *, keepdims: bool = False) -> "Symbol":
        return self._reduced("row_sum", axis, keepdims)

    def mean(self, axis: Any = None, *, keepdims: bool = False) -> "Symbol":
        return self._reduced("row_mean", axis, keepdims)

    __hash__ = __array_ufunc__ = None  # type: ignore[assignment]
    __bool__ = _refusal("branch on an array or a float argument", "use nc.math.where")
    __getitem__ = __setitem__ = __iter__ = __len__ = _refusal("index", "index before the call")
    __matmul__ = __rmatmul__ = _refusal("multiply matrices", "do that before or after the call")
    __array__ = __float__ = __index__ = _refusal("call another library", "use nc.math")


class Quantized(Symbol):
    """The values or the scales of a `quantize` node. They can only be returned."""

    def __init__(self, y: Symbol, node: Node, *, is_scale: bool) -> None:
        super().__init__(y.trace, node, y.ndim, None)
        self.is_scale = is_scale
