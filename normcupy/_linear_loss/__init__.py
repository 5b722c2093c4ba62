"""A linear layer and its cross-entropy, computed on chunks of rows.

`chunks.py` has both passes. `numpy.py`, `torch.py` and `jax.py` each give them a framework's
products and loop, and join its differentiation.
"""

import importlib
from typing import Any, TypeVar, cast

import numpy as np

from normcupy._base.arguments import integer, number
from normcupy._base.dtypes import FLOATS, INTEGERS, dtype_name
from normcupy._frameworks import lazy_torch, opaque
from normcupy._frameworks.dlpack import adapter as dlpack
from normcupy._frameworks.registry import adapter_for
from normcupy._fuse.function import fuse, unwrapped
from normcupy._fuse.results import mean_loss
from normcupy._linear_loss.chunks import Options
from normcupy.losses import Reduction, as_labels, is_counted, loss_options

_Array = TypeVar("_Array")
_is_counted = fuse(is_counted)


def _framework(arrays: dict[str, Any]) -> str:
    found = {}
    for name, array in arrays.items():
        if (adapter := adapter_for(name, array)) is dlpack.ADAPTER:
            raise TypeError(f"{name} has no products; make it a CuPy, NumPy, torch or JAX array")
        found[name] = adapter.framework
    if "jax" in found.values():  # JAX takes NumPy's arrays as constants.
        found |= {n: "jax" for n, array in arrays.items() if isinstance(array, np.ndarray)}
    for name, framework in found.items():
        if framework != found["x"]:
            raise TypeError(f"{name} and x belong to different frameworks; convert {name}")
    return found["x"]


def _check(arrays: dict[str, Any]) -> None:
    for name, array in arrays.items():
        allowed, kind = (INTEGERS, "integers") if name == "labels" else (FLOATS, "floats")
        if (dtype := dtype_name(array.dtype)) not in allowed:
            raise TypeError(f"{name} has dtype {dtype}; pass an array of {kind}")
    x, weight = (tuple(arrays[name].shape) for name in ("x", "weight"))
    if not x or len(weight) != 2 or weight[1] != x[-1] or weight[0] == 0:
        raise ValueError(
            f"weight has shape {weight} and x {x}; they must be (classes, width) and (..., width), "
            "with at least one class"
        )
    for name, shape, each in (("labels", x[:-1], "row"), ("bias", weight[:1], "class")):
        if name in arrays and (given := tuple(arrays[name].shape)) != shape:
            raise ValueError(f"{name} has shape {given}; it must be {shape}, one for each {each}")


def _call(x: Any, weight: Any, bias: Any, labels: Any, *given: Any) -> Any:
    arrays = {"x": x, "weight": weight, "labels": labels} | ({} if bias is None else {"bias": bias})
    framework = _framework(arrays)
    arrays = {name: unwrapped(array) for name, array in arrays.items()}
    x, weight, bias, labels = map(arrays.get, ("x", "weight", "bias", "labels"))
    _check(arrays)
    integer("ignore_index", given[0])
    for name, value in zip(("label_smoothing", "softcap", "z_loss"), given[1:4], strict=True):
        number(name, 0 if value is None else value)  # An array here would lose its gradient.
    *numbers, reduction = loss_options(*given)
    options = Options._make((*numbers, reduction != "none"))
    loss = importlib.import_module(f"{__name__}.{framework}").loss(x, weight, bias, labels, options)
    if reduction != "mean":
        return loss
    return mean_loss(loss, _is_counted(labels, options.ignore_index))


_TOKEN = opaque.register(_call)


def linear_cross_entropy(
    x: _Array,
    weight: Any,
    labels: Any,
    bias: Any = None,
    *,
    ignore_index: int = -100,
    label_smoothing: float = 0.0,
    softcap: float | None = None,
    z_loss: float = 0.0,
    reduction: Reduction = "mean",
) -> _Array:
    """Computes `cross_entropy(x @ weight.T + bias, labels)`, and never holds all the logits.

    It takes the options of `cross_entropy`, as Python numbers. The products are the framework's
    own, on chunks of rows, and the weight's gradient is summed in float32.

    Args:
        x: A float array of shape (..., width).
        weight: A float array of shape (classes, width), in x's framework.
        labels: Integers, with the shape of x's other axes.
        bias: A float array of shape (classes,), or None.

    Example:
        >>> import numpy as np, normcupy as nc
        >>> x, weight = np.array([[1.0], [2.0]]), np.array([[0.0], [-1000.0]])
        >>> nc.linear_cross_entropy(x, weight, np.array([0, 1]), reduction="none")
        array([   0., 2000.])
    """
    labels = as_labels(labels)
    given = x, weight, bias, labels, ignore_index, label_smoothing, softcap, z_loss, reduction
    if hasattr(x, "__torch_function__") and lazy_torch.is_dynamo_compiling():
        from normcupy._frameworks.torch.dynamo import opaque_in_graph

        return cast(_Array, opaque_in_graph(_TOKEN, *given))
    return cast(_Array, _call(*given))
