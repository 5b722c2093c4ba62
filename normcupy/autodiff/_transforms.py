"""vjp, and what is built on it."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, ParamSpec, TypeVar

import numpy as np

from normcupy._base.arguments import Symbolic
from normcupy.autodiff._arrays import copied, is_mutable_array, is_plain_array, is_writable, owner
from normcupy.autodiff._borrowed import Borrowed, require_current
from normcupy.autodiff._cupy_dispatch import dispatching
from normcupy.autodiff._tape import CONSTANT, Node, Tape, sweep
from normcupy.autodiff._traced import Traced, has_traced, tape_of, untraced, value_of
from normcupy.autodiff._trees import (
    dropped,
    held_by,
    kept,
    leaves,
    matched,
    refuse_hidden_uses,
    tree_map,
    with_leaves,
)
from normcupy.autodiff._views import Memory, View

_P = ParamSpec("_P")
_T = TypeVar("_T")


def _argument(array: Any) -> Any:
    if isinstance(array, Traced):
        raise TypeError(
            "the argument is already being differentiated; there is no second derivative"
        )
    if isinstance(array, float):
        array = np.float64(array)
    if not is_plain_array(array):
        raise TypeError(
            f"cannot differentiate with respect to a {type(array).__name__}; pass CuPy or NumPy "
            "arrays, alone or in dicts, lists, tuples and dataclasses, or use torch's or JAX's "
            "own differentiation for theirs"
        )
    return array


def vjp(f: Callable[..., Any], *arrays: Any, has_aux: bool = False) -> tuple[Any, ...]:
    """Returns `(f(*arrays), pullback)`, and f's second result last if `has_aux`.

    `pullback(dy)` gives a tuple with a gradient for each argument, and may be called again. An
    argument is an array or a layer of `nc.nn`, or a tree of them, as for `grad`. The pullback keeps
    its own copy of what it needs. `grad` lists what f may do with the arrays.

    Example:
        >>> import numpy as np, normcupy as nc
        >>> y, pullback = nc.vjp(lambda x: x * x, np.array([1.0, 2.0]))
        >>> pullback(np.array([1.0, 10.0]))
        (array([ 2., 40.]),)
    """
    return _vjp(f, arrays, has_aux)


def vjp_without_copies(f: Callable[..., Any], *arrays: Any) -> tuple[Any, ...]:
    """Acts like `vjp`, but does not copy the arrays, so nothing else may change them."""
    return _vjp(f, arrays, has_aux=False, copy=False)


def _vjp(
    f: Callable[..., Any],
    arrays: tuple[Any, ...],
    has_aux: bool,
    *,
    others: Any = (),
    once: bool = False,
    copy: bool = True,
) -> tuple[Any, ...]:
    """Implements `vjp`. `others` are f's arguments that get no gradient. With `once`, the pullback
    may be called only once."""
    tape, given = Tape(), [_argument(array) for array in leaves(arrays, kept)]
    refuse_hidden_uses(arrays, given)
    values = tape.record([], [copied(array) if copy else array for array in given], None)
    tape.taken.update(map(owner, given))
    traced = []
    for array, value in zip(given, values, strict=True):
        borrowed = Borrowed(array, is_argument=True) if copy and is_mutable_array(array) else None
        traced.append(Traced(View(Memory(tape, value, array, borrowed))))
    try:
        with dispatching():
            result, aux = f(*with_leaves(arrays, traced, kept)), None
        if has_aux:
            if not isinstance(result, tuple | list) or len(result) != 2:
                raise TypeError("with has_aux=True, f must return a pair: (result, aux)")
            result, aux = result
        tape_of([*traced, *leaves(result, kept)])
        for leaf in leaves(result, kept):
            if not (isinstance(leaf, Traced | int | float) or is_plain_array(leaf)):
                raise TypeError(
                    f"f returned a {type(leaf).__name__}; return arrays, alone or in dicts, "
                    "lists and tuples"
                )
        for other in leaves(others):
            require_current(other)
        result_nodes = tree_map(lambda leaf: value_of(leaf).node, result, dropped)
        result, aux = tree_map(functools.partial(_release, tape), (result, aux), kept)
    finally:
        tape.close()
    guard = tape.guard
    guard.verify()
    argument_nodes = with_leaves(arrays, (value.node for value in values), dropped)

    def pullback(dy: Any) -> tuple[Any, ...]:
        cotangents = list(matched(result_nodes, dy, "the cotangent"))
        seeds = zip(leaves(result_nodes), map(guard.poisoned, cotangents), strict=True)
        found = sweep(seeds, once)
        taken = {owner(cotangent) for cotangent in cotangents}
        return tree_map(
            lambda node: _gradient(node, found and found[node.position], taken),
            argument_nodes,
            kept,
        )

    return (result, pullback, aux) if has_aux else (result, pullback)


def _unshared(array: Any, taken: set[int], order: str) -> Any:
    """Gives the array if the caller can safely write to it, or else a copy."""
    if 0 in array.strides or not is_writable(array) or owner(array) in taken:
        return array.copy(order)
    taken.add(owner(array))
    return array


def _release(tape: Tape, leaf: Any) -> Any:
    """Turns a leaf of f's results into the array that the caller gets."""
    if isinstance(leaf, Traced) and leaf._view.memory.tape is not tape:
        return leaf
    array, node = value_of(leaf)
    if node is CONSTANT:
        return copied(array)
    return _unshared(node.xp.asanyarray(array), tape.taken, "K")


def _gradient(node: Node, total: Any, taken: set[int]) -> Any:
    if total is None:
        return node.xp.zeros(node.shape, node.dtype)
    return _unshared(node.xp.asanyarray(total).astype(node.dtype, copy=False), taken, "C")


def value_and_grad(
    f: Callable[_P, Any], argnums: int | Sequence[int] = 0, has_aux: bool = False
) -> Callable[_P, tuple[Any, Any]]:
    """Acts like `grad`, but its function gives `(value, gradient)` or `((value, aux), gradient)`.

    Example:
        >>> import numpy as np, normcupy as nc
        >>> nc.value_and_grad(lambda x: np.sum(x**2))(np.array([1.0, 2.0]))
        (array(5.), array([2., 4.]))
    """
    chosen = list(argnums) if isinstance(argnums, Sequence) else [argnums]

    @functools.wraps(f)
    def evaluate(*arguments: Any, **keywords: Any) -> Any:
        count = len(arguments)
        if not all(-count <= n < count for n in chosen) or len({n % count for n in chosen}) < len(
            chosen
        ):
            raise ValueError(
                f"argnums is {argnums}, and the call has {count} positional arguments; pass those "
                "to differentiate by position, and name each at most once"
            )

        def of_chosen(*traced: Any) -> Any:
            replaced = {n % count: value for n, value in zip(chosen, traced, strict=True)}
            return f(*(replaced.get(n, value) for n, value in enumerate(arguments)), **keywords)

        others = [value for n, value in enumerate(arguments) if {n, n - count}.isdisjoint(chosen)]
        arrays = tuple(arguments[n] for n in chosen)
        value, pullback, *aux = _vjp(
            of_chosen, arrays, has_aux, others=(others, keywords), once=True
        )
        if not isinstance(value, float) and getattr(value, "shape", None) != ():
            got = getattr(value, "shape", type(value).__name__)
            raise TypeError(f"f must return a scalar, got {got}; use vjp for anything else")
        gradients = pullback(1.0)
        found = gradients if isinstance(argnums, Sequence) else gradients[0]
        return (value, *aux) if has_aux else value, found

    return evaluate


def grad(
    f: Callable[_P, Any], argnums: int | Sequence[int] = 0, has_aux: bool = False
) -> Callable[_P, Any]:
    """Makes a function that gives the gradient of scalar f with respect to arguments `argnums`.

    An argument is a CuPy or NumPy array or a layer of `nc.nn`, or a dict, list, tuple or
    dataclass of them, and its gradient has the same structure. What a dataclass holds besides float
    arrays is None there. With `has_aux`, f returns `(value, aux)` and the new function
    `(gradient, aux)`.

    f may use all of normcupy, arithmetic, comparisons and indexing, and these functions of CuPy or
    NumPy, or the methods of the same names. Any other raises TypeError.

        add subtract multiply divide power negative positive reciprocal absolute square sqrt
        exp expm1 log log2 log1p logaddexp tanh sin cos maximum minimum clip where tril triu
        sum prod mean var std max min cumsum linalg.norm matmul dot tensordot outer einsum
        astype copy reshape ravel flatten squeeze expand_dims broadcast_to transpose swapaxes
        moveaxis flip roll concatenate stack hstack vstack split array_split repeat tile pad
        take take_along_axis

    Example:
        >>> import numpy as np, normcupy as nc
        >>> nc.grad(lambda p: (p["w"] * np.array([3.0, 4.0])).sum())({"w": np.ones(2)})
        {'w': array([3., 4.])}
    """
    both = value_and_grad(f, argnums, has_aux)

    @functools.wraps(f)
    def evaluate(*arguments: Any, **keywords: Any) -> Any:
        value, gradients = both(*arguments, **keywords)
        return (gradients, value[1]) if has_aux else gradients

    return evaluate


def is_jax(value: Any) -> bool:
    return type(value).__module__.startswith("jax")


def stop_gradient(x: _T) -> _T:
    """Gives x (or a tree, as for `grad`) with no gradient. A CuPy or NumPy array is copied.

    Example:
        >>> import numpy as np, normcupy as nc
        >>> nc.grad(lambda x: (x * nc.stop_gradient(x)).sum())(np.array([1.0, 2.0]))
        array([1., 2.])
    """

    def stop(leaf: Any) -> Any:
        if is_jax(leaf):
            import jax

            return jax.lax.stop_gradient(leaf)
        if isinstance(leaf, Symbolic):
            return leaf.detach()
        if not isinstance(leaf, Traced) and has_traced(held_by(leaf)):
            raise TypeError(
                f"stop_gradient cannot reach the values inside a {type(leaf).__name__}; pass "
                "them alone or in dicts, lists and tuples"
            )
        # A plain array is copied too, so that f is the same function when it is not traced.
        return leaf.detach() if hasattr(leaf, "requires_grad") else copied(untraced(leaf))

    return tree_map(stop, x, stop)
