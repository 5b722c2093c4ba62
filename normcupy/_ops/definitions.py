"""What each named op computes. Its kernels, host version and gradients all follow from this.

A definition takes a call's options, and the names or dtypes of the arrays that the call has.
"""

from collections.abc import Container, Mapping
from dataclasses import replace

from normcupy._base.dtypes import narrower
from normcupy._formula.activations import activate
from normcupy._formula.derivative import vjp, with_saved
from normcupy._formula.formula import Formula
from normcupy._formula.functions import at_most, clip
from normcupy._formula.graph import Node, array, normalize, number, rounded, statistics
from normcupy._ops.options import GatedOptions, GroupNormOptions, RowNormOptions

Dtypes = Mapping[str, str]
_STATISTICS = ("mean", "rstd")


def gated(options: GatedOptions) -> Formula:
    """Defines a gated op. Here x is the gate alone, even if the call packs `up` with it."""
    gate, up, limit = array("x"), array("up"), number("limit")
    if options.limit is not None:
        gate, up = at_most(gate, limit), clip(up, limit)
    if options.up_offset:
        up = up + number("up_offset")
    alpha = [number("alpha")] if options.activation == "silu" and options.alpha != 1 else []
    y = activate(options.activation, gate, *alpha) * up
    numbers = {
        "limit": options.limit or 0.0,
        "alpha": options.alpha,
        "up_offset": options.up_offset,
    }
    return Formula({"y": y}, numbers)


def row_norm(dtypes: Dtypes, options: RowNormOptions) -> Formula:
    total_dtype, y_dtype = dtypes.get("residual", dtypes["x"]), options.dtype or dtypes["x"]
    gate = activate("silu", array("gate")) if "gate" in dtypes else None

    def step(value: Node, dtype: str = y_dtype) -> Node:
        return rounded(value, dtype) if options.stepwise else value

    total = array("x")
    if "residual" in dtypes:
        total = total + array("residual")
        total = total if options.unrounded_sum else rounded(total, total_dtype)
    source = total * gate if gate and options.gate_first else total
    x_hat = normalize(source, number("eps"), centered=options.centered)
    y = step(x_hat, narrower(total_dtype, y_dtype))
    if "weight" in dtypes:
        weight = array("weight")
        y = step(y * (weight + number("weight_offset") if options.weight_offset else weight))
    if "bias" in dtypes:
        y = step(y + array("bias"))
    if gate and not options.gate_first:
        y = step(y * gate)
    if options.activation:
        y = step(activate(options.activation, y))
    numbers = {"eps": options.eps, "weight_offset": options.weight_offset}
    return Formula({"total": total, "y": y, **statistics(x_hat)}, numbers, ("weight", "bias"))


def group_norm(present: Container[str], options: GroupNormOptions) -> Formula:
    """Defines GroupNorm, with one sample's group as a row. The CUDA kernels take only the
    activation from here."""
    source = array("x") + array("pre_bias") if "pre_bias" in present else array("x")
    y = x_hat = normalize(source, number("eps"), centered=True)
    if "weight" in present:
        y = y * array("weight")
    if "bias" in present:
        y = y + array("bias")
    results = {"y": activate(options.activation, y), **statistics(x_hat)}
    return Formula(results, {"eps": options.eps}, ("weight", "bias", "pre_bias"))


def backward(forward: Formula, present: Container[str]) -> Formula:
    """Gives `d<array>` from `d<result>`, the forward pass's arrays and its statistics."""
    results = forward.results
    cotangents = [
        (node, array(f"d{name}")) for name, node in results.items() if f"d{name}" in present
    ]
    gradients = vjp(cotangents, {f"d{node.detail}": node for node in forward.arrays()})
    saved = {name: results[name] for name in _STATISTICS if name in results}
    sums = tuple(f"d{name}" for name in forward.parameters if f"d{name}" in gradients)
    return replace(forward, results=with_saved(gradients, saved), sums=sums)


def row_norm_backward(dtypes: Dtypes, options: RowNormOptions) -> Formula:
    """Defines a row norm's backward pass. Here x is the stored total, so one gradient serves x and
    the residual. The gradient is that of the formula with no rounding."""
    formula = backward(row_norm(dtypes, options._replace(stepwise=False)), dtypes)
    return replace(formula, results={"dresidual": formula.results["dx"], **formula.results})
