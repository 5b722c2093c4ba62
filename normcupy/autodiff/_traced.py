"""The value that stands for an array inside a function being differentiated."""

import functools
from collections.abc import Callable, Sequence
from numbers import Integral
from typing import Any, NoReturn

import numpy as np

from normcupy._dtypes import FLOATS, dtype_name
from normcupy._frameworks import dispatch
from normcupy._frameworks.base import Adapter, Outs
from normcupy._ops.base import Names, Op, by_name
from normcupy.autodiff import _rules
from normcupy.autodiff._tape import Pullback, Tape, owner

_UFUNCS = {
    name: getattr(_rules, name)
    for name in (
        "add",
        "subtract",
        "multiply",
        "divide",
        "power",
        "matmul",
        "negative",
        "exp",
        "log",
    )
} | {"true_divide": _rules.divide}


def is_plain_array(value: Any) -> bool:
    return isinstance(value, np.generic | _rules.array_module(value).ndarray)


def untraced(value: Any) -> Any:
    return value._value if isinstance(value, Traced) else value


def tape_of(values: Sequence[Any]) -> Tape | None:
    tapes = {value._tape for value in values if isinstance(value, Traced)}
    if len(tapes) > 1:
        raise TypeError("values from two differentiations meet here; there is no second derivative")
    if any(not tape.open for tape in tapes):
        raise TypeError("a traced value outlived its function; return it, with has_aux=True")
    return next(iter(tapes), None)


def record(inputs: Sequence[Any], results: Sequence[Any], back: Pullback) -> list["Traced"]:
    """Traces plain `results`, made from `inputs` of which at least one is traced."""
    tape = tape_of(inputs)
    assert tape is not None
    traced = [Traced(result, tape) for result in results]
    nodes = [value._node if isinstance(value, Traced) else None for value in inputs]
    tape.read_later.update(owner(value._value) for value in inputs if isinstance(value, Traced))
    tape.record(nodes, [result._node for result in traced], back)
    return traced


def _apply(rule: Callable[..., Any], *operands: Any, **options: Any) -> "Traced":
    plain = [untraced(operand) for operand in operands]
    for value in plain:
        if not (is_plain_array(value) or isinstance(value, int | float)):
            raise TypeError(f"a traced value cannot be combined with a {type(value).__name__}")
    result, *backs = rule(*plain, **options)
    needed = [
        back if isinstance(o, Traced) else None for back, o in zip(backs, operands, strict=True)
    ]
    return record(operands, [result], lambda g: [back and back(g[0]) for back in needed])[0]


def _operator(rule: Callable[..., Any], reflected: bool = False) -> Any:
    return lambda self, other: _apply(rule, *((other, self) if reflected else (self, other)))


def _reduction(rule: Callable[..., Any]) -> Any:
    return lambda self, axis=None, *, keepdims=False: _apply(
        rule, self, axis=axis, keepdims=keepdims
    )


def _refuse(what: str) -> NoReturn:
    raise TypeError(
        f"{what} would lose a traced value's gradient; use normcupy's ops, + - * / ** @, indexing, "
        "reshape, transpose, astype, sum, mean, max, exp and log, or custom_vjp or stop_gradient"
    )


class Traced:
    __slots__ = ("_node", "_tape", "_value")
    __array_priority__ = 1000  # above CuPy's, so that `array * traced` comes here

    def __init__(self, value: Any, tape: Tape) -> None:
        if dtype_name(value.dtype) not in FLOATS:
            raise TypeError(f"a value of dtype {value.dtype} has no gradient; use a float dtype")
        self._value = np.asarray(value) if isinstance(value, np.generic) else value
        self._tape = tape
        self._node = tape.node(value.dtype)

    shape = property(lambda self: self._value.shape)
    dtype = property(lambda self: self._value.dtype)
    ndim = property(lambda self: self._value.ndim)
    size = property(lambda self: self._value.size)
    T = property(lambda self: self.transpose())

    __add__, __radd__ = _operator(_rules.add), _operator(_rules.add, True)
    __sub__, __rsub__ = _operator(_rules.subtract), _operator(_rules.subtract, True)
    __mul__, __rmul__ = _operator(_rules.multiply), _operator(_rules.multiply, True)
    __truediv__, __rtruediv__ = _operator(_rules.divide), _operator(_rules.divide, True)
    __pow__, __rpow__ = _operator(_rules.power), _operator(_rules.power, True)
    __matmul__, __rmatmul__ = _operator(_rules.matmul), _operator(_rules.matmul, True)
    sum, mean, max = _reduction(_rules.sum), _reduction(_rules.mean), _reduction(_rules.maximum)

    def __neg__(self) -> "Traced":
        return _apply(_rules.negative, self)

    def __len__(self) -> int:
        return len(self._value)

    def __repr__(self) -> str:
        return f"Traced({self._value!r})"

    def __getitem__(self, key: Any) -> "Traced":
        return _apply(_rules.index, self, key=key)

    def astype(self, dtype: Any) -> "Traced":
        return _apply(_rules.astype, self, dtype=dtype)

    def reshape(self, *shape: Any) -> "Traced":
        return _apply(_rules.reshape, self, shape=shape)

    def transpose(self, *axes: Any) -> "Traced":
        order = axes[0] if len(axes) == 1 and not isinstance(axes[0], Integral) else axes
        return _apply(
            _rules.transpose,
            self,
            axes=range(self.ndim)[::-1] if order is None or not len(order) else order,
        )

    def __array_ufunc__(self, ufunc: Any, method: str, *operands: Any, **options: Any) -> "Traced":
        name = ufunc.__name__.removeprefix("cupy_")
        if name not in _UFUNCS or method != "__call__" or options:
            _refuse(f"{name}{' with ' + ', '.join(options) if options else ''}")
        return _apply(_UFUNCS[name], *operands)

    def __cupy_override_elementwise_kernel__(
        self, kernel: Any, *operands: Any, **options: Any
    ) -> Any:
        return self.__array_ufunc__(kernel, "__call__", *operands, **options)

    def __array_function__(self, function: Any, *_: Any) -> NoReturn:
        _refuse(function.__name__)

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("_") or not hasattr(self._value, name):
            raise AttributeError(name)
        _refuse(f".{name}")


for _name in ("array", "bool", "float", "int", "eq", "ne", "setitem", "dlpack"):
    setattr(
        Traced,
        f"__{_name}__",
        functools.partialmethod(lambda _, what, *a, **k: _refuse(what), f"__{_name}__"),
    )


class _TracedAdapter(Adapter):
    takes_any_array = True

    def call(
        self, op: Op, arrays: Sequence[Any], options: Any, wanted: Names, outs: Outs
    ) -> list[Any]:
        op.check_differentiable(options, outs is not None)
        plain = [untraced(array) for array in arrays]
        if not is_plain_array(plain[0]):
            raise TypeError(
                f"x is a {type(plain[0]).__name__}; beside traced values it must be CuPy or NumPy"
            )
        results = dispatch.run_mixed(
            op, by_name(op.inputs, plain), options, wanted or op.statistics
        )
        kept, kept_options = op.keep(by_name(op.inputs, plain), results, options)
        needed = [
            name for name, array in zip(op.inputs, arrays, strict=True) if isinstance(array, Traced)
        ]
        names = [name for name in results if name not in op.statistics or name in wanted]

        def back(cotangents: list[Any]) -> list[Any]:
            op.check_cotangents(by_name(tuple(names), cotangents))
            found = op.pull_back(
                dispatch.run_mixed, kept, kept_options, by_name(tuple(names), cotangents), needed
            )
            return [found.get(name) for name in op.inputs]

        traced = dict(
            zip(names, record(arrays, [results[name] for name in names], back), strict=True)
        )
        next(iter(traced.values()))._tape.read_later.update(
            owner(array) for array in kept.values() if is_plain_array(array)
        )
        return [traced.get(name, results.get(name)) for name in op.outputs]


dispatch.register(Traced, _TracedAdapter())
