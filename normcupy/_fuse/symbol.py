"""The values that a fused function sees while it is traced.

A symbol acts as the array or number that it stands for would, or it raises.
"""

import contextlib
import math
import numbers
import sys
from collections.abc import Callable
from typing import Any, NoReturn

import numpy as np

from normcupy._base.arguments import Symbolic, float_dtype, refuse_range
from normcupy._base.dtypes import FLOATS, INTEGERS, ITEMSIZE, NUMPY_DTYPES, SIGNED, dtype_name
from normcupy._formula.functions import centered, relu, rsqrt
from normcupy._formula.graph import (
    ONE,
    Node,
    apply,
    constant,
    in_order,
    rounded,
    row_mean,
    where,
)
from normcupy._formula.integer_sums import sum_of_integers, whole_sum
from normcupy._formula.products import check_products
from normcupy._formula.text import MOST_STEPS, check_limit
from normcupy._fuse.paths import EXPAND, KEY_WORD, SCALAR, last_step, with_step
from normcupy._fuse.promotion import (
    Form,
    JaxPromotion,
    Promotion,
    TorchPromotion,
    Type,
    number_type,
)
from normcupy._fuse.state import Trace

_LARGEST_PRODUCT = 16  # A whole power up to this is multiplied out.
_LARGEST_EXACT = 2**53  # Numbers are passed as float64.
_ZERO = constant(0)
NO_SECOND_REDUCTION = (
    "a formula cannot pass a value that lost its axes to a reduction or a named op; return it first"
)
NO_CLASS_TESTS = "a formula cannot test an array's class; test `is None`, or its ndim"


def _refusal(what: str, advice: str) -> Any:
    def refuse(*_: Any, **__: Any) -> NoReturn:
        raise TypeError(f"a formula cannot {what}; {advice}")

    return refuse


def _operators(method: Callable[["Symbol", Any, Any], "Symbol"]) -> tuple[Any, Any, Any]:
    """Makes an operator, its reflection, and its form that works in place."""
    return (
        lambda self, other: method(self, self, other),
        lambda self, other: method(self, other, self),
        lambda self, other: self._update(method(self, self, other)),
    )


class Symbol(Symbolic):
    """Stands for an array, a number argument, or a value computed from them.

    `type` is the one that it would have outside a formula. The node of an array of integers is an
    integer step. Every other node is real, or a condition.
    """

    refusal = ""  # A subclass that takes no part in arithmetic says what it is, and what to do.

    def __init__(self, trace: Trace, node: Node, type: Type, *sources: Any) -> None:
        trace.steps += 1
        check_limit(trace.steps, 16 * MOST_STEPS, "steps, counting unused ones")
        if trace.products:
            check_products([*trace.products, node])
        self.trace, self.node, self.type = trace, node, type
        # The reduced axes that it has lost, counted from the last. Its node still has them.
        self.dropped: tuple[int, ...] = ()
        self.is_shared = False  # whether its memory would be an argument's, or another value's
        self.needs_float64: bool = (type.form, type.dtype) == (Form.ARRAY, "float64") or any(
            each.needs_float64 for each in sources if isinstance(each, Symbol)
        )

    def __repr__(self) -> str:
        if not self.type.is_array:
            raise TypeError("a number that is passed at launch has no text")
        return f"<a formula's value, with {self.ndim} axes>"

    @property  # type: ignore[misc]
    def __class__(self) -> Any:
        """`isinstance` asks for this before it answers False, as it would for an array's class."""
        frame = sys._getframe(1)
        if frame.f_back and frame.f_globals.get("__name__", "").startswith(("torch", "jax")):
            frame = frame.f_back
        if (frame.f_code, frame.f_lineno) in self.trace.outside.array_tests and self.type.is_array:
            raise TypeError(NO_CLASS_TESTS)
        self.trace.is_without_gradient()  # It refuses `Function.apply`, which asks this.
        return type(self)

    @property
    def ndim(self) -> int:
        return self.type.ndim

    @property
    def dtype(self) -> Any:
        if self.type.form == Form.NUMBER:
            raise TypeError("a Python number has no dtype")
        promotion = self.trace.promotion if self.type.is_array else Promotion()
        return promotion.native(self.type.dtype)

    def made(self, node: Node, type: Type, *operands: Any) -> "Symbol":
        """Makes a value that is computed from this one and the operands."""
        if type.is_array and type.category == 2 and self.trace.is_without_gradient():
            node = apply("stop_gradient", node)
        symbols = [each for each in (self, *operands) if isinstance(each, Symbol)]
        if dropped := _lost_axes(symbols):
            others = [each.node for each in symbols if each.ndim and not each.dropped]
            node = _in_rows(node, others, dropped)
        made = Symbol(self.trace, node, type, self, *operands)
        made.dropped = dropped
        return made

    def reduce_over(self, axis: Any) -> None:
        if self.dropped:
            raise TypeError(NO_SECOND_REDUCTION)
        self.trace.reduce_over(axis, self.ndim)

    def without_reduced_axes(self) -> "Symbol":
        """Drops the reduced axes from a value that has length 1 along them."""
        assert self.trace.axis
        fewer = self.made(self.node, self.type._replace(ndim=self.ndim - len(self.trace.axis)))
        fewer.dropped = self.trace.axis
        return fewer

    def with_reduced_axes(self) -> "Symbol":
        """Takes this value, which lacks the reduced axes, to have one element for each row."""
        assert self.trace.axis
        if self.dropped:
            return self
        lined_up = self.made(_in_rows(self.node, [self.node], self.trace.axis), self.type)
        lined_up.dropped = self.trace.axis
        return lined_up

    # ---- Operands, which are symbols or numbers.

    def type_of(self, operand: Any) -> Type:
        if isinstance(operand, Symbol) and operand.trace is self.trace:
            if operand.refusal:
                raise TypeError(f"a formula cannot compute with {operand.refusal}")
            return operand.type
        if found := number_type(float(operand) if _is_other_real(operand) else operand):
            return found
        raise TypeError(
            f"a formula cannot use a {type(operand).__name__} from outside; pass it as an argument"
        )

    def common_type(self, *operands: Any) -> Type:
        return self.trace.promotion.common([*map(self.type_of, operands)])

    def value_of(self, operand: Any) -> Node:
        """Gives the operand as a real. A comparison counts as 0 or 1."""
        self.type_of(operand)
        if not isinstance(operand, Symbol):
            return self.trace.node_of(operand)
        if operand.node.primitive.is_integer:
            return apply("real", operand.node)
        return where(operand.node, 1, 0) if operand.node.primitive.is_condition else operand.node

    def integer_of(self, operand: Any, dtype: str) -> Node:
        if not isinstance(operand, Symbol) and abs(int(operand)) > _LARGEST_EXACT:
            raise ValueError(f"a formula's ints cannot exceed 2**53; pass {operand} in an array")
        is_number = isinstance(operand, Symbol) and not operand.type.is_array
        if is_number and self.trace.largest(operand.node) >= _LARGEST_EXACT:
            raise TypeError("an int that may exceed 2**53 cannot be worked out at launch")
        if not isinstance(operand, Symbol) or not operand.node.primitive.is_integer:
            return apply("integer", self.value_of(operand), detail=dtype)
        node = operand.node
        return node if node.detail == dtype else apply("integer", node, detail=dtype)

    def _condition(self, operand: Any) -> tuple[Node, bool]:
        """Gives a condition for the operand, and a flag. The condition holds where the operand is
        true if the flag is set, and otherwise where it is false."""
        test = self.value_of(operand)
        if test.op == "where" and test.inputs[1:] == (ONE, _ZERO):
            return test.inputs[0], True
        return apply("abs", test) <= 0, False

    def _select(self, condition: Any, a: Node, b: Node) -> Node:
        test, is_direct = self._condition(condition)
        return where(test, a, b) if is_direct else where(test, b, a)

    def choose(self, condition: Any, a: Any, b: Any) -> "Symbol":
        """Gives a where the condition is not 0 and b elsewhere, as in NumPy. Two Python numbers
        give float32, or the dtype of a condition that is a float array."""
        own, type = self.type_of(condition), self.common_type(a, b)
        if own.form != Form.NUMBER and type.form == Form.NUMBER:
            type = Type(own.dtype if own.dtype in FLOATS else "float32", own.form)
        elif own.is_array and not type.is_array:
            type = Type(self.trace.promotion.held(type.dtype))
        type = type._replace(ndim=max(type.ndim, own.ndim))
        if type.is_array and type.dtype in INTEGERS:
            flag = apply("integer", self._select(condition, ONE, _ZERO), detail=type.dtype)
            first, second = (self.integer_of(each, type.dtype) for each in (a, b))
            node = apply("integer_subtract", first, second, detail=type.dtype)
            node = apply("integer_multiply", node, flag, detail=type.dtype)
            node = apply("integer_add", node, second, detail=type.dtype)
        else:
            node = self._select(condition, self.value_of(a), self.value_of(b))
        return self.made(node, type, condition, a, b)

    # ---- Arithmetic.

    def _arithmetic(self, op: str, a: Any, b: Any) -> "Symbol":
        type = self.common_type(a, b)
        if type.dtype == "bool" and type.form == Form.NUMBER:
            type = type._replace(dtype="int64")
        elif type.dtype == "bool" and op == "subtract":  # No framework subtracts bools.
            type = type._replace(dtype="int8")
        if type.dtype == "bool":
            return self._or(a, b) if op == "add" else self._and(a, b)
        if type.dtype in FLOATS:
            return self.made(apply(op, self.value_of(a), self.value_of(b)), type, a, b)
        if type.is_array:
            operands = (self.integer_of(each, type.dtype) for each in (a, b))
            return self.made(apply(f"integer_{op}", *operands, detail=type.dtype), type, a, b)
        if type.form == Form.SCALAR:
            raise TypeError("NumPy's integers wrap around, so they cannot be passed at launch")
        # Adding 0 turns -0.0 into 0, since an int has no signed zero.
        return self.made(apply(op, self.value_of(a), self.value_of(b)) + 0, type, a, b)

    def _divide(self, a: Any, b: Any) -> "Symbol":
        type = self.trace.promotion.inexact(self.common_type(a, b))
        if not self.type_of(a).is_array:  # torch multiplies a number by the reciprocal.
            type = self.trace.promotion.widened(type)
        return self.made(self.value_of(a) / self.value_of(b), type, a, b)

    def _power(self, base: Any, exponent: Any) -> "Symbol":
        type, is_known = self.common_type(base, exponent), not isinstance(exponent, Symbol)
        type = self.trace.promotion.widened(type)
        is_product = is_known and 1 <= exponent <= _LARGEST_PRODUCT and exponent == int(exponent)
        if is_product and type.dtype != "bool" and (type.category == 2 or base.type.category):
            return base._converted(type)._multiplied(int(exponent))
        if type.dtype not in FLOATS:
            raise TypeError(
                f"a formula raises integers only to the powers 1 to {_LARGEST_PRODUCT}, and bools "
                "to none; make the base or the exponent a float"
            )
        x = self.value_of(base)
        if is_known and exponent == 0.5:
            node = apply("sqrt", x)
            if isinstance(self.trace.promotion, JaxPromotion):  # Only JAX does not take the root.
                node = where(x <= -math.inf, math.inf, node + 0)
        elif is_known and exponent == -0.5 and isinstance(self.trace.promotion, TorchPromotion):
            # torch's value is rsqrt's, which differs at -0 and -inf, and its slope is the power's.
            root = apply("stop_gradient", rsqrt(x))
            node = apply("straight_through", root, apply("power", x, constant(-0.5)))
        elif x.op == "constant" and 0 < x.detail < math.inf and x.detail != 1 and type.is_array:
            node = apply("exp", self.value_of(exponent) * math.log(x.detail))
        else:
            node = apply("power", x, self.value_of(exponent))
        return self.made(node, type, base, exponent)

    def _converted(self, type: Type) -> "Symbol":
        """Gives the same value another type, with no rounding."""
        is_integer = type.is_array and type.dtype in INTEGERS
        return self.made(
            self.integer_of(self, type.dtype) if is_integer else self.value_of(self), type
        )

    def _multiplied(self, times: int) -> "Symbol":
        half, is_odd = divmod(times, 2)
        if not half:
            return self
        square = (self * self)._multiplied(half)
        return square * self if is_odd else square

    __add__, __radd__, __iadd__ = _operators(lambda self, a, b: self._arithmetic("add", a, b))
    __sub__, __rsub__, __isub__ = _operators(lambda self, a, b: self._arithmetic("subtract", a, b))
    __mul__, __rmul__, __imul__ = _operators(lambda self, a, b: self._arithmetic("multiply", a, b))
    __truediv__, __rtruediv__, __itruediv__ = _operators(_divide)
    __pow__, __rpow__, __ipow__ = _operators(_power)

    def _update(self, new: "Symbol") -> "Symbol":
        """Updates this value in place. Other names for it see the update, and it keeps its
        dtype."""
        if not (self.type.is_array and self.trace.promotion.has_updates_in_place):
            return new
        if self.is_shared or not self.ndim:  # NumPy makes a scalar of a result with no axes.
            raise TypeError(
                "a formula cannot update in place an argument, a value with no axes, or one that "
                "stop_gradient shares; write `a = a + b` for `a += b`, and use out= to overwrite"
            )
        if new.ndim > self.ndim or new.type.category > self.type.category:
            raise TypeError(
                f"an update in place cannot put {new.type.dtype} with {new.ndim} axes into "
                f"{self.type.dtype} with {self.ndim}; write `a = a + b` for `a += b`"
            )
        if new.dropped != self.dropped:
            raise TypeError("a formula cannot add a row's value in place; write `a = a + b`")
        node = new._converted(self.type).node
        if self.type.category == 2 and self.trace.is_without_gradient():
            node = apply("straight_through", node, self.node)
        self.node, self.needs_float64 = node, new.needs_float64
        return self

    def unary(self, op: str, detail: Any = None) -> "Symbol":
        """Applies a function whose values are floats. An array of bools gives float32."""
        is_mask = self.type.form != Form.NUMBER and self.type.dtype == "bool"
        type = self.type._replace(dtype="float32") if is_mask else self.type
        node = apply(op, self.value_of(self), detail=detail)
        return self.made(node, self.trace.promotion.inexact(type))

    def __neg__(self) -> "Symbol":
        return self.unary("negative") if self.type.dtype in FLOATS else False - self

    def __pos__(self) -> "Symbol":
        if self.type.form == Form.NUMBER:
            return self * 1
        return (
            self if isinstance(self.trace.promotion, TorchPromotion) else self._converted(self.type)
        )

    def magnitude(self) -> "Symbol":
        """Gives the absolute value, whose slope is 0 at 0 and at NaN."""
        if self.type.dtype in FLOATS:
            return self.unary("abs")
        return self.choose(self < 0, -self, self) if self.type.category else self & self

    def __abs__(self) -> "Symbol":
        if self.type.dtype in FLOATS and isinstance(self.trace.promotion, JaxPromotion):
            x = self.value_of(self)  # JAX's slope is 1 at 0, and -1 at NaN.
            return self.made(where(x >= _ZERO, x + 0, -x), self.type)
        return self.magnitude()

    # ---- Comparisons and logic.

    def _compared(self, operand: Any, dtype: str) -> Node:
        """Gives the operand in the dtype that it is compared in. So a float16's 0.1 equals 0.1."""
        node, own = self.value_of(operand), self.type_of(operand).dtype
        is_exact = own in ("bool", dtype) or (own in FLOATS and ITEMSIZE[own] < ITEMSIZE[dtype])
        if is_exact or dtype == "float64":
            return node
        if node.op != "constant":
            return rounded(node, dtype)
        with np.errstate(over="ignore"):
            return constant(float(np.array(node.detail).astype(NUMPY_DTYPES[dtype])))

    def compare(self, op: str, a: Any, b: Any, *, wraps: bool = False) -> "Symbol":
        """Compares two operands. With `wraps`, integers are converted to their common dtype,
        whether or not they fit."""
        type, types = self.common_type(a, b), (self.type_of(a), self.type_of(b))
        dtypes = [each.dtype for each in types]
        has_integers = any(each.is_array and each.category == 1 for each in types)
        is_whole = has_integers and not any(each in FLOATS for each in dtypes)
        if type.dtype in FLOATS and (wraps or not is_whole):
            node = apply(op, *(self._compared(each, type.dtype) for each in (a, b)))
        elif not is_whole:
            node = apply(op, self.value_of(a), self.value_of(b))
        else:
            widest = "uint64" if "uint64" in dtypes else "int64"
            is_own = wraps or (dtypes[0] == dtypes[1] and type.dtype == dtypes[0])
            dtype = type.dtype if is_own else widest
            node = apply(op, *(self.integer_of(each, dtype) for each in (a, b)))
            for each, own, answer in zip((a, b), dtypes, (ONE, _ZERO), strict=True):
                if not is_own and dtype == "uint64" and own in SIGNED:
                    node = where(self.value_of(each) < 0, answer, where(node, 1, 0)) > 0
        form = Form.ARRAY if type.is_array else type.form
        result = self.made(node, Type("bool", form, type.ndim), a, b)
        result.needs_float64 |= (type.form, type.dtype) == (Form.ARRAY, "float64")
        return result

    def _ordered(self, op: str, a: Any, b: Any) -> "Symbol":
        return self.compare(op, a, b, wraps=not self.trace.promotion.compares_integers_exactly)

    def __lt__(self, other: Any) -> "Symbol":
        return self._ordered("less", self, other)

    def __gt__(self, other: Any) -> "Symbol":
        return self._ordered("less", other, self)

    def __le__(self, other: Any) -> "Symbol":
        return self._ordered("less_equal", self, other)

    def __ge__(self, other: Any) -> "Symbol":
        return self._ordered("less_equal", other, self)

    def __eq__(self, other: object) -> Any:
        return (self <= other) & (self >= other)

    def __ne__(self, other: object) -> Any:
        return (self == other)._not()

    def _logical(self, a: Any, b: Any, if_true: Node, if_false: Node) -> "Symbol":
        type = self.common_type(a, b)
        if type.dtype != "bool":
            raise TypeError(
                f"a formula's & | ^ ~ take bools, not {type.dtype}; compare with 0 first"
            )
        return self.made(self._select(a, if_true, if_false), type, a, b)

    def _and(self, a: Any, b: Any) -> "Symbol":
        return self._logical(a, b, self.value_of(b), _ZERO)

    def _or(self, a: Any, b: Any) -> "Symbol":
        return self._logical(a, b, ONE, self.value_of(b))

    def _xor(self, a: Any, b: Any) -> "Symbol":
        return self._logical(a, b, self._select(b, _ZERO, ONE), self.value_of(b))

    def _not(self) -> "Symbol":
        return self._logical(self, self, _ZERO, ONE)

    __and__, __rand__, __iand__ = _operators(_and)
    __or__, __ror__, __ior__ = _operators(_or)
    __xor__, __rxor__, __ixor__ = _operators(_xor)

    def __invert__(self) -> "Symbol":
        if self.type.form == Form.NUMBER:
            raise TypeError("~ on a Python number is not `not`, so it cannot be passed at launch")
        return self._not()

    # ---- Methods.

    def astype(self, dtype: Any) -> "Symbol":
        """Converts to a dtype. Between floats, the gradient passes through unchanged."""
        name = self.trace.promotion.held(_any_dtype(dtype))
        type = Type(name, Form.ARRAY if self.type.is_array else Form.SCALAR, self.ndim)
        if name in FLOATS:
            return self.made(rounded(self.value_of(self), name), type)
        if name == "bool":
            return self.made(self._select(self, ONE, _ZERO), type)
        if self.type.dtype in FLOATS or not type.is_array:
            raise TypeError(f"a formula cannot convert a float to {name}; do that after the call")
        return self._converted(type)

    def stored_like(self, other: "Symbol") -> "Symbol":
        """Gives this value with another's dtype. Unlike `astype`, it leaves rounding to the
        store."""
        is_float = other.type.is_array and other.type.dtype in FLOATS
        return self._converted(self.type._replace(dtype=other.type.dtype)) if is_float else self

    def detach(self) -> "Symbol":
        node = apply("stop_gradient", self.value_of(self)) if self.type.category == 2 else self.node
        stopped = self.made(node, self.type)
        if isinstance(self.trace.promotion, TorchPromotion):  # The other frameworks copy.
            self.is_shared = stopped.is_shared = True
        return stopped

    def _reduce_over(self, axis: Any, keepdims: bool) -> None:
        if not keepdims or not self.type.is_array:
            raise ValueError("a formula's reductions take an array, and need keepdims=True")
        self.type_of(self)
        self.reduce_over(axis)

    def sum(self, axis: Any = None, *, keepdims: bool = False) -> "Symbol":
        self._reduce_over(axis, keepdims)
        own, promotion = self.type.dtype, self.trace.promotion
        type = promotion.widened(Type(promotion.of_sum(own), Form.ARRAY, self.ndim))
        if own in FLOATS:
            return self.made(apply("row_sum", self.value_of(self)), type)
        if own == "bool":
            return self.made(whole_sum(self.value_of(self), type.dtype), type)
        signed = self.integer_of(self, promotion.held("int64"))
        total = self.made(sum_of_integers(signed, ITEMSIZE[own], type.dtype), type)
        total.needs_float64 = True
        return total

    def mean(self, axis: Any = None, *, keepdims: bool = False) -> "Symbol":
        self._reduce_over(axis, keepdims)
        type = self.trace.promotion.inexact(self.type._replace(form=Form.ARRAY))
        return self.made(apply("row_mean", self.value_of(self)), type)

    def max(self, axis: Any = None, *, keepdims: bool = False) -> "Symbol":
        """Gives each row's largest element, or NaN if it has one. Ties share the gradient."""
        self._reduce_over(axis, keepdims)
        if self.type.dtype not in FLOATS:
            raise TypeError("a formula's max and min take floats; convert with astype first")
        return self.made(apply("row_max", self.node), self.type._replace(form=Form.ARRAY))

    def min(self, axis: Any = None, *, keepdims: bool = False) -> "Symbol":
        return -(-self).max(axis, keepdims=keepdims)

    amax, amin = max, min

    def var(
        self, axis: Any = None, *, keepdims: bool = False, ddof: Any = None, correction: Any = None
    ) -> "Symbol":
        """Gives each row's variance. As in torch, that of a tensor is unbiased by default."""
        self._reduce_over(axis, keepdims)
        if ddof is not None and correction is not None:
            raise TypeError("var takes ddof or correction, not both")
        default = int(isinstance(self.trace.promotion, TorchPromotion))
        lost = next(each for each in (ddof, correction, default) if each is not None)
        if self.type_of(lost).ndim:
            raise TypeError("ddof must be a number, not an array")
        deviation, count = centered(self.value_of(self)), apply("row_count", self.value_of(self))
        freedom = count - self.value_of(lost)
        factor = count / relu(freedom)
        if isinstance(self.trace.promotion, JaxPromotion):  # The others divide by 0.
            factor = where(freedom > 0, factor, math.nan)
        type = self.trace.promotion.inexact(self.type._replace(form=Form.ARRAY))
        return self.made(row_mean(deviation * deviation) * factor, type)

    def extreme(self, a: Any, b: Any, *, is_larger: bool) -> "Symbol":
        """Gives the larger or the smaller operand, or NaN if either is."""
        type = self.common_type(a, b)
        if type.dtype not in FLOATS:
            for each in (a, b):
                self._require_fit(each, type, is_low=is_larger)
            return self.choose(self.compare("less", *((a, b) if is_larger else (b, a))), b, a)
        x, y = self.value_of(a), self.value_of(b)
        node = apply("maximum", x, y) if is_larger else -apply("maximum", -x, -y)
        return self.made(node, type, a, b)

    def _require_fit(self, bound: Any, type: Type, *, is_low: bool) -> None:
        """Refuses an int that would be chosen, and then wrap around. A lower bound may be below the
        dtype's range, and an upper one above it."""
        if bound is None or self.type_of(bound).is_array:
            return
        if not (type.is_array and type.dtype in INTEGERS):
            return
        limits, name = np.iinfo(type.dtype), f"a bound on {type.dtype}"
        low, high = (-math.inf, limits.max) if is_low else (limits.min, math.inf)
        if not isinstance(bound, Symbol):
            if not low <= bound <= high:
                refuse_range(name, bound, low, high)
        elif bound.node.op == "number":
            self.trace.require_between(name, bound, low, high)
        elif self.trace.largest(bound.node) > min(-low, high):
            raise TypeError("a bound that may not fit cannot be worked out at launch")

    def _bounded(self, bound: Any, smaller: Any, larger: Any, test: str) -> "Symbol":
        """Gives this value where `smaller` and `larger` pass the test, and else the bound, or NaN
        if either is. At a bound that fails the test, the bound gets the gradient."""
        is_beyond = self.compare("less_equal", larger, smaller)
        beyond = self.choose(is_beyond, bound, (self + bound).detach())
        return self.choose(self.compare(test, smaller, larger), self, beyond)

    def between(self, low: Any, high: Any, test: str = "less_equal") -> "Symbol":
        type = self.common_type(self, *(each for each in (low, high) if each is not None))
        for each, is_low in ((low, True), (high, False), (self, low is not None)):
            self._require_fit(each, type, is_low=is_low)
        is_whole = type.category == 1 and self.type.is_array
        y = self._converted(type._replace(ndim=self.ndim)) if is_whole else self
        y = y if low is None else y._bounded(low, low, y, test)
        return y if high is None else y._bounded(high, y, high, test)

    def _between_tensors(self, low: "Symbol", high: "Symbol") -> "Symbol":
        """Clips as torch does to two tensors. Where they meet or cross, or at a NaN, the gradient
        need not go to the operand that gave the value."""
        x, choose, is_open = self, self.choose, low < high
        if self.trace.promotion.passes_at_bound():
            own = choose((low <= x) & (x <= high), x, 0)
            to_low, to_high = is_open & (x < low), x > high
        else:
            own = choose(is_open & (x <= low), x * 0.5 + low * 0.5, x)
            own = choose(is_open & (x >= high), x * 0.5 + high * 0.5, own)
            own = choose((x < low) | (x > high), 0, own)
            to_low, to_high = (low <= high) & (x < low), (low <= high) & (x > high)
        takers = own + choose(to_high | (high < low), high, choose(to_low, low, 0))
        y = x.between(low, high)
        return y.made(apply("straight_through", y.detach().node, takers.node), y.type)

    def clip(self, min: Any = None, max: Any = None) -> "Symbol":
        """Clips to bounds. At a bound, this value gets the gradient that its framework gives."""
        promotion, y = self.trace.promotion, self._converted(self.type)  # It never gives x itself.
        given = [each for each in (min, max) if each is not None]
        type, arrays = self.common_type(y, *given), [self.type_of(n).is_array for n in given]
        if type.is_array and type.category == 1:
            return y.between(y._as_wrapped(min, type), y._as_wrapped(max, type))
        if arrays == [True, True] and type.category == 2 and isinstance(promotion, TorchPromotion):
            return y._between_tensors(min, max)
        if not given or not promotion.splits_ties(not all(arrays)):
            return y.between(min, max, "less_equal" if promotion.passes_at_bound() else "less")
        for bound, is_low in ((min, True), (max, False)):
            y = y if bound is None else y.extreme(y, y._as_compared(bound), is_larger=is_low)
        if isinstance(promotion, JaxPromotion) and y.type.dtype in FLOATS:
            return y.choose(y <= math.inf, y, y.detach())  # JAX gives a NaN no gradient.
        return y

    def _as_wrapped(self, bound: Any, type: Type) -> Any:
        """Converts a bound on integers to their dtype, if the framework's `clip` does so whether or
        not it fits. JAX does that to any bound, and torch to a tensor."""
        if bound is None:
            return None
        own = self.type_of(bound)
        if not (own.is_array or isinstance(self.trace.promotion, JaxPromotion)):
            return bound
        source = bound if own.is_array else Symbol(self.trace, self.node, own)
        return source.made(self.integer_of(bound, type.dtype), type._replace(ndim=own.ndim))

    def _as_compared(self, operand: Any) -> Any:
        """Rounds a number as a comparison with this value would, so that the two can tie."""
        own, dtype = self.type_of(operand), self.common_type(self, operand).dtype
        if own.is_array or dtype not in FLOATS:
            return operand
        return Symbol(self.trace, self._compared(operand, dtype), own)

    __hash__ = __array_ufunc__ = None  # type: ignore[assignment]
    __bool__ = _refusal("branch on an array", "use nc.math.where")
    __getitem__ = __setitem__ = __iter__ = __len__ = _refusal("index", "index before the call")
    __matmul__ = __rmatmul__ = _refusal("multiply matrices", "use nc.linear")
    __array__ = __float__ = __index__ = _refusal("call another library", "use nc.math")
    __floordiv__ = __rfloordiv__ = __mod__ = __rmod__ = _refusal("use // or %", "do that outside")
    # These would raise an AttributeError, which `hasattr` would take for an answer.
    shape = size = device = property(_refusal("know a shape or a device", "pass what it needs"))
    numel = nbytes = strides = stride = is_cuda = shape
    requires_grad = grad = grad_fn = property(_refusal("ask about gradients", "pass what it needs"))

    def __format__(self, specification: str) -> str:
        return repr(self)


def _lost_axes(operands: list[Symbol]) -> tuple[int, ...]:
    """Gives the reduced axes that a step's result lacks. Broadcasting puts leading axes back, so
    `x - logsumexp(x, axis=0)` lacks none, and does not reduce x again for each of its rows."""
    lacking = [each for each in operands if each.dropped]
    if not lacking:
        return ()
    axes, ndim = lacking[0].dropped, max(each.ndim for each in lacking)
    rank = ndim + len(axes)
    are_leading = axes == tuple(range(-rank, -ndim))
    return () if are_leading and any(each.ndim >= rank for each in operands) else axes


def _in_rows(value: Node, others: list[Node], axes: tuple[int, ...]) -> Node:
    """Lines `others`, which the value is computed from, up with the rows of a reduction over these
    axes. Their arrays get those axes, with length 1."""
    if any(node.primitive.reads_row or node.op in ("rope", "linear") for node in in_order(others)):
        raise TypeError("a formula cannot mix a value that lost its axes with one that kept them")
    known = {
        node
        for node in in_order([value])
        if node.primitive.is_by_row
        or (node.op == "array" and last_step(node.detail) in (EXPAND, SCALAR, KEY_WORD))
    }
    return with_step(value, EXPAND, axes, known=known)


def _is_other_real(value: Any) -> bool:
    """Whether it is a number such as a Fraction."""
    return isinstance(value, numbers.Real) and not number_type(value)


def _any_dtype(dtype: Any) -> str:
    if dtype is None:
        raise TypeError("dtype is None; name the dtype to round to")
    with contextlib.suppress(TypeError, ValueError):
        if (name := dtype_name(dtype)) in (*INTEGERS, "bool"):
            return name
    return str(float_dtype(dtype))


class Quantized(Symbol):
    """The values or the scales of a `quantize` node. They can only be returned."""

    refusal = "what it has quantised; return that"

    def __init__(self, y: Symbol, node: Node, *, is_scale: bool) -> None:
        super().__init__(y.trace, node, Type("float32", Form.ARRAY, y.ndim), y)
        self.is_scale = is_scale

    dtype = property(_refusal("ask for the dtype of what it has quantised", "return that"))


class Total(Symbol):
    """The sum of all the losses, or their mean over those that are `counted`. The framework adds
    them up after the kernel, so this can only be returned."""

    refusal = 'the sum or mean of a loss; return that, or pass reduction="none"'

    def __init__(self, losses: Symbol, counted: Symbol | None) -> None:
        super().__init__(losses.trace, losses.node, losses.type._replace(ndim=0), losses)
        self.losses, self.counted = losses, counted


class JaxKey(Symbol):
    """One of JAX's random keys."""

    refusal = "a JAX key; split or fold it before the call"
