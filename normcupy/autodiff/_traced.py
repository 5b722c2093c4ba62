"""The value that stands for an array inside a function being differentiated."""

import functools
from collections.abc import Sequence
from numbers import Integral
from typing import Any, NoReturn

from numpy.lib.array_utils import normalize_axis_tuple

from normcupy.autodiff import _rules
from normcupy.autodiff._arrays import is_plain_array
from normcupy.autodiff._rules import UFUNCS, Rule
from normcupy.autodiff._tape import Tape, Value
from normcupy.autodiff._views import Memory, View, require_current


def untraced(value: Any) -> Any:
    return value._view.read().array if isinstance(value, Traced) else value


def tape_of(values: Sequence[Any]) -> Tape | None:
    tapes = {value._view.memory.tape for value in values if isinstance(value, Traced)}
    if len(tapes) > 1:
        raise TypeError("values from two differentiations meet here; there is no second derivative")
    if any(not tape.open for tape in tapes):
        raise TypeError("a traced value outlived its function; return it, with has_aux=True")
    return next(iter(tapes), None)


def read(operands: Sequence[Any]) -> tuple[Tape, list[Value]]:
    """The tape and present values of operands, of which at least one is traced."""
    tape = tape_of(operands)
    assert tape is not None
    return tape, [value_of(tape, operand) for operand in operands]


def value_of(tape: Tape, operand: Any) -> Value:
    if isinstance(operand, Traced):
        return operand._view.read()
    require_current(tape, operand)
    return Value(operand)


def _compute(rule: Rule, *operands: Any, **options: Any) -> tuple[Tape, Value]:
    tape, values = read(operands)
    for array, _ in values:
        if not (is_plain_array(array) or isinstance(array, int | float)):
            raise TypeError(f"a traced value cannot be combined with a {type(array).__name__}")
    return tape, _rules.apply(tape, rule, values, options)


def _apply(rule: Rule, *operands: Any, **options: Any) -> "Traced":
    return Traced(View(Memory(*_compute(rule, *operands, **options))))


def _operators(ufunc: str, in_place: str) -> tuple[Any, Any, Any]:
    """A binary operator, its reflection and its in-place form."""
    rule = UFUNCS[ufunc]

    def update(self: "Traced", other: Any) -> Any:
        if not hasattr(self._view.last_read.array, in_place):
            return NotImplemented  # as for NumPy's scalars, Python then rebinds the name
        _, value = _compute(rule, self, other)
        if value.array.shape != self.shape:
            raise TypeError(
                f"an in-place {ufunc} cannot change shape {self.shape} to {value.array.shape}; "
                "write `x = x + ...` for `x += ...`"
            )
        self._view.write(value)
        return self

    return lambda a, b: _apply(rule, a, b), lambda b, a: _apply(rule, a, b), update


def _reduction(rule: Rule) -> Any:
    return lambda self, axis=None, *, keepdims=False: _apply(
        rule, self, axis=axis, keepdims=keepdims
    )


def _refuse(what: str) -> NoReturn:
    raise TypeError(
        f"{what} would lose a traced value's gradient; use normcupy's ops, + - * / ** @, indexing, "
        "reshape, transpose, astype, sum, mean, max, exp and log, or custom_vjp or stop_gradient"
    )


class Traced:
    __slots__ = ("_view",)
    __array_priority__ = 1000  # above CuPy's, so that `array * traced` comes here

    def __init__(self, view: View) -> None:
        self._view = view

    shape = property(lambda self: self._view.last_read.array.shape)
    dtype = property(lambda self: self._view.last_read.array.dtype)
    ndim = property(lambda self: self._view.last_read.array.ndim)
    size = property(lambda self: self._view.last_read.array.size)
    T = property(lambda self: self.transpose())

    __add__, __radd__, __iadd__ = _operators("add", "__iadd__")
    __sub__, __rsub__, __isub__ = _operators("subtract", "__isub__")
    __mul__, __rmul__, __imul__ = _operators("multiply", "__imul__")
    __truediv__, __rtruediv__, __itruediv__ = _operators("divide", "__itruediv__")
    __pow__, __rpow__, __ipow__ = _operators("power", "__ipow__")
    __matmul__, __rmatmul__, __imatmul__ = _operators("matmul", "__imatmul__")
    sum, mean, max = _reduction(_rules.SUM), _reduction(_rules.MEAN), _reduction(_rules.MAX)

    def __neg__(self) -> "Traced":
        return _apply(UFUNCS["negative"], self)

    def __len__(self) -> int:
        return len(self._view.last_read.array)

    def __repr__(self) -> str:
        return f"Traced({untraced(self)!r})"

    def __copy__(self, memo: Any = None) -> "Traced":
        return self.astype(self.dtype)

    __deepcopy__ = __copy__

    def _derive(self, rule: Rule, **options: Any) -> "Traced":
        tape_of([self])
        return Traced(self._view.derive(rule, options))

    def __getitem__(self, key: Any) -> "Traced":
        return self._derive(_rules.INDEX, key=key)

    def astype(self, dtype: Any) -> "Traced":
        return _apply(_rules.ASTYPE, self, dtype=dtype)

    def reshape(self, *shape: Any) -> "Traced":
        return self._derive(_rules.RESHAPE, sizes=shape)

    def transpose(self, *axes: Any) -> "Traced":
        order = axes[0] if len(axes) == 1 and not isinstance(axes[0], Integral) else axes
        if order is None or not len(order):
            order = range(self.ndim)[::-1]
        return self._derive(_rules.TRANSPOSE, axes=normalize_axis_tuple(order, self.ndim))

    def __array_ufunc__(self, ufunc: Any, method: str, *operands: Any, **options: Any) -> "Traced":
        name = ufunc.__name__.removeprefix("cupy_")
        if name not in UFUNCS or method != "__call__" or options:
            _refuse(f"{name}{' with ' + ', '.join(options) if options else ''}")
        return _apply(UFUNCS[name], *operands)

    def __cupy_override_elementwise_kernel__(
        self, kernel: Any, *operands: Any, **options: Any
    ) -> Any:
        return self.__array_ufunc__(kernel, "__call__", *operands, **options)

    def __array_function__(self, function: Any, *_: Any) -> NoReturn:
        _refuse(function.__name__)

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("_") or not hasattr(self._view.last_read.array, name):
            raise AttributeError(name)
        _refuse(f".{name}")


for _name in ("array", "bool", "float", "int", "eq", "ne", "setitem", "dlpack"):
    setattr(
        Traced,
        f"__{_name}__",
        functools.partialmethod(lambda _, what, *a, **k: _refuse(what), f"__{_name}__"),
    )
