"""The base class of the adapters, and the helpers and errors that they share."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from normcupy._base.dtypes import NUMPY_DTYPES, dtype_name
from normcupy._base.layout import Spec, alignment_of
from normcupy._cuda import streams
from normcupy._ops.base import OUT_ARGUMENTS, Arrays, Names, Op, Run, by_name
from normcupy._ops.overlap import OverlapCheck

Outs = tuple[Any, ...] | None
Call = Callable[[Op, Sequence[Any], Any, Names, Outs], Sequence[Any]]
Function = Callable[..., Sequence[Any]]  # from arrays to arrays


class Adapter(ABC):
    takes_any_array = False  # whether one array of its own, in any position, sends the call to it
    framework = "numpy"  # the framework whose rules give the dtype of arithmetic on its arrays

    @abstractmethod
    def call(
        self, op: Op, arrays: Sequence[Any], options: Any, wanted: Names, outs: Outs
    ) -> Sequence[Any]:
        """Runs an op and records it for the framework's differentiation. Absent outputs are
        None."""

    def call_directly(
        self, op: Op, arrays: Sequence[Any], options: Any, wanted: Names, outs: Outs
    ) -> Sequence[Any] | None:
        """Runs the fast path, which is tried first and may be given any arrays. If it returns None,
        the arrays are brought into one framework and `call` gets them."""
        return None

    def call_either(self, quick: Function, general: Function, arrays: Sequence[Any]) -> Any:
        """Calls one of two functions that have the same results. `quick` cannot be differentiated,
        mapped, sharded or exported, so it is called only where none of those can happen."""
        return quick(*arrays)

    def product(self, x: Any, weight: Any, bias: Any, dtype: str) -> Any:
        """Gives x @ weight.T + bias in this dtype, by the framework's own ops. The dtype holds
        each array's, and the bias may be None."""
        native = NUMPY_DTYPES[dtype]
        # The sum is rounded once, with its bias.
        wide = NUMPY_DTYPES["float32"] if native.itemsize == 2 else native
        x, weight, bias = (
            each if each is None or each.dtype == wide else each.astype(wide)
            for each in (x, weight, bias)
        )
        y = x.reshape(math.prod(x.shape[:-1]), x.shape[-1]) @ weight.T
        y = (y if bias is None else y + bias).reshape(*x.shape[:-1], len(weight))
        return y if y.dtype == native else y.astype(native)

    def check_outs(self, op: Op, results: Sequence[Any], outs: Arrays) -> None:
        """Checks that all of these outputs can be written, before several calls write one each."""
        views = {n: self.to_foreign(OUT_ARGUMENTS[n], out, True) for n, out in outs.items()}
        for name, out in outs.items():
            if out.device != results[0].device:
                raise mixed_devices(OUT_ARGUMENTS[name], str(out.device), str(results[0].device))
        addresses = {name: _address(view) for name, view in views.items()}
        specs = {name: strided_spec(name, views[name], addresses[name]) for name in views}
        OverlapCheck(op, specs).check([*addresses.values()])

    def to_foreign(self, name: str, array: Any, writing: bool) -> Any:
        """Gives a NumPy or CuPy view of an array, for a call that belongs to another framework."""
        return array

    def layout(self, name: str, array: Any) -> tuple[Spec, int | None]:
        """Gives an array's layout, and the number of its GPU if it is on one."""
        view = self.to_foreign(name, array, writing=False)
        ordinal = None if isinstance(view, np.ndarray) else view.device.id
        return strided_spec(name, view, _address(view)), ordinal

    def from_foreign(self, name: str, array: Any) -> Any:
        """Converts what another adapter's `to_foreign` gave to an array that `call` takes."""
        return array

    def copy_if_saved(self, borrowed: Any, native: Sequence[Any]) -> Any:
        """Copies the result of `from_foreign` if a call with these `native` arrays may save it for
        a backward pass. By then its owner may have changed it, or be about to."""
        return borrowed

    def current_stream(self, ordinal: int) -> int | None:
        """Gives the stream that the framework's next work goes on, or None if that is unknown."""
        return None

    def stream_after(self, results: Sequence[Any], ordinal: int) -> int:
        """Gives a stream whose next work follows the call that gave these results. By default it is
        CuPy's, on which foreign views are used."""
        stream = self.current_stream(ordinal)
        return streams.cupys_stream(ordinal) if stream is None else stream


def _address(view: Any) -> int:
    return int(view.ctypes.data if isinstance(view, np.ndarray) else view.data.ptr)


def run_by(call: Call) -> Run:
    """Wraps a function like `Adapter.call` in the form that `Op.vjp` takes."""

    def run(op: Op, inputs: Arrays, options: Any, wanted: Names) -> Arrays:
        arrays = [inputs.get(name) for name in op.inputs]
        return by_name(op.outputs, call(op, arrays, options, wanted, None))

    return run


def strided_spec(name: str, array: Any, address: int) -> Spec:
    """Describes a NumPy or CuPy array, whose strides count bytes."""
    itemsize, dtype = array.dtype.itemsize, dtype_name(array.dtype)
    walked = [stride for stride, size in zip(array.strides, array.shape, strict=True) if size > 1]
    if dtype in NUMPY_DTYPES and array.size and any(n % itemsize for n in (address, *walked)):
        raise ValueError(
            f"{OUT_ARGUMENTS.get(name, name)} has elements at addresses that are not multiples of "
            f"their size (strides {array.strides}); pass a copy"
        )
    strides = tuple(stride // max(itemsize, 1) for stride in array.strides)
    return Spec(array.shape, strides, dtype, alignment_of(address))


def mixed_devices(name: str, device: str, x_device: str) -> ValueError:
    name = OUT_ARGUMENTS.get(name, name)
    return ValueError(f"{name} is on {device} but x is on {x_device}; move it to x's device")


def lost_gradient(name: str, framework: str) -> TypeError:
    return TypeError(
        f"{name} may need a gradient from {framework}, which cannot give one because x is not its "
        f"array; make x a {framework} array too, or stop {name}'s gradient"
    )


def not_writable(name: str, what: str) -> ValueError:
    return ValueError(f"{name} is {what}; pass an array that can be written, or leave {name} out")
