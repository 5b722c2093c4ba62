"""Turns a trace into a generated function, its caller, which passes arguments on to the op.

As with a launcher, a repeat call has no time for loops over its arguments. A caller's guards check
that they are of the kinds that were traced. If not, it returns None with nothing done.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

from normcupy._base.arguments import refuse_range
from normcupy._base.code_builder import CodeBuilder, listed
from normcupy._formula.text import parse
from normcupy._frameworks.base import Adapter
from normcupy._frameworks.dispatch import call
from normcupy._frameworks.registry import known_adapter
from normcupy._fuse.paths import follow
from normcupy._fuse.results import Returned, Slot, place_outs
from normcupy._fuse.stages import call_with_products
from normcupy._fuse.state import LARGEST_INT, array_names
from normcupy._fuse.trace import (
    FLOAT,
    INT,
    NUMBER_KINDS,
    ArrayKind,
    Traced,
    constant_key,
)
from normcupy._ops import FUSED

# A caller takes the positional arguments, the keyword arguments and `out`. A fourth argument says
# that the trace was made for this very call, so that the guards on outside values are skipped.
Caller = Callable[..., Any]


def _checked_outs(out: Any, returned: Returned) -> tuple[Any, ...] | None:
    outs: list[Any] = []
    place_outs(out, returned, outs)
    return tuple(outs) or None


def _expression(code: CodeBuilder, returned: Returned) -> str:
    if isinstance(returned, Slot) and returned.dropped:
        return f"{code.bind(f'finish{id(returned)}', returned.finished)}(results)"
    if isinstance(returned, Slot):
        return f"v{returned.place}" if returned.is_argument else f"results[{returned.place}]"
    members = listed(_expression(code, each) for each in returned.members)
    if returned.make is tuple:
        return members
    return f"{code.bind(f'make{id(returned)}', returned.make)}({members})"


def _write_guard(code: CodeBuilder, name: str, value: Any, kind: Any) -> None:
    code.require(f"type({name}) is {code.bind(f'{name}_type', type(value))}")
    if isinstance(kind, ArrayKind):
        equals = "is" if kind.framework == "torch" and not hasattr(value, "framework") else "=="
        code.require(f"{name}.dtype {equals} {code.bind(f'{name}_dtype', kind.dtype)}")
        code.require(f"{name}.ndim == {code.bind(f'{name}_ndim', kind.ndim)}")
        if kind.framework == "jax":
            code.require(f"getattr({name}, 'weak_type', False) == {bool(kind.is_weak)}")
        if hasattr(type(value), "framework"):
            code.require(f"{name}.framework == {code.bind(f'{name}_framework', kind.framework)}")
    elif kind == INT:
        code.require(f"{-LARGEST_INT} < {name} < {LARGEST_INT}")
    elif kind in NUMBER_KINDS:
        is_other = f"{name} or {code.bind('copysign', math.copysign)}(1, {name}) > 0"
        code.require(is_other if kind == FLOAT else f"not ({is_other})")
    else:
        same = f"{code.bind('key', constant_key)}({name}) == {code.bind(f'{name}_key', kind[1])}"
        code.require(f"{name} is {code.bind(f'{name}_value', value)} or {same}")


def write_caller(traced: Traced, values: Sequence[Any], keywords: tuple[str, ...]) -> Caller:
    """Generates a trace's caller. `values` are a call's positional arguments, and then those of
    `keywords`."""
    code = CodeBuilder("caller", ["args", "kwargs", "out", "is_new=False"])
    names, split = [f"v{place}" for place in range(len(values))], len(values) - len(keywords)
    code.require(f"len(args) == {split}")
    code.add(f"{listed(names[:split])} = args")
    if keywords:
        code.require(f"(*kwargs,) == {code.bind('keywords', keywords)}")
        code.add(f"{listed(names[split:])} = kwargs.values()")
    else:
        code.require("not kwargs")
    for each in zip(names, values, traced.kinds, strict=True):
        _write_guard(code, *each)
    for name, kind in zip(names, traced.kinds, strict=True):
        if traced.depends_on_device and isinstance(kind, ArrayKind) and kind.framework == "torch":
            code.require(f"{name}.is_cuda == {bool(kind.is_cuda)}")
    for place, (read, value) in enumerate(traced.settings.items()):
        code.require(f"{code.bind(f'setting{place}', read)}() is {code.bind(f'set{place}', value)}")
    traced.outside.write_guards(code, "not is_new")

    for number, (place, what, low, high) in enumerate(traced.ranges):
        limits = code.bind(f"low{number}", low), code.bind(f"high{number}", high)
        refuse = f"{code.bind('refuse', refuse_range)}({code.bind(f'what{number}', what)}"
        is_inside = f"{limits[0]} <= v{place} <= {limits[1]}"
        code.add(f"if not {is_inside}: {refuse}, v{place}, {', '.join(limits)})")
    arrays = [f"v{path[0]}" for path in traced.arrays]
    if any(path[1:] for path in traced.arrays):
        arrays = [f"a{place}" for place in range(len(arrays))]
        parts = (
            f"{code.bind('follow', follow)}({listed(names)}, {code.bind('paths', traced.arrays)})"
        )
        code.add(f"{listed(arrays)} = {parts}")
    has_products = bool(parse(traced.formula).products)
    absent = [] if has_products else ["None"] * (len(FUSED.inputs) - len(arrays))
    code.add(f"arrays = {listed(arrays + absent)}")
    code.bind("returned", traced.returned)
    checked = f"{code.bind('checked_outs', _checked_outs)}(out, returned)"
    code.add(f"outs = None if out is None else {checked}")

    # Options are cache keys, which must be equal just when they act alike. NaN equals only itself.
    nan = code.bind("nan", math.nan)
    floats = (
        code.bind(f"n{place}", each)
        if isinstance(each, float)
        else f"float(v{each}) + 0.0 if v{each} == v{each} else {nan}"
        for place, each in enumerate(traced.numbers)
    )
    code.add(f"numbers = {listed(floats)}")
    options = f"{code.bind('formula', traced.formula)}, numbers, {code.bind('axis', traced.axis)}"
    results = f"{code.bind('call', call)}({code.bind('op', FUSED)}, arrays, outs, (), {options})"
    adapter = known_adapter(type(values[traced.arrays[0][0]]))
    made = f"{code.bind('options_of', FUSED.cached_options)}({options})"
    if all(isinstance(each, float) for each in traced.numbers):
        made = code.bind("options", FUSED.make_options(traced.formula, traced.numbers, traced.axis))
    if has_products:
        runs = code.bind("with_products", call_with_products)
        results = f"{runs}({made}, arrays, outs, {code.bind('names', traced.names)})"
    elif not adapter or type(adapter).call_directly is Adapter.call_directly:
        code.add(f"{code.bind('set_names', array_names.set)}({code.bind('names', traced.names)})")
    else:
        directly = code.bind("directly", adapter.call_directly)
        results = f"{directly}(op, arrays, {made}, (), outs) or {results}"
    code.add(f"results = {results}")
    code.add(f"return {_expression(code, traced.returned)}")
    return code.function()
