"""Row norms on arrays whose normalised axes come last."""

from normcupy._dtypes import dtype_name, narrower
from normcupy._host.activation import activate
from normcupy._host.numeric import (
    Array,
    Arrays,
    normalize,
    normalize_backward,
    rounded,
    store,
    widened,
)
from normcupy._host.quantize import store_y
from normcupy._options import RowNormOptions


def forward(arrays: Arrays, options: RowNormOptions) -> None:
    total, residual, weight, bias, gate = widened(arrays, "x", "residual", "weight", "bias", "gate")
    leading = total.ndim - len(options.axis)
    total_dtype = dtype_name(arrays.get("residual", arrays["x"]).dtype)
    y_dtype = options.dtype or dtype_name(arrays["x"].dtype)

    def step(values: Array, dtype: str = y_dtype) -> Array:
        return rounded(values, dtype) if options.stepwise else values

    if residual is not None:
        total = total + residual
        if not options.unrounded_sum:
            total = rounded(total, total_dtype)
    opening = None if gate is None else activate("silu", gate)[0]
    source = total * opening if gate is not None and options.gate_first else total
    y, mean, rstd = normalize(source, leading, options.eps, options.centered)
    y = step(y, narrower(total_dtype, y_dtype))
    if weight is not None:
        y = step(y * (weight + options.weight_offset))
    if bias is not None:
        y = step(y + bias)
    if gate is not None and not options.gate_first:
        y = step(y * opening)

    store_y(arrays, y, leading, options)
    for name, values in (("total", total), ("mean", mean), ("rstd", rstd)):
        store(arrays, name, values)


def backward(arrays: Arrays, options: RowNormOptions) -> None:
    x, weight, bias, gate, mean, rstd, dy, dtotal = widened(
        arrays, "x", "weight", "bias", "gate", "mean", "rstd", "dy", "dtotal"
    )
    gate_first = gate is not None and options.gate_first
    if gate is not None:
        opening, slope = activate("silu", gate)
    source = x * opening if gate_first else x
    n = (source - mean if options.centered else source) * rstd
    scaling = 1 if weight is None else weight + options.weight_offset
    if gate is not None and not gate_first:
        store(arrays, "dgate", dy * (n * scaling + (0 if bias is None else bias)) * slope)
        dy = dy * opening
    store(arrays, "dweight", dy * n)
    store(arrays, "dbias", dy)

    dx = normalize_backward(dy * scaling, n, rstd, x.ndim - len(options.axis), options.centered)
    if gate_first:
        store(arrays, "dgate", dx * x * slope)
        dx = dx * opening
    if dtotal is not None:
        dx = dx + dtotal
    store(arrays, "dx", dx)
    store(arrays, "dresidual", dx)
