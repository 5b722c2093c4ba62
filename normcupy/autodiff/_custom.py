"""Functions with hand-written derivatives.

The user's fwd and bwd may write to any array that they see, now or later. So each array is copied
on its way between them and the tape.
"""

import functools
import inspect
import itertools
from collections.abc import Callable, Sequence
from typing import Any

from normcupy.autodiff._arrays import (
    copied,
    is_capturing,
    is_mutable_array,
    is_plain_array,
    overlap,
    same_bits,
)
from normcupy.autodiff._borrowed import Borrowed
from normcupy.autodiff._guard import Guard, Watched, is_unchanged, poisoned
from normcupy.autodiff._tape import Node, Tape, Value
from normcupy.autodiff._traced import Traced, read, tape_of, untraced
from normcupy.autodiff._transforms import is_jax
from normcupy.autodiff._trees import leaves, matched, tree_map, with_leaves
from normcupy.autodiff._variables import Shared
from normcupy.autodiff._views import Memory, View

_POSITIONAL_ONLY = "custom_vjp takes traced values only as its ordinary positional arguments"
_HOLD_NOTHING = (int, float, str)
_FWD_WROTE = "a custom_vjp's fwd has written to its argument while a graph was being captured"


class custom_vjp:
    """A function with a hand-written derivative, given by `defvjp`.

    Example:
        >>> import numpy as np, normcupy as nc
        >>> arctan = nc.custom_vjp(lambda x: np.arctan(x))
        >>> arctan.defvjp(lambda x: (np.arctan(x), x), lambda x, dy: (dy / (1 + x * x),))
        >>> nc.grad(lambda x: arctan(x).sum())(np.array([0.0, 1.0]))
        array([1. , 0.5])
    """

    def __init__(self, f: Callable[..., Any], nondiff_argnums: Sequence[int] = ()) -> None:
        functools.update_wrapper(self, f)
        self._f = f
        self._fixed = sorted(nondiff_argnums)
        self._rules: tuple[Callable[..., Any], Callable[..., Any]] | None = None

    def defvjp(self, fwd: Callable[..., Any], bwd: Callable[..., Any]) -> None:
        """Sets the derivative. `fwd(*args)` returns `(result, saved)`, and `bwd(*nondiff, saved,
        dy)` returns the gradients."""
        self._rules = fwd, bwd

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        given = leaves((arguments, keywords))
        if any(getattr(leaf, "requires_grad", False) or is_jax(leaf) for leaf in given):
            raise TypeError("torch and JAX would ignore this custom_vjp's derivative; use theirs")
        if tape_of(given) is None:
            return self._f(*arguments, **keywords)
        if self._rules is None:
            raise TypeError("this custom_vjp function has no derivative; call its defvjp first")
        bound = inspect.signature(self._f).bind(*arguments, **keywords)
        bound.apply_defaults()
        if bound.kwargs:
            raise TypeError(_POSITIONAL_ONLY)
        return _record(*self._rules, bound.args, self._fixed)


def _record(
    fwd: Callable[..., Any], bwd: Callable[..., Any], arguments: Any, nondiff: Sequence[int]
) -> Any:
    fixed = [arguments[n] for n in nondiff]
    varying = [value for n, value in enumerate(arguments) if n not in nondiff]
    if tape_of(leaves(fixed)):
        raise TypeError(_POSITIONAL_ONLY)
    tape, inputs = read(leaves(varying))
    loans = {id(leaf): _Loan(leaf) for leaf in leaves(varying) if isinstance(leaf, Traced)}
    lent = tree_map(lambda leaf: loans[id(leaf)].copy if id(leaf) in loans else leaf, arguments)
    result, saved = fwd(*lent)
    if tape_of(leaves((result, saved))):
        raise TypeError(_POSITIONAL_ONLY)

    unchanged = {id(loan.copy): loan.original for loan in loans.values() if loan.take_back()}

    def save(leaf: Any) -> Any:
        return tape.save(unchanged.get(id(leaf), leaf), is_constant=id(leaf) not in unchanged)

    variables, watched = _shared_by(tape, fwd, bwd, lent, fixed, saved)
    nodes = [value.node for value in inputs]
    back = functools.partial(
        _pull_back,
        tape.guard,
        (variables, watched),
        bwd,
        _for_bwd(tape, fixed, watched),
        tree_map(save, saved),
        with_leaves(varying, nodes),
        tree_map(lambda leaf: Node.of(leaf, None, 0), result),
    )
    values = tape.record(nodes, [save(leaf) for leaf in leaves(result)], back)
    constants = [leaf for leaf in leaves(arguments) if id(leaf) not in loans]
    memories = _memories(tape, values, leaves(result), list(loans.values()), constants)
    return with_leaves(result, (Traced(View(memory)) for memory in memories))


def _for_bwd(tape: Tape, arguments: list[Any], watched: list[Watched]) -> list[Any]:
    """Gives the `nondiff_argnums` arguments as bwd will get them. It gets the caller's own object,
    so that it can fill a buffer. If the rest of f changes one, it gets a copy of what fwd saw."""
    kept = tree_map(copied, arguments)

    def restore_unchanged() -> None:
        for place, argument in enumerate(arguments):
            now, then = functools.partial(leaves, argument), leaves(kept[place])
            if is_unchanged(now(), then):
                kept[place] = argument
                watched.append(Watched(("items", id(argument)), now, now()))  # One may be replaced.
                for leaf, as_it_was in zip(now(), then, strict=True):
                    watched.append(Watched(id(leaf), [leaf].copy, [as_it_was]))

    tape.at_close.append(restore_unchanged)
    return kept


def _shared_by(
    tape: Tape, fwd: Any, bwd: Any, arguments: Sequence[Any], fixed: Sequence[Any], saved: Any
) -> tuple[list[Watched], list[Watched]]:
    """Gives the variables and the arrays that both functions reach, as fwd has left them. They may
    be in a global, in an outer variable, or inside an object that is passed or saved."""

    def call(function: Any, given: Sequence[Any], *more: Any) -> tuple[Any, list[Any], list[Any]]:
        keys = [each if type(each) in (int, str) else None for each in given]
        objects = [each for each in leaves((given, more)) if not isinstance(each, _HOLD_NOTHING)]
        return function, keys, [each for each in objects if not is_plain_array(each)]

    calls = call(fwd, arguments, saved), call(bwd, [*fixed, saved])
    key = tuple((id(function), *keys, *map(id, objects)) for function, keys, objects in calls)
    _, shared = tape.shared.get(key, (None, None))
    if shared is None or not shared.is_current():
        tape.shared[key] = _, shared = calls, Shared(*calls)  # `calls` keeps the ids in use.
    copies = ((each, tape.save(each, is_constant=True)) for each in shared.arrays)
    return shared.variables, [Watched(id(each), [each].copy, [then]) for each, then in copies]


class _Loan:
    """A traced argument, and the copy of it that fwd gets."""

    def __init__(self, argument: Traced) -> None:
        self.memory, self.original = argument._view.memory, untraced(argument)
        self._path = argument._view.path
        self.copy = copied(self.original)

    def take_back(self) -> bool:
        """Checks the copy after fwd has run, and returns whether the original can stand for it. If
        fwd wrote to the copy, the traced argument becomes unusable."""
        if not is_mutable_array(self.original):
            return False
        if is_capturing(self.copy):
            self.memory.tape.guard.expect_same(self.original, self.copy, _FWD_WROTE)
            return False
        is_same = same_bits(self.original, self.copy)
        if not is_same:
            self.memory.overwrite(None)
            self.write_back()
        return bool(is_same)

    def write_back(self) -> None:
        if self.memory.borrowed:
            self.memory.borrowed.write(self.memory.tape, self._path.get, self.copy)


def _memories(
    tape: Tape, values: list[Value], results: list[Any], loans: list[_Loan], constants: list[Any]
) -> list[Memory]:
    """Gives each result a `Memory`, tied to the arguments and other results that it overlaps."""
    sources = [(loan.copy, memory) for loan in loans for memory in loan.memory.with_aliases()]
    memories = []
    for value, result in zip(values, results, strict=True):
        borrowed = None
        if any(overlap(result, other) for other in constants):
            borrowed = Borrowed(result, is_argument=False)
        for loan in loans:
            if loan.memory.borrowed and overlap(result, loan.copy):
                borrowed = Borrowed(result, is_argument=False, after_write=loan.write_back)
        memories.append(Memory(tape, value, result, borrowed))
        for array, memory in sources:
            if overlap(result, array):
                memory.add_alias(memories[-1])
        sources.append((result, memories[-1]))
    return memories


def _pull_back(
    guard: Guard,
    watched: Sequence[list[Watched]],
    bwd: Callable[..., Any],
    fixed: Any,
    saved: Any,
    inputs: Any,
    results: Any,
    cotangents: Any,
) -> list[Any]:
    given = (
        node.xp.zeros(node.shape, node.dtype) if g is None else g.astype(node.dtype)
        for node, g in zip(leaves(results), cotangents, strict=True)
    )
    with guard.running(bwd, itertools.chain(*watched)) as flags:
        gradients = bwd(*fixed, tree_map(copied, saved), with_leaves(results, given))
    found = matched(inputs, gradients, "what bwd returns")
    return [poisoned(copied(gradient), flags) for gradient in found]
