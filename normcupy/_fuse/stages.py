"""Runs a formula that holds products: as one kernel if that serves, and otherwise stage by stage.

The stages are ordinary formulas around the framework's own product. So the framework
differentiates, maps, shards and exports them as it does any other calls.
"""

import functools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from normcupy._base.dtypes import FLOATS, arithmetic_dtype, dtype_name
from normcupy._base.layout import Spec, dense_strides
from normcupy._formula import text
from normcupy._formula.graph import apply, array
from normcupy._formula.products import Stage, terms_added, without_bias
from normcupy._frameworks import mixed
from normcupy._frameworks.base import Adapter, Outs
from normcupy._frameworks.registry import known_adapter
from normcupy._fuse.state import array_names
from normcupy._ops import FUSED, LINEAR
from normcupy._ops.base import Specs, by_name, check_outs
from normcupy._ops.linear import described, options_of, stages_for
from normcupy._ops.options import FusedOptions


class _Product(NamedTuple):
    """A call of the framework's product. Its operands are named as a stage's are."""

    result: str
    input: str
    weight: str
    dtype: str
    bias: str | None = None


class _Schedule(NamedTuple):
    has_one_kernel: bool  # whether one kernel could take the place of the steps
    steps: Sequence[_Product | tuple[Stage, FusedOptions]]
    results: Sequence[str]


def _spec(shape: Any, dtype: Any) -> Spec:
    return Spec(tuple(shape), dense_strides(tuple(shape)), dtype_name(dtype))


def _with_bias(branch: Stage, product: _Product, specs: Specs) -> tuple[Stage, _Product]:
    """Has a product add its bias before it is rounded, and gives what is left of the branch."""
    terms, shapes = terms_added(branch, product.result), (specs[product.weight].shape[:1], (1,))
    arrays = ((name, specs[name]) for name in terms if name and name in specs)
    biases = [n for n, each in arrays if each.dtype == product.dtype and each.shape in shapes]
    if biases and len(terms) == 1:
        return without_bias(branch, product.result, biases[0]), product._replace(bias=biases[0])
    return branch, product._replace(dtype=arithmetic_dtype(product.dtype)) if biases else product


def _only_stores(branch: Stage, product: _Product) -> bool:
    """Whether a branch's one result is the product as the framework gives it."""
    program = text.parse(branch.formula)
    node, *others = program.results.values()
    node = node.inputs[0] if (node.op, node.detail) == ("round", product.dtype) else node
    is_alike = (product.result, product.dtype) == (branch.arrays[0], program.dtypes["y0"])
    return is_alike and not others and node is array("x")


@functools.lru_cache(1024)
def _schedule(
    options: FusedOptions, kinds: Sequence[tuple[Any, Any]], names: Sequence[str]
) -> _Schedule:
    """Checks and schedules a call on arrays of these shapes, dtypes and names."""
    specs = by_name(text.ARRAYS, [_spec(*each) for each in kinds])
    stages = stages_for(specs, options)
    described(stages, specs, options, names)
    steps: list[Any] = [(s, options_of(s, options)) for s in stages.before]
    for branch in stages.branches:
        for name in [each for each in branch.arrays if each in stages.products]:
            product = _Product(name, stages.input, *stages.products[name])
            branch, product = _with_bias(branch, product, specs)
            steps.append(product)
        if _only_stores(branch, product):
            steps[-1] = product._replace(result=branch.results[0])
        else:
            steps.append((branch, options_of(branch, options)))
    is_static = all(type(n) is int for spec in specs.values() for n in spec.shape)
    has_one_kernel = is_static and LINEAR.serves(specs, options)
    return _Schedule(has_one_kernel, steps, [*text.parse(options.formula).results])


def _padded(arrays: Sequence[Any]) -> tuple[Any, ...]:
    return (*arrays, *[None] * (len(text.ARRAYS) - len(arrays)))


def _call(adapter: Adapter, op: Any, arrays: Sequence[Any], options: Any, outs: Outs = None) -> Any:
    padded = _padded(arrays)
    return adapter.call_directly(op, padded, options, (), outs) or mixed.call_mixed(
        op, padded, options, (), outs
    )


def _in_stages(
    adapter: Adapter, schedule: _Schedule, names: Mapping[str, str], *arrays: Any
) -> tuple[Any, ...]:
    named = by_name(text.ARRAYS, arrays)
    for step in schedule.steps:
        if isinstance(step, _Product):
            factors = named[step.input], named[step.weight]
            named[step.result] = adapter.product(*factors, named.get(step.bias or ""), step.dtype)
            continue
        stage, options = step
        array_names.set(by_name(text.ARRAYS, [names.get(name, name) for name in stage.arrays]))
        results = _call(adapter, FUSED, [named[name] for name in stage.arrays], options)
        named |= by_name(stage.results, results)
    return tuple([named[name] for name in schedule.results])


def _copied(adapter: Adapter, results: Sequence[Any], outs: Sequence[Any]) -> list[Any]:
    """Copies results into the caller's arrays, once all of those are known to fit."""
    found, given = by_name(text.RESULTS, results), by_name(text.RESULTS, outs)
    specs = ({n: _spec(a.shape, a.dtype) for n, a in each.items()} for each in (given, found))
    check_outs(*specs, may_round=True)
    adapter.check_outs(LINEAR, results, given)
    array_names.set({"x": "result"})
    for name, out in given.items():
        node, dtype = array("x"), dtype_name(found[name].dtype)
        if dtype not in FLOATS:
            node = apply("integer", node, detail="uint8" if dtype == "bool" else dtype)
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
    kinds = tuple([(each.shape, each.dtype) for each in arrays])
    labels = tuple(map(names.get, text.ARRAYS[: len(kinds)], text.ARRAYS))
    try:
        schedule = _schedule(options, kinds, labels)
    except TypeError:  # Perhaps a size is only symbolic, and so has no hash.
        schedule = _schedule.__wrapped__(options, kinds, labels)
    # Blocks finish at different times, so the kernel cannot write what may be one of its inputs.
    may_be_input = outs and any((tuple(o.shape), o.dtype) in kinds for o in outs if o is not None)
    unfilled = outs

    def as_one(*given: Any) -> Sequence[Any]:
        nonlocal unfilled
        direct, unfilled = (None, outs) if may_be_input else (outs, None)
        return [each for each in _call(adapter, LINEAR, given, options, direct) if each is not None]

    general = functools.partial(_in_stages, adapter, schedule, names)
    if schedule.has_one_kernel:
        results = adapter.call_either(as_one, general, arrays)
    else:
        results = general(*arrays)
    if unfilled:
        results = _copied(adapter, results, unfilled)
    if loans:
        mixed.hand_back(loans, adapter, results)
    return results
