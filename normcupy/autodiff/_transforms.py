"""vjp, and what is built on it."""

import functools
import inspect
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from normcupy.autodiff._rules import array_module
from normcupy.autodiff._tape import Tape, owner
from normcupy.autodiff._traced import Traced, is_plain_array, record, tape_of, untraced


def _map(function: Callable[[Any], Any], tree: Any) -> Any:
    """Applies a function to the leaves of nested dicts, lists and tuples. None stays None."""
    if isinstance(tree, dict):
        return {key: _map(function, value) for key, value in tree.items()}
    if isinstance(tree, list | tuple):
        children = [_map(function, child) for child in tree]
        return type(tree)(*children) if hasattr(tree, "_fields") else type(tree)(children)
    return None if tree is None else function(tree)


def _leaves(tree: Any) -> list[Any]:
    found: list[Any] = []
    _map(found.append, tree)
    return found


def _matched(tree: Any, cotangents: Any, name: str) -> Iterator[Any]:
    """The cotangent of each leaf of `tree`. None stands for all the leaves below it."""
    if cotangents is None or tree is None:
        yield from [None] * len(_leaves(tree))
    elif isinstance(tree, dict):
        if not isinstance(cotangents, dict) or cotangents.keys() != tree.keys():
            raise TypeError(f"{name} must be a dict with the keys {list(tree)}")
        for key, child in tree.items():
            yield from _matched(child, cotangents[key], name)
    elif isinstance(tree, list | tuple):
        if not isinstance(cotangents, list | tuple) or len(cotangents) != len(tree):
            raise TypeError(f"{name} must be a tuple of {len(tree)}, with None for an absent one")
        for child, cotangent in zip(tree, cotangents, strict=True):
            yield from _matched(child, cotangent, name)
    elif isinstance(tree, Traced):
        yield _checked_cotangent(tree, cotangents, name)
    else:
        yield None


def _checked_cotangent(value: Traced, cotangent: Any, name: str) -> Any:
    xp = array_module(value._value)
    if isinstance(cotangent, int | float | np.generic):
        cotangent = xp.full((), cotangent, value.dtype)
    if not isinstance(cotangent, xp.ndarray) or cotangent.dtype.kind in "biuc":
        got = getattr(cotangent, "dtype", "") if is_plain_array(cotangent) else ""
        raise TypeError(f"{name} must be a float {xp.__name__} array, got {type(cotangent)} {got}")
    if cotangent.shape != value.shape:
        raise ValueError(f"{name} has shape {cotangent.shape}; it must be {value.shape}")
    return cotangent


def _trace(array: Any, tape: Tape) -> Traced:
    if isinstance(array, Traced):
        raise TypeError(
            "the argument is already being differentiated; there is no second derivative"
        )
    if isinstance(array, float):
        array = np.float64(array)
    if not is_plain_array(array):
        raise TypeError(
            f"cannot differentiate with respect to a {type(array).__name__}; pass CuPy or NumPy "
            "arrays, or use torch's or JAX's own differentiation for theirs"
        )
    return Traced(array, tape)


def vjp(f: Callable[..., Any], *arrays: Any, has_aux: bool = False) -> tuple[Any, ...]:
    """Returns `(f(*arrays), pullback)`, and f's second result last if `has_aux`.

    `pullback(dy)` gives a tuple with a gradient for each argument, and may be called again. An
    argument may be a dict, list or tuple of arrays. They must not change until the last pullback.
    """
    tape = Tape()
    arguments = _map(lambda array: _trace(array, tape), arrays)
    try:
        result = f(*arguments)
        if has_aux:
            if not isinstance(result, tuple | list) or len(result) != 2:
                raise TypeError("with has_aux=True, f must return a pair: (result, aux)")
            result, aux = result
        tape_of([*_leaves(arguments), *_leaves(result)])
        for leaf in _leaves(result):
            if not (is_plain_array(untraced(leaf)) or isinstance(leaf, int | float)):
                raise TypeError(
                    f"f returned a {type(leaf).__name__}; return arrays, alone or in dicts, "
                    "lists and tuples"
                )
    finally:
        tape.open = False

    def pullback(dy: Any) -> tuple[Any, ...]:
        pairs = zip(_leaves(result), _matched(result, dy, "the cotangent"), strict=True)
        seeds = [(leaf._node, cotangent) for leaf, cotangent in pairs if cotangent is not None]
        gradients = tape.sweep(seeds)
        taken = {owner(cotangent) for _, cotangent in seeds}

        def gradient_of(argument: Traced) -> Any:
            """An array of its own, so that it can be updated in place."""
            xp = array_module(argument._value)
            if argument._node not in gradients:
                return xp.zeros_like(argument._value)
            gradient = xp.asanyarray(gradients[argument._node])
            if owner(gradient) in taken or 0 in gradient.strides:
                return gradient.copy()
            taken.add(owner(gradient))
            return gradient

        return _map(gradient_of, arguments)

    def release(leaf: Any) -> Any:
        """The caller may change it, so it must not be what a pullback reads."""
        if not isinstance(leaf, Traced) or leaf._tape is not tape:
            return leaf
        return leaf._value.copy("K") if owner(leaf._value) in tape.read_later else leaf._value

    value = _map(release, result)
    return (value, pullback, _map(release, aux)) if has_aux else (value, pullback)


def value_and_grad(
    f: Callable[..., Any], argnums: int | Sequence[int] = 0, has_aux: bool = False
) -> Callable[..., Any]:
    """As `grad`, but it gives `(value, gradient)`, or `((value, aux), gradient)`."""
    chosen = list(argnums) if isinstance(argnums, Sequence) else [argnums]

    @functools.wraps(f)
    def evaluate(*arguments: Any, **keywords: Any) -> Any:
        count = len(arguments)
        if not all(-count <= n < count for n in chosen) or len({n % count for n in chosen}) < len(
            chosen
        ):
            raise ValueError(
                f"argnums is {argnums}; name each of the {count} arguments at most once"
            )

        def of_chosen(*traced: Any) -> Any:
            replaced = {n % count: value for n, value in zip(chosen, traced, strict=True)}
            return f(*(replaced.get(n, value) for n, value in enumerate(arguments)), **keywords)

        value, pullback, *aux = vjp(of_chosen, *(arguments[n] for n in chosen), has_aux=has_aux)
        if not isinstance(value, float) and getattr(value, "shape", None) != ():
            got = getattr(value, "shape", type(value).__name__)
            raise TypeError(f"f must return a scalar, got {got}; use vjp for anything else")
        gradients = pullback(1.0)
        found = gradients if isinstance(argnums, Sequence) else gradients[0]
        return (value, *aux) if has_aux else value, found

    return evaluate


def grad(
    f: Callable[..., Any], argnums: int | Sequence[int] = 0, has_aux: bool = False
) -> Callable[..., Any]:
    """A function that gives the gradient of scalar f with respect to the arguments `argnums`.

    With `has_aux`, f returns `(value, aux)` and the new function `(gradient, aux)`.
    """
    both = value_and_grad(f, argnums, has_aux)

    @functools.wraps(f)
    def evaluate(*arguments: Any, **keywords: Any) -> Any:
        value, gradients = both(*arguments, **keywords)
        return (gradients, value[1]) if has_aux else gradients

    return evaluate


def _is_jax(value: Any) -> bool:
    return type(value).__module__.startswith("jax")


def stop_gradient(x: Any) -> Any:
    """x as a plain array (or a dict, list or tuple of them), through which no gradient flows."""

    def stop(leaf: Any) -> Any:
        if _is_jax(leaf):
            import jax

            return jax.lax.stop_gradient(leaf)
        return leaf.detach() if hasattr(leaf, "requires_grad") else untraced(leaf)

    return _map(stop, x)


class custom_vjp:
    """A function with a hand-written derivative, given by `defvjp`."""

    def __init__(self, f: Callable[..., Any], nondiff_argnums: Sequence[int] = ()) -> None:
        functools.update_wrapper(self, f)
        self._f = f
        self._fixed = sorted(nondiff_argnums)
        self._rules: tuple[Callable[..., Any], Callable[..., Any]] | None = None

    def defvjp(self, fwd: Callable[..., Any], bwd: Callable[..., Any]) -> None:
        """`fwd(*args)` returns `(result, saved)`; `bwd(*nondiff, saved, dy)`, the gradients."""
        self._rules = fwd, bwd

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        given = _leaves((arguments, keywords))
        if any(getattr(leaf, "requires_grad", False) or _is_jax(leaf) for leaf in given):
            raise TypeError("torch and JAX would ignore this custom_vjp's derivative; use theirs")
        if tape_of(given) is None:
            return self._f(*arguments, **keywords)
        if self._rules is None:
            raise TypeError("this custom_vjp function has no derivative; call its defvjp first")
        fwd, bwd = self._rules
        bound = inspect.signature(self._f).bind(*arguments, **keywords)
        bound.apply_defaults()
        fixed = [bound.args[n] for n in self._fixed]
        varying = [value for n, value in enumerate(bound.args) if n not in self._fixed]
        result, saved = fwd(*_map(untraced, bound.args))
        if bound.kwargs or tape_of(_leaves((fixed, result, saved))):
            raise TypeError(
                "custom_vjp takes traced values only as its ordinary positional arguments"
            )
        results = _leaves(result)

        def back(cotangents: list[Any]) -> list[Any]:
            filled = iter(
                array_module(value).zeros_like(value) if cotangent is None else cotangent
                for value, cotangent in zip(results, cotangents, strict=True)
            )
            gradients = bwd(*fixed, saved, _map(lambda _: next(filled), result))
            return list(_matched(varying, gradients, "what bwd returns"))

        traced = record(_leaves(varying), results, back)
        for leaf in traced:
            leaf._tape.read_later.add(owner(leaf._value))  # `saved` may hold it
        remaining = iter(traced)
        return _map(lambda _: next(remaining), result)
