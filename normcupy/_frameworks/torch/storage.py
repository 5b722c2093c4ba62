"""Runs ops on torch tensors that have memory of their own, with no regard to autograd."""

import functools
from collections.abc import Callable, Sequence
from math import gcd
from operator import itemgetter
from typing import Any

import numpy as np
import torch
from torch.utils.dlpack import from_dlpack

from normcupy._cuda import driver
from normcupy._dtypes import NUMPY_DTYPES, dtype_name
from normcupy._frameworks import dlpack, numpy
from normcupy._frameworks.base import Outs, mixed_devices
from normcupy._frameworks.gpu import BoundedCache, GpuRunner, in_place
from normcupy._layout import VECTOR_BYTES, Result, Spec, alignment_of
from normcupy._ops.base import OUT_ARGUMENTS, Names, Op, by_name

_grad_enabled = torch.is_grad_enabled
_data_ptr = torch.Tensor.data_ptr
_Guards = getattr(torch._C._dynamo.guards, "TensorGuards", None)
_LAYOUTS_GUARDED = 6
PLAIN = frozenset((torch.Tensor, torch.nn.Parameter))


def is_plain(tensor: Any) -> bool:
    """Whether its values are simply what its memory holds."""
    return type(tensor) in PLAIN and not (
        tensor.is_neg() or tensor._is_zerotensor() or tensor.is_meta
    )


def spec_of(name: str, tensor: torch.Tensor) -> Spec:
    """Sizes are symbolic if the tensor's are."""
    if tensor.layout != torch.strided or tensor.is_nested:
        raise TypeError(f"{name} is a sparse or nested tensor; pass a dense one")
    return Spec(tuple(tensor.shape), tuple(tensor.stride()), dtype_name(tensor.dtype))


def placed_spec(name: str, tensor: torch.Tensor) -> Spec:
    return spec_of(name, tensor)._replace(alignment=alignment_of(tensor.data_ptr()))


def check_devices(tensors: dict[str, torch.Tensor]) -> None:
    for name, tensor in tensors.items():
        if tensor.device != tensors["x"].device:
            raise mixed_devices(name, str(tensor.device), str(tensors["x"].device))


def empty(result: Result, device: Any) -> torch.Tensor:
    dtype = getattr(torch, result.dtype)
    return torch.empty_strided(result.shape, result.spec().strides, dtype=dtype, device=device)


def view(name: str, tensor: torch.Tensor) -> Any:
    """The tensor's memory as a NumPy or CuPy array."""
    spec_of(name, tensor)  # for its refusal of what DLPack cannot carry
    return dlpack.view(name, tensor.detach())


def _empty_on(ordinal: int) -> Callable[..., torch.Tensor]:
    """empty(shape, strides, dtype). torch.compile's own allocator costs half of the public one."""
    quick = getattr(torch._C._dynamo.guards, "_empty_strided_cuda", None)
    if quick and driver.device_count() == 1:
        return quick
    device = torch.device("cuda", ordinal)
    return lambda shape, strides, dtype: torch.empty_strided(
        shape, strides, dtype=dtype, device=device
    )


class _Runner(GpuRunner):
    address = staticmethod(torch.Tensor.data_ptr)
    stream = staticmethod(getattr(torch._C, "_cuda_getCurrentRawStream", None))  # type: ignore[arg-type]

    @staticmethod
    def describe(arrays: Sequence[Any], key: list[Any], addresses: list[int]) -> bool:
        for tensor in arrays:
            if tensor is None:
                key.append(None)
            elif is_plain(tensor) and not (tensor.requires_grad and _grad_enabled()):
                try:
                    # The address that DLPack would give, for a tenth of what asking it costs.
                    addresses.append(address := tensor.data_ptr())
                    key += (
                        tensor.shape,
                        tensor.stride(),
                        tensor.dtype,
                        tensor.get_device(),
                        address & 15,
                    )
                except RuntimeError:  # it has no memory of its own
                    return False
            else:
                return False
        return True

    def __init__(self) -> None:
        super().__init__()
        self._recent = BoundedCache()

    def run(
        self, op: Op, arrays: Sequence[Any], options: Any, wanted: Names, outs: Outs
    ) -> list[Any] | None:
        """Tries recent calls of this shape first: torch's guards check all the tensors at once,
        for an eighth of what describing them costs."""
        aliased = len(outs) if outs and in_place(arrays, outs) else 0
        tensors = (*arrays, *outs) if outs and not aliased else arrays
        key = (op, options, wanted, aliased, _grad_enabled(), arrays[0].shape, *map(type, tensors))
        recent = self._recent.get(key, ())
        for pick, matches, prepared in recent:
            present = pick(tensors)
            if matches(*present):
                addresses = [*map(_data_ptr, present)]
                if gcd(VECTOR_BYTES, *addresses) == VECTOR_BYTES:
                    return prepared(addresses + addresses[:aliased] if aliased else addresses, outs)

        addresses = []
        prepared = self.find(op, arrays, options, wanted, outs, addresses)
        if prepared is None:
            return None
        positions = [i for i, tensor in enumerate(tensors) if tensor is not None]
        if (
            _Guards
            and gcd(VECTOR_BYTES, *addresses) == VECTOR_BYTES
            and len(recent) < _LAYOUTS_GUARDED
        ):
            pick = itemgetter(*positions) if len(positions) > 1 else itemgetter(slice(1))
            guards = _Guards(*pick(tensors), dynamic_dims_sizes=None, dynamic_dims_strides=None)
            if guards.check(*pick(tensors)):  # they refuse a tensor that is passed twice
                self._recent.add(key, (*recent, (pick, guards.check, prepared)))
        return prepared(addresses, outs)

    def spec(self, name: str, array: Any) -> Spec:
        return placed_spec(name, array)

    def device_name(self, array: Any) -> str:
        return str(array.device)

    def allocator(self, result: Result, ordinal: int) -> Callable[[], Any]:
        dtype = getattr(torch, result.dtype)
        return functools.partial(_empty_on(ordinal), result.shape, result.spec().strides, dtype)


run_on_gpu = _Runner().run


def _run_on_host(
    op: Op, tensors: Sequence[Any], options: Any, wanted: Names, outs: Outs
) -> list[Any]:
    given = by_name(op.slots, (*tensors, *(outs or ())))
    check_devices(given)
    if given["x"].device.type != "cpu":
        raise ValueError(f"x is on {given['x'].device}; use the CPU or a CUDA GPU")
    return numpy.run(op, given, options, wanted, functools.partial(empty, device="cpu"), view)


def run(op: Op, tensors: Sequence[Any], options: Any, wanted: Names, outs: Outs) -> list[Any]:
    if not tensors[0].is_cuda:
        return _run_on_host(op, tensors, options, wanted, outs)
    results = run_on_gpu(op, tensors, options, wanted, outs)
    if results is None:
        raise TypeError("an argument is a sparse or nested tensor; pass a dense one")
    return results


def from_view(name: str, array: Any) -> torch.Tensor:
    """A tensor over the memory of a NumPy or CuPy array."""
    dtype = dtype_name(array.dtype)
    if dtype not in NUMPY_DTYPES:
        raise TypeError(f"{name} has dtype {dtype}; it must be a float array")
    if any(stride < 0 for stride in array.strides):  # which torch cannot express
        if name in OUT_ARGUMENTS.values():
            raise ValueError(f"{name} has negative strides; with a torch x, pass a torch {name}")
        array = array.copy()
    if isinstance(array, np.ndarray):
        array = np.require(array, requirements="W").view(f"i{array.itemsize}")
        return from_dlpack(array).view(getattr(torch, dtype))
    return from_dlpack(array)
