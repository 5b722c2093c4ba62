"""The named ops inside a formula: each adds its own definition to the graph."""

from collections.abc import Iterator, Sequence
from typing import Any

from normcupy._base.dtypes import FLOATS, INTEGERS
from normcupy._base.quantization import Quantization
from normcupy._formula.functions import centered, norm_factor
from normcupy._formula.graph import (
    Node,
    Rotation,
    Varies,
    apply,
    array,
    in_order,
    number,
    rewritten,
    rounded,
    row_mean,
    substituted,
)
from normcupy._frameworks import registry
from normcupy._frameworks.base import Adapter, Outs
from normcupy._fuse.paths import POSITIONS, SCALE, TABLE, with_step
from normcupy._fuse.promotion import Type
from normcupy._fuse.symbol import NO_SECOND_REDUCTION, Quantized, Symbol
from normcupy._ops import GATED, QUANTIZE, ROPE, ROW_NORM, definitions
from normcupy._ops.base import Arrays, Names, Op, by_name

_ANY_NUMBER = 2.0  # It stands in for a symbolic option. No definition treats it specially.


def _halves(packed: Node, packing: str) -> list[Node]:
    """Gives the gate and up, computed from those halves of each array."""
    steps = in_order([packed])
    if any(
        node.primitive.reads_row or node.primitive.bind or node.op == "linear" for node in steps
    ):
        raise ValueError(
            "a formula cannot split what it has normalised or summed or rotated or dropped out, or "
            "a product; pass `up` apart from the gate"
        )
    return [with_step(packed, packing, half) for half in range(2)]


def _check_floats(given: Arrays) -> None:
    """Refuses integer arrays, as the ops do outside a formula. Any array but x may hold bools."""
    for name, each in given.items():
        if isinstance(each, Symbol) and each.type.is_array:
            dtype = each.type.dtype
            if dtype in INTEGERS or (name, dtype) == ("x", "bool"):
                raise TypeError(f"{name} has dtype {dtype}; use one of {', '.join(FLOATS)}")


def float_array(name: str, value: Any) -> Symbol:
    """Checks the main operand of an op that is written as a formula."""
    if not isinstance(value, Symbol) or not value.type_of(value).is_array:
        raise TypeError(f"{name} is not an array")
    if value.type.dtype not in FLOATS:
        raise TypeError(f"{name} has dtype {value.type.dtype}; use one of {', '.join(FLOATS)}")
    return value


def _with_array_options(node: Node) -> Node:
    """JAX traces a float as an array. A step that takes only a number is then spelled out."""
    if not node.primitive.takes_number or not any(n.varies for n in node.inputs[1:]):
        return node
    x, option = node.inputs
    if node.op == "activate":
        return x * apply("sigmoid", x * option)
    x = centered(x) if node.detail else x
    return x * norm_factor(row_mean(x * x), option)


def _rope(x: Any, cos: Any, sin: Any, positions: Any, rotation: Rotation) -> Symbol:
    some = next(each for each in (x, cos, sin, positions) if isinstance(each, Symbol))
    value, *tables = map(some.value_of, (x, cos, sin))
    if any(each.varies == Varies.NEVER for each in (value, *tables)):
        raise TypeError("RoPE's x, cos and sin must be arrays")
    _check_floats({"x": x, "cos": cos, "sin": sin})
    if positions is not None and (dtype := some.type_of(positions).dtype) not in INTEGERS:
        raise TypeError(f"positions has dtype {dtype}; use one of {', '.join(INTEGERS)}")
    node = None if positions is None else some.integer_of(positions, dtype)
    index = [] if node is None else [node.inputs[0] if node.op == "integer" else node]
    if any(each.op != "array" for each in index):
        raise TypeError("positions must be one of the formula's arguments, as it was passed")
    if (positions.ndim + 1 if index else max(cos.ndim, sin.ndim)) > x.ndim:
        raise ValueError("cos and sin, or the positions, have more leading axes than x")
    tables = [with_step(each, TABLE, *(i.detail for i in index)) for each in tables]
    index = [with_step(each, POSITIONS) for each in index]
    node = apply("rope", value, *tables, *index, detail=rotation)
    return x.made(node, Type(x.type.dtype, ndim=x.ndim), cos, sin)


def _quantized(y: Any, how: Quantization, scale: Any, along_last: bool) -> list[Quantized]:
    """Gives symbols for y's quantised values and scales. Unless `along_last`, a row is that of the
    formula's norms."""
    some = next(each for each in (y, scale) if isinstance(each, Symbol))
    given = [some.value_of(each) for each in (scale, how.number) if each is not None]
    if some.value_of(y).varies == Varies.NEVER or not y.ndim:
        raise TypeError("quantising needs an array with at least one axis")
    _check_floats({"x": y, "scale": scale})
    if any(each.inputs and each.varies != Varies.NEVER for each in given):
        raise TypeError("a format's array must be one of the formula's arguments, as it was passed")
    if along_last and how.block:
        y.trace.needs_last_axis = True
    elif along_last and (not given or getattr(scale, "ndim", 0) > 0):
        y.trace.reduce_over(-1, y.ndim)
    scales = (with_step(each, SCALE) for each in given)
    node = apply("quantize", y.value_of(y), *scales, detail=how[:-1])
    return [Quantized(y, node, is_scale=is_scale) for is_scale in (False, True)]


class _SymbolAdapter(Adapter):
    takes_any_array = True

    def _ropes(self, arrays: Sequence[Any], options: Any) -> Iterator[Symbol | None]:
        rotation = Rotation(options.interleaved, options.rotary_dim)
        half = len(arrays) // 2
        for x, weight, cos, sin, positions in (arrays[:half], arrays[half:]):
            if x is not None and weight is not None:
                x = self._results(ROW_NORM, {"x": x, "weight": weight}, options.norm())["y"]
            yield None if x is None else _rope(x, cos, sin, positions, rotation)

    def call(
        self, op: Op, arrays: Sequence[Any], options: Any, wanted: Names, outs: Outs
    ) -> list[Any]:
        if any(isinstance(each, Symbol) and each.dropped for each in (*arrays, *options)):
            raise TypeError(NO_SECOND_REDUCTION)
        if op is ROPE and not wanted and not outs:
            return [*self._ropes(arrays, options), None, None]
        if op not in (GATED, ROW_NORM, QUANTIZE) or wanted or outs:
            raise TypeError(
                "a formula can hold row norms, gated ops, RoPE and quantize, with no out="
            )
        given = by_name(op.inputs, arrays)
        how, scale = options.quantization, given.pop("scale", None)
        if op is not QUANTIZE:
            made = self._results(op, given, options._replace(quantization=None))
        else:
            made = {"y": given["x"]}
        if how:
            made["y"], made["found_scale"] = _quantized(made["y"], how, scale, op is not ROW_NORM)
        return [made.get(name) for name in op.outputs]

    def _results(self, op: Op, given: Arrays, options: Any) -> dict[str, Symbol]:
        some = next(each for each in given.values() if isinstance(each, Symbol))
        inputs = {array(name): some.value_of(each) for name, each in given.items()}
        x = given["x"]
        if inputs[array("x")].varies == Varies.NEVER:
            raise TypeError("x is a number; it must be an array")
        _check_floats(given)
        symbols = {k: v for k, v in options._asdict().items() if isinstance(v, Symbol)}
        options = options._replace(**dict.fromkeys(symbols, _ANY_NUMBER))
        for name, symbol in symbols.items():
            if symbol.ndim:
                raise TypeError(f"{name} must be a number, not an array")
            if name in ("eps", "limit"):
                some.trace.require_between(name, symbol, 0)

        types = {name: some.type_of(each) for name, each in given.items()}
        own = {n: (t if t.is_array and t.category else x.type).dtype for n, t in types.items()}
        if op is GATED:
            formula = definitions.gated(options)
            if "up" not in given:
                inputs[array("x")], inputs[array("up")] = _halves(x.node, options.packing)
        else:
            x.trace.reduce_over(options.axis, x.ndim)
            formula = definitions.row_norm(own, options)
        inputs |= {number(k): some.value_of(v) for k, v in {**formula.numbers, **symbols}.items()}
        results = substituted(formula.only(("y", "total")).results, inputs)
        if any(each.type.is_array for each in symbols.values()):
            results = rewritten(results, _with_array_options)
        dtype = getattr(options, "dtype", None)
        if dtype and not options.stepwise:
            results["y"] = rounded(results["y"], options.dtype)
        ndim = max(each.ndim for each in types.values())
        dtypes = {"y": dtype or own["x"], "total": own.get("residual", own["x"])}
        return {
            name: x.made(node, Type(dtypes[name], ndim=ndim), *given.values())
            for name, node in results.items()
        }


registry.register(Symbol, _SymbolAdapter())
