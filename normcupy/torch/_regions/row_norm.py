"""RMSNorm and LayerNorm with their weight, bias and gate, as torch's functions or spelled out."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch.fx import Node

from normcupy import math, norms
from normcupy._fuse.function import fuse
from normcupy._ops.shapes import broadcasts
from normcupy.torch._regions import layout
from normcupy.torch._regions.direct import OneCall
from normcupy.torch._regions.gated import silu_of
from normcupy.torch._regions.nodes import either_way, is_number, name_of, parse, plus_number, uncast
from normcupy.torch._regions.region import ROUNDS_ON_THE_WAY, Dtypes, Pattern, rounds_only_to


@fuse
def _sigmoid_gated(x: Any, weight: Any, bias: Any, gate: Any, eps: float, options: Any) -> Any:
    centered, axis, offset, rounding, dtype = options
    y = (norms.layer_norm if centered else norms.rms_norm)(
        x, weight, bias, axis=axis, eps=eps, weight_offset=offset, rounding=rounding,
        dtype=dtype if rounding == "stepwise" else None,
    )  # fmt: skip
    return (y * math.sigmoid(gate)).astype(dtype)


@dataclass(frozen=True)
class _RowNorm:
    centered: bool
    eps: float | None  # None is torch's default for RMSNorm
    axis: tuple[int, ...] | None  # None for torch's own functions, which take `normalized_shape`
    weight_offset: float = 0.0
    gate_position: Any = None
    normalized: Any = None  # the value that the weight multiplies: its node, and then its number
    remark: str = ""
    sigmoid: bool = False  # whether that is the gate's activation, and not SiLU
    grouped_weight: bool = False  # whether the weight has a row for each group

    def _rounding(self, dtypes: Dtypes) -> Any:
        """The dtype that rounding="stepwise" would round to, if the original does so too."""
        x, result = dtypes.values[0], dtypes.result
        narrower = x if x.itemsize < result.itemsize else result
        rounds = self.normalized is not None and dtypes.values[self.normalized] == narrower
        return narrower if rounds and narrower.itemsize < 4 else None

    def describe(self, dtypes: Dtypes) -> str:
        name = "layer_norm" if self.centered else "rms_norm"
        if self.axis is None and self.normalized is not None:
            return f"{name} with its modulation"
        options = [
            *[f"weight_offset={self.weight_offset:g}"] * bool(self.weight_offset),
            *["rounding=stepwise"] * bool(self._rounding(dtypes)),
            *[f"{'sigmoid ' * self.sigmoid}gate {self.gate_position}"] * bool(self.gate_position),
            *[self.remark] * bool(self.remark),
        ]
        if self.eps is not None and (options or self.axis is not None):
            options.insert(0, f"eps={self.eps:g}")
        return f"{name}({', '.join(options)})" if options else name

    def prepare(self, dtypes: Dtypes, *operands: Any) -> Callable[..., Any] | str:
        x, weight, bias, gate, normalized_shape, split, merged = operands
        # A modulation is rounded once, like the norm that it follows.
        stepwise = self._rounding(dtypes) if self.axis is not None else None
        if not rounds_only_to(dtypes, stepwise or self._rounding(dtypes)):
            return ROUNDS_ON_THE_WAY
        axis = self._axis(x, normalized_shape)
        fits = [each is None or _spans(each, x, axis) for each in (weight, bias)]
        if self.grouped_weight:
            fits[0] = weight.shape[1:] == split[-1:] and (weight.numel(),) == x.shape[-1:]
        if not axis or not all(fits) or (gate is not None and gate.shape != x.shape):
            return "its operands' shapes are not those of a norm"
        cuts = [each.dim - x.ndim for each in getattr(x, "placements", ()) if each.is_shard()]
        if any(cut in axis for cut in cuts):
            return "its input is sharded along a normalised axis"
        group = 0
        if split is not None:
            if not _groups_last_axis(x, split, merged, self.gate_position == "after"):
                return "it reshapes in a way that we do not follow"
            group = split[-1]

        source = x if self.axis is not None else None  # torch's own functions return row-major
        flat_weight = weight.flatten() if self.grouped_weight else weight
        order = layout.common_order(source, x.ndim, (flat_weight, bias, gate))
        if order is None or (self.axis is None and not self.centered and _is_channels_last(x)):
            return layout.MIXED_LAYOUTS
        there, back = layout.there_and_back(order)
        moved: Any = tuple(order.index(a + x.ndim) - x.ndim for a in axis)
        moved = moved if len(moved) > 1 else moved[0]

        norm = norms.layer_norm if self.centered else norms.rms_norm
        default_eps = torch.finfo(torch.promote_types(x.dtype, torch.float32)).eps
        eps, offset = default_eps if self.eps is None else self.eps, self.weight_offset
        rounding: Any = "stepwise" if stepwise else "once"
        position: Any = self.gate_position or "after"
        dtype, sigmoid, flattens = dtypes.result, self.sigmoid, self.grouped_weight

        def run(x: Any, weight: Any, bias: Any, gate: Any, *_: Any) -> Any:
            if group or there:
                weight = weight.flatten() if flattens else weight
                x, weight, bias, gate = (
                    _grouped(each, group) if group else layout.permuted(each, there)
                    for each in (x, weight, bias, gate)
                )
            if sigmoid:
                options = self.centered, moved, offset, rounding, dtype
                y = _sigmoid_gated(x, weight, bias, gate, float(eps), options)
            else:
                y = norm(
                    x, weight, bias, axis=moved, eps=eps, weight_offset=offset, rounding=rounding,
                    gate=gate, gate_position=position, dtype=dtype,
                )  # fmt: skip
            return y.reshape(merged) if group else y.permute(back) if back else y

        return run if group or there or back or sigmoid else OneCall(run)

    def _axis(self, x: Any, normalized_shape: Any) -> tuple[int, ...]:
        """Counted from the end. It is empty where the original would raise."""
        if self.axis is None:
            count = len(normalized_shape)
            fits = 0 < count <= x.ndim and tuple(x.shape[-count:]) == tuple(normalized_shape)
            return tuple(range(-count, 0)) if fits else ()
        axis = tuple(a - x.ndim if a >= 0 else a for a in self.axis)
        return axis if all(-x.ndim <= a < 0 and axis.count(a) == 1 for a in axis) else ()


def _spans(parameter: Any, x: Any, axis: tuple[int, ...]) -> bool:
    return broadcasts(parameter.shape, x.shape) and all(
        -a <= parameter.ndim and parameter.shape[a] == x.shape[a] for a in axis
    )


def _groups_last_axis(x: Any, split: Any, merged: Any, gated_after: bool) -> bool:
    """Both reshapes may add an axis of length 1 before the last, unless a gate must match them."""
    leading = tuple(x.shape[:-1])
    choices = (leading,) if gated_after else (leading, (*leading, 1))
    kept = len(split) > 1 and tuple(split[:-2]) == tuple(merged[:-1]) in choices
    return kept and x.is_contiguous() and split[-1] > 0 and x.shape[-1] % split[-1] == 0


def _grouped(tensor: Any, group: int) -> Any:
    return None if tensor is None else tensor.unflatten(-1, (-1, group))


def _is_channels_last(x: Any) -> bool:
    """torch's RMSNorm keeps the layout of what looks so."""
    return x.ndim in (4, 5) and not x.is_contiguous() and x.stride(1) <= x.stride(-1)


@dataclass(frozen=True)
class _Found:
    norm: _RowNorm
    x: Any
    weight: Any = None
    bias: Any = None
    gate: Any = None
    normalized_shape: Any = None
    split: Any = None  # the sizes of a reshape into groups,
    merged: Any = None  # and of the one back

    def pattern(self) -> Pattern:
        def fused(numbers: Mapping[Any, int]) -> _RowNorm:
            return replace(self.norm, normalized=numbers.get(self.norm.normalized))

        sizes = (self.normalized_shape, self.split, self.merged)
        return Pattern(fused, (self.x, self.weight, self.bias, self.gate), sizes)

    def weighted(self, weight: Any, normalized: Any = None) -> "_Found":
        weight, offset = plus_number(uncast(weight))
        norm = replace(self.norm, weight_offset=offset, normalized=normalized)
        return replace(self, norm=norm, weight=uncast(weight))

    def gated(self, gate: Node, position: str, sigmoid: bool = False) -> "_Found":
        norm = replace(self.norm, gate_position=position, sigmoid=sigmoid)
        return replace(self, norm=norm, gate=gate)


def _reduction(node: Any, name: str) -> Any:
    """(input, axes, the other arguments...) of a mean or variance that keeps its axes."""
    if (arguments := parse(uncast(node), name)) and arguments[2] is True:
        source, dim, _, *rest = arguments
        axes = tuple(dim) if isinstance(dim, tuple | list) else (dim,)
        if axes and all(type(axis) is int for axis in axes):
            return uncast(source), axes, *rest
    return None


def _deviations(node: Any, axes: tuple[int, ...]) -> tuple[Any, bool]:
    """(x, True) for x - mean(x), and (node, False) for anything else."""
    node = uncast(node)
    difference = parse(node, "sub")
    if difference and _reduction(difference[1], "mean") == (uncast(difference[0]), axes):
        return uncast(difference[0]), True
    return node, False


def _squared(node: Any) -> Any:
    if (power := parse(node, "pow")) and power[1] == 2:
        return power[0]
    if (product := parse(node, "mul")) and uncast(product[0]) is uncast(product[1]):
        return product[0]
    return (parse(node, "square") or [None])[0]


def _root_of(node: Any, exponent: float) -> Any:
    """v, if the node is v ** exponent, which is 0.5 or -0.5."""
    node = uncast(node)
    if (power := parse(node, "pow")) and power[1] == exponent:
        return power[0]
    if root := parse(node, "sqrt" if exponent > 0 else "rsqrt"):
        return root[0]
    if (quotient := parse(node, "div")) and quotient[0] == 1:
        return _root_of(quotient[1], -exponent)
    return (inverse := parse(node, "reciprocal")) and _root_of(inverse[0], -exponent)


def _spelled_out(node: Any) -> Iterator[_Found]:
    """deviations / sqrt(variance + eps)."""
    quotients = [(a, _root_of(b, -0.5)) for a, b in either_way(node, "mul")]
    if quotient := parse(node, "div"):
        quotients.append((quotient[0], _root_of(quotient[1], 0.5)))
    for numerator, under_root in quotients:
        variance, eps = plus_number(uncast(under_root))
        if (mean := _reduction(variance, "mean")) and (deviations := _squared(mean[0])):
            axes, source = mean[1], _deviations(deviations, mean[1])
        elif (biased := _reduction(variance, "var")) and biased[2] == 0:
            axes, source = biased[1], (biased[0], True)
        else:
            continue
        found = _Found(_RowNorm(source[1], eps, axes), source[0])
        if _deviations(numerator, axes) == source:
            yield found
        for weight, other in either_way(numerator, "mul"):
            if isinstance(weight, Node) and _deviations(other, axes) == source:
                yield found.weighted(weight)


def _torchs_own(node: Any) -> Iterator[_Found]:
    for name in ("layer_norm", "rms_norm"):
        if arguments := parse(node, name):
            x, shape, weight, bias, eps = arguments
            remark = "over channels" if name_of(uncast(x)) == "permute" else ""
            norm = _RowNorm(name == "layer_norm", eps, None, remark=remark)
            shape = (shape,) if isinstance(shape, int) else shape
            found = _Found(norm, uncast(x), bias=uncast(bias), normalized_shape=shape)
            yield found.weighted(weight)


def _grouped_norms(node: Any) -> Iterator[_Found]:
    back = parse(node, "reshape")
    for found in _with_weight(back[0], _spelled_out) if back else ():
        there = parse(found.x, "reshape")
        weighted = found.weight is not None
        if there and found.norm.axis == (-1,) and (not weighted or parse(found.weight, "reshape")):
            norm = replace(found.norm, remark="over groups", grouped_weight=weighted)
            yield _Found(norm, uncast(there[0]), found.weight, split=there[1], merged=back[1])


def _normalized(node: Any) -> Iterator[_Found]:
    for found in (*_torchs_own(node), *_spelled_out(node), *_grouped_norms(node)):
        eps = found.norm.eps
        if (is_number(eps) and eps >= 0) or (eps is None and not found.norm.centered):  # type: ignore[operator]
            for x, other in either_way(found.x, "mul"):
                if isinstance(x, Node) and (gate := silu_of(other)):
                    yield replace(found, x=uncast(x)).gated(gate, "before")
            yield found


def _with_weight(node: Any, norms_in: Callable[[Any], Iterator[_Found]]) -> Iterator[_Found]:
    yield from norms_in(uncast(node))
    for normalized, weight in either_way(uncast(node), "mul"):
        for found in norms_in(uncast(normalized)) if isinstance(weight, Node) else ():
            if found.weight is None and found.bias is None:
                yield found.weighted(weight, normalized)


def _shifted(node: Any) -> Iterator[_Found]:
    yield from _with_weight(node, _normalized)
    for scaled, bias in either_way(uncast(node), "add"):
        for found in _with_weight(scaled, _normalized) if isinstance(bias, Node) else ():
            if found.bias is None:
                yield replace(found, bias=uncast(bias))


def patterns(root: Node) -> Iterator[Pattern]:
    """The larger come first."""
    for shifted, other in either_way(uncast(root), "mul"):
        sigmoid = parse(uncast(other), "sigmoid")
        if gate := silu_of(other) or (sigmoid and uncast(sigmoid[0])):
            for found in _shifted(shifted):
                if found.gate is None:
                    yield found.gated(gate, "after", bool(sigmoid)).pattern()
    for found in _shifted(root):
        yield found.pattern()
