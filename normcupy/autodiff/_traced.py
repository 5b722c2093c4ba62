"""The value that stands for an array inside a function being differentiated."""

import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NoReturn

from normcupy.autodiff import _rule
from normcupy.autodiff._arrays import is_plain_array
from normcupy.autodiff._borrowed import require_current
from normcupy.autodiff._rule import Rule
from normcupy.autodiff._rules import INDEX, UFUNCS, as_square
from normcupy.autodiff._tape import Tape, Value
from normcupy.autodiff._views import Memory, View

# This holds NumPy's and CuPy's functions that take traced values, by name. `_functions` fills it,
# and gives `Traced` those that are methods too.
FUNCTIONS: dict[str, Callable[..., Any]] = {}


def untraced(value: Any) -> Any:
    return value._view.read().array if isinstance(value, Traced) else value


def has_traced(values: Iterable[Any]) -> bool:
    """Whether any of the values is traced, or is a list or tuple that holds a traced value."""
    return any(
        Traced in map(type, value) if isinstance(value, list | tuple) else type(value) is Traced
        for value in values
    )


def tape_of(values: Sequence[Any]) -> Tape | None:
    tapes = {value._view.memory.tape for value in values if isinstance(value, Traced)}
    if len(tapes) > 1:
        raise TypeError("values from two differentiations meet here; there is no second derivative")
    if any(not tape.open for tape in tapes):
        raise TypeError("a traced value outlived its function; return it, with has_aux=True")
    return next(iter(tapes), None)


def read(operands: Sequence[Any]) -> tuple[Tape, list[Value]]:
    """Gives the tape and present values of operands, of which at least one is traced."""
    tape = tape_of(operands)
    if tape is None:
        raise TypeError("a list of arrays is not an array; join them with stack or concatenate")
    return tape, [value_of(operand) for operand in operands]


def value_of(operand: Any) -> Value:
    if isinstance(operand, Traced):
        return operand._view.read()
    require_current(operand)
    return Value(operand)


def _compute(rule: Rule, *operands: Any, **options: Any) -> tuple[Tape, Value]:
    tape, values = read(operands)
    for array, _ in values:
        if not (is_plain_array(array) or isinstance(array, int | float)):
            raise TypeError(
                "a value that is being differentiated cannot be combined with a "
                f"{type(array).__name__}; use a CuPy or NumPy array, or a real number"
            )
    is_twice = len(values) == 2 and values[0].node is values[1].node
    if is_twice and (square := as_square(rule, values[0].array.ndim)):
        rule, values = square, values[:1]
    return tape, _rule.apply(tape, rule, values, options)


def apply(rule: Rule, *operands: Any, **options: Any) -> "Traced":
    return Traced(View(Memory(*_compute(rule, *operands, **options))))


def _operators(ufunc: str, in_place: str) -> tuple[Any, Any, Any]:
    """Gives a binary operator, its reflection and its in-place form."""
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

    return lambda a, b: apply(rule, a, b), lambda b, a: apply(rule, a, b), update


def _comparison(operator: str) -> Any:
    return lambda a, b: getattr(untraced(a), operator)(untraced(b))


def _attribute(name: str) -> Any:
    return property(lambda self: getattr(self._view.last_read.array, name))


def refuse(what: str) -> NoReturn:
    raise TypeError(
        f"normcupy has no derivative for {what}. Give it one with nc.custom_vjp, or pass it "
        "nc.stop_gradient(x) if it needs none; help(nc.grad) lists what has a derivative"
    )


def _conversion(to: str, advice: str = "") -> Any:
    def convert(self: "Traced", *_: Any, **__: Any) -> NoReturn:
        raise TypeError(
            f"a value that is being differentiated cannot become {to}, which would lose its "
            "gradient; convert nc.stop_gradient(x) if it needs none, or join values with stack"
            + advice
        )

    return convert


def _call(name: str, arguments: Sequence[Any], options: Any) -> Any:
    if name not in FUNCTIONS:
        refuse(name)
    return FUNCTIONS[name](*arguments, **options)


class Traced:
    __slots__ = ("_view",)
    __array_priority__ = 1000  # above CuPy's, so that `array * traced` comes here

    def __init__(self, view: View) -> None:
        self._view = view

    shape, dtype, ndim, size = map(_attribute, ("shape", "dtype", "ndim", "size"))
    device, itemsize, nbytes = map(_attribute, ("device", "itemsize", "nbytes"))
    T = property(lambda self: self.transpose())
    mT = property(lambda self: self.swapaxes(-1, -2))

    __add__, __radd__, __iadd__ = _operators("add", "__iadd__")
    __sub__, __rsub__, __isub__ = _operators("subtract", "__isub__")
    __mul__, __rmul__, __imul__ = _operators("multiply", "__imul__")
    __truediv__, __rtruediv__, __itruediv__ = _operators("divide", "__itruediv__")
    __pow__, __rpow__, __ipow__ = _operators("power", "__ipow__")
    __matmul__, __rmatmul__, __imatmul__ = _operators("matmul", "__imatmul__")
    __lt__, __le__, __gt__, __ge__ = map(_comparison, ("__lt__", "__le__", "__gt__", "__ge__"))
    __eq__, __ne__ = map(_comparison, ("__eq__", "__ne__"))
    __hash__ = object.__hash__
    __array__ = __dlpack__ = _conversion(
        "a plain array", ". If a is a plain array, write `a @ x` for `a.dot(x)`"
    )
    __float__ = __int__ = item = tolist = _conversion("a Python number")

    def __neg__(self) -> "Traced":
        return apply(UFUNCS["negative"], self)

    def __pos__(self) -> "Traced":
        return apply(UFUNCS["positive"], self)

    def __abs__(self) -> "Traced":
        return apply(UFUNCS["absolute"], self)

    def __bool__(self) -> bool:
        return bool(untraced(self))

    def __len__(self) -> int:
        return len(self._view.last_read.array)

    def __repr__(self) -> str:
        return f"Traced({untraced(self)!r})"

    def __format__(self, specification: str) -> str:
        return format(untraced(self), specification) if specification else repr(self)

    def __copy__(self, memo: Any = None) -> "Traced":
        return FUNCTIONS["copy"](self)

    __deepcopy__ = __copy__

    def __getitem__(self, key: Any) -> "Traced":
        return derive(INDEX, self, key=key)

    def __setitem__(self, key: Any, value: Any) -> NoReturn:
        refuse("item assignment (use where or concatenate)")

    def __iter__(self) -> Iterator["Traced"]:
        memory = self._view.memory
        version = memory.whole.node
        for n, row in enumerate(slices(self, range(len(self)))):
            yield row if memory.whole.node is version else self[n]  # the loop may update self

    def __array_ufunc__(self, ufunc: Any, method: str, *operands: Any, **options: Any) -> Any:
        name = ufunc.__name__
        return _call(name if method == "__call__" else f"{name}.{method}", operands, options)

    def __cupy_override_elementwise_kernel__(
        self, kernel: Any, *operands: Any, **options: Any
    ) -> Any:
        if not isinstance(kernel, sys.modules["cupy"].ufunc):  # its name says nothing of its code
            refuse(f"the kernel {kernel.name}")
        return _call(kernel.name.removeprefix("cupy_"), operands, options)

    def __array_function__(self, function: Any, types: Any, arguments: Any, options: Any) -> Any:
        name = f"{function.__module__}.{function.__name__}"
        return _call(name.removeprefix("numpy."), arguments, options)

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("_") or not hasattr(self._view.last_read.array, name):
            raise AttributeError(name)
        refuse(f".{name}")


def _view(value: Any) -> View:
    if not isinstance(value, Traced):
        refuse("an index or an option")
    tape_of([value])
    return value._view


def derive(rule: Rule, value: Any, **options: Any) -> Traced:
    """Acts like `apply`, for a rule of one operand whose result may be a view of that operand."""
    return Traced(_view(value).derive(rule, options))


def slices(value: Any, keys: Sequence[Any]) -> list[Traced]:
    return [Traced(view) for view in _view(value).slices(keys)]
