"""The named ops inside a formula: each adds its own definition to the graph."""

from collections.abc import Sequence
from typing import Any

from normcupy import _definitions
from normcupy._dtypes import dtype_name
from normcupy._formula.graph import Node, Varies, array, in_order, number, rounded, substituted
from normcupy._formula.text import OVER_ROW
from normcupy._frameworks import registry
from normcupy._frameworks.base import Adapter, Outs
from normcupy._fuse.symbol import Symbol
from normcupy._ops import GATED, ROW_NORM
from normcupy._ops.base import Names, Op, by_name

_ANY_NUMBER = 2.0  # no definition has a special case for it


def _halves(packed: Node, packing: str) -> list[Node]:
    """The gate and up, computed from those halves of each array. An array's name is a path: the
    argument's position, and then the halves to take."""
    order = in_order([packed])
    if any(node.op in OVER_ROW for node in order):
        raise ValueError(
            "a formula cannot split what it has normalised or summed; pass `up` apart from the gate"
        )
    arrays = [node for node in order if node.op == "array"]
    return [
        substituted({"": packed}, {a: array((*a.detail, (packing, half))) for a in arrays})[""]
        for half in range(2)
    ]


class _SymbolAdapter(Adapter):
    takes_any_array = True

    def call(
        self, op: Op, arrays: Sequence[Any], options: Any, wanted: Names, outs: Outs
    ) -> list[Any]:
        if op not in (GATED, ROW_NORM) or wanted or outs or options.fp8:
            raise TypeError(
                "a formula can hold row norms and gated ops, with no out= and no quantize="
            )
        given = by_name(op.inputs, arrays)
        some = next(each for each in given.values() if isinstance(each, Symbol))
        leaves = {array(name): some.value_of(each) for name, each in given.items()}
        x = given["x"]
        if leaves[array("x")].varies == Varies.NEVER:
            raise TypeError("x is a number; it must be an array")
        symbols = {k: v for k, v in options._asdict().items() if isinstance(v, Symbol)}
        options = options._replace(**dict.fromkeys(symbols, _ANY_NUMBER))
        for name, symbol in symbols.items():
            if symbol.node.varies != Varies.NEVER:
                raise TypeError(f"{name} must be a number, not an array")
            if name in ("eps", "limit") and symbol.node.op == "number":
                some.trace.non_negative[symbol.node.detail] = name

        own = {name: dtype_name(getattr(each, "dtype", x.dtype)) for name, each in given.items()}
        stored: dict[str, str | None] = {}
        if op is GATED:
            formula = _definitions.gated(options)
            if "up" not in given:
                leaves[array("x")], leaves[array("up")] = _halves(x.node, options.packing)
        else:
            x.trace.reduce_over(options.axis, x.ndim)
            formula = _definitions.row_norm(own, options)
            stored["total"] = own.get("residual")
            stored["y"] = options.dtype or (own["x"] if options.stepwise else None)
        leaves |= {number(k): some.value_of(v) for k, v in {**formula.numbers, **symbols}.items()}
        results = substituted(formula.only(("y", "total")).results, leaves)
        if getattr(options, "dtype", None) and not options.stepwise:
            results["y"] = rounded(results["y"], options.dtype)
        ndim = max(getattr(each, "ndim", 0) for each in given.values())
        made = {
            name: Symbol(x.trace, node, ndim, stored.get(name) or own["x"], stored.get(name))
            for name, node in results.items()
        }
        return [made.get(name) for name in op.outputs]


registry.register(Symbol, _SymbolAdapter())
