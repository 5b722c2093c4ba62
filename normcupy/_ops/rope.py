"""RoPE on x, and perhaps on k, each with an RMSNorm first if it has a weight.

It is a call of the fused op for each of those two sides, and one launch for both. No input serves
both sides: the tables are passed twice, so the framework adds up their two gradients.
"""

import functools
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple, get_args

from normcupy._base.arguments import choice, flag, integer, number
from normcupy._base.dtypes import dtype_name
from normcupy._base.layout import Result, Shape
from normcupy._cuda.device import Device
from normcupy._cuda.plan import Plan
from normcupy._formula import graph, text
from normcupy._formula.library import Library
from normcupy._ops import definitions
from normcupy._ops.backends import BackendOp, Planning, Views
from normcupy._ops.base import Arrays, Dtypes, Names, Op, Run, Specs, by_input, gradient_names
from normcupy._ops.fused import FUSED, FUSED_BACKWARD
from normcupy._ops.options import FusedOptions, Rounding, RowNormOptions
from normcupy._ops.shapes import broadcasts, own_shape
from normcupy.kernels.rows._planner import plan_together

# Each side names its five inputs, its result and its statistics.
_SIDES = (
    ("x", "weight", "cos", "sin", "positions", "y", "statistics"),
    ("k", "k_weight", "k_cos", "k_sin", "k_positions", "y1", "k_statistics"),
)
_INPUTS = tuple(name for side in _SIDES for name in side[:5])
_POSITIONS = tuple(side[4] for side in _SIDES)
_PRIMARY_INPUTS = {
    prefix + name: side[0] for side in _SIDES for name in side for prefix in ("", "d")
}
_AS_FIRST = {d + k: d + q for q, k in zip(*_SIDES, strict=True) for d in ("", "d")}


class RopeOptions(NamedTuple):
    """Exported programs store this record, as they do those of options.py."""

    interleaved: bool = False
    rotary_dim: int | None = None
    eps: float = 1e-6
    weight_offset: float = 0.0
    stepwise: bool = False
    dependent_launch: bool = True
    batch: int = 0

    def norm(self) -> RowNormOptions:
        return RowNormOptions(
            eps=self.eps, weight_offset=self.weight_offset, stepwise=self.stepwise
        )


def rope_options(
    interleaved: bool = False,
    rotary_dim: int | None = None,
    eps: float = 1e-6,
    weight_offset: float = 0.0,
    rounding: Rounding = "once",
    *,
    dependent_launch: bool = True,
) -> RopeOptions:
    if rotary_dim is not None and integer("rotary_dim", rotary_dim, minimum=2) % 2:
        raise ValueError(f"rotary_dim must be even, got {rotary_dim}")
    return RopeOptions(
        flag("interleaved", interleaved),
        None if rotary_dim is None else int(rotary_dim),
        number("eps", eps, minimum=0),
        number("weight_offset", weight_offset),
        choice("rounding", rounding, get_args(Rounding)) == "stepwise",
        dependent_launch,
    )


class Side(NamedTuple):
    options: FusedOptions
    names: Mapping[str, str]  # the fused op's name for each of this side's operands

    def inward(self, operands: Mapping[str, Any]) -> dict[str, Any]:
        return {self.names[name]: each for name, each in operands.items() if name in self.names}

    def outward(self, operands: Mapping[str, Any]) -> dict[str, Any]:
        return {own: operands[name] for own, name in self.names.items() if name in operands}


@functools.lru_cache(256)
def _side(own: Names, dtypes: tuple[str | None, ...], options: RopeOptions) -> Side:
    """Builds the fused call for one side. `dtypes` are those of its inputs, or None for each that
    is absent."""
    present = [name for name, dtype in zip(own, dtypes, strict=False) if dtype]
    names = dict(zip(present, text.ARRAYS, strict=False))
    y, *others = (graph.array(name) for name in names.values())
    dtype, weight_dtype = dtypes[:2]
    assert dtype
    if weight_dtype:
        norm = definitions.row_norm({"x": dtype, "weight": weight_dtype}, options.norm())
        leaves = {graph.array("weight"): others.pop(0)}
        leaves |= {graph.number("eps"): graph.number("n0")}
        leaves |= {graph.number("weight_offset"): graph.number("n1")}
        y = graph.substituted(norm.results, leaves)["y"]
    rotation = graph.Rotation(options.interleaved, options.rotary_dim)
    formula = text.write([(graph.apply("rope", y, *others, detail=rotation), dtype)])
    offsets = (options.weight_offset,) if options.weight_offset else ()
    numbers = (options.eps, *offsets) if weight_dtype else ()
    names |= {own[5]: "y0", own[6]: "statistics"}
    names |= {f"d{name}": f"d{slot}" for name, slot in names.items()}
    fused = FusedOptions(formula, numbers, (-1,), options.dependent_launch, options.batch)
    return Side(fused, names)


def _check_shapes(inputs: Specs, own: Names, options: RopeOptions) -> None:
    """Checks that no array makes the result larger than x. The fused op checks the rest."""
    x, weight, cos, sin, positions = (
        own_shape(inputs[name], options) if name in inputs else None for name in own[:5]
    )
    name = own[0] if own[0] == "k" or "k" not in inputs else "q"
    if not x:
        raise ValueError(f"{name} has no axes; its last must hold the channels to rotate")
    span = graph.Rotation(options.interleaved, options.rotary_dim).pairing(x[-1]).span
    if weight is not None and not (weight and weight[-1] == x[-1] and broadcasts(weight, x)):
        raise ValueError(
            f"{name}_weight has shape {weight}; it must broadcast to {name}'s, {x}, and have its "
            "whole last axis"
        )
    if positions is not None and not broadcasts(positions, x[:-1]):
        raise ValueError(
            f"positions has shape {positions}; it must broadcast to {name}'s leading axes, "
            f"{x[:-1]}, so give it length 1 on the heads' axis"
        )
    for label, table in (("cos", cos), ("sin", sin)):
        if not table or (table[-1] != span and 2 * table[-1] != span):
            raise ValueError(
                f"{label} has shape {table}; to rotate {span} channels its last axis must be "
                f"{span // 2} or {span}"
            )
        if positions is None and not broadcasts(table[:-1], x[:-1]):
            raise ValueError(
                f"{label} has shape {table}; its leading axes must broadcast to {name}'s, "
                f"{x[:-1]}, so give it length 1 on the heads' axis"
            )
        if positions is not None and len(table) != 2:
            raise ValueError(f"{label} has shape {table}; with positions it must have two axes")


class _RopeOp(BackendOp):
    options_type = RopeOptions
    make_options = staticmethod(rope_options)
    fused: Any

    def sides(self, dtypes: Mapping[str, str], options: RopeOptions) -> list[Side]:
        sides = (own for own in _SIDES if own[0] in dtypes)
        return [_side(own, tuple(map(dtypes.get, own[:5])), options) for own in sides]

    def _sides_with_results(self, dtypes: Mapping[str, str], options: RopeOptions) -> list[Side]:
        results = dtypes.keys() & self.outputs
        return [side for side in self.sides(dtypes, options) if results & side.names.keys()]

    def independent_axes(self, ndim: int, options: RopeOptions) -> Shape:
        return tuple(range(ndim - 1))

    def axis_order(self, ndim: int, options: RopeOptions) -> Shape:
        return tuple(range(ndim))

    def integer_inputs(self, options: RopeOptions) -> Names:
        return _POSITIONS

    def primary_input(self, name: str) -> str:
        return _PRIMARY_INPUTS[name]

    def _results(self, inputs: Specs, options: RopeOptions, wanted: Names) -> dict[str, Result]:
        for own in _SIDES:
            if any(self.primary_input(name) == own[0] for name in inputs):
                for name in (own[0], *own[2:4]):
                    if name not in inputs:
                        raise TypeError(f"{name} is None; pass an array")
                _check_shapes(inputs, own, options)
        results: dict[str, Result] = {}
        for side in self.sides({name: spec.dtype for name, spec in inputs.items()}, options):
            names = tuple(side.inward(dict.fromkeys(wanted)))
            results |= side.outward(self.fused.results(side.inward(inputs), side.options, names))
        return results

    def shard_labels(
        self, shapes: Mapping[str, Shape], options: RopeOptions
    ) -> dict[str, tuple[int | None, ...]]:
        labels: dict[str, tuple[int | None, ...]] = {}
        for side in self.sides(dict.fromkeys(shapes, "float32"), options):
            labels |= side.outward(self.fused.shard_labels(side.inward(shapes), side.options))
        return {name: labels[name] for name in shapes}

    def decomposed(
        self,
        inputs: Arrays,
        dtypes: Dtypes,
        options: RopeOptions,
        library: Library,
        wanted: Collection[str],
    ) -> dict[str, Any]:
        found: dict[str, Any] = {}
        for side in self.sides(dtypes, options):
            given, names = side.inward(inputs), side.inward(dict.fromkeys(wanted))
            found |= side.outward(self.fused.decomposed(given, {}, side.options, library, names))
        return found

    def run_on_host(self, arrays: Arrays, options: RopeOptions) -> None:
        """Each side is a call of its own, with its own dtype for arithmetic."""
        dtypes = {name: dtype_name(array.dtype) for name, array in arrays.items()}
        for side in self._sides_with_results(dtypes, options):
            self.fused.run_on_host(side.inward(arrays), side.options)

    def plan(
        self, specs: Specs, options: RopeOptions, device: Device, scratch_limit: float | None = None
    ) -> Plan:
        """One side alone is a call of the fused op, which can run in pieces to save scratch."""
        side, *others = self.sides({name: spec.dtype for name, spec in specs.items()}, options)
        if others:
            return super().plan(specs, options, device, scratch_limit)
        return self.fused.plan(side.inward(specs), side.options, device, scratch_limit)

    def _planning(self, views: Views, options: RopeOptions) -> Planning:
        dtypes = {name: view.dtype for name, view in self.with_work(views).items()}
        sides = self._sides_with_results(dtypes, options)
        calls = [self.fused.kernel_call(side.inward(views), side.options) for side in sides]
        return views, lambda builder, _: plan_together(builder, calls), 0


class _Forward(_RopeOp):
    name = "rope"
    fused = FUSED
    inputs = _INPUTS
    statistics = ("statistics", "k_statistics")
    outputs = ("y", "y1", *statistics)
    overwritable = ("x", "k")

    def name_in_single_call(self, name: str) -> str:
        return _AS_FIRST.get(name, name)

    def unread(self, inputs: Arrays, options: RopeOptions, needed: Collection[str]) -> Names:
        """With no norm the op is linear in x, so only the tables' gradients read x."""
        return tuple(
            x
            for x, weight, cos, sin, *_ in _SIDES
            if weight not in inputs and cos not in needed and sin not in needed
        )

    def may_overwrite(self, output: str, name: str) -> bool:
        return name == self.primary_input(output)

    save_for_backward = Op.save_inputs

    def vjp(
        self,
        run: Run,
        saved: Arrays,
        options: RopeOptions,
        cotangents: Arrays,
        needed: Collection[str],
    ) -> dict[str, Any]:
        given = {f"d{name}": each for name, each in cotangents.items() if each is not None}
        reached = set(map(self.primary_input, given))
        floats = [n for n in needed if self.primary_input(n) in reached and n not in _POSITIONS]
        wanted = gradient_names(floats, self.inputs)
        if not wanted:
            return {}
        # A cotangent has the shape and dtype of an x that is not read, and so can stand in for it.
        unread = self.unread(saved, options, needed)
        given |= {
            self.primary_input(n): each
            for n, each in given.items()
            if self.primary_input(n) in unread
        }
        named = self.name_in_single_call if reached == {"k"} else str
        inputs = {
            named(n): a for n, a in {**saved, **given}.items() if self.primary_input(n) in reached
        }
        found = run(ROPE_BACKWARD, inputs, options, tuple(map(named, wanted)))
        return by_input({name: found[named(name)] for name in wanted})


ROPE = _Forward()


class _Backward(_RopeOp):
    name = "rope_backward"
    forward_op = ROPE
    fused = FUSED_BACKWARD
    inputs = (*_INPUTS, "statistics", "k_statistics", "dy", "dy1")
    outputs = sums = tuple(f"d{name}" for name in _INPUTS if name not in _POSITIONS)


ROPE_BACKWARD = _Backward()
