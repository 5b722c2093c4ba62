"""Runs a formula that holds products: as one kernel if that serves, and otherwise stage by stage.

The stages are ordinary formulas around the framework's own product. So the framework
differentiates, maps, shards and exports them as it does any other calls.
"""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

from normcupy._base.dtypes import dtype_name
from normcupy._base.layout import Spec, dense_strides
from normcupy._formula import text
from normcupy._formula.graph import array
from normcupy._formula.products import Stage, Stages, stages_of
from normcupy._frameworks import mixed
from normcupy._frameworks.base import Adapter, Outs
from normcupy._frameworks.registry import known_adapter
from normcupy._fuse.state import array_names
from normcupy._ops import FUSED, LINEAR
from normcupy._ops.base import Arrays, by_name, check_outs
from normcupy._ops.linear import options_of, product_shape
from normcupy._ops.options import FusedOptions


def _spec(shape: Any, dtype: Any) -> Spec:
    return Spec(tuple(shape), dense_strides(tuple(shape)), dtype_name(dtype))


@functools.lru_cache(1024)
def _serves(options: FusedOptions, *kinds: tuple[Any, Any]) -> bool:
    specs = by_name(text.ARRAYS, [_spec(*each) for each in kinds])
    is_static = all(type(n) is int for spec in specs.values() for n in spec.shape)
    return is_static and LINEAR.serves(specs, options)


def _is_one_kernel(options: FusedOptions, kinds: Sequence[tuple[Any, Any]]) -> bool:
    try:
        hash(tuple(kinds))
    except TypeError:  # A size is symbolic.
        return False
    return _serves(options, *kinds)


def _padded(arrays: Sequence[Any]) -> tuple[Any, ...]:
    return (*arrays, *[None] * (len(text.ARRAYS) - len(arrays)))


def _call(adapter: Adapter, op: Any, arrays: Sequence[Any], options: Any, outs: Outs = None) -> Any:
    padded = _padded(arrays)
    return adapter.call_directly(op, padded, options, (), outs) or mixed.call_mixed(
        op, padded, options, (), outs
    )


def _as_layer(stages: Stages, branch: Stage, named: Arrays) -> tuple[str, Any] | None:
    """Gives the branch's product and its bias, if the framework's linear layer is all of it."""
    program = text.parse(branch.formula)
    (node, *others), product = program.results.values(), stages.products.get(branch.arrays[0])
    if others or not product or product.dtype != program.dtypes["y0"]:
        return None
    node = node.inputs[0] if (node.op, node.detail) == ("round", product.dtype) else node
    if node is array("x"):
        return branch.arrays[0], None
    bias = named.get(branch.arrays[-1]) if node is array("x") + array("a1") else None
    if bias is None or branch.arrays[-1] in stages.products:
        return None
    fits = tuple(bias.shape) == tuple(named[product.weight].shape[:1])
    return (branch.arrays[0], bias) if fits and dtype_name(bias.dtype) == product.dtype else None


def _in_stages(
    adapter: Adapter, options: FusedOptions, names: Mapping[str, str], *arrays: Any
) -> tuple[Any, ...]:
    stages = stages_of(options.formula, tuple(each.ndim for each in arrays))
    named = by_name(text.ARRAYS, arrays)

    def run(stage: Stage) -> None:
        given = [*stage.inputs(named).values()]
        array_names.set(by_name(text.ARRAYS, [names.get(name, name) for name in stage.arrays]))
        named.update(
            by_name(stage.results, _call(adapter, FUSED, given, options_of(stage, options)))
        )

    def multiply(name: str, bias: Any) -> Any:
        h, (weight, dtype) = named[stages.input], stages.products[name]
        product_shape(h.shape, named[weight].shape)
        return adapter.product(h, named[weight], bias, dtype)

    if stages.prologue:
        run(stages.prologue)
    for branch in stages.branches:
        if layer := _as_layer(stages, branch, named):
            named[branch.results[0]] = multiply(*layer)
        else:
            named |= {n: multiply(n, None) for n in branch.arrays if n in stages.products}
            run(branch)
    return tuple(named[name] for name in text.parse(options.formula).results)


def _copied(adapter: Adapter, results: Sequence[Any], outs: Sequence[Any]) -> list[Any]:
    """Copies results into the caller's arrays, once all of those are known to fit."""
    found, given = by_name(text.RESULTS, results), by_name(text.RESULTS, outs)
    specs = ({n: _spec(a.shape, a.dtype) for n, a in each.items()} for each in (given, found))
    check_outs(*specs, may_round=True)
    array_names.set({"x": "result"})
    for name, out in given.items():
        node, dtype = array("x"), dtype_name(found[name].dtype)
        formula = text.write([(node, dtype)])
        found[name] = _call(adapter, FUSED, [found[name]], FusedOptions(formula), (out,))[0]
    return [*found.values()]


def call_with_products(
    options: FusedOptions, arrays: Sequence[Any], outs: Outs, names: Mapping[str, str]
) -> Sequence[Any]:
    """Gives the formula's results. `names` are the user's own for its arrays."""
    given = (*arrays, *(each for each in outs if each is not None)) if outs else arrays
    adapter, *others = {known_adapter(type(each)) for each in given}
    loans: Sequence[mixed.Loan] = ()
    if others or not adapter:
        adapter, own, outs, loans = mixed.in_one_framework(LINEAR, _padded(arrays), outs)
        arrays = own[: len(arrays)]
    kinds = [(each.shape, each.dtype) for each in arrays]
    # Blocks finish at different times, so the kernel cannot write what may be one of its inputs.
    may_be_input = outs and any((tuple(o.shape), o.dtype) in kinds for o in outs if o is not None)
    unfilled = outs

    def as_one(*given: Any) -> Sequence[Any]:
        nonlocal unfilled
        direct, unfilled = (None, outs) if may_be_input else (outs, None)
        return [each for each in _call(adapter, LINEAR, given, options, direct) if each is not None]

    general = functools.partial(_in_stages, adapter, options, names)
    if _is_one_kernel(options, kinds):
        results = adapter.call_either(as_one, general, arrays)
    else:
        results = general(*arrays)
    if unfilled:
        results = _copied(adapter, results, unfilled)
    if loans:
        mixed.hand_back(loans, adapter, results)
    return results
