"""The adapter for NumPy arrays, and through them for every framework's host arrays."""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from normcupy._base.dtypes import NUMPY_DTYPES, arithmetic_dtype
from normcupy._base.layout import Result, Spec
from normcupy._frameworks.base import Adapter, Outs, mixed_devices, not_writable, strided_spec
from normcupy._ops.base import OUT_ARGUMENTS, Arrays, Names, Op, by_name
from normcupy._ops.overlap import OverlapCheck


def strided_allocator(empty: Callable[..., Any], result: Result, dtype: Any) -> Callable[[], Any]:
    order = result.order
    if order is None or (list(order) == sorted(order) and result.stride_multiple == 1):
        return functools.partial(empty, result.shape, dtype)
    in_memory = tuple(result.shape[axis] for axis in order)
    back = tuple(order.index(axis) for axis in range(len(order)))
    padded, used = (in_memory[0], result.spec().strides[order[0]]), math.prod(in_memory[1:])
    if used == padded[1]:
        return lambda: empty(in_memory, dtype).transpose(back)
    return lambda: empty(padded, dtype)[:, :used].reshape(in_memory).transpose(back)


def _plain(name: str, array: Any, writing: bool) -> np.ndarray[Any, Any]:
    """Gives the array as a plain ndarray. A misaligned input is copied; an output never is."""
    name = OUT_ARGUMENTS.get(name, name)
    if isinstance(array, np.ma.MaskedArray):
        raise TypeError(f"{name} is a masked array, whose mask would be ignored; fill it first")
    if not writing:
        return np.require(array, requirements=["ALIGNED", "ENSUREARRAY"])
    if not array.flags.writeable:
        raise not_writable(name, "read-only")
    return np.asarray(array)


def fill(op: Op, views: Arrays, fresh: Mapping[str, Result], options: Any) -> None:
    """Computes the results among `views`, of which the `fresh` ones are newly allocated."""
    if all(views[name].size for name in op.inputs if name in views):
        op.run_on_host(views, options)
        return
    for name, result in fresh.items():
        views[name][...] = result.fill
    if rest := op.with_work(views):
        op.run_on_host(rest, options)


@functools.lru_cache(256)
def _checked(
    op: Op, options: Any, wanted: Names, *specs: tuple[str, Spec]
) -> tuple[Mapping[str, Result], OverlapCheck]:
    """Makes the checks that depend on layouts alone, which would take much of a small call."""
    return op.fresh_results(dict(specs), options, wanted), OverlapCheck(op, dict(specs))


class NumpyAdapter(Adapter):
    def call(
        self, op: Op, arrays: Sequence[Any], options: Any, wanted: Names, outs: Outs
    ) -> list[Any]:
        given = by_name(op.slots, (*arrays, *(outs or ())))
        views = {name: _plain(name, array, name in op.outputs) for name, array in given.items()}
        specs = {name: strided_spec(name, view, view.ctypes.data) for name, view in views.items()}
        fresh, overlap = _checked(op, options, wanted, *specs.items())
        if outs:
            overlap.check([view.ctypes.data for view in views.values()])
        for name, result in fresh.items():
            views[name] = strided_allocator(np.empty, result, NUMPY_DTYPES[result.dtype])()
        fill(op, views, fresh, options)
        return [given.get(name, views.get(name)) for name in op.outputs]

    def product(self, x: Any, weight: Any, bias: Any, dtype: str) -> Any:
        """NumPy has no fast product of 16-bit floats."""
        x, weight = _plain("x", x, writing=False), _plain("weight", weight, writing=False)
        bias = None if bias is None else _plain("bias", bias, writing=False)
        with np.errstate(all="ignore"):
            y = super().product(x, weight, bias, arithmetic_dtype(dtype))
            return y.astype(NUMPY_DTYPES[dtype], copy=False)

    def to_foreign(self, name: str, array: Any, writing: bool) -> Any:
        array = _plain(name, array, writing)
        if array.dtype.isnative:
            return array
        if writing:
            raise not_writable(name, "not in this machine's byte order, which x's framework needs")
        return array.astype(array.dtype.newbyteorder("="))

    def from_foreign(self, name: str, array: Any) -> Any:
        if not isinstance(array, np.ndarray):
            raise mixed_devices(name, f"cuda:{array.device.id}", "cpu")
        return array


ADAPTER = NumpyAdapter()
