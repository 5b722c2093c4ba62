"""RMSNorm, LayerNorm, the L2 norm and GroupNorm, for any framework's arrays."""

from typing import Any, TypedDict, TypeVar, Unpack, overload

from normcupy._base.arguments import axes, float_dtype, number, rename_arguments, required_residual
from normcupy._base.dtypes import FLOATS, INTEGERS, dtype_name
from normcupy._base.layout import Spec, dense_strides
from normcupy._formula.functions import norm_factor
from normcupy._frameworks.dispatch import call
from normcupy._frameworks.registry import adapter_for
from normcupy._fuse.function import fuse, unwrapped
from normcupy._fuse.promotion import Type
from normcupy._fuse.symbol import Symbol
from normcupy._ops import GROUP_NORM, ROW_NORM
from normcupy._ops.options import Activation, GatePosition, Rounding
from normcupy._quantizing import call_quantized
from normcupy.formats import Format

__all__ = ["add_layer_norm", "add_rms_norm", "group_norm", "l2_norm", "layer_norm", "rms_norm"]

_Axis = int | tuple[int, ...]
_Array = TypeVar("_Array")


class _Options(TypedDict, total=False):
    """The keywords of the overloads, which say that `quantize=` makes the result a pair."""

    axis: _Axis
    eps: float
    weight_offset: float
    rounding: Rounding
    gate: Any
    gate_position: GatePosition
    activation: Activation | None
    dtype: Any
    out: Any


class _AddOptions(_Options, total=False):
    residual_out: Any


# The functions here give `call` their options one by one and by position, since a starred call and
# keywords are both slower. mypy checks them against the op's `make_options`.


@overload
def rms_norm(
    x: _Array,
    weight: Any = None,
    bias: Any = None,
    *,
    quantize: None = None,
    **options: Unpack[_Options],
) -> _Array: ...
@overload
def rms_norm(
    x: _Array,
    weight: Any = None,
    bias: Any = None,
    *,
    quantize: Format,
    **options: Unpack[_Options],
) -> tuple[_Array, _Array]: ...
def rms_norm(
    x: Any,
    weight: Any = None,
    bias: Any = None,
    *,
    axis: _Axis = -1,
    eps: float = 1e-6,
    weight_offset: float = 0.0,
    rounding: Rounding = "once",
    gate: Any = None,
    gate_position: GatePosition = "after",
    activation: Activation | None = None,
    quantize: Format | None = None,
    dtype: Any = None,
    out: Any = None,
) -> Any:
    """Computes x / sqrt(mean(x²) + eps) * (weight + weight_offset) + bias.

    Args:
        x: A float array of any framework. The result is of the same kind, on the same device.
        weight: Broadcasts against x from the right and spans the normalised axes in full.
        bias: Likewise.
        axis: The axis or axes to normalise over.
        eps: Added to the mean square.
        weight_offset: Added to the weight, if there is one, in float32. Gemma's norm uses 1.
        rounding: "once" rounds only the result. "stepwise" also rounds the normalised value and
            after each of weight, bias and gate, as eager Llama does.
        gate: An array z of x's shape.
        gate_position: "after" gives norm(x) * silu(z); "before" gives norm(x * silu(z)).
        activation: "silu", "relu", "gelu" or "gelu_tanh". It is applied last, after any gate.
        quantize: Makes the result the pair `(values, scale)`; see `quantize`.
        dtype: The result's dtype, if not x's.
        out: Receives the result. It may be x or gate. Not allowed under differentiation.

    Example:
        >>> import numpy as np, normcupy as nc
        >>> nc.rms_norm(np.array([3.0, -3.0]), np.array([1.0, 2.0]), eps=0)
        array([ 1., -2.])
    """
    arrays = (x, None, weight, bias, gate, quantize)
    outs = None if out is None else (out, None)
    axis = axis if type(axis) is int else axes(axis)
    run = call if quantize is None else call_quantized
    return run(
        ROW_NORM, arrays, outs, (),
        axis, eps, weight_offset, rounding, gate_position, dtype, activation,
    )[0]  # fmt: skip


@overload
def layer_norm(
    x: _Array,
    weight: Any = None,
    bias: Any = None,
    *,
    quantize: None = None,
    **options: Unpack[_Options],
) -> _Array: ...
@overload
def layer_norm(
    x: _Array,
    weight: Any = None,
    bias: Any = None,
    *,
    quantize: Format,
    **options: Unpack[_Options],
) -> tuple[_Array, _Array]: ...
def layer_norm(
    x: Any,
    weight: Any = None,
    bias: Any = None,
    *,
    axis: _Axis = -1,
    eps: float = 1e-5,
    weight_offset: float = 0.0,
    rounding: Rounding = "once",
    gate: Any = None,
    gate_position: GatePosition = "after",
    activation: Activation | None = None,
    quantize: Format | None = None,
    dtype: Any = None,
    out: Any = None,
) -> Any:
    """Computes `rms_norm` of x - mean(x), with the same arguments. The variance is the biased one.

    Example:
        >>> import numpy as np, normcupy as nc
        >>> nc.layer_norm(np.array([1.0, 5.0]), eps=0)
        array([-1.,  1.])
    """
    arrays = (x, None, weight, bias, gate, quantize)
    outs = None if out is None else (out, None)
    axis = axis if type(axis) is int else axes(axis)
    run = call if quantize is None else call_quantized
    return run(
        ROW_NORM, arrays, outs, (),
        axis, eps, weight_offset, rounding, gate_position, dtype, activation, True,
    )[0]  # fmt: skip


@overload
def add_rms_norm(
    x: _Array,
    residual: Any,
    weight: Any = None,
    bias: Any = None,
    *,
    quantize: None = None,
    **options: Unpack[_AddOptions],
) -> tuple[_Array, _Array]: ...
@overload
def add_rms_norm(
    x: _Array,
    residual: Any,
    weight: Any = None,
    bias: Any = None,
    *,
    quantize: Format,
    **options: Unpack[_AddOptions],
) -> tuple[tuple[_Array, _Array], _Array]: ...
def add_rms_norm(
    x: Any,
    residual: Any,
    weight: Any = None,
    bias: Any = None,
    *,
    axis: _Axis = -1,
    eps: float = 1e-6,
    weight_offset: float = 0.0,
    rounding: Rounding = "once",
    gate: Any = None,
    gate_position: GatePosition = "after",
    activation: Activation | None = None,
    quantize: Format | None = None,
    dtype: Any = None,
    out: Any = None,
    residual_out: Any = None,
) -> tuple[Any, Any]:
    """Returns `(rms_norm(total), total)`, with total = x + residual, rounded to residual's dtype.

    `residual_out` receives the total, so `out=x, residual_out=residual` works in place. The other
    arguments are `rms_norm`'s.

    Example:
        >>> import numpy as np, normcupy as nc
        >>> nc.add_rms_norm(np.array([1.0, -3.0]), np.array([1.0, 1.0]), eps=0)
        (array([ 1., -1.]), array([ 2., -2.]))
    """
    arrays = (x, required_residual(residual), weight, bias, gate, quantize)
    outs = None if out is None and residual_out is None else (out, residual_out)
    axis = axis if type(axis) is int else axes(axis)
    run = call if quantize is None else call_quantized
    results = run(
        ROW_NORM, arrays, outs, (),
        axis, eps, weight_offset, rounding, gate_position, dtype, activation,
    )  # fmt: skip
    return results[0], results[1]


@overload
def add_layer_norm(
    x: _Array,
    residual: Any,
    weight: Any = None,
    bias: Any = None,
    *,
    quantize: None = None,
    **options: Unpack[_AddOptions],
) -> tuple[_Array, _Array]: ...
@overload
def add_layer_norm(
    x: _Array,
    residual: Any,
    weight: Any = None,
    bias: Any = None,
    *,
    quantize: Format,
    **options: Unpack[_AddOptions],
) -> tuple[tuple[_Array, _Array], _Array]: ...
def add_layer_norm(
    x: Any,
    residual: Any,
    weight: Any = None,
    bias: Any = None,
    *,
    axis: _Axis = -1,
    eps: float = 1e-5,
    weight_offset: float = 0.0,
    rounding: Rounding = "once",
    gate: Any = None,
    gate_position: GatePosition = "after",
    activation: Activation | None = None,
    quantize: Format | None = None,
    dtype: Any = None,
    out: Any = None,
    residual_out: Any = None,
) -> tuple[Any, Any]:
    """Returns `(layer_norm(total), total)`; see `add_rms_norm`.

    Example:
        >>> import numpy as np, normcupy as nc
        >>> nc.add_layer_norm(np.array([0.0, 4.0]), np.array([1.0, 1.0]), eps=0)
        (array([-1.,  1.]), array([1., 5.]))
    """
    arrays = (x, required_residual(residual), weight, bias, gate, quantize)
    outs = None if out is None and residual_out is None else (out, residual_out)
    axis = axis if type(axis) is int else axes(axis)
    run = call if quantize is None else call_quantized
    results = run(
        ROW_NORM, arrays, outs, (),
        axis, eps, weight_offset, rounding, gate_position, dtype, activation, True,
    )  # fmt: skip
    return results[0], results[1]


@fuse
def _l2_norm(x: Symbol, axis: _Axis, eps: Symbol | float, dtype: str | None) -> Symbol:
    if x.type.dtype in INTEGERS:
        raise TypeError(f"x has dtype {x.type.dtype}; use one of {', '.join(FLOATS)}")
    x.trace.require_between("eps", eps, 0)
    x = x.astype("float32") if x.type.dtype == "bool" else x
    factor = norm_factor((x * x).sum(axis, keepdims=True).node, x.value_of(eps))
    y = x.made(x.node * factor, Type(x.type.dtype, ndim=x.ndim))
    return y if dtype is None else y.astype(dtype)


def _check_out_dtype(x: Any, dtype: str | None, out: Any) -> None:
    """Refuses an `out` of another dtype, as the other norms do. A formula would round to it."""
    x, out = (a if hasattr(a, "__torch_function__") else unwrapped(a) for a in (x, out))
    if hasattr(x, "dtype") and hasattr(out, "dtype"):
        given, own = dtype_name(out.dtype), dtype or dtype_name(x.dtype)
        if given != own and own in FLOATS:
            raise TypeError(f"out has dtype {given}; the result's is {own}")


def _as_a_norms_refusal(error: Exception, x: Any, axis: tuple[int, ...], out: Any) -> Exception:
    """Gives the error that the other norms would raise, in place of a formula's."""
    if isinstance(x, Symbol):
        return error
    try:
        options = ROW_NORM.make_options(axis)
        adapter_for("x", x)
        if out is not None:
            adapter_for("out", out)
        if hasattr(x := unwrapped(x), "shape") and not getattr(x, "is_nested", False):
            shape, dtype = tuple(x.shape), dtype_name(x.dtype)
            spec = Spec(shape, dense_strides(shape), "float32" if dtype == "bool" else dtype)
            ROW_NORM.results({"x": spec}, options)
    except (TypeError, ValueError) as refusal:
        return refusal
    rename_arguments(error, {"out[0]": "out"})
    return error


def l2_norm(
    x: _Array, *, axis: _Axis = -1, eps: float = 1e-6, dtype: Any = None, out: Any = None
) -> _Array:
    """Computes x / sqrt(sum(x²) + eps), so each row has unit length. Arguments are `rms_norm`'s.

    Example:
        >>> import numpy as np, normcupy as nc
        >>> nc.l2_norm(np.array([3.0, 4.0]), eps=0)
        array([0.6, 0.8])
    """
    axis, eps, dtype = axes(axis), number("eps", eps, minimum=0), float_dtype(dtype)
    try:
        if out is not None and (dtype or getattr(out, "dtype", 0) is not getattr(x, "dtype", 1)):
            _check_out_dtype(x, dtype, out)
        y: Any = _l2_norm(x, axis, eps, dtype, out=out)
    except (TypeError, ValueError) as error:
        raise _as_a_norms_refusal(error, x, axis, out) from None
    return y


def group_norm(
    x: _Array,
    num_groups: int,
    weight: Any = None,
    bias: Any = None,
    *,
    eps: float = 1e-5,
    activation: Activation | None = None,
    channel_axis: int = 1,
    pre_bias: Any = None,
    dtype: Any = None,
    out: Any = None,
) -> _Array:
    """Normalises each sample's groups of channels over all positions, then scales and activates.

    Args:
        x: (N, C, ...), or as `channel_axis` says. The result keeps its memory layout.
        num_groups: It must divide C.
        weight: (C,), or (N, C) for one a sample.
        bias: Likewise.
        eps: Added to the variance.
        activation: Applied last.
        channel_axis: 1; -1 for (N, ..., C); or 0 for one sample with no batch axis, (C, ...).
        pre_bias: (N, C) or (C,), added to x before the statistics are taken.
        dtype: The result's dtype, if not x's.
        out: Receives the result. It may be x. Not allowed under differentiation.

    Example:
        >>> import numpy as np, normcupy as nc
        >>> x = np.array([[1.0, 3.0, 10.0, 50.0]])  # one sample of four channels
        >>> nc.group_norm(x, 2, eps=0)
        array([[-1.,  1., -1.,  1.]])
    """
    arrays, outs = (x, weight, bias, pre_bias), None if out is None else (out,)
    return call(GROUP_NORM, arrays, outs, (), num_groups, eps, activation, channel_axis, dtype)[0]
