"""GroupNorm on arrays arranged as (samples..., channels, positions...)."""

from typing import Any

from normcupy._host.activation import activate
from normcupy._host.numeric import Array, Arrays, normalize, normalize_backward, store, widened
from normcupy._options import GroupNormOptions


def _by_group(values: Array, options: GroupNormOptions) -> Array:
    return values.reshape(*values.shape[: options.batch + 1], options.groups, -1)


def _affine(n: Array, weight: Any, bias: Any) -> Array:
    scaled: Array = n if weight is None else n * weight
    return scaled if bias is None else scaled + bias


def forward(arrays: Arrays, options: GroupNormOptions) -> None:
    x, weight, bias, pre_bias = widened(arrays, "x", "weight", "bias", "pre_bias")
    source = _by_group(x if pre_bias is None else x + pre_bias, options)
    n, mean, rstd = normalize(source, source.ndim - 1, options.eps, centered=True)
    arrays["y"][...] = activate(options.activation, _affine(n.reshape(x.shape), weight, bias))[0]
    for name, values in (("mean", mean), ("rstd", rstd)):
        if name in arrays:
            arrays[name][...] = values.reshape(arrays[name].shape)


def backward(arrays: Arrays, options: GroupNormOptions) -> None:
    x, weight, bias, pre_bias, mean, rstd, dy = widened(
        arrays, "x", "weight", "bias", "pre_bias", "mean", "rstd", "dy"
    )
    source = _by_group(x if pre_bias is None else x + pre_bias, options)
    rstd = _by_group(rstd, options)
    grouped_n = (source - _by_group(mean, options)) * rstd
    n = grouped_n.reshape(x.shape)
    if options.activation:
        dy = dy * activate(options.activation, _affine(n, weight, bias))[1]
    store(arrays, "dweight", dy * n)
    store(arrays, "dbias", dy)
    if "dx" in arrays or "dpre_bias" in arrays:
        g = _by_group(_affine(dy, weight, None), options)
        dx = normalize_backward(g, grouped_n, rstd, g.ndim - 1, centered=True).reshape(x.shape)
        store(arrays, "dx", dx)
        store(arrays, "dpre_bias", dx)
